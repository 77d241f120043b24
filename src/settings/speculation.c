#include "settings/speculation.h"

#include <string.h>

enum { USUAL_STEPS = 3, USUAL_NGRAM_NODES = 12 };

static enum draft_algorithm algorithm_named(const char *name) {
    static const char *const names[] = {[DRAFT_EAGLE] = "EAGLE",
                                        [DRAFT_EAGLE3] = "EAGLE3",
                                        [DRAFT_STANDALONE] = "STANDALONE",
                                        [DRAFT_NGRAM] = "NGRAM"};
    for (size_t i = DRAFT_EAGLE; name && i < COUNT_OF(names); i++)
        if (strcmp(name, names[i]) == 0) return i;
    return DRAFT_NONE;
}

static int most_nodes(int steps, int top_k) {
    return 1 + top_k + (steps - 1) * top_k * top_k;
}

struct draft_shape speculation_shape(const struct settings *settings) {
    const struct speculation_settings *given = &settings->speculation;
    struct draft_shape shape = {algorithm_named(given->algorithm), (int)given->steps, (int)given->top_k,
                                (int)given->nodes};
    if (shape.algorithm == DRAFT_NONE) return (struct draft_shape){.nodes = 1};
    if (shape.algorithm == DRAFT_NGRAM) {
        const int nodes = shape.nodes ? shape.nodes : USUAL_NGRAM_NODES;
        return (struct draft_shape){DRAFT_NGRAM, nodes - 1, 0, nodes};
    }
    shape.top_k = MAX(shape.top_k, 1);
    if (!shape.steps) shape.steps = shape.top_k == 1 && shape.nodes ? shape.nodes - 1 : USUAL_STEPS;
    if (shape.top_k == 1 || !shape.nodes) shape.nodes = MIN(1 + shape.steps * shape.top_k, MAX_DRAFT_NODES);
    return shape;
}

bool speculation_check(const struct settings *settings, ud_error *error) {
    const struct speculation_settings *given = &settings->speculation;
    const struct draft_shape shape = speculation_shape(settings);
    if (draft_has_model(shape) && !given->model_path)
        return FAIL(error, UD_ERR_INVALID, "--speculative-algorithm %s needs --speculative-draft-model-path",
                    given->algorithm);
    if (!draft_has_model(shape) && given->model_path)
        return FAIL(
            error, UD_ERR_INVALID,
            "--speculative-draft-model-path needs --speculative-algorithm EAGLE, EAGLE3 or STANDALONE");
    if (draft_has_model(shape) && shape.nodes > most_nodes(shape.steps, shape.top_k))
        return FAIL(error, UD_ERR_INVALID,
                    "--speculative-num-draft-tokens is %d, but %d steps at --speculative-eagle-topk %d make "
                    "%d at most, the root included",
                    shape.nodes, shape.steps, shape.top_k, most_nodes(shape.steps, shape.top_k));
    if (given->ngram_min_match > given->ngram_max_match)
        return FAIL(error, UD_ERR_INVALID,
                    "--speculative-ngram-min-match-window-size is %d, above the longest match of %d",
                    (int)given->ngram_min_match, (int)given->ngram_max_match);
    if (given->ngram_min_breadth > given->ngram_max_breadth)
        return FAIL(error, UD_ERR_INVALID,
                    "--speculative-ngram-min-bfs-breadth is %d, above --speculative-ngram-max-bfs-breadth %d",
                    (int)given->ngram_min_breadth, (int)given->ngram_max_breadth);
    return true;
}
