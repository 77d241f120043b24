/* Runs a program on a file that may be hostile: without a shell, and with bounds on its time and memory. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

struct child {
    const char *const *arguments; /* the first is looked for in PATH; NULL ends them */
    double seconds;
    size_t max_output;

    struct buffer output; /* the caller frees it either way */
    char complaint[200];  /* the first line of its stderr */
};

/* A program that is missing gives UD_ERR_NOT_FOUND. One that writes more than `max_output` is ended, which is
 * no failure. */
bool child_run(struct child *child, ud_error *error);
