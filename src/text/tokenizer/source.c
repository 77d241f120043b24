/* Reads the vocabulary and the merges of a tokenizer.json in place, and leaves the small rest to jansson,
 * which would need a second and hundreds of megabytes for the largest files, and refuses a NUL in a key. */
#include "text/tokenizer/source.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/json_text.h"
#include "base/utf8.h"

struct reader {
    char *start, *at, *end; /* a NUL lies at the end */
    struct tokenizer_source *source;
    size_t token_capacity, merge_capacity;
    ud_error *error;
};

static bool expected(const struct reader *reader, const char *what) {
    return FAIL(reader->error, UD_ERR_CORRUPT, "expected %s at byte %td", what, reader->at - reader->start);
}

static char peek(struct reader *reader) {
    while (*reader->at == ' ' || *reader->at == '\n' || *reader->at == '\t' || *reader->at == '\r')
        reader->at++;
    return *reader->at;
}

static bool accept(struct reader *reader, char byte) {
    if (peek(reader) != byte) return false;
    reader->at++;
    return true;
}

static bool expect(struct reader *reader, char byte) {
    return accept(reader, byte) || expected(reader, (char[]){'\'', byte, '\'', '\0'});
}

/* The value of \uXXXX, or -1. */
static int32_t read_code_unit(struct reader *reader) {
    if (reader->at[0] != '\\' || reader->at[1] != 'u') return -1;
    char digits[5] = {0};
    for (int i = 0; i < 4; i++) {
        digits[i] = reader->at[2 + i];
        if (!isxdigit((uint8_t)digits[i])) return -1;
    }
    reader->at += 6;
    return (int32_t)strtol(digits, NULL, 16);
}

/* The character that an escape stands for, or -1. */
static int32_t read_escape(struct reader *reader) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = memchr(letters, reader->at[1], sizeof letters - 1);
    if (letter) {
        reader->at += 2;
        return meanings[letter - letters];
    }
    int32_t high = read_code_unit(reader);
    if (high < 0xD800 || high > 0xDFFF) return high;
    int32_t low = read_code_unit(reader);
    if (high > 0xDBFF || low < 0xDC00 || low > 0xDFFF) return -1;
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
}

static bool read_string(struct reader *reader, ud_text *text) {
    if (!accept(reader, '"')) return expected(reader, "a string");
    char *start = reader->at, *out = start;
    while (*reader->at != '"') {
        if ((uint8_t)*reader->at < ' ') return expected(reader, "the end of a string");
        if (*reader->at != '\\') {
            *out++ = *reader->at++;
            continue;
        }
        int32_t code = read_escape(reader);
        if (code < 0) return expected(reader, "a valid escape");
        out += utf8_encode(code, out);
    }
    reader->at++;
    *text = (ud_text){start, (size_t)(out - start)};
    return utf8_is_valid(text->data, text->length) || expected(reader, "a string in UTF-8 to end");
}

static bool read_token(struct reader *reader) {
    struct source_token token;
    if (!read_string(reader, &token.text) || !expect(reader, ':')) return false;
    long id = isdigit((uint8_t)peek(reader)) ? strtol(reader->at, &reader->at, 10) : -1;
    if (id < 0 || id >= MAX_TOKEN_IDS)
        return FAIL(reader->error, UD_ERR_CORRUPT, "the id of \"%.*s\" must be an integer from 0 to %d",
                    (int)MIN(token.text.length, 100), token.text.data, MAX_TOKEN_IDS - 1);
    token.id = (int32_t)id;

    struct tokenizer_source *source = reader->source;
    if (!ARRAY_RESERVE(source->tokens, reader->token_capacity, source->token_count + 1))
        return FAIL_MEMORY(reader->error, "the vocabulary");
    source->tokens[source->token_count++] = token;
    return true;
}

