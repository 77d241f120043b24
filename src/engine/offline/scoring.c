/* Both models take each chunk in turn, and their logits are compared a slice at a time, so memory does not
 * grow with the window. */
#include "engine/offline/scoring.h"

#include <math.h>
#include <stdlib.h>

#include "engine/internal.h"
#include "sample/softmax.h"

enum { MODEL, REFERENCE, SIDES };

struct row_scores {
    bool finite;
    double losses[SIDES], divergence;
    bool agrees;
};

struct scoring {
    const struct scoring_request *request;
    ud_engine *engines[SIDES];
    int side_count, vocab_size, chunk_rows;
    struct text_scores *scores;

    /* The window. Its pages are the pool's first, in order, so one ascending run serves as indices, slots and
     * page table. */
    int32_t *tokens, *ascending;

    /* The slice at hand. */
    float *logits[SIDES], *weights; /* the weights are scratch, a row for each thread */
    const int32_t *targets;
    struct row_scores rows[LOGIT_SLICE_ROWS];
};

static void estimate_add(struct estimate *estimate, double value) {
    const double distance = value - estimate->mean;
    estimate->mean += distance / (double)++estimate->count;
    estimate->squares += distance * (value - estimate->mean);
}

double estimate_error(const struct estimate *estimate) {
    const double count = (double)estimate->count;
    return count > 1 ? sqrt(estimate->squares / (count - 1) / count) : 0;
}

static double divergence(const struct softmax *reference, const struct softmax *model) {
    double sum = 0;
    for (int i = 0; i < reference->size; i++)
        if (reference->weights[i] > 0)
            sum += reference->weights[i] * ((double)reference->logits[i] - model->logits[i]);
    return fmax(0, sum / reference->total + ((double)model->max - reference->max) +
                       log(model->total / reference->total));
}

static void score_row(void *context, int row, int thread) {
    struct scoring *scoring = context;
    struct row_scores *scores = &scoring->rows[row];
    const size_t size = scoring->vocab_size;
    struct softmax sides[SIDES];
    int32_t best[SIDES] = {0};
    *scores = (struct row_scores){0};
    /* The reference comes last, so its weights are the ones left in the scratch row. */
    for (int side = 0; side < scoring->side_count; side++) {
        const float *logits = scoring->logits[side] + row * size;
        if (!dtype_all_finite(DTYPE_F32, logits, size)) return;
        sides[side] = (struct softmax){
            logits, (int)size, logits_max(logits, (int)size), 1, scoring->weights + thread * size, 0};
        softmax_compute(&sides[side]);
        scores->losses[side] =
            (double)sides[side].max - logits[scoring->targets[row]] + log(sides[side].total);
        while (logits[best[side]] != sides[side].max) best[side]++;
    }
    scores->finite = true;
    scores->agrees = best[MODEL] == best[REFERENCE];
    if (scoring->side_count == SIDES) scores->divergence = divergence(&sides[REFERENCE], &sides[MODEL]);
}

/* Its runner is idle. */
static struct executor *model_of(const struct scoring *scoring, int side) {
    return scoring->engines[side]->replicas->models[TARGET];
}

static bool score_slice(struct scoring *scoring, int first_output, int count, ud_error *error) {
    for (int side = 0; side < scoring->side_count; side++) {
        struct executor *model = model_of(scoring, side);
        if (!model->ops->read_logits(model, first_output, count, scoring->logits[side], error)) return false;
    }
    thread_pool_run(scoring->engines[MODEL]->pool, count, score_row, scoring);

    struct text_scores *scores = scoring->scores;
    for (const struct row_scores *row = scoring->rows; row < scoring->rows + count; row++) {
        if (!row->finite)
            return FAIL(error, UD_ERR_CORRUPT,
                        "the logits of scored token %lld are not finite; check the weights, and --dtype",
                        (long long)scores->loss.count + 1);
        estimate_add(&scores->loss, row->losses[MODEL]);
        if (scoring->side_count < SIDES) continue;
        estimate_add(&scores->reference_loss, row->losses[REFERENCE]);
        estimate_add(&scores->added_loss, row->losses[MODEL] - row->losses[REFERENCE]);
        estimate_add(&scores->divergence, row->divergence);
        estimate_add(&scores->agreement, row->agrees);
    }
    return true;
}

