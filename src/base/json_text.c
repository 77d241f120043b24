/* jansson lets a program see its allocations, but only for the whole process. The hooks here pass each call
 * on unchanged, unless the calling thread is inside json_parse_pieces: then the first failure leaves the
 * parser at once, and what it held is freed. */
#include "base/json_text.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"

struct parse {
    jmp_buf way_out;
    void **events; /* a block's address when it is allocated, and again when it is freed */
    size_t count, capacity, allocations;
};

static _Thread_local struct parse *current;
static json_malloc_t next_allocate;
static json_free_t next_release;

static void *allocate(size_t size) {
    struct parse *parse = current;
    if (!parse) return next_allocate(size);
    void *block =
        ARRAY_RESERVE(parse->events, parse->capacity, 2 * ++parse->allocations) ? next_allocate(size) : NULL;
    if (!block) longjmp(parse->way_out, 1);
    return parse->events[parse->count++] = block;
}

static void release(void *block) {
    struct parse *parse = current;
    if (parse) parse->events[parse->count++] = block;
    next_release(block);
}

__attribute__((constructor)) static void add_hooks(void) {
    json_get_alloc_funcs(&next_allocate, &next_release);
    json_set_alloc_funcs(allocate, release);
}

/* The library may be unloaded before jansson is. */
__attribute__((destructor)) static void remove_hooks(void) {
    json_malloc_t installed;
    json_get_alloc_funcs(&installed, NULL);
    if (installed == allocate) json_set_alloc_funcs(next_allocate, next_release);
}

static int compare_addresses(const void *left, const void *right) {
    const uintptr_t a = (uintptr_t) * (void *const *)left, b = (uintptr_t) * (void *const *)right;
    return (a > b) - (a < b);
}

static void release_held(struct parse *parse) {
    if (parse->count) qsort(parse->events, parse->count, sizeof *parse->events, compare_addresses);
    for (size_t i = 0; i < parse->count; i++) {
        if (i + 1 < parse->count && parse->events[i] == parse->events[i + 1])
            i++;
        else
            next_release(parse->events[i]);
    }
}

/* A code of our own, after jansson's. */
enum { TOO_MANY_VALUES = 100 };

static json_t *give_up(json_error_t *problem, int code, const char *text) {
    if (!problem) return NULL;
    *problem = (json_error_t){0};
    snprintf(problem->text, sizeof problem->text, "%s", text);
    problem->text[JSON_ERROR_TEXT_LENGTH - 1] = (char)code; /* for json_error_code */
    return NULL;
}

struct pieces {
    json_reader *read;
    void *context;
    size_t at, length;
};

/* 0 at the end, and SIZE_MAX after a failure. */
static size_t next_piece(void *out, size_t capacity, void *context) {
    struct pieces *pieces = context;
    const size_t count = MIN(capacity, pieces->length - pieces->at);
    if (count && !pieces->read(pieces->context, pieces->at, count, out)) return SIZE_MAX;
    pieces->at += count;
    return count;
}

/* Stops once there are too many. SIZE_MAX if the text cannot be read. */
static size_t count_values(struct pieces pieces) {
    char piece[8192];
    size_t values = 0;
    bool in_string = false, escaped = false;
    for (size_t count; values <= MAX_JSON_VALUES && (count = next_piece(piece, sizeof piece, &pieces));) {
        if (count == SIZE_MAX) return SIZE_MAX;
        for (const char *byte = piece; byte < piece + count; byte++) {
            values += !in_string && (*byte == ',' || *byte == '[' || *byte == '{');
            in_string ^= *byte == '"' && !escaped;
            escaped = *byte == '\\' && !escaped;
        }
    }
    return values;
}

static json_t *run_parser(struct parse *parse, struct pieces *pieces, size_t flags, json_error_t *problem) {
    if (setjmp(parse->way_out) == 0) return json_load_callback(next_piece, pieces, flags, problem);
    release_held(parse);
    return give_up(problem, json_error_out_of_memory, "out of memory");
}

json_t *json_parse_pieces(json_reader *read, void *context, size_t length, size_t flags,
                          json_error_t *problem) {
    struct pieces pieces = {.read = read, .context = context, .length = length};
    const size_t values = length > MAX_JSON_VALUES ? count_values(pieces) : 0;
    if (values == SIZE_MAX) return give_up(problem, json_error_unknown, "it cannot be read");
    if (values > MAX_JSON_VALUES) return give_up(problem, TOO_MANY_VALUES, "it has too many values");
    struct parse parse = {0};
    current = &parse;
    json_t *root = run_parser(&parse, &pieces, flags, problem);
    current = NULL;
    free(parse.events);
    return root;
}

bool json_blame_size(const json_error_t *problem, const char *what, ud_error *error) {
    if (json_lacked_memory(problem))
        error_set_memory(error, what);
    else if ((int)json_error_code(problem) == TOO_MANY_VALUES)
        error_set(error, UD_ERR_UNSUPPORTED,
                  "%s has more than %d JSON values, which is the most that Updraft reads", what,
                  MAX_JSON_VALUES);
    else
        return false;
    return true;
}

static bool read_text(void *text, size_t offset, size_t count, char *out) {
    memcpy(out, *(const char **)text + offset, count);
    return true;
}

json_t *json_parse(const char *text, size_t length, size_t flags, json_error_t *problem) {
    return json_parse_pieces(read_text, &text, length, flags, problem);
}

json_t *json_parse_string(const char *text, size_t flags, json_error_t *problem) {
    return json_parse(text, text ? strlen(text) : 0, flags, problem);
}

static int append(const char *bytes, size_t length, void *buffer) {
    buffer_append(buffer, bytes, length);
    return 0;
}

char *json_print(const json_t *value, size_t flags) {
    struct buffer text = {0};
    if (json_dump_callback(value, append, &text, flags) != 0) text.failed = true;
    return buffer_release(&text);
}
