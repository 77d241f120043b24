/* draft_logits SHIFT STRIDE TOKENS [FLAG VALUE]...: runs a target and its draft by hand, and prints the
 * logits as JSON. TOKENS are separated by commas. A failure prints "STATUS MESSAGE" and exits with 1.
 *
 * All but the last STEPS tokens go through both models: a chunk with no outputs, some single rows, which a
 * device may replay, and a last chunk. The draft's row i takes token i + SHIFT. Then a chain grows from each
 * of the last CHAINS rows, fed with the tokens that follow it, at positions STRIDE apart. Both numbers are 1,
 * unless the point is to wire the draft wrongly. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "engine/internal.h"

enum { STEPS = 3, CHAINS = 24, SINGLES = 5, MAX_TOKENS = 128, FIRST_CHAIN_SLOT = 256, MAX_PAGES = 512 };

struct run {
    ud_engine *engine;
    int shift, stride, length; /* of the prefill */
    int32_t tokens[MAX_TOKENS];
    int32_t counting[MAX_PAGES]; /* 0, 1, 2 and on: pages, indices, slots or rows */
    ud_error error;
};

static bool print_logits(struct run *run, struct model *model, int rows, bool reversed) {
    const int width = model_facts(model)->logit_count;
    float *logits = allocate_zeroed((size_t)rows * width, sizeof *logits, "logits", &run->error);
    const bool read = logits && model_read_logits(model, 0, rows, logits, &run->error);
    for (int row = 0; read && row < rows; row++) {
        const float *values = logits + (size_t)(reversed ? rows - 1 - row : row) * width;
        for (int i = 0; i < width; i++) printf("%s%.9g", i ? "," : row ? "],[" : "[[", values[i]);
    }
    if (read) printf("]]");
    free(logits);
    return read;
}

static void prefill(struct run *run, int first, int count, int target_outputs, int draft_outputs) {
    const struct batch_sequence sequence = {.row_count = count, .pages = run->counting};
    const int32_t *indices = run->counting + first;
    struct model_input input = {.batch = {count, 1, &sequence, run->tokens + first, indices, indices, NULL},
                                .positions = indices,
                                .output_rows = run->counting + count - target_outputs,
                                .output_count = target_outputs};
    model_forward(run->engine->model, &input);
    input.batch.tokens += run->shift;
    input.output_rows = run->counting + count - draft_outputs;
    input.output_count = draft_outputs;
    input.feature_rows = run->counting;
    model_forward(run->engine->draft, &input);
}

/* Each step reverses the order of the chains, so that no row takes the features of its own number. */
static void extend_chains(struct run *run, int step) {
    struct batch_sequence sequences[CHAINS];
    int32_t tokens[CHAINS], indices[CHAINS], positions[CHAINS], slots[CHAINS], features[CHAINS];
    int32_t path_slots[CHAINS][STEPS];
    const int32_t *paths[CHAINS];
    for (int row = 0; row < CHAINS; row++) {
        const int chain = step % 2 ? CHAINS - 1 - row : row, start = run->length - CHAINS + chain;
        for (int i = 0; i < step; i++) path_slots[row][i] = FIRST_CHAIN_SLOT + i * CHAINS + chain;
        paths[row] = path_slots[row];
        sequences[row] = (struct batch_sequence){row, 1, run->counting, &paths[row], start + 1};
        tokens[row] = run->tokens[start + step + run->shift];
        indices[row] = start + step;
        positions[row] = start + step * run->stride;
        slots[row] = path_slots[row][step - 1];
        features[row] = CHAINS - 1 - row;
    }
    const struct batch batch = {CHAINS, CHAINS, sequences, tokens, indices, slots, NULL};
    model_forward(run->engine->draft, &(struct model_input){batch, positions, run->counting, CHAINS, features,
                                                            .own_features = true});
}

static bool print_all(struct run *run) {
    struct model *draft = run->engine->draft;
    const int last_chunk = CHAINS + 3, first_chunk = run->length - last_chunk - SINGLES;
    const int32_t *map = model_token_map(draft);
    prefill(run, 0, first_chunk, 0, 0);
    for (int i = 0; i < SINGLES; i++) prefill(run, first_chunk + i, 1, 1, 0);
    prefill(run, run->length - last_chunk, last_chunk, 2, CHAINS);
    printf("{\"target\":");
    bool printed = print_logits(run, run->engine->model, 2, false);
    for (int step = 0; printed && step < STEPS; step++) {
        printf(step ? "," : ",\"draft\":[");
        if (step) extend_chains(run, step);
        printed = print_logits(run, draft, CHAINS, step % 2);
    }
    printf("],\"tokens\":[");
    for (int i = 0; i < model_facts(draft)->logit_count; i++) printf("%s%d", i ? "," : "", map ? map[i] : i);
    printf("]}\n");
    return printed;
}

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    struct run run = {.shift = (int)strtol(argv[1], NULL, 10), .stride = (int)strtol(argv[2], NULL, 10)};
    int count = 0;
    for (char *at = argv[3]; *at && count < MAX_TOKENS; at += *at == ',')
        run.tokens[count++] = (int32_t)strtol(at, &at, 10);
    run.length = count - STEPS;
    if (run.length < CHAINS + 2 * SINGLES) return 2;
    for (int i = 0; i < MAX_PAGES; i++) run.counting[i] = i;

    struct settings settings;
    bool ok = settings_init(&settings, &run.error);
    for (int i = 4; ok && i + 1 < argc; i += 2)
        ok = settings_set(&settings, argv[i], argv[i + 1], &run.error);
    ok = ok && settings_read_environment(&settings, environ, &run.error) &&
         (run.engine = engine_open(&settings, &run.error)) && print_all(&run);
    if (!ok) printf("%d %s\n", run.error.status, run.error.message);
    ud_engine_close(run.engine);
    settings_free(&settings);
    return !ok;
}