/* The row at an index scores the token after it. */
static bool score_chunk(struct scoring *scoring, int start, int rows, ud_error *error) {
    const int unscored = MIN(MAX(scoring->request->warm_up - 1 - start, 0), rows), outputs = rows - unscored;
    const int32_t *indices = scoring->ascending + start;
    const struct batch_sequence sequence = {.row_count = rows, .pages = scoring->ascending};
    const struct model_input input = {
        .batch = {.row_count = rows,
                  .sequence_count = 1,
                  .sequences = &sequence,
                  .tokens = scoring->tokens + start,
                  .indices = indices,
                  .slots = indices},
        .positions = indices,
        .output_rows = scoring->ascending + unscored,
        .output_count = outputs,
    };
    for (int side = 0; side < scoring->side_count; side++)
        model_of(scoring, side)->ops->launch(model_of(scoring, side), &input, YIELD_LOGITS, NULL);
    int first = 0;
    do {
        scoring->targets = scoring->tokens + start + unscored + first + 1;
        if (!score_slice(scoring, first, MIN(LOGIT_SLICE_ROWS, outputs - first), error)) return false;
        first += LOGIT_SLICE_ROWS;
    } while (first < outputs);
    return true;
}

/* The window already begins with its `opening` start tokens. */
static bool score_windows(struct scoring *scoring, int opening, const struct token_list *text,
                          ud_error *error) {
    const struct scoring_request *request = scoring->request;
    for (size_t done = 0, count; done < text->count; done += count) {
        count = MIN(text->count - done, (size_t)(request->window - opening));
        const int rows = opening + (int)count - 1;
        memcpy(scoring->tokens + opening, text->ids + done, count * sizeof *text->ids);
        for (int start = 0; start < rows && rows >= request->warm_up; start += scoring->chunk_rows) {
            reporter_update(request->progress, done + MAX(start - opening, 0), text->count);
            if (!score_chunk(scoring, start, MIN(scoring->chunk_rows, rows - start), error)) return false;
        }
    }
    reporter_update(request->progress, text->count, text->count);
    return scoring->scores->loss.count > 0 ||
           FAIL(error, UD_ERR_INVALID,
                "the text has %zu tokens, but scoring starts after the first %d; give a longer one",
                text->count, request->warm_up - opening);
}

/* The tokens that the tokenizer puts before any text. */
static bool find_opening(const struct tokenizer *tokenizer, struct token_list *opening, ud_error *error) {
    struct token_list bare = {0};
    const bool encoded = tokenizer_encode(tokenizer, "a", 1, false, &bare, error) &&
                         tokenizer_encode(tokenizer, "a", 1, true, opening, error);
    size_t count = 0;
    while (encoded && count < opening->count && !(bare.count && opening->ids[count] == bare.ids[0])) count++;
    opening->count = count;
    free(bare.ids);
    return encoded;
}

static bool check_tokens(const struct token_list *tokens, int vocab_size, ud_error *error) {
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] >= vocab_size)
            return FAIL(
                error, UD_ERR_INVALID,
                "the tokenizer gives token %d, but the model has only %d; check that they belong together",
                tokens->ids[i], vocab_size);
    return true;
}

