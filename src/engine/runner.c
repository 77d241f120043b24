#include "engine/runner.h"

struct runner {
    struct model *model;
    struct thread_pool *pool;
    struct sampler *samplers; /* one for each thread */
    int vocab_size, page_size;

    struct batch_sequence *sequences;
    int32_t *tokens, *indices, *slots;
    int32_t *output_rows, *picked;
    const struct device_picks *unread; /* of the step that was launched last */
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
                           &runner->picked};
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
static void add_entry(struct runner *runner, struct step *step, const struct step_entry *entry,
                      struct model_input *input) {
    struct sequence *sequence = entry->sequence;
    struct batch *batch = &input->batch;
    runner->sequences[batch->sequence_count++] = (struct batch_sequence){
        .first_row = batch->row_count, .row_count = entry->count, .pages = entry->pages};
    for (int index = entry->start; index < entry->start + entry->count; index++) {
        int row = batch->row_count++;
        runner->tokens[row] =
            index > 0 && index == sequence->picked_index ? -1 - sequence->pick : sequence->tokens[index];
        runner->indices[row] = index;
        runner->slots[row] =
            entry->pages[index / runner->page_size] * runner->page_size + index % runner->page_size;
    }
    for (int number = entry->first_output; number < entry->first_output + entry->output_count; number++) {
        int rows_from_end = entry->start + entry->count - step->outputs[number].index;
        runner->output_rows[input->output_count] = batch->row_count - rows_from_end;
        step->computed[input->output_count++] = number;
    }
}

static struct sequence *sequence_of(const struct step *step, const struct step_output *output) {
    return step->entries[output->entry].sequence;
}

static bool needs_logits(const struct step *step) {
    for (int i = 0; i < step->computed_count; i++) {
        const struct step_output *output = &step->outputs[step->computed[i]];
        const ud_request *request = sequence_request(sequence_of(step, output));
        if (!output_draws(output, sequence_of(step, output)) || request->return_logprob ||
            !sampler_takes_largest(request, output->index + 1 - (int)request->prompt_length))
            return true;
    }
    return false;
}

bool runner_launch(struct runner *runner, struct step *step) {
    struct model_input input = {
        .batch = {.sequences = runner->sequences,
                  .tokens = runner->tokens,
                  .indices = runner->indices,
                  .slots = runner->slots,
                  .earlier_picks = runner->unread},
        .positions = runner->indices,
        .output_rows = runner->output_rows,
    };
    for (int i = 0; i < step->entry_count; i++) {
        struct step_entry *entry = &step->entries[i];
        entry->skipped = atomic_load(&entry->sequence->over);
        if (entry->skipped) continue;
        if (entry->copy.count)
            model_copy_kv(runner->model, entry->copy.from_slot, entry->copy.to_slot, entry->copy.count);
        add_entry(runner, step, entry, &input);
    }
    step->computed_count = input.output_count;
    step->launched = input.batch.row_count > 0;
    if (step->launched) model_forward(runner->model, &input);
    runner->unread = step->picks =
        step->launched && !needs_logits(step) ? model_pick(runner->model, step->computed_count) : NULL;
    for (int i = 0; step->picks && i < step->computed_count; i++) {
        const struct step_output *output = &step->outputs[step->computed[i]];
        sequence_of(step, output)->picked_index = output->index + 1;
        sequence_of(step, output)->pick = i;
    }
    return step->picks != NULL;
}

/* Lets a step that is already planned skip the sequence. */
static void note_ending(struct sequence *sequence, const struct step_output *output) {
    if (output->failed ||
        (output_draws(output, sequence) &&
         request_ends_at(&sequence->generation->request, sequence->tokens[output->index + 1])))
        atomic_store(&sequence->over, true);
}

static bool take_picks(struct runner *runner, struct step *step) {
    const bool read = model_read_picks(runner->model, step->picks, runner->picked, &step->error);
    if (runner->unread == step->picks) runner->unread = NULL;
    for (int i = 0; i < step->computed_count; i++) {
        struct step_output *output = &step->outputs[step->computed[i]];
        struct sequence *sequence = sequence_of(step, output);
        if (sequence->picked_index == output->index + 1) sequence->picked_index = 0;
        output->failed = !read || runner->picked[i] < 0;
        if (!output->failed) sequence->tokens[output->index + 1] = runner->picked[i];
        note_ending(sequence, output);
    }
    return read;
}

static void use_logits(void *context, int task, int thread) {
    const struct runner *runner = context;
    struct step_output *output = &runner->step->outputs[runner->step->computed[runner->first_output + task]];
    struct sequence *sequence = sequence_of(runner->step, output);
    const ud_request *request = sequence_request(sequence);
    const struct sampler *sampler = &runner->samplers[thread];
    float *logits = runner->logits + (size_t)task * runner->vocab_size;
    int32_t *next = &sequence->tokens[output->index + 1];

    if (output_draws(output, sequence)) {
        const int32_t *generated = sequence->tokens + request->prompt_length;
        struct sample_position position = {request, sequence->sample, generated, (int)(next - generated)};
        output->failed =
            !sampler_draw(sampler, &position, logits, next, request->return_logprob ? &output->scores : NULL);

    } else {
        output->failed = !sampler_score(sampler, request, logits, *next, &output->scores);
    }
    note_ending(sequence, output);
}

static bool take_logits(struct runner *runner, struct step *step) {
    runner->step = step;
    runner->first_output = 0;
    do {
        int count = MIN(LOGIT_SLICE_ROWS, step->computed_count - runner->first_output);
        if (!model_read_logits(runner->model, runner->first_output, count, runner->logits, &step->error))
            return false;
        thread_pool_run(runner->pool, count, use_logits, runner);
        runner->first_output += count;
    } while (runner->first_output < step->computed_count);
    return true;
}

void runner_finish(struct runner *runner, struct step *step) {
    step->failed = step->launched && !(step->picks ? take_picks(runner, step) : take_logits(runner, step));
    for (int i = 0; step->failed && i < step->entry_count; i++)
        atomic_store(&step->entries[i].sequence->over, true);
}
