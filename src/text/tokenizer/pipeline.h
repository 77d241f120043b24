/* Normalizers, pre-tokenizers and the per-token part of decoders are all lists of steps. A step takes one
 * piece of text and passes on none, one or several, so a text streams through without a list of its parts. */
#pragma once

#include "text/tokenizer/pattern.h"

enum { MAX_STEPS = 32 };

/* Valid UTF-8. */
struct piece {
    ud_text text;
    size_t head; /* leading bytes that stem from the input's first character; Metaspace's "first" asks */
};

static inline struct piece piece_slice(struct piece piece, size_t start, size_t end) {
    return (struct piece){{piece.text.data + start, end - start},
                          piece.head > start ? MIN(piece.head, end) - start : 0};
}

struct flow;
struct step;
typedef bool step_function(const struct step *step, struct piece piece, struct flow *flow);

struct step {
    step_function *run; /* never given an empty piece */
    struct pattern pattern;
    struct buffer content;
    int options;        /* as the function defines them */
    size_t left, right; /* how much to strip */
};

/* {0} is an empty one. */
struct pipeline {
    struct step steps[MAX_STEPS];
    size_t count;
};

/* Appends a step, whose pattern the caller may then set. Copies the content. */
struct step *pipeline_add(struct pipeline *pipeline, step_function *run, ud_text content, int options,
                          ud_error *error);

/* Appends a step that replaces a fixed string, or the one that a Replace component describes. */
bool pipeline_add_substitution(struct pipeline *pipeline, ud_text from, ud_text to, ud_error *error);
bool pipeline_add_replace(struct pipeline *pipeline, const json_t *json, ud_error *error);

void pipeline_free(struct pipeline *pipeline);

/* One thread's use of a pipeline. Set the first four fields and zero the rest. */
struct flow {
    const struct pipeline *pipeline;
    bool (*sink)(void *context, struct piece piece); /* takes what the last step passes on */
    void *context;
    ud_error *error;

    size_t max_length;
    struct buffer scratch[MAX_STEPS];
    struct matcher matcher;
};

bool flow_run(struct flow *flow, struct piece piece);
void flow_free(struct flow *flow);

/* A sink whose context is a struct buffer. The caller checks the buffer for failure. */
bool flow_append_to_buffer(void *buffer, struct piece piece);

/* For steps: hands a piece to whatever follows `step`. */
bool flow_pass(struct flow *flow, const struct step *step, struct piece piece);

/* For steps that rewrite: an empty buffer of the step's own, and the call that passes it on. */
struct buffer *flow_scratch(struct flow *flow, const struct step *step);
bool flow_pass_scratch(struct flow *flow, const struct step *step, size_t head);

/* Puts the content before the piece. */
step_function step_prepend;