static bool score_text(struct scoring *scoring, const struct tokenizer *tokenizer, ud_error *error) {
    const struct scoring_request *request = scoring->request;
    struct token_list opening = {0}, text = {0};
    bool scored = find_opening(tokenizer, &opening, error) &&
                  tokenizer_encode(tokenizer, request->text.data, request->text.length, false, &text, error);
    if (request->token_limit) text.count = MIN(text.count, (size_t)request->token_limit);
    if (scored && opening.count >= (size_t)request->window)
        scored = FAIL(error, UD_ERR_INVALID, "a window of %d tokens holds nothing but the %zu start tokens",
                      request->window, opening.count);
    for (size_t i = 0; scored && i < opening.count; i++) scoring->tokens[i] = opening.ids[i];
    scored = scored && check_tokens(&opening, scoring->vocab_size, error) &&
             check_tokens(&text, scoring->vocab_size, error) &&
             score_windows(scoring, (int)opening.count, &text, error);
    free(opening.ids);
    free(text.ids);
    return scored;
}

/* Formats differ in whether the ids that pad a vocabulary have tokens, so those are passed over. */
static bool check_vocabularies(const ud_engine *engine, const ud_engine *reference, ud_error *error) {
    const int size = engine->info.vocab_size;
    if (size != reference->info.vocab_size)
        return FAIL(
            error, UD_ERR_INVALID,
            "the model has a vocabulary of %d tokens and the reference one of %d; they must be the same",
            size, reference->info.vocab_size);
    for (int32_t id = 0; reference->text.tokenizer && id < size; id++) {
        const ud_text ours = tokenizer_token_bytes(engine->text.tokenizer, id),
                      theirs = tokenizer_token_bytes(reference->text.tokenizer, id);
        if (ours.length && theirs.length &&
            (ours.length != theirs.length || memcmp(ours.data, theirs.data, ours.length) != 0))
            return FAIL(
                error, UD_ERR_INVALID,
                "token %d is \"%.*s\" in the model and \"%.*s\" in the reference; they must have the same "
                "vocabulary",
                id, (int)MIN(ours.length, 60), ours.data, (int)MIN(theirs.length, 60), theirs.data);
    }
    return true;
}

static bool take_engine(struct scoring *scoring, int side, struct arena *arena, ud_error *error) {
    ud_engine *engine = scoring->engines[side];
    const int64_t longest = MIN(engine->info.context_length, engine->info.max_total_tokens);
    if (scoring->request->window > longest)
        return FAIL(error, UD_ERR_INVALID, "the window is %d tokens, but the %s takes %lld; lower --window",
                    scoring->request->window, side == MODEL ? "model" : "reference", (long long)longest);
    if (!ud_engine_flush_cache(engine))
        return FAIL(error, UD_ERR_INVALID, "a text cannot be scored while requests run");
    scoring->chunk_rows = MIN(scoring->chunk_rows, engine->sizes.prefill_rows);
    scoring->logits[side] =
        arena_alloc(arena, LOGIT_SLICE_ROWS, scoring->vocab_size * sizeof(float), "logits", error);
    return scoring->logits[side];
}

bool engine_score_text(ud_engine *engine, ud_engine *reference, const struct scoring_request *request,
                       struct text_scores *scores, ud_error *error) {
    struct scoring scoring = {.request = request,
                              .engines = {engine, reference},
                              .side_count = reference ? SIDES : 1,
                              .vocab_size = engine->info.vocab_size,
                              .chunk_rows = request->window,
                              .scores = scores};
    struct arena arena = {0};
    *scores = (struct text_scores){0};
    const struct tokenizer *tokenizer = engine_tokenizer(engine, error);
    bool scored =
        tokenizer && take_engine(&scoring, MODEL, &arena, error) &&
        (!reference ||
         (check_vocabularies(engine, reference, error) && take_engine(&scoring, REFERENCE, &arena, error))) &&
        (scoring.tokens = arena_alloc(&arena, request->window, sizeof(int32_t), "a window", error)) &&
        (scoring.ascending = arena_alloc(&arena, request->window, sizeof(int32_t), "a window", error)) &&
        (scoring.weights =
             arena_alloc(&arena, engine->info.threads, scoring.vocab_size * sizeof(float), "logits", error));
    for (int i = 0; scored && i < request->window; i++) scoring.ascending[i] = i;
    scored = scored && score_text(&scoring, tokenizer, error);
    arena_free(&arena);
    return scored;
}
