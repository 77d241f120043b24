/* The Jinja language as transformers sets it up for chat templates: an immutable sandbox with trim_blocks,
 * lstrip_blocks and loop controls, whose values behave and print as Python's do.
 *
 * The lexer and parser turn source into a tree that never changes, so any number of threads may render one
 * template at once. docs/chat-templates.md lists the language. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "base/error.h"

struct jinja_template;

/* What one rendering may spend. Sizes must be under 4 GiB. */
struct jinja_limits {
    size_t steps; /* one is a node of the tree, an item of a list or 16 bytes of text */
    size_t memory_bytes;
    size_t text_bytes; /* of the output, and of any one string */
};

#define JINJA_LIMITS                                                                                         \
    ((struct jinja_limits){.steps = 400000000, .memory_bytes = 1 << 30, .text_bytes = 256 << 20})

/* A syntax error is a UD_ERR_INVALID that starts with its line. */
struct jinja_template *jinja_compile(const char *source, size_t length, ud_error *error);
void jinja_free(struct jinja_template *template);

/* Appends the text, or nothing on failure. `variables` is an object, and is only read. An error in the
 * template is a UD_ERR_INVALID that starts with its line, or holds just the words given to raise_exception.
 */
bool jinja_render(const struct jinja_template *template, const json_t *variables, struct jinja_limits limits,
                  struct buffer *output, ud_error *error);

/* Narrows a text as Python's str.strip does. */
ud_text jinja_trim(ud_text text, bool start, bool end);
