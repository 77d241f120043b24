#include "cli/ocr/regions.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define OPEN "<|ref|>"
#define MIDDLE "<|/ref|><|det|>"
#define CLOSE "<|/det|>"

enum { FULL_SIDE = 999 }; /* in the model's coordinates */

static const char *find(const char *start, const char *end, const char *mark) {
    return memmem(start, end - start, mark, strlen(mark));
}

static ud_text trimmed(const char *start, const char *end) {
    while (start < end && isspace((unsigned char)*start)) start++;
    while (start < end && isspace((unsigned char)end[-1])) end--;
    return (ud_text){start, end - start};
}

static struct box scaled(const long corners[4], int width, int height) {
    int at[4];
    for (int i = 0; i < 4; i++)
        at[i] = (int)(MIN(corners[i], FULL_SIDE) * (i % 2 ? height : width) / FULL_SIDE);
    return (struct box){MIN(at[0], at[2]), MIN(at[1], at[3]), MAX(at[0], at[2]), MAX(at[1], at[3])};
}

/* Sets `*count` to 0 unless the text, which a mark ends, is whole numbers in fours. False when out of memory.
 */
static bool read_boxes(struct regions *regions, const char *at, const char *end, int width, int height,
                       size_t *count) {
    const size_t before = regions->box_count;
    long corners[4];
    int found = 0;
    for (char *next; (at += strspn(at, "[], \n")) < end && isdigit((unsigned char)*at); at = next) {
        corners[found] = strtol(at, &next, 10);
        if ((found = (found + 1) % 4)) continue;
        if (!ARRAY_RESERVE(regions->boxes, regions->box_capacity, regions->box_count + 1)) return false;
        regions->boxes[regions->box_count++] = scaled(corners, width, height);
    }
    if (at < end || found) regions->box_count = before;
    *count = regions->box_count - before;
    return true;
}

static bool add_region(struct regions *regions, struct region region, const char *start, const char *end) {
    region.text = trimmed(start, end);
    if (!region.box_count && !region.text.length) return true;
    if (!ARRAY_RESERVE(regions->items, regions->capacity, regions->count + 1)) return false;
    regions->items[regions->count++] = region;
    return true;
}

/* Asked for words rather than a layout, the model puts the words where the labels would be. */
static void take_labels_as_text(struct regions *regions) {
    for (size_t i = 0; i < regions->count; i++)
        if (regions->items[i].text.length) return;
    for (size_t i = 0; i < regions->count; i++) {
        struct region *region = &regions->items[i];
        if (region_is_figure(region)) continue;
        region->text = region->label;
        region->label = (ud_text){"text", strlen("text")};
    }
}

bool regions_parse(struct regions *regions, ud_text text, int width, int height, ud_error *error) {
    const char *end = text.data + text.length, *start = text.data;
    struct region region = {.label = {"", 0}};
    for (const char *open = find(start, end, OPEN), *next; open; open = next) {
        const char *label = open + strlen(OPEN), *limit = (next = find(label, end, OPEN)) ? next : end;
        const char *middle = find(label, limit, MIDDLE), *close = middle ? find(middle, limit, CLOSE) : NULL;
        struct region found = {.first_box = regions->box_count};
        if (close && !read_boxes(regions, middle + strlen(MIDDLE), close, width, height, &found.box_count))
            return FAIL_MEMORY(error, "a page");
        if (!found.box_count) continue;
        if (!add_region(regions, region, start, open)) return FAIL_MEMORY(error, "a page");
        region = found;
        region.label = trimmed(label, middle);
        start = close + strlen(CLOSE);
    }
    if (!add_region(regions, region, start, end)) return FAIL_MEMORY(error, "a page");
    take_labels_as_text(regions);
    return true;
}

void regions_free(struct regions *regions) {
    free(regions->items);
    free(regions->boxes);
}

bool region_is_figure(const struct region *region) {
    return region->label.length == strlen("image") &&
           memcmp(region->label.data, "image", strlen("image")) == 0;
}
