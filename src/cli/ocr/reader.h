/* Has the model read many pages at once, and hands them back as they are finished. */
#pragma once

#include "cli/ocr/document.h"

struct page_reader;

/* Loads the model. */
struct page_reader *page_reader_new(const struct ocr_setup *setup, ud_error *error);
void page_reader_free(struct page_reader *reader);

bool page_reader_is_full(const struct page_reader *reader);
bool page_reader_is_empty(const struct page_reader *reader);

/* The reader must not be full. A page that cannot be started comes back like any other, with its error. */
void page_reader_start(struct page_reader *reader, struct document *document, int number);

struct read_page {
    struct document *document;
    int number;
    json_t *page; /* the caller's, as a document keeps it; NULL when out of memory */
};

/* Waits for a page to be finished. The reader must not be empty. */
struct read_page page_reader_next(struct page_reader *reader);
