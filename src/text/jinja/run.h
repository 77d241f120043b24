/* The state of one compilation or rendering: its memory, its budgets and its way out.
 *
 * Everything is allocated from the run's arena, so a failure has nothing to clean up on the way: jinja_fail
 * jumps straight back to jinja_protect, and no function in between has an error path. */
#pragma once

#include <setjmp.h>

#include "text/jinja/jinja.h"

/* How deep the parser, the evaluator and walks over values may recurse, all together. */
enum { JINJA_MAX_DEPTH = 1000 };

/* A copy of an arena marks a point to which it can be rewound. */
struct arena {
    struct arena_block *block; /* the newest */
    size_t used;               /* of that block */
    size_t total;              /* bytes in all blocks */
};

struct run {
    struct arena arena;
    /* The output. A string under construction sits on its end, until jinja_end_text moves it to the arena. */
    struct buffer *text;
    size_t text_start;
    struct jinja_limits limits;
    size_t steps;
    size_t escapes; /* how often an older object was made to point to newer memory */
    int depth;
    int line; /* of the template; 0 leaves it out of messages */
    ud_error *error;
    jmp_buf exit;
};

/* Runs `body` in the C locale. False if it failed. */
bool jinja_protect(struct run *run, void (*body)(struct run *run, void *argument), void *argument);

_Noreturn void jinja_fail(struct run *run, const char *format, ...) PRINTF_LIKE(2, 3);

/* The memory is not cleared. */
void *jinja_allocate(struct run *run, size_t count, size_t item_size) __attribute__((returns_nonnull));
void *jinja_duplicate(struct run *run, const void *bytes, size_t size) __attribute__((returns_nonnull));
#define JINJA_NEW(run, type, ...) ((type *)jinja_duplicate(run, &(type){__VA_ARGS__}, sizeof(type)))

/* Frees what was allocated after `mark` was copied. */
void jinja_arena_rewind(struct arena *arena, struct arena mark);

void jinja_check_text_size(struct run *run, size_t size);
void jinja_write(struct run *run, const char *bytes, size_t size);
void jinja_write_string(struct run *run, const char *string);
void jinja_write_code(struct run *run, int32_t code);
void jinja_write_repeated(struct run *run, const char *bytes, size_t size, int64_t times);
void jinja_printf(struct run *run, const char *format, ...) PRINTF_LIKE(2, 3);

static inline void jinja_charge(struct run *run, size_t steps) {
    run->steps += steps;
    if (run->steps > run->limits.steps)
        jinja_fail(run, "the template takes over %zu steps", run->limits.steps);
}

static inline void jinja_charge_bytes(struct run *run, size_t size) {
    jinja_charge(run, 1 + size / 16);
}

static inline void jinja_enter(struct run *run) {
    jinja_charge(run, 1);
    if (++run->depth > JINJA_MAX_DEPTH)
        jinja_fail(run, "the template or its data nests over %d levels deep", JINJA_MAX_DEPTH);
}

static inline void jinja_leave(struct run *run) {
    run->depth--;
}
