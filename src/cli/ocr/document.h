/* One input file, and what is known of its pages. For a file called NAME, the output folder gets:
 *
 *     NAME.md, NAME.json                    the result, once every page is read
 *     NAME.partial.md, NAME.partial.json    what there is, if some page is not
 *     NAME.files/                           figures, and the pages with their boxes drawn
 *     .updraft/NAME.jsonl                   the journal
 *     .updraft/NAME.md.own, NAME.json.own   empty; says that the result of that name is this command's
 */
#pragma once

#include "cli/ocr/journal.h"
#include "cli/ocr/options.h"
#include "image/image.h"

#define JOURNAL_FOLDER ".updraft"

struct document {
    const struct ocr_setup *setup;
    const char *path, *name; /* as given, and its last part */
    char *real_path, *claim_path;
    bool is_pdf;
    struct journal journal;

    /* For each page: null until it has been tried, then an object with "page", and those of "width",
     * "height", "text", "warning" and "error" that it has. */
    json_t *pages;
    int page_count, unread;
    bool finished; /* by an earlier run */
};

/* Takes up the work of earlier runs. document_close is safe either way. */
bool document_open(struct document *document, const struct ocr_setup *setup, const char *path,
                   ud_error *error);
void document_close(struct document *document);

/* Pages count from 1. After a success, `error` has UD_OK or a warning. */
bool document_render(const struct document *document, int number, struct image *image, ud_error *error);

/* Takes the reference to a page. One without an error goes into the journal. */
bool document_keep_page(struct document *document, int number, json_t *page, ud_error *error);

/* Where the result goes, as a new string, or NULL when out of memory. */
char *document_result_path(const struct document *document, bool whole);

/* Call before the whole result is written, so that later runs may replace it. */
bool document_claim_result(const struct document *document, ud_error *error);

/* Notes in the journal that the whole result has been written. */
bool document_finish(struct document *document, ud_error *error);
