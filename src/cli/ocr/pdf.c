#include "cli/ocr/pdf.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/ocr/child.h"

enum { MAX_PAGES = 100000, MAX_INFO_BYTES = 16 << 20, MAX_PPM_HEADER = 64, POINTS_PER_INCH = 72 };

static bool run_poppler(struct child *child, ud_error *error) {
    if (child_run(child, error)) return true;
    if (error->status == UD_ERR_NOT_FOUND)
        error_set(error, UD_ERR_NOT_FOUND, "PDFs need %s, which is not in PATH; install poppler-utils",
                  *child->arguments);
    return false;
}

/* Runs pdfinfo, and reads the one or two numbers after a label. They stay as they are if it has none. */
static bool ask_pdfinfo(const struct ocr_setup *setup, const char **arguments, const char *label,
                        double numbers[2], ud_error *error) {
    struct child child = {
        .arguments = arguments, .seconds = setup->options->render_timeout, .max_output = MAX_INFO_BYTES};
    buffer_append_byte(&child.output, '\n');
    const bool ran = run_poppler(&child, error);
    /* The last one counts, since a title may hold anything. */
    const char *at = buffer_string(&child.output), *end = at + child.output.length, *last = NULL;
    while (child.output.length <= MAX_INFO_BYTES && (at = memmem(at, end - at, label, strlen(label))))
        last = at += strlen(label);
    if (last) {
        char *rest;
        numbers[0] = strtod(last, &rest);
        if (strncmp(rest, " x ", 3) == 0) numbers[1] = strtod(rest + 3, NULL);
    }
    buffer_free(&child.output);
    return ran;
}

bool pdf_count_pages(const struct ocr_setup *setup, const char *path, int *count, ud_error *error) {
    double pages[2] = {0};
    if (!ask_pdfinfo(setup, (const char *[]){"pdfinfo", path, NULL}, "\nPages:", pages, error)) return false;
    if (!(pages[0] >= 1 && pages[0] <= MAX_PAGES))
        return FAIL(error, UD_ERR_INVALID, "it has %.0f pages, but must have from 1 to %d", pages[0],
                    MAX_PAGES);
    *count = (int)pages[0];
    return true;
}

static bool check_pixels(double width, double height, int64_t max_pixels, ud_error *error) {
    return width * height <= (double)max_pixels ||
           FAIL(error, UD_ERR_INVALID,
                "the page is %.0fx%.0f, but may have at most %lld pixels (--max-image-pixels); lower --dpi",
                width, height, (long long)max_pixels);
}

/* pdftoppm takes the memory for a whole page before it writes the size. */
static bool check_page_size(const struct ocr_setup *setup, const char *path, const char *number,
                            ud_error *error) {
    char label[32];
    snprintf(label, sizeof label, "\nPage %4s size:", number);
    double points[2] = {0};
    const double scale = (double)setup->options->dpi / POINTS_PER_INCH;
    return ask_pdfinfo(setup, (const char *[]){"pdfinfo", "-f", number, "-l", number, path, NULL}, label,
                       points, error) &&
           check_pixels(floor(points[0] * scale), floor(points[1] * scale), setup->settings->media.max_pixels,
                        error);
}

/* "P6", the width, the height and "255", each before one blank, and then the pixels. */
static bool read_ppm(const struct buffer *file, int64_t max_pixels, struct image *image, ud_error *error) {
    char *at = file->data;
    const bool marked = strncmp(buffer_string(file), "P6", 2) == 0;
    const long width = marked ? strtol(at + 2, &at, 10) : 0, height = marked ? strtol(at, &at, 10) : 0;
    if (width < 1 || height < 1 || strtol(at, &at, 10) != UINT8_MAX)
        return FAIL(error, UD_ERR_CORRUPT, "pdftoppm gave no image");
    if (!check_pixels((double)width, (double)height, max_pixels, error)) return false;
    if (file->data + file->length - (at + 1) != width * height * IMAGE_CHANNELS)
        return FAIL(error, UD_ERR_CORRUPT, "pdftoppm gave only a part of the image");
    if (!image_new(image, (int)width, (int)height, error)) return false;
    memcpy(image->pixels, at + 1, image_bytes(image));
    return true;
}

static bool is_blank(const struct image *image) {
    return memcmp(image->pixels, image->pixels + IMAGE_CHANNELS, image_bytes(image) - IMAGE_CHANNELS) == 0;
}

bool pdf_render(const struct ocr_setup *setup, const char *path, int page, struct image *image,
                ud_error *error) {
    const int64_t max_pixels = setup->settings->media.max_pixels;
    char number[16], dpi[16];
    snprintf(number, sizeof number, "%d", page);
    snprintf(dpi, sizeof dpi, "%d", (int)setup->options->dpi);
    struct child child = {.arguments = (const char *[]){"pdftoppm", "-cropbox", "-r", dpi, "-f", number, "-l",
                                                        number, path, NULL},
                          .seconds = setup->options->render_timeout,
                          .max_output = MAX_PPM_HEADER + max_pixels * IMAGE_CHANNELS};
    const bool read = check_page_size(setup, path, number, error) && run_poppler(&child, error) &&
                      read_ppm(&child.output, max_pixels, image, error);
    buffer_free(&child.output);
    if (!read) return false;

    /* pdftoppm succeeds even where it could draw nothing. */
    error_set(error, *child.complaint ? UD_ERR_CORRUPT : UD_OK, "pdftoppm: %s", child.complaint);
    if (!*child.complaint || !is_blank(image)) return true;
    image_free(image);
    return false;
}
