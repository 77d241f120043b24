/* jansson lets a program see its allocations, but only for the whole process. The hooks here pass each call
 * on unchanged, unless the calling thread is inside json_parse_stream: then the first failure leaves the
 * parser at once, and what it held is freed. */
#include "base/json_text.h"

#include <setjmp.h>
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

static json_t *run_parser(struct parse *parse, json_load_callback_t feed, void *context, size_t flags,
                          json_error_t *problem) {
    if (setjmp(parse->way_out) == 0) return json_load_callback(feed, context, flags, problem);
    release_held(parse);
    if (problem) {
        *problem = (json_error_t){.text = "out of memory"};
        problem->text[JSON_ERROR_TEXT_LENGTH - 1] = json_error_out_of_memory; /* for json_error_code */
    }
    return NULL;
}

json_t *json_parse_stream(json_load_callback_t feed, void *context, size_t flags, json_error_t *problem) {
    struct parse parse = {0};
    current = &parse;
    json_t *root = run_parser(&parse, feed, context, flags, problem);
    current = NULL;
    free(parse.events);
    return root;
}

struct unread {
    const char *text;
    size_t length;
};

static size_t feed_text(void *out, size_t capacity, void *context) {
    struct unread *unread = context;
    const size_t count = MIN(capacity, unread->length);
    if (count == 0) return 0;
    memcpy(out, unread->text, count);
    *unread = (struct unread){unread->text + count, unread->length - count};
    return count;
}

json_t *json_parse(const char *text, size_t length, size_t flags, json_error_t *problem) {
    return json_parse_stream(feed_text, &(struct unread){text, length}, flags, problem);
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
