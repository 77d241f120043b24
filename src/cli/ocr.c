/* Turns images and PDFs into Markdown or JSON. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/utf8.h"
#include "cli/command.h"
#include "cli/meter.h"
#include "cli/ocr/reader.h"
#include "cli/ocr/result.h"
#include "cli/reply.h"

#define USUAL_MODEL "deepseek-ai/DeepSeek-OCR"
#define USUAL_NGRAM_SIZE "30"

#define OPTION(field) FLAG_FIELD(struct ocr_options, field)

static const char group[] = "Documents";

/* clang-format off */
static const struct flag flags[] = {
    {"file", group, FLAG_REPEATED, OPTION(files), .value_name = "FILE",
     .help = "A PDF, PNG, JPEG or WebP file. An argument that belongs to no flag is one too."},
    {"output", group, FLAG_TEXT, OPTION(output), .initial = "ocr", .value_name = "FOLDER",
     .help = "Where the results go."},
    {"format", group, FLAG_CHOICE, OPTION(format), .initial = "markdown", .choices = "markdown=md json",
     .value_name = "FORMAT", .help = "JSON has each region's label, boxes and text."},
    {"draw-boxes", group, FLAG_SWITCH, OPTION(draw_boxes), .help = "Also save each page with its boxes drawn."},
    {"overwrite", group, FLAG_SWITCH, OPTION(overwrite), .help = "Read every page, whatever the folder holds."},
    {"prompt", group, FLAG_TEXT, OPTION(prompt), .help = "What to ask about each page, if not for Markdown."},
    {"dpi", group, FLAG_INTEGER, OPTION(dpi), .initial = "144", .min = 1, .max = 2400,
     .help = "The resolution at which a PDF is rendered."},
    {"render-timeout", group, FLAG_REAL, OPTION(render_timeout), .initial = "120", .min = 0, .above_min = true,
     .max = 86400, .value_name = "SECONDS", .help = "How long rendering one page may take."},
    {"max-new-tokens", group, FLAG_INTEGER, OPTION(max_new_tokens), .aliases = "max-tokens", .initial = "-1",
     .min = -1, .max = INT32_MAX, .help = "Most tokens for a page, or -1 for what the context holds."},
    {"batch-size", group, FLAG_INTEGER, OPTION(batch_size), .initial = "16", .min = 1, .max = 1024,
     .help = "Pages that are read at once."},
};
/* clang-format on */

static const char *file_at(const struct ocr_options *options, size_t index) {
    return json_string_value(json_array_get(options->files, index));
}

static bool check_names(const struct ocr_options *options, json_t *seen, ud_error *error) {
    for (size_t i = 0; i < json_array_size(options->files); i++) {
        const char *path = file_at(options, i),
                   *earlier = json_string_value(json_object_get(seen, basename(path)));
        if (earlier && *basename(path))
            return FAIL(error, UD_ERR_INVALID,
                        "%s and %s have one name, and so would their results; read them apart, each with an "
                        "--output of its own",
                        earlier, path);
        if (json_object_set_nocheck(seen, basename(path), json_array_get(options->files, i)) != 0)
            return FAIL_MEMORY(error, "the command line");
    }
    return true;
}

static bool check(const struct invocation *invocation, ud_error *error) {
    const struct ocr_options *options = invocation->options;
    if (json_array_size(options->files) == 0)
        return FAIL(error, UD_ERR_INVALID, "a file is needed, as in: updraft ocr report.pdf photo.jpg");
    if (options->prompt && !utf8_is_valid(options->prompt, strlen(options->prompt)))
        return FAIL(error, UD_ERR_INVALID, "--prompt is not UTF-8 text");
    json_t *seen = json_object();
    const bool distinct = check_names(options, seen, error);
    json_decref(seen);
    return distinct;
}

struct ocr_run {
    struct ocr_setup setup;
    struct document *documents; /* closed when nothing more is to be done for one */
    size_t count, whole, skipped;
    struct meter meter;
    uint64_t pages_read, pages_to_read;
};

static void report(struct ocr_run *run, enum log_level level, const char *path, int number,
                   const char *message) {
    meter_erase(&run->meter);
    if (number)
        log_line(&run->meter.logger, level, "%s, page %d: %s", path, number, message);
    else
        log_line(&run->meter.logger, level, "%s: %s", path, message);
}

static bool finish(struct ocr_run *run, struct document *document, ud_error *error) {
    char *path;
    bool whole;
    if (!result_write(document, &path, &whole, error)) {
        report(run, LOG_ERROR, document->path, 0, error->message);
    } else if (path) {
        run->whole += whole;
        meter_erase(&run->meter);
        if (isatty(STDOUT_FILENO)) utf8_make_printable(path);
        puts(path);
    }
    free(path);
    document_close(document);
    return stdout_flush(error);
}

