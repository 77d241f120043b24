/* A preloaded library that makes one chosen call of a program fail. injection.py steers it. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define HIDDEN __attribute__((visibility("hidden")))

enum kind { ALLOCATION, READ, WRITE };
enum mode { IDLE, RECORD, FAIL_ONCE, FAIL_ONWARD, KILL };
enum { MAX_FRAMES = 40, MAX_SITES = 1 << 15, MAX_MODULES = 16, MODULE_SHIFT = 48, PROGRAM = 1 };

/* A call, with the stack that led to it. */
struct site {
    uint64_t digest;
    uint64_t glance; /* of the caller and the stack's depth, which can be compared without unwinding */
    uint64_t kind, calls;
    char function[16];
    uint64_t frames[MAX_FRAMES]; /* each a module's number and an offset in it; 0 after the last */
};

/* A file that both sides map. injection.py declares the same fields. */
struct control {
    _Atomic uint64_t mode;
    uint64_t target; /* a site's index */
    _Atomic uint64_t calls_to_pass, failures;
    _Atomic int64_t blocks, mapped_bytes, threads; /* held now */
    int64_t descriptors;                           /* left open by main */
    uint64_t site_count;
    struct site sites[MAX_SITES];
};

HIDDEN extern struct control *control; /* NULL outside a run of main */

/* The program is module 1. The libraries whose allocations count follow in the order of FAULTS_LIBRARIES. */
HIDDEN void modules_find(void);
HIDDEN uint64_t module_of(const void *address); /* or 0 */

HIDDEN void stack_begins_at(const void *address);

/* Sets errno if it says so. */
HIDDEN bool must_fail(enum kind kind, const char *function, const void *caller);

HIDDEN void blocks_add(const void *block);
HIDDEN void blocks_remove(const void *block);
