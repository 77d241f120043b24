#include "text/jinja/run.h"

#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

enum { BLOCK_BYTES = 64 << 10, ALIGNMENT = 8 };

struct arena_block {
    struct arena_block *older;
    size_t capacity;
    char bytes[];
};

static bool try_body(struct run *run, void (*body)(struct run *run, void *argument), void *argument) {
    if (setjmp(run->exit)) return false;
    body(run, argument);
    return true;
}

bool jinja_protect(struct run *run, void (*body)(struct run *run, void *argument), void *argument) {
    /* A host program's locale must not reach decimal points or the names of months. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return FAIL_MEMORY(run->error, "a template");
    locale_t previous = uselocale(plain);
    bool ok = try_body(run, body, argument);
    uselocale(previous);
    freelocale(plain);
    return ok;
}

void jinja_fail(struct run *run, const char *format, ...) {
    char message[sizeof run->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_set(run->error, UD_ERR_INVALID, "%s", message);
    if (run->line) error_prefix(run->error, "line %d", run->line);
    longjmp(run->exit, 1);
}

static _Noreturn void fail_memory(struct run *run) {
    error_set(run->error, UD_ERR_MEMORY, "out of memory for a template");
    longjmp(run->exit, 1);
}

static _Noreturn void fail_memory_limit(struct run *run) {
    jinja_fail(run, "the template takes over %zu bytes of memory", run->limits.memory_bytes);
}

void *jinja_allocate(struct run *run, size_t count, size_t item_size) {
    struct arena *arena = &run->arena;
    size_t size;
    if (__builtin_mul_overflow(count, item_size, &size) || size > run->limits.memory_bytes)
        fail_memory_limit(run);
    size = ROUND_UP(size, ALIGNMENT);
    if (!arena->block || size > arena->block->capacity - arena->used) {
        size_t capacity = MAX(size, (size_t)BLOCK_BYTES);
        if (arena->total + capacity > run->limits.memory_bytes) fail_memory_limit(run);
        struct arena_block *block = malloc(sizeof *block + capacity);
        if (!block) fail_memory(run);
        block->older = arena->block;
        block->capacity = capacity;
        *arena = (struct arena){.block = block, .total = arena->total + capacity};
    }
    arena->used += size;
    return arena->block->bytes + arena->used - size;
}

void *jinja_duplicate(struct run *run, const void *bytes, size_t size) {
    return memcpy(jinja_allocate(run, size, 1), bytes, size);
}

void jinja_arena_rewind(struct arena *arena, struct arena mark) {
    while (arena->block != mark.block) {
        struct arena_block *older = arena->block->older;
        free(arena->block);
        arena->block = older;
    }
    *arena = mark;
}

void jinja_check_text_size(struct run *run, size_t size) {
    if (size > run->limits.text_bytes)
        jinja_fail(run, "the template makes a text of over %zu bytes", run->limits.text_bytes);
}

void jinja_write(struct run *run, const char *bytes, size_t size) {
    jinja_charge_bytes(run, size);
    jinja_check_text_size(run, run->text->length - run->text_start + size);
    buffer_append(run->text, bytes, size);
    if (run->text->failed) fail_memory(run);
}

void jinja_write_string(struct run *run, const char *string) {
    jinja_write(run, string, strlen(string));
}

void jinja_write_code(struct run *run, int32_t code) {
    if (code < 0 || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF))
        jinja_fail(run, "U+%04X is not a character", (unsigned)code);
    char bytes[4];
    jinja_write(run, bytes, utf8_encode(code, bytes));
}

void jinja_write_repeated(struct run *run, const char *bytes, size_t size, int64_t times) {
    if (size == 0 || times <= 0) return;
    jinja_check_text_size(run, size * MIN((size_t)times, run->limits.text_bytes + 1));
    while (times--) jinja_write(run, bytes, size);
}

void jinja_printf(struct run *run, const char *format, ...) {
    char text[512]; /* the widest double, and a hundred decimals */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    jinja_write_string(run, text);
}
