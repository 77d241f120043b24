#include "speculate/model_drafter.h"

#include <math.h>

#include "sample/softmax.h"

/* The likeliest tokens after one output of a pass. */
struct guesses {
    struct round *round;
    int count;
    int32_t tokens[MAX_DRAFT_TOP_K];
    float confidences[MAX_DRAFT_TOP_K];
};

struct model_drafter {
    struct drafter_options options;
    bool follows_features;
    int logit_count;
    struct input_builder builder;
    int depth; /* of the nodes that the last pass made */

    /* Per page: the leading slots that hold a small model's KV. Whoever reuses a page first has the target
     * write or copy into it, which lowers this, so the pool need not tell. */
    int32_t *covered;

    struct guesses *guesses; /* per output */
    float *logits, *weights; /* a slice of rows; a row for each thread */
    int first_output;        /* of the slice */
};

struct model_drafter *drafter_new(const struct drafter_options *options, struct arena *arena,
                                  ud_error *error) {
    struct model_drafter *drafter = arena_alloc(arena, 1, sizeof *drafter, "the drafter", error);
    if (!drafter) return NULL;
    *drafter = (struct model_drafter){.options = *options,
                                      .follows_features = options->shape.algorithm != DRAFT_STANDALONE,
                                      .logit_count = options->model->facts->logit_count};
    const size_t row_bytes = drafter->logit_count * sizeof(float),
                 outputs = (size_t)options->bounds.sequences * options->shape.top_k;
    const bool made =
        input_reserve(&drafter->builder, options->bounds, arena, error) &&
        (drafter->covered =
             arena_alloc(arena, options->pages, sizeof *drafter->covered, "the drafter", error)) &&
        (drafter->guesses = arena_alloc(arena, outputs, sizeof *drafter->guesses, "the drafter", error)) &&
        (drafter->logits = arena_alloc(arena, LOGIT_SLICE_ROWS, row_bytes, "the drafter", error)) &&
        (drafter->weights =
             arena_alloc(arena, thread_pool_size(options->pool), row_bytes, "the drafter", error));
    return made ? drafter : NULL;
}

void drafter_copy_kv(struct model_drafter *drafter, int from_slot, int to_slot, int count) {
    const int page_size = drafter->builder.page_size;
    struct executor *model = drafter->options.model;
    model->ops->copy_kv(model, from_slot, to_slot, count);
    drafter->covered[to_slot / page_size] = MIN(drafter->covered[from_slot / page_size], count);
}

void drafter_note_rows(struct model_drafter *drafter, const struct batch *batch) {
    const int page_size = drafter->builder.page_size;
    for (int row = 0; row < batch->row_count; row++) {
        int32_t *covered = &drafter->covered[batch->slots[row] / page_size];
        *covered = MIN(*covered, batch->slots[row] % page_size);
    }
}

/* The first index at which a small model lacks the sequence's KV. */
static int first_uncovered(const struct model_drafter *drafter, const struct round *round) {
    const int page_size = drafter->builder.page_size, end = round_end(round);
    int index = 0;
    while (index < end && drafter->covered[round->pages[index / page_size]] == page_size) index += page_size;
    return index < end ? MIN(index + drafter->covered[round->pages[index / page_size]], end) : end;
}

/* The index at which the model takes the root. */
static int root_index(const struct model_drafter *drafter, const struct round *round) {
    return round_end(round) - drafter->follows_features;
}

int drafter_backlog(const struct model_drafter *drafter, const struct round *round) {
    if (drafter->follows_features) return 0;
    const int context = drafter->options.model->facts->context_length;
    if (round_end(round) >= round->capacity || round_end(round) + drafter->options.shape.steps > context)
        return -1;
    return MAX(round->start - first_uncovered(drafter, round), 0);
}

