#include "cli/ocr/result.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json_text.h"
#include "base/utf8.h"
#include "checkpoint/hub/url.h"
#include "cli/ocr/draw.h"
#include "image/codecs/codec.h"

/* ---- Files ---- */

static bool write_draft(const char *draft, const struct buffer *bytes) {
    FILE *file = fopen(draft, "wbe");
    const bool written = file && fwrite(buffer_string(bytes), 1, bytes->length, file) == bytes->length &&
                         fflush(file) == 0 && fsync(fileno(file)) == 0;
    return file && fclose(file) == 0 && written;
}

static bool put_file(const struct document *document, char *path, const struct buffer *bytes,
                     ud_error *error) {
    char *draft = string_printf("%s/" JOURNAL_FOLDER "/draft-%d", document->setup->options->output, getpid());
    const bool put = ((draft && path && !bytes->failed) || FAIL_MEMORY(error, "the result")) &&
                     path_make_parents(path, error) &&
                     ((write_draft(draft, bytes) && rename(draft, path) == 0) ||
                      FAIL_ERRNO(error, errno, "cannot write %s", path));
    if (!put && draft) unlink(draft);
    free(draft);
    return put;
}

/* `name` is relative to the output folder. */
static bool put_image(const struct document *document, const char *name, const struct image *image,
                      ud_error *error) {
    struct buffer file = {0};
    char *path = name ? path_join(document->setup->options->output, name) : NULL;
    const bool put = image_write_png(image, &file, error) && put_file(document, path, &file, error);
    buffer_free(&file);
    free(path);
    return put;
}

/* ---- One page ---- */

struct sheet {
    const struct document *document;
    int number, width, height, figures;
    struct regions regions;
    struct image image; /* rendered again when it is first needed */
    struct buffer markdown;
};

static bool need_image(struct sheet *sheet, ud_error *error) {
    return sheet->image.pixels ||
           (document_render(sheet->document, sheet->number, &sheet->image, error) &&
            ((sheet->image.width == sheet->width && sheet->image.height == sheet->height) ||
             FAIL(error, UD_ERR_IO, "it has changed since it was read; run again with --overwrite")));
}

static void begin_paragraph(struct buffer *markdown) {
    if (markdown->length) buffer_append_string(markdown, "\n\n");
}

static bool add_figure(struct sheet *sheet, struct box box, ud_error *error) {
    struct image figure;
    if (box.right == box.left || box.bottom == box.top) return true;
    if (!need_image(sheet, error) || !image_new(&figure, box.right - box.left, box.bottom - box.top, error))
        return false;
    for (int y = 0; y < figure.height; y++)
        memcpy(image_at(&figure, 0, y), image_at(&sheet->image, box.left, box.top + y),
               (size_t)figure.width * IMAGE_CHANNELS);
    char *name = string_printf("%s.files/page-%d-figure-%d.png", sheet->document->name, sheet->number,
                               ++sheet->figures);
    const bool put = put_image(sheet->document, name, &figure, error);
    if (put) {
        begin_paragraph(&sheet->markdown);
        buffer_append_string(&sheet->markdown, "![](");
        url_append_escaped(&sheet->markdown, name, true);
        buffer_append_byte(&sheet->markdown, ')');
    }
    free(name);
    image_free(&figure);
    return put;
}

static bool add_region(struct sheet *sheet, const struct region *region, json_t *list, ud_error *error) {
    json_t *boxes = json_array();
    if (json_array_append_new(list,
                              json_pack("{ss% so ss%}", "label", region->label.data, region->label.length,
                                        "boxes", boxes, "text", region->text.data, region->text.length)))
        return FAIL_MEMORY(error, "a page");
    for (size_t i = 0; i < region->box_count; i++) {
        const struct box box = sheet->regions.boxes[region->first_box + i];
        if (json_array_append_new(boxes, json_pack("[iiii]", box.left, box.top, box.right, box.bottom)))
            return FAIL_MEMORY(error, "a page");
        if (region_is_figure(region) && !add_figure(sheet, box, error)) return false;
    }
    if (region->text.length) begin_paragraph(&sheet->markdown);
    buffer_append(&sheet->markdown, region->text.data, region->text.length);
    return true;
}

