#include "engine/runner.h"

struct runner {
    struct model *model;
    struct thread_pool *pool;
    struct sampler *samplers; /* one for each thread */
    int vocab_size, page_size;

    struct batch_sequence *sequences;
    int32_t *tokens, *indices, *slots;
    int32_t *output_rows,
        *output_numbers; /* for each of the batch's outputs: its row, and its place in the step */
    float *logits;

    /* The slice of logits at hand. */
    struct step *step;
    int first_output;
};

size_t runner_fixed_bytes(int vocab_size, int threads) {
    return (size_t)vocab_size * (LOGIT_SLICE_ROWS * sizeof(float) + threads * SAMPLER_BYTES_PER_TOKEN);
}

struct runner *runner_new(struct model *model, int vocab_size, struct thread_pool *pool,
                          const struct step_bounds *bounds, struct arena *arena, ud_error *error) {
    struct runner *runner = arena_alloc(arena, 1, sizeof *runner, "a step", error);
    if (!runner) return NULL;
    *runner = (struct runner){
        .model = model, .pool = pool, .vocab_size = vocab_size, .page_size = bounds->page_size};
    int32_t **per_row[] = {&runner->tokens, &runner->indices, &runner->slots, &runner->output_rows,
                           &runner->output_numbers};
    for (size_t i = 0; i < COUNT_OF(per_row); i++)
        if (!(*per_row[i] = arena_alloc(arena, bounds->rows, sizeof(int32_t), "a step", error))) return NULL;
    bool reserved = (runner->sequences =
                         arena_alloc(arena, bounds->sequences, sizeof *runner->sequences, "a step", error)) &&
                    (runner->logits =
                         arena_alloc(arena, LOGIT_SLICE_ROWS, vocab_size * sizeof(float), "logits", error)) &&
                    (runner->samplers = arena_alloc(arena, thread_pool_size(pool), sizeof *runner->samplers,
                                                    "the sampler", error));
    for (int i = 0; reserved && i < thread_pool_size(pool); i++)
        reserved = sampler_reserve(&runner->samplers[i], vocab_size, arena, error);
    return reserved ? runner : NULL;
}

/* A row's token may have been drawn by the step before, after this one was planned. */
static void add_entry(struct runner *runner, const struct step_entry *entry, struct model_input *input) {
    struct batch *batch = &input->batch;
    runner->sequences[batch->sequence_count++] = (struct batch_sequence){
        .first_row = batch->row_count, .row_count = entry->count, .pages = entry->pages};
    for (int index = entry->start; index < entry->start + entry->count; index++) {
        int row = batch->row_count++;
        runner->tokens[row] = entry->sequence->tokens[index];
        runner->indices[row] = index;
        runner->slots[row] =
            entry->pages[index / runner->page_size] * runner->page_size + index % runner->page_size;
    }
    for (int number = entry->first_output; number < entry->first_output + entry->output_count; number++) {
        int rows_from_end = entry->start + entry->count - runner->step->outputs[number].index;
        runner->output_rows[input->output_count] = batch->row_count - rows_from_end;
        runner->output_numbers[input->output_count++] = number;
    }
}

static void use_logits(void *context, int task, int thread) {
    const struct runner *runner = context;
    struct step_output *output = &runner->step->outputs[runner->output_numbers[runner->first_output + task]];
    struct sequence *sequence = runner->step->entries[output->entry].sequence;
    const ud_request *request = sequence_request(sequence);
    const struct sampler *sampler = &runner->samplers[thread];
    float *logits = runner->logits + (size_t)task * runner->vocab_size;
    int32_t *next = &sequence->tokens[output->index + 1];

    if (output_draws(output, sequence)) {
        const int32_t *generated = sequence->tokens + request->prompt_length;
        struct sample_position position = {request, sequence->sample, generated, (int)(next - generated)};
        output->failed =
            !sampler_draw(sampler, &position, logits, next, request->return_logprob ? &output->scores : NULL);
        if (!output->failed && request_ends_at(&sequence->generation->request, *next))
            atomic_store(&sequence->over, true);
    } else {
        output->failed = !sampler_score(sampler, request, logits, *next, &output->scores);
    }
    if (output->failed) atomic_store(&sequence->over, true);
}

static bool run_batch(struct runner *runner, const struct model_input *input, ud_error *error) {
    model_forward(runner->model, input);
    runner->first_output = 0;
    do {
        int count = MIN(LOGIT_SLICE_ROWS, input->output_count - runner->first_output);
        if (!model_read_logits(runner->model, runner->first_output, count, runner->logits, error))
            return false;
        thread_pool_run(runner->pool, count, use_logits, runner);
        runner->first_output += count;
    } while (runner->first_output < input->output_count);
    return true;
}

void runner_run(struct runner *runner, struct step *step) {
    struct model_input input = {
        .batch = {.sequences = runner->sequences,
                  .tokens = runner->tokens,
                  .indices = runner->indices,
                  .slots = runner->slots},
        .positions = runner->indices,
        .output_rows = runner->output_rows,
    };
    runner->step = step;
    for (int i = 0; i < step->entry_count; i++) {
        struct step_entry *entry = &step->entries[i];
        entry->skipped = atomic_load(&entry->sequence->over);
        if (entry->skipped) continue;
        if (entry->copy.count)
            model_copy_kv(runner->model, entry->copy.from_slot, entry->copy.to_slot, entry->copy.count);
        add_entry(runner, entry, &input);
    }
    step->failed = input.batch.row_count > 0 && !run_batch(runner, &input, &step->error);
    for (int i = 0; step->failed && i < step->entry_count; i++)
        atomic_store(&step->entries[i].sequence->over, true);
}
