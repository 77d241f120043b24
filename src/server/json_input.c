#include "server/json_input.h"

#include <string.h>

#include "base/buffer.h"
#include "base/json_text.h"
#include "server/bounds.h"

/* Where a walk over the text's brackets, commas and keys has got to. The text need not be valid. */
struct outline {
    struct level {
        bool is_object;
        ud_text key; /* empty until the member's key has been passed */
        size_t index;
    } levels[MAX_JSON_DEPTH];
    size_t depth, values;
    bool too_deep;
};

/* The position of the quote that closes the string opened at `at`, or the end of the text. */
static size_t skip_string(const char *text, size_t length, size_t at) {
    for (at++; at < length && text[at] != '"'; at++) at += text[at] == '\\';
    return MIN(at, length);
}

static void walk(struct outline *outline, const char *text, size_t length) {
    *outline = (struct outline){0};
    for (size_t at = 0; at < length && !outline->too_deep; at++) {
        struct level *level = outline->depth ? &outline->levels[outline->depth - 1] : NULL;
        char byte = text[at];
        if (byte == '"') {
            size_t start = at + 1;
            at = skip_string(text, length, at);
            if (level && !level->key.data && at < length) level->key = (ud_text){text + start, at - start};
        } else if (byte == '{' || byte == '[') {
            outline->values++;
            outline->too_deep = outline->depth == MAX_JSON_DEPTH;
            if (!outline->too_deep)
                outline->levels[outline->depth++] = (struct level){.is_object = byte == '{'};
        } else if (level && (byte == '}' || byte == ']')) {
            outline->depth--;
        } else if (level && byte == ',') {
            outline->values++;
            level->index++;
            level->key = (ud_text){0};
        }
    }
}

/* Such as messages[2].content. Deep paths are cut short. */
static void write_path(const struct outline *outline, struct buffer *path) {
    for (size_t i = 0; i < MIN(outline->depth, (size_t)6); i++) {
        const struct level *level = &outline->levels[i];
        if (!level->is_object)
            buffer_printf(path, "[%zu]", level->index);
        else if (level->key.data)
            buffer_printf(path, "%s%.*s", i ? "." : "", (int)MIN(level->key.length, (size_t)64),
                          level->key.data);
    }
}

static void explain(const json_error_t *problem, const char *what, const char *path, ud_error *error) {
    const char *field = *path ? path : what;
    if (json_lacked_memory(problem))
        error_set_memory(error, what);
    else if (json_error_code(problem) == json_error_numeric_overflow)
        error_set(error, UD_ERR_INVALID,
                  "%s is out of range: an integer must lie from -2^63 to 2^63 - 1, and "
                  "any other number must fit a double",
                  field);
    else if (strncmp(problem->text, "invalid Unicode '", strlen("invalid Unicode '")) == 0)
        error_set(error, UD_ERR_INVALID, "%s holds a lone surrogate, which is half of a character (%s)",
                  field, problem->text);
    else
        error_set(error, UD_ERR_INVALID, "%s is not valid JSON at byte %d%s%s: %s", what, problem->position,
                  *path ? ", in " : "", path, problem->text);
}

json_t *json_input_parse(const char *text, size_t length, const char *what, size_t *values_left,
                         ud_error *error) {
    /* Windows tools start a file with a byte-order mark, and curl sends it on. */
    if (length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0) text += 3, length -= 3;

    struct outline outline;
    struct buffer path = {0};
    json_error_t problem;
    json_t *root = NULL;
    walk(&outline, text, length);
    if (outline.too_deep) {
        write_path(&outline, &path);
        error_set(error, UD_ERR_INVALID, "%s nests more than %d deep, in %s", what, MAX_JSON_DEPTH,
                  buffer_string(&path));
    } else if (outline.values > *values_left) {
        error_set(error, UD_ERR_INVALID, "%s takes the request over %d JSON values; split the request", what,
                  MAX_JSON_VALUES);
    } else if (!(root = json_parse(text, length, JSON_ALLOW_NUL | JSON_DECODE_ANY, &problem))) {
        /* The position is just past the token at fault, which may itself be a bracket. */
        walk(&outline, text, MIN((size_t)MAX(problem.position - 1, 0), length));
        write_path(&outline, &path);
        explain(&problem, what, buffer_string(&path), error);
    } else if (!json_is_object(root)) {
        error_set(error, UD_ERR_INVALID, "%s must be a JSON object", what);
        json_decref(root);
        root = NULL;
    } else {
        *values_left -= outline.values;
    }
    buffer_free(&path);
    return root;
}
