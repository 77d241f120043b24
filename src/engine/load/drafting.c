#include "engine/load/drafting.h"

/* A device's efficient step is a few dozen times the rows that one pass over the weights pays for. */
enum { STEP_ROWS_PER_FREE_ROW = 32 };

double drafting_free_rows(const ud_engine *engine) {
    return (double)engine->device->step_rows / STEP_ROWS_PER_FREE_ROW;
}

static double bytes_per_token(const struct model *model) {
    enum { USUAL_SPARSITY = 8 };
    return model_facts(model)->dense_bytes + model_facts(model)->expert_bytes / USUAL_SPARSITY;
}

static void log_shape(const ud_engine *engine, struct draft_shape shape) {
    const struct speculation_settings *given = &engine->settings.speculation;
    if (given->nodes && given->nodes != shape.nodes)
        log_line(&engine->logger, LOG_WARNING,
                 "--speculative-num-draft-tokens is %d, but a chain of %d steps has %d, which is used",
                 (int)given->nodes, shape.steps, shape.nodes);
    log_line(&engine->logger, LOG_INFO, "%s drafts %s %d tokens a round, %d deep", given->algorithm,
             given->fixed_tree ? "trees of" : "up to", shape.nodes - 1, draft_depth(shape));
}

bool drafting_start(const ud_engine *engine, struct replica *replica, ud_error *error) {
    const struct speculation_settings *given = &engine->settings.speculation;
    const struct draft_shape shape = speculation_shape(&engine->settings);
    const int parts = ranks_along(engine, AXIS_ATTENTION_DATA);
    const struct step_bounds bounds = step_bounds_times(engine->sizes.bounds, parts);
    if (shape.algorithm == DRAFT_NONE) return true;
    const struct speculator_options options = {
        .drafter = {.model = replica->models[DRAFT],
                    .shape = shape,
                    .bounds = {bounds.sequences, bounds.rows, bounds.page_size, draft_depth(shape)},
                    .pages = bounds.pages,
                    .parts = parts,
                    .vocab_size = engine->config.vocab_size,
                    .pool = replica->pool},
        .ngrams = {given->ngram_capacity, (int)given->ngram_min_match, (int)given->ngram_max_match,
                   (int)given->ngram_min_breadth, (int)given->ngram_max_breadth,
                   strcmp(given->ngram_match_type, "PROB") == 0},
        .fixed_tree = given->fixed_tree,
        .free_rows = drafting_free_rows(engine),
        .draft_cost = engine->draft ? bytes_per_token(engine->draft) / bytes_per_token(engine->model) : 0,
    };
    if (replica == engine->replicas) log_shape(engine, shape);
    return (replica->speculator = speculator_new(&options, error)) != NULL;
}
