#include "base/json_file.h"

#include <string.h>

#include "base/file.h"
#include "base/json_text.h"

enum { MAX_FILE_BYTES = 256 << 20, MAX_INTEGER_DIGITS = 18 };

static size_t string_length(const char *text, size_t available) {
    size_t at = 1;
    while (at < available && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
    return MIN(at + 1, available);
}

static size_t non_finite_length(const char *text) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (strncmp(text, words[i], strlen(words[i])) == 0) return strlen(words[i]);
    return 0;
}

/* Rewrites the numbers that jansson refuses. Tokenizer configs often hold a 31-digit model_max_length. */
static void tame_numbers(const struct buffer *text, struct buffer *tamed) {
    for (size_t at = 0, length; at < text->length; at += length) {
        const char *token = text->data + at;
        if ((length = non_finite_length(token))) {
            buffer_append_string(tamed, "null");
        } else if ((length = strspn(token, "+-.0123456789eE"))) {
            size_t digits = strspn(token + (*token == '-'), "0123456789");
            buffer_append(tamed, token, length);
            if (digits > MAX_INTEGER_DIGITS && digits + (*token == '-') == length)
                buffer_append_string(tamed, ".0");
        } else {
            length = *token == '"' ? string_length(token, text->length - at) : 1;
            buffer_append(tamed, token, length);
        }
    }
}

static json_t *parse_file(const char *path, const struct buffer *text, ud_error *error) {
    json_error_t problem;
    json_t *root = json_parse(text->data, text->length, JSON_ALLOW_NUL, &problem);
    if (root || json_blame_size(&problem, path, error)) return root;

    struct buffer tamed = {0};
    tame_numbers(text, &tamed);
    if (tamed.failed)
        error_set_memory(error, path);
    else if (!(root = json_parse(buffer_string(&tamed), tamed.length, JSON_ALLOW_NUL, &problem)) &&
             !json_blame_size(&problem, path, error))
        error_set(error, UD_ERR_CORRUPT,
                  "%s is not valid JSON (line %d: %s); correct it or download it again", path, problem.line,
                  problem.text);
    buffer_free(&tamed);
    return root;
}

json_t *json_file_load(const char *path, ud_error *error) {
    struct buffer text = {0};
    if (!file_read_text(path, MAX_FILE_BYTES, &text, error)) return NULL;
    json_t *root = NULL;
    if (text.length == 0) {
        error_set(error, UD_ERR_CORRUPT, "%s is empty; correct it or download it again", path);
    } else if ((root = parse_file(path, &text, error)) && !json_is_object(root)) {
        error_set(error, UD_ERR_CORRUPT, "%s must hold a JSON object; correct it or download it again", path);
        json_decref(root);
        root = NULL;
    }
    buffer_free(&text);
    return root;
}