static bool open_documents(struct ocr_run *run, ud_error *error) {
    for (size_t i = 0; i < run->count; i++) {
        struct document *document = &run->documents[i];
        const char *path = file_at(run->setup.options, i);
        if (!document_open(document, &run->setup, path, error)) {
            report(run, LOG_ERROR, path, 0, error->message);
            document_close(document);
        } else if (document->finished) {
            run->skipped++;
            document_close(document);
        } else if (document->unread == 0 && !finish(run, document, error)) {
            return false;
        }
        run->pages_to_read += document->unread;
    }
    if (run->skipped && log_enabled(&run->meter.logger, LOG_WARNING))
        log_line(&(struct logger){LOG_INFO}, LOG_INFO,
                 "skipping %zu finished file%s; --overwrite reads again", run->skipped,
                 run->skipped == 1 ? "" : "s");
    return true;
}

/* A journal that cannot be written ends the run, since all further work would be lost as well. */
static bool take_page(struct ocr_run *run, struct page_reader *reader, ud_error *error) {
    const struct read_page read = page_reader_next(reader);
    struct document *document = read.document;
    const char *warning = json_string_value(json_object_get(read.page, "warning"));
    const char *problem = json_string_value(json_object_get(read.page, "error"));
    if (warning) report(run, LOG_WARNING, document->path, read.number, warning);
    if (problem) report(run, LOG_ERROR, document->path, document->is_pdf ? read.number : 0, problem);
    if (!document_keep_page(document, read.number, read.page, error) ||
        (document->unread == 0 && !finish(run, document, error)))
        return false;
    meter_update(&run->meter, ++run->pages_read, run->pages_to_read);
    return true;
}

static bool read_pages(struct ocr_run *run, ud_error *error) {
    struct page_reader *reader = page_reader_new(&run->setup, error);
    bool going = reader;
    if (going) meter_update(&run->meter, 0, run->pages_to_read);
    for (struct document *document = run->documents; document < run->documents + run->count; document++)
        for (int number = 1; going && number <= document->page_count; number++) {
            if (!json_is_null(json_array_get(document->pages, number - 1))) continue;
            page_reader_start(reader, document, number);
            if (page_reader_is_full(reader)) going = take_page(run, reader, error);
        }
    while (going && !page_reader_is_empty(reader)) going = take_page(run, reader, error);
    meter_erase(&run->meter);
    page_reader_free(reader);
    return going;
}

static bool adjust(struct invocation *invocation, ud_error *error) {
    struct settings *settings = &invocation->settings;
    return (settings->model_path || settings_set(settings, "model-path", USUAL_MODEL, error)) &&
           (json_object_get(settings->given, "no-repeat-ngram-size") ||
            settings_set(settings, "no-repeat-ngram-size", USUAL_NGRAM_SIZE, error));
}

static bool make_output_folder(const char *output, ud_error *error) {
    char *path = path_join(output, JOURNAL_FOLDER "/");
    const bool made =
        path ? path_make_parents(path, error) &&
                   (access(path, W_OK) == 0 || FAIL_ERRNO(error, errno, "cannot write in %s", path))
             : FAIL_MEMORY(error, "a path");
    free(path);
    return made;
}

static bool run_ocr(const struct invocation *invocation, ud_error *error) {
    const struct ocr_options *options = invocation->options;
    struct ocr_run run = {.setup = {options, &invocation->settings},
                          .count = json_array_size(options->files),
                          .meter = {.logger = settings_logger(&invocation->settings),
                                    .activity = "reading",
                                    .unit = "pages",
                                    .bar = true}};
    const bool ran =
        (run.documents = allocate_zeroed(run.count, sizeof *run.documents, "the files", error)) &&
        make_output_folder(options->output, error) && open_documents(&run, error) &&
        (run.pages_to_read == 0 || read_pages(&run, error));
    for (size_t i = 0; run.documents && i < run.count; i++) document_close(&run.documents[i]);
    free(run.documents);
    const size_t failed = run.count - run.whole - run.skipped;
    return ran &&
           (failed == 0 || FAIL(error, UD_ERR_INVALID,
                                "%zu of %zu files %s not read in full; a rerun tries only the missing pages",
                                failed, run.count, failed == 1 ? "was" : "were"));
}

const struct command ocr_command = {
    .name = "ocr",
    .summary = "Turn images and PDFs into Markdown, or JSON with boxes.",
    .usage = "FILES... [--model MODEL] [FLAGS]",
    .positional = "file",
    .flags = flags,
    .flag_count = COUNT_OF(flags),
    .options_size = sizeof(struct ocr_options),
    .adjust = adjust,
    .check = check,
    .run = run_ocr,
};
