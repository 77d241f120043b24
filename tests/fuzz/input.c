#include "fuzz/fuzz.h"

static const char opening[] = "-- ", closing[] = " --\n";

static ud_text copy_of(const char *start, const char *end) {
    const size_t length = (size_t)(end - start);
    char *copy = malloc(length + 1);
    CHECK(copy);
    memcpy(copy, start, length);
    copy[length] = '\0';
    return (ud_text){copy, length};
}

/* The first line from `line` on that is "-- NAME --", or `end`. Sets where the next line starts. */
static const char *find_heading(const char *line, const char *end, const char **next) {
    for (const char *newline; (newline = memchr(line, '\n', (size_t)(end - line))); line = *next) {
        *next = newline + 1;
        if ((size_t)(*next - line) > strlen(opening) + strlen(closing) &&
            memcmp(line, opening, strlen(opening)) == 0 &&
            memcmp(*next - strlen(closing), closing, strlen(closing)) == 0)
            return line;
    }
    return end;
}

void input_split(struct input *input, const uint8_t *bytes, size_t size) {
    *input = (struct input){.hash = size};
    if (size == 0) return;
    for (size_t i = 0; i < size; i += 1 + size / 64) input->hash = input->hash * 31 + bytes[i];
    const char *end = (const char *)bytes + size, *next = end;
    const char *heading = find_heading((const char *)bytes, end, &next);
    while (heading < end && input->count < MAX_PARTS) {
        const char *body = next;
        struct part *part = &input->parts[input->count++];
        part->name = copy_of(heading + strlen(opening), body - strlen(closing));
        heading = find_heading(body, end, &next);
        part->body = copy_of(body, heading > body && heading[-1] == '\n' ? heading - 1 : heading);
    }
}

void input_free(struct input *input) {
    for (size_t i = 0; i < input->count; i++) {
        free((void *)input->parts[i].name.data);
        free((void *)input->parts[i].body.data);
    }
}

ud_text input_part(const struct input *input, const char *name) {
    for (size_t i = 0; i < input->count; i++)
        if (strcmp(input->parts[i].name.data, name) == 0) return input->parts[i].body;
    return (ud_text){0};
}

json_t *input_json(const struct input *input, const char *name) {
    const ud_text text = input_part(input, name);
    return text.data ? json_loadb(text.data, text.length, JSON_ALLOW_NUL, NULL) : NULL;
}
