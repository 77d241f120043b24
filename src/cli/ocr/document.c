#include "cli/ocr/document.h"

#include <errno.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/json_text.h"
#include "cli/ocr/pdf.h"
#include "image/decode.h"

enum { MAX_IMAGE_BYTES = 1 << 30, PDF_MARK_WITHIN = 1024 };

/* ---- What the pages were read from ---- */

static json_t *digest_text(const unsigned char *digest, unsigned length) {
    char text[2 * EVP_MAX_MD_SIZE];
    return json_stringn(text, EVP_EncodeBlock((unsigned char *)text, digest, (int)length));
}

static json_t *digest_of(const char *text) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length;
    return EVP_Digest(text, strlen(text), digest, &length, EVP_sha256(), NULL) ? digest_text(digest, length)
                                                                               : NULL;
}

/* A PDF may have a little of anything before its mark. The file is left at its start. */
static bool has_pdf_mark(FILE *file) {
    char start[PDF_MARK_WITHIN];
    const size_t size = fread(start, 1, sizeof start, file);
    return fseek(file, 0, SEEK_SET) == 0 && memmem(start, size, "%PDF-", strlen("%PDF-")) &&
           !image_format_is_known((ud_text){start, size});
}

static json_t *digest_contents(FILE *file) {
    unsigned char chunk[1 << 16], digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    bool hashed = hash && EVP_DigestInit_ex(hash, EVP_sha256(), NULL);
    for (size_t size; hashed && (size = fread(chunk, 1, sizeof chunk, file));)
        hashed = EVP_DigestUpdate(hash, chunk, size);
    hashed = hashed && EVP_DigestFinal_ex(hash, digest, &length);
    EVP_MD_CTX_free(hash);
    return hashed ? digest_text(digest, length) : NULL;
}

/* The flags that change what is read. */
static json_t *digest_settings(const struct document *document) {
    static const char *const names[] = {"model_path",
                                        "revision",
                                        "load_format",
                                        "quantization",
                                        "image_mode",
                                        "mm_process_config",
                                        "chat_template",
                                        "no_repeat_ngram_size",
                                        "no_repeat_window_size",
                                        "no_repeat_whitelist_token_ids"};
    const struct ocr_options *options = document->setup->options;
    json_t *all = settings_to_json(document->setup->settings);
    json_t *chosen = json_pack("[s?I]", options->prompt, (json_int_t)(document->is_pdf ? options->dpi : 0));
    bool listed = true;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        listed &= json_array_append(chosen, json_object_get(all, names[i])) == 0;
    char *text = listed ? json_print(chosen, JSON_SORT_KEYS) : NULL;
    json_t *digest = text ? digest_of(text) : NULL;
    free(text);
    json_decref(chosen);
    json_decref(all);
    return digest;
}

static bool identify(struct document *document, ud_error *error) {
    struct stat info;
    if (!(document->real_path = realpath(document->path, NULL)) || stat(document->real_path, &info) != 0)
        return FAIL_ERRNO(error, errno, "cannot open it");
    if (!S_ISREG(info.st_mode))
        return FAIL(error, UD_ERR_INVALID,
                    S_ISDIR(info.st_mode) ? "it is a folder; name the files in it"
                                          : "it is not a plain file");
    FILE *file = fopen(document->real_path, "rbe");
    if (!file) return FAIL_ERRNO(error, errno, "cannot open it");
    document->is_pdf = has_pdf_mark(file);
    const bool fits = document->is_pdf || stream_check_size(file, "it", MAX_IMAGE_BYTES, error);
    json_t *contents = fits ? digest_contents(file) : NULL;
    const bool read = fits && (!ferror(file) || FAIL_ERRNO(error, errno, "cannot read it"));
    fclose(file);
    document->journal.header = json_pack("{so so so}", "path", digest_of(document->real_path), "contents",
                                         contents, "settings", digest_settings(document));
    return read && (document->journal.header || FAIL_MEMORY(error, "a file"));
}

/* ---- Earlier runs ---- */

static bool agree(const json_t *a, const json_t *b, const char *key) {
    return json_equal(json_object_get(a, key), json_object_get(b, key));
}

static const char *result_extension(const struct document *document) {
    return strcmp(document->setup->options->format, "json") == 0 ? "json" : "md";
}

char *document_result_path(const struct document *document, bool whole) {
    char *name =
        string_printf("%s%s.%s", document->name, whole ? "" : ".partial", result_extension(document));
    char *path = name ? path_join(document->setup->options->output, name) : NULL;
    free(name);
    return path;
}

bool document_claim_result(const struct document *document, ud_error *error) {
    FILE *file = fopen(document->claim_path, "wbe");
    return (file && fclose(file) == 0) || FAIL_ERRNO(error, errno, "cannot write %s", document->claim_path);
}