static bool put_drawing(struct sheet *sheet, ud_error *error) {
    if (!need_image(sheet, error)) return false;
    draw_regions(&sheet->image, &sheet->regions);
    char *name = string_printf("%s.files/page-%d-boxes.png", sheet->document->name, sheet->number);
    const bool put = put_image(sheet->document, name, &sheet->image, error);
    free(name);
    return put;
}

/* Adds the page's "markdown" and "regions". */
static bool lay_out(const struct document *document, int number, json_t *page, ud_error *error) {
    const json_t *text = json_object_get(page, "text");
    struct sheet sheet = {.document = document,
                          .number = number,
                          .width = (int)json_integer_value(json_object_get(page, "width")),
                          .height = (int)json_integer_value(json_object_get(page, "height"))};
    json_t *list = json_array();
    bool done = regions_parse(&sheet.regions, (ud_text){json_string_value(text), json_string_length(text)},
                              sheet.width, sheet.height, error);
    for (size_t i = 0; done && i < sheet.regions.count; i++)
        done = add_region(&sheet, &sheet.regions.items[i], list, error);
    done = done && (!document->setup->options->draw_boxes || put_drawing(&sheet, error)) &&
           ((!sheet.markdown.failed &&
             json_object_set_new(page, "markdown",
                                 json_stringn(buffer_string(&sheet.markdown), sheet.markdown.length)) == 0 &&
             json_object_set(page, "regions", list) == 0) ||
            FAIL_MEMORY(error, "a page"));
    json_decref(list);
    buffer_free(&sheet.markdown);
    image_free(&sheet.image);
    regions_free(&sheet.regions);
    return done;
}

/* ---- The document ---- */

static void write_markdown(const struct document *document, struct buffer *out) {
    for (int number = 1; number <= document->page_count; number++) {
        const json_t *page = json_array_get(document->pages, number - 1),
                     *text = json_object_get(page, "markdown");
        if (document->is_pdf) {
            begin_paragraph(out);
            buffer_printf(out, "<!-- page %d -->", number);
        }
        if (json_string_length(text)) begin_paragraph(out);
        buffer_append(out, json_string_value(text), json_string_length(text));
        if (!json_object_get(page, "error")) continue;
        begin_paragraph(out);
        buffer_printf(out, "> **Page %d %s.**", number, text ? "breaks off here" : "could not be read");
    }
}

static void write_json(const struct document *document, bool whole, struct buffer *out) {
    char *source = strdup(document->path);
    if (source) utf8_make_printable(source);
    json_t *root = json_pack("{ss sb sO}", "source", source, "complete", whole, "pages", document->pages);
    char *text = json_print(root, JSON_INDENT(1));
    if (text) buffer_append_string(out, text);
    out->failed |= !text;
    free(text);
    json_decref(root);
    free(source);
}

static void remove_partial(const struct document *document) {
    char *path = document_result_path(document, false);
    if (path) unlink(path);
    free(path);
}

bool result_write(struct document *document, char **path, bool *whole, ud_error *error) {
    bool any_text = false;
    *path = NULL;
    *whole = true;
    for (int number = 1; number <= document->page_count; number++) {
        json_t *page = json_array_get(document->pages, number - 1);
        *whole &= !json_object_get(page, "error");
        if (!json_object_get(page, "text")) continue;
        any_text = true;
        if (!lay_out(document, number, page, error)) return false;
    }
    if (!any_text) return true;

    struct buffer out = {0};
    if (strcmp(document->setup->options->format, "json") == 0)
        write_json(document, *whole, &out);
    else
        write_markdown(document, &out);
    buffer_append_byte(&out, '\n');
    *path = document_result_path(document, *whole);
    const bool put =
        (!*whole || document_claim_result(document, error)) && put_file(document, *path, &out, error);
    buffer_free(&out);
    if (put && *whole) remove_partial(document);
    return put && (!*whole || document_finish(document, error));
}