/* Either ["left", "right"] or "left right". */
static bool read_merge(struct reader *reader) {
    struct source_merge merge;
    if (accept(reader, '[')) {
        if (!read_string(reader, &merge.left) || !expect(reader, ',') || !read_string(reader, &merge.right) ||
            !expect(reader, ']'))
            return false;
    } else {
        ud_text line;
        if (!read_string(reader, &line)) return false;
        if (line.length >= 8 && memcmp(line.data, "#version", 8) == 0) return true;
        const char *space = memchr(line.data, ' ', line.length);
        if (!space) return expected(reader, "two tokens with a space between them");
        merge.left = (ud_text){line.data, (size_t)(space - line.data)};
        merge.right = (ud_text){space + 1, line.length - merge.left.length - 1};
    }

    struct tokenizer_source *source = reader->source;
    if (!ARRAY_RESERVE(source->merges, reader->merge_capacity, source->merge_count + 1))
        return FAIL_MEMORY(reader->error, "the merges");
    source->merges[source->merge_count++] = merge;
    return true;
}

static const struct long_list {
    const char *key;
    char open, close;
    bool (*read_item)(struct reader *reader);
} long_lists[] = {{"\"vocab\"", '{', '}', read_token}, {"\"merges\"", '[', ']', read_merge}};

/* Stops before the closing bracket. */
static bool read_items(struct reader *reader, const struct long_list *list) {
    if (peek(reader) == list->close) return true;
    do {
        if (!list->read_item(reader)) return false;
    } while (accept(reader, ','));
    return peek(reader) == list->close || expect(reader, ',');
}

static bool key_is(const char *key, const char *quoted) {
    return strncmp(key, quoted, strlen(quoted)) == 0;
}

static const struct long_list *find_long_list(const char *key, char open) {
    for (size_t i = 0; i < COUNT_OF(long_lists); i++)
        if (open == long_lists[i].open && key_is(key, long_lists[i].key)) return &long_lists[i];
    return NULL;
}

static void skip_string(struct reader *reader) {
    while (reader->at < reader->end && *reader->at != '"') reader->at += *reader->at == '\\' ? 2 : 1;
    reader->at = reader->at < reader->end ? reader->at + 1 : reader->end;
}

/* Copies the document to `rest`, with the long lists read and left empty. */
static bool separate(struct reader *reader, struct buffer *rest) {
    const char *copied = reader->at, *key = ""; /* the last string: before a bracket, its key */
    bool in_model = false;
    for (long depth = 0; reader->at < reader->end;) {
        char byte = *reader->at++;
        if (byte == '"') {
            key = reader->at - 1;
            skip_string(reader);
        } else if (byte == '}' || byte == ']') {
            depth--;
        } else if (byte == '{' || byte == '[') {
            if (++depth == 2) in_model = key_is(key, "\"model\"");
            const struct long_list *list = in_model && depth == 3 ? find_long_list(key, byte) : NULL;
            if (!list) continue;
            buffer_append(rest, copied, (size_t)(reader->at - copied));
            if (!read_items(reader, list)) return FAIL_IN(reader->error, "model: %s", list->key);
            copied = reader->at;
        }
    }
    buffer_append(rest, copied, (size_t)(reader->end - copied));
    return !rest->failed || FAIL_MEMORY(reader->error, "the tokenizer");
}

bool tokenizer_source_parse(struct tokenizer_source *source, struct buffer *json, ud_error *error) {
    if (json->length == 0) return FAIL(error, UD_ERR_CORRUPT, "the file is empty");
    struct reader reader = {.start = json->data,
                            .at = json->data,
                            .end = json->data + json->length,
                            .source = source,
                            .error = error};
    struct buffer rest = {0};
    if (separate(&reader, &rest)) {
        json_error_t problem;
        source->description = json_parse(rest.data, rest.length, JSON_ALLOW_NUL, &problem);
        if (!source->description && !json_blame_size(&problem, "the tokenizer", error))
            error_set(error, UD_ERR_CORRUPT, "not valid JSON (%s)", problem.text);
    }
    buffer_free(&rest);
    return source->description != NULL;
}

void tokenizer_source_free(struct tokenizer_source *source) {
    json_decref(source->description);
    free(source->tokens);
    free(source->merges);
    *source = (struct tokenizer_source){0};
}