static void take_entry(struct document *document, json_t *entry, bool result_exists) {
    const struct ocr_options *options = document->setup->options;
    const char *written = json_string_value(json_object_get(entry, "written"));
    if (written && strcmp(written, options->format) == 0)
        document->finished |=
            result_exists && (!options->draw_boxes || json_is_true(json_object_get(entry, "boxes")));

    int number, width, height;
    json_t *text;
    if (json_unpack(entry, "{si si si so}", "page", &number, "width", &width, "height", &height, "text",
                    &text) == 0 &&
        json_is_string(text) && width > 0 && height > 0 &&
        json_is_null(json_array_get(document->pages, (size_t)number - 1)))
        document->unread -= json_array_set(document->pages, number - 1, entry) == 0;
}

static bool resume(struct document *document, const json_t *entries, const char *result, ud_error *error) {
    bool result_exists;
    if (!path_find(result, &result_exists, error)) return false;
    const json_t *earlier = json_array_get(entries, 0), *own = document->journal.header;
    const bool same_contents = agree(earlier, own, "contents");
    const bool is_another = earlier && !same_contents && !agree(earlier, own, "path");
    if (!same_contents || !agree(earlier, own, "settings")) document->journal.kept = 0;
    for (size_t i = 1; document->journal.kept && i < json_array_size(entries); i++)
        take_entry(document, json_array_get(entries, i), result_exists);
    const bool may_write = !result_exists || (earlier && file_exists(document->claim_path));
    return document->finished || (may_write && !is_another) ||
           FAIL(error, UD_ERR_INVALID, "%s is %s; give another --output, or --overwrite", result,
                is_another ? "taken by another file of this name" : "there already, but not from this file");
}

static bool read_journal(struct document *document, ud_error *error) {
    char *result = document_result_path(document, true);
    if (!result) return FAIL_MEMORY(error, "a path");
    json_t *entries = journal_read(&document->journal, error);
    const bool resumed = entries && resume(document, entries, result, error);
    json_decref(entries);
    free(result);
    return resumed;
}

bool document_open(struct document *document, const struct ocr_setup *setup, const char *path,
                   ud_error *error) {
    *document = (struct document){.setup = setup, .path = path, .name = basename(path), .page_count = 1};
    if (!identify(document, error) ||
        (document->is_pdf && !pdf_count_pages(setup, document->real_path, &document->page_count, error)))
        return false;
    document->journal.path =
        string_printf("%s/" JOURNAL_FOLDER "/%s.jsonl", setup->options->output, document->name);
    document->claim_path = string_printf("%s/" JOURNAL_FOLDER "/%s.%s.own", setup->options->output,
                                         document->name, result_extension(document));
    document->pages = json_array();
    while (document->unread < document->page_count &&
           json_array_append_new(document->pages, json_null()) == 0)
        document->unread++;
    if (!document->journal.path || !document->claim_path || document->unread < document->page_count)
        return FAIL_MEMORY(error, "a file");
    return setup->options->overwrite || read_journal(document, error);
}

void document_close(struct document *document) {
    free(document->real_path);
    free(document->claim_path);
    journal_free(&document->journal);
    json_decref(document->pages);
    *document = (struct document){0};
}

/* ---- Pages ---- */

bool document_render(const struct document *document, int number, struct image *image, ud_error *error) {
    if (document->is_pdf) return pdf_render(document->setup, document->real_path, number, image, error);
    FILE *stream = fopen(document->real_path, "rbe");
    if (!stream) return FAIL_ERRNO(error, errno, "cannot open it");
    struct buffer bytes = {0};
    struct image_file file;
    error->status = UD_OK;
    const bool decoded = stream_read_bytes(stream, "it", MAX_IMAGE_BYTES, &bytes, error) &&
                         image_file_open(&file, (ud_text){bytes.data, bytes.length},
                                         document->setup->settings->media.max_pixels, error) &&
                         image_file_decode(&file, image, error);
    buffer_free(&bytes);
    fclose(stream);
    return decoded;
}

bool document_keep_page(struct document *document, int number, json_t *page, ud_error *error) {
    if (json_array_set_new(document->pages, number - 1, page) != 0) return FAIL_MEMORY(error, "a page");
    document->unread--;
    return json_object_get(page, "error") || journal_append(&document->journal, page, error);
}

bool document_finish(struct document *document, ud_error *error) {
    const struct ocr_options *options = document->setup->options;
    json_t *note = json_pack("{ss sb}", "written", options->format, "boxes", options->draw_boxes);
    const bool noted =
        note ? journal_append(&document->journal, note, error) : FAIL_MEMORY(error, "the journal");
    json_decref(note);
    return noted;
}
