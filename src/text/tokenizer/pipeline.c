#include "text/tokenizer/pipeline.h"

#include "text/tokenizer/component.h"

/* A chain of replacements could otherwise grow a text exponentially. NFKD alone can grow it 11 times. */
enum { MAX_GROWTH = 64, GROWTH_SLACK = 4096 };

struct step *pipeline_add(struct pipeline *pipeline, step_function *run, ud_text content, int options,
                          ud_error *error) {
    if (pipeline->count == MAX_STEPS) {
        error_set(error, UD_ERR_UNSUPPORTED, "the sequence is longer than the limit of %d steps", MAX_STEPS);
        return NULL;
    }
    struct step *step = &pipeline->steps[pipeline->count++];
    *step = (struct step){.run = run, .options = options};
    buffer_append(&step->content, content.data, content.length);
    if (!step->content.failed) return step;
    error_set(error, UD_ERR_MEMORY, "out of memory for the tokenizer");
    return NULL;
}

void pipeline_free(struct pipeline *pipeline) {
    for (size_t i = 0; i < pipeline->count; i++) {
        pattern_free(&pipeline->steps[i].pattern);
        buffer_free(&pipeline->steps[i].content);
    }
}

static bool enter(struct flow *flow, const struct step *step, struct piece piece) {
    if (piece.text.length == 0) return true;
    bool is_end = step == flow->pipeline->steps + flow->pipeline->count;
    return is_end ? flow->sink(flow->context, piece) : step->run(step, piece, flow);
}

bool flow_run(struct flow *flow, struct piece piece) {
    flow->max_length = MAX_GROWTH * piece.text.length + GROWTH_SLACK;
    return enter(flow, flow->pipeline->steps, piece);
}

void flow_free(struct flow *flow) {
    for (size_t i = 0; i < flow->pipeline->count; i++) buffer_free(&flow->scratch[i]);
    matcher_free(&flow->matcher);
}

bool flow_append_to_buffer(void *buffer, struct piece piece) {
    buffer_append(buffer, piece.text.data, piece.text.length);
    return true;
}

bool flow_pass(struct flow *flow, const struct step *step, struct piece piece) {
    return enter(flow, step + 1, piece);
}

struct buffer *flow_scratch(struct flow *flow, const struct step *step) {
    struct buffer *scratch = &flow->scratch[step - flow->pipeline->steps];
    buffer_truncate(scratch, 0);
    return scratch;
}

bool flow_pass_scratch(struct flow *flow, const struct step *step, size_t head) {
    const struct buffer *scratch = &flow->scratch[step - flow->pipeline->steps];
    if (scratch->failed) return FAIL_MEMORY(flow->error, "tokenizing");
    if (scratch->length > flow->max_length)
        return FAIL(flow->error, UD_ERR_INVALID, "the tokenizer makes a text more than %d times as long",
                    MAX_GROWTH);
    return flow_pass(flow, step,
                     (struct piece){{scratch->data, scratch->length}, MIN(head, scratch->length)});
}

bool step_prepend(const struct step *step, struct piece piece, struct flow *flow) {
    struct buffer *out = flow_scratch(flow, step);
    buffer_append(out, step->content.data, step->content.length);
    buffer_append(out, piece.text.data, piece.text.length);
    return flow_pass_scratch(flow, step, piece.head ? step->content.length + piece.head : 0);
}

static bool step_replace(const struct step *step, struct piece piece, struct flow *flow) {
    struct buffer *out = flow_scratch(flow, step);
    struct search search = search_begin(&step->pattern, piece.text);
    size_t copied = 0, head = 0;
    while (out->length <= flow->max_length) {
        enum search_result result = search_next(&search, &flow->matcher, flow->error);
        if (result == SEARCH_FAILED) return false;
        struct piece kept =
            piece_slice(piece, copied, result == SEARCH_FOUND ? search.start : piece.text.length);
        buffer_append(out, kept.text.data, kept.text.length);
        head += kept.head;
        if (result == SEARCH_DONE) break;
        /* A replacement stems from the last character that it replaces. */
        buffer_append(out, step->content.data, step->content.length);
        if (piece.head > 0 && search.end <= piece.head) head += step->content.length;
        copied = search.end;
    }
    return flow_pass_scratch(flow, step, head);
}

bool pipeline_add_substitution(struct pipeline *pipeline, ud_text from, ud_text to, ud_error *error) {
    struct step *step = pipeline_add(pipeline, step_replace, to, 0, error);
    return step && pattern_set_literal(&step->pattern, from, error);
}

bool pipeline_add_replace(struct pipeline *pipeline, const json_t *json, ud_error *error) {
    ud_text content;
    if (!field_text(json, "content", &content, error)) return false;
    struct step *step = pipeline_add(pipeline, step_replace, content, 0, error);
    return step && pattern_read(&step->pattern, json, error);
}