static void find_guesses(void *context, int task, int thread) {
    const struct model_drafter *drafter = context;
    const int32_t *token_map = drafter->options.model->token_map;
    struct guesses *guesses = &drafter->guesses[drafter->first_output + task];
    struct softmax softmax = {.logits = drafter->logits + (size_t)task * drafter->logit_count,
                              .size = drafter->logit_count,
                              .inverse_temperature = 1,
                              .weights = drafter->weights + (size_t)thread * drafter->logit_count};
    softmax.max = logits_max(softmax.logits, softmax.size);
    guesses->count = isfinite(softmax.max) ? MIN(drafter->options.shape.top_k, softmax.size) : 0;
    if (guesses->count == 0) return;
    softmax_compute(&softmax);
    softmax_top(&softmax, guesses->count, guesses->tokens);
    for (int i = 0; i < guesses->count; i++) {
        guesses->confidences[i] = (float)(softmax.weights[guesses->tokens[i]] / softmax.total);
        if (token_map) guesses->tokens[i] = token_map[guesses->tokens[i]];
    }
}

static int node_of_output(const struct draft_tree *tree, int depth, int output) {
    for (int node = 0; node < tree->count; node++)
        if (tree->nodes[node].depth == depth && tree->nodes[node].output == output) return node;
    return -1;
}

/* A likelier guess may push the parent out, or renumber it. */
static void offer_guesses(const struct model_drafter *drafter, int output) {
    const struct guesses *guesses = &drafter->guesses[output];
    struct draft_state *state = guesses->round->state;
    for (int i = 0, parent;
         i < guesses->count && (parent = node_of_output(&state->tree, drafter->depth, output)) >= 0; i++) {
        const int32_t token = guesses->tokens[i];
        const float confidence = guesses->confidences[i];
        const float odds = drafter->options.odds
                               ? odds_of_guess(drafter->options.odds, &state->odds, confidence)
                               : confidence;
        if (token < drafter->options.vocab_size && tree_child(&state->tree, parent, token) < 0)
            tree_offer(&state->tree, drafter->options.shape.nodes,
                       (struct draft_node){token, parent, drafter->depth + 1, confidence,
                                           state->tree.nodes[parent].chance * odds, -1, -1});
    }
}

static bool run_pass(struct model_drafter *drafter, ud_error *error) {
    const struct model_input *input = &drafter->builder.input;
    struct executor *model = drafter->options.model;
    if (input->batch.row_count > 0)
        model->ops->launch(model, input, input->output_count ? YIELD_LOGITS : YIELD_NOTHING, NULL);
    for (int first = 0, count; first < input->output_count; first += count) {
        count = MIN(LOGIT_SLICE_ROWS, input->output_count - first);
        if (!model->ops->read_logits(model, first, count, drafter->logits, error)) return false;
        drafter->first_output = first;
        thread_pool_run(drafter->options.pool, count, find_guesses, drafter);
    }
    for (int output = 0; output < input->output_count; output++) offer_guesses(drafter, output);
    drafter->depth++;
    return true;
}

static void want_children(struct model_drafter *drafter, struct round *round, int node, int row) {
    const int output = input_want(&drafter->builder, row);
    drafter->guesses[output].round = round;
    round->state->tree.nodes[node].output = output;
}

static void follow_features(struct model_drafter *drafter, struct round *round, bool wanted) {
    struct input_builder *builder = &drafter->builder;
    const int first = builder->input.batch.row_count;
    input_add_sequence(builder, round->pages);
    for (int i = 0; i < round->kept; i++) {
        input_add_token(builder, round->tokens[round->start + i + 1], round->start + i);
        builder->feature_rows[first + i] = round->first_row + i;
    }
    for (int node = round->leaf; round->decodes && node > 0; node = round->verified.nodes[node].parent)
        builder->feature_rows[first + round->verified.nodes[node].depth] = round->first_row + node;
    if (wanted) want_children(drafter, round, 0, first + round->kept - 1);
}

/* A backlog that does not fit is worked off over several steps. The root's own KV is not counted: the target
 * will write that slot. */
static void catch_up(struct model_drafter *drafter, struct round *round, int row_limit) {
    struct input_builder *builder = &drafter->builder;
    const int first = first_uncovered(drafter, round), root = round_end(round);
    const int end = MIN(root + 1, first + row_limit - builder->input.batch.row_count);
    if (first < end) input_add_sequence(builder, round->pages);
    for (int index = first; index < end; index++) {
        const int row = input_add_token(builder, round->tokens[index], index);
        int32_t *covered = &drafter->covered[round->pages[index / builder->page_size]];
        if (index == root)
            want_children(drafter, round, 0, row);
        else
            *covered = MAX(*covered, index % builder->page_size + 1);
    }
}

bool drafter_begin(struct model_drafter *drafter, struct round *rounds, const bool *wanted, int count,
                   ud_error *error) {
    const struct drafter_options *options = &drafter->options;
    input_clear(&drafter->builder);
    drafter->depth = 0;
    for (int i = 0, last_part = -1, row_limit = 0; i < count; i++) {
        const int part = rounds[i].pages[0] / (options->pages / options->parts);
        if (part != last_part)
            row_limit = drafter->builder.input.batch.row_count + options->bounds.rows / options->parts;
        last_part = part;
        if (drafter->follows_features && rounds[i].kept > 0)
            follow_features(drafter, &rounds[i], wanted[i]);
        else if (wanted[i])
            catch_up(drafter, &rounds[i], row_limit);
    }
    return run_pass(drafter, error);
}

/* Each level has a run of top_k slots after the root's. */
static int level_index(const struct model_drafter *drafter, const struct round *round) {
    return root_index(drafter, round) + 1 + (drafter->depth - 1) * drafter->options.shape.top_k;
}

/* The likeliest node of the last level that is not in the next pass yet, or -1. */
static int next_frontier(const struct model_drafter *drafter, const struct round *round) {
    const struct draft_tree *tree = &round->state->tree;
    const bool room = drafter->depth < drafter->builder.max_depth &&
                      round_end(round) + drafter->depth + 2 < round->max_length &&
                      level_index(drafter, round) + drafter->options.shape.top_k <= round->capacity;
    int best = -1;
    for (int node = 1; room && node < tree->count; node++)
        if (tree->nodes[node].depth == drafter->depth && tree->nodes[node].slot < 0 &&
            (best < 0 || tree->nodes[node].chance > tree->nodes[best].chance))
            best = node;
    return best;
}

float drafter_best_frontier(const struct model_drafter *drafter, const struct round *round) {
    const int node = next_frontier(drafter, round);
    return node < 0 ? 0 : round->state->tree.nodes[node].chance;
}

static void expand(struct model_drafter *drafter, struct round *round) {
    struct input_builder *builder = &drafter->builder;
    struct draft_tree *tree = &round->state->tree;
    const int top_k = drafter->options.shape.top_k, first_index = level_index(drafter, round);
    for (int place = 0, node; place < top_k && (node = next_frontier(drafter, round)) >= 0; place++) {
        if (place == 0) input_add_sequence(builder, round->pages);
        tree->nodes[node].slot = slot_in_pages(round->pages, builder->page_size, first_index + place);
        const int row = top_k == 1 ? input_add_token(builder, tree->nodes[node].token, first_index)
                                   : input_add_node(builder, tree, node, 1, root_index(drafter, round) + 1);
        builder->feature_rows[row] = tree->nodes[tree->nodes[node].parent].output;
        want_children(drafter, round, node, row);
    }
}

bool drafter_deepen(struct model_drafter *drafter, struct round *rounds, const bool *wanted, int count,
                    ud_error *error) {
    input_clear(&drafter->builder);
    drafter->builder.input.own_features = true;
    for (int i = 0; i < count; i++)
        if (wanted[i]) expand(drafter, &rounds[i]);
    return run_pass(drafter, error);
}

int drafter_rows(const struct model_drafter *drafter) {
    return drafter->builder.input.batch.row_count;
}
