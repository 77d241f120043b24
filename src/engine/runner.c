/* Every decode is the verification of a tree, which without a draft is its root alone. A token is drawn at
 * the root exactly as it would be anyway; if a child carries it, that child's logits are the next token's,
 * and so on down. */
#include "engine/runner.h"

#include "engine/vision/rows.h"
#include "speculate/guidance.h"

/* A row of logits that is used. */
struct logits_task {
    struct step_entry *entry;
    int number; /* among the batch's outputs */
};

struct runner {
    struct runner_options options;
    int vocab_size;
    struct sampler *samplers; /* one for each thread */
    struct input_builder builder;
    struct picture_rows pictures;

    /* The outputs at hand, as logits or as picks. */
    struct step *step;
    int first_number, end_number;
    float *logits;
    struct draw_rule *rules;
    int32_t *picked;
    struct logits_task tasks[LOGIT_SLICE_ROWS];
};

size_t runner_fixed_bytes(int vocab_size, int threads) {
    return (size_t)vocab_size * (LOGIT_SLICE_ROWS * sizeof(float) + threads * SAMPLER_BYTES_PER_TOKEN);
}

struct runner *runner_new(const struct runner_options *options, struct arena *arena, ud_error *error) {
    const struct step_bounds *bounds = &options->bounds;
    const struct input_bounds input = {bounds->sequences, bounds->rows, bounds->page_size,
                                       draft_depth(options->shape)};
    const int vocab_size = options->model->facts->logit_count, threads = thread_pool_size(options->pool);
    struct runner *runner = arena_alloc(arena, 1, sizeof *runner, "a step", error);
    if (!runner) return NULL;
    *runner = (struct runner){.options = *options, .vocab_size = vocab_size};
    bool reserved =
        input_reserve(&runner->builder, input, arena, error) &&
        picture_rows_reserve(&runner->pictures, options->encoders.count ? options->encoders.config : NULL,
                             bounds->rows, arena, error) &&
        (runner->rules = arena_alloc(arena, bounds->rows, sizeof *runner->rules, "a step", error)) &&
        (runner->picked = arena_alloc(arena, bounds->rows, sizeof *runner->picked, "a step", error)) &&
        (runner->logits =
             arena_alloc(arena, LOGIT_SLICE_ROWS, vocab_size * sizeof(float), "logits", error)) &&
        (runner->samplers = arena_alloc(arena, threads, sizeof *runner->samplers, "the sampler", error));
    for (int i = 0; reserved && i < threads; i++)
        reserved = sampler_reserve(&runner->samplers[i], vocab_size, arena, error);
    return reserved ? runner : NULL;
}

/* ---- Launching ---- */

static int most_nodes(const struct runner *runner, const struct step_entry *entry) {
    return MAX(runner->options.shape.nodes, entry->depth + 1);
}

/* The scheduler planned a round before it knew how far the one before would get. */
static void begin_round(const struct runner *runner, struct step *step, struct step_entry *entry) {
    struct sequence *sequence = entry->sequence;
    if (entry->speculates) entry->start = sequence->drawn - 1;
    for (int depth = 0; entry->speculates && depth < entry->output_count; depth++)
        entry->outputs[depth].index = entry->start + depth;
    entry->round = &step->rounds[step->round_count++];
    *entry->round = (struct round){
        .state = &sequence->draft,
        .constraint = sequence->constraint,
        .scope = &sequence->generation->scope,
        .tokens = sequence->tokens,
        .pages = entry->pages,
        .capacity = entry->page_count * runner->options.bounds.page_size,
        .max_length = sequence_max_length(sequence),
        .start = entry->start,
        .decodes = entry->speculates,
        .verified.nodes = step->nodes + step->node_count,
    };
    step->node_count += most_nodes(runner, entry);
    if (entry->speculates) tree_reset(&entry->round->verified, sequence->tokens[entry->start]);
}

/* A guess pays if it is likelier than its row's share of the step's cost, as against the others' rows. */
static void add_forced_text(const struct runner *runner, const struct step *step, struct step_entry *entry) {
    struct tree_limits limits =
        round_limits(entry->round, (float)(step->row_count / (step->row_count + runner->options.free_rows)));
    limits.nodes = MIN(limits.nodes, most_nodes(runner, entry));
    limits.depth = entry->sequence->generation->drafts_forced_text ? MIN(limits.depth, entry->depth) : 0;
    guidance_extend(entry->round, limits);
}

static void begin_entries(struct runner *runner, struct step *step) {
    struct speculator *speculator = runner->options.speculator;
    struct executor *model = runner->options.model;
    step->round_count = step->node_count = 0;
    for (struct step_entry *entry = step->entries; entry < step->entries + step->entry_count; entry++) {
        const struct kv_copy copy = entry->copy;
        entry->skipped = atomic_load(&entry->sequence->over);
        if (entry->skipped) continue;
        if (copy.count) model->ops->copy_kv(model, copy.from_slot, copy.to_slot, copy.count);
        if (copy.count && speculator)
            speculator_copy_kv(speculator, copy.from_slot, copy.to_slot, copy.count);
        if (speculator || entry->speculates) begin_round(runner, step, entry);
    }
    if (speculator && step->cache_flushed) speculator_forget(speculator);
    if (speculator && step->round_count) speculator_choose(speculator, step->rounds, step->round_count);
    for (struct step_entry *entry = step->entries; entry < step->entries + step->entry_count; entry++)
        if (entry->round && entry->sequence->constraint) add_forced_text(runner, step, entry);
}

static struct draft_tree *tree_of(const struct step_entry *entry) {
    return entry->speculates && !entry->skipped ? &entry->round->verified : NULL;
}

/* A chain needs no paths, which lets a device treat it as it does a prompt. */
static void add_tree(struct input_builder *builder, const struct step_entry *entry, struct draft_tree *tree) {
    const bool chain = tree_is_chain(tree);
    for (int node = 0; node < tree->count; node++) {
        tree->nodes[node].slot = slot_in_pages(entry->pages, builder->page_size, entry->start + node);
        input_want(builder, chain ? input_add_token(builder, tree->nodes[node].token, entry->start + node)
                                  : input_add_node(builder, tree, node, 0, entry->start));
    }
}

/* A row's token may have been drawn by the step before, after this one was planned. */
static void add_tokens(struct input_builder *builder, const struct step_entry *entry) {
    const struct sequence *sequence = entry->sequence;
    const int first_row = builder->input.batch.row_count;
    for (int index = entry->start; index < entry->start + entry->count; index++)
        input_add_token(builder,
                        index > 0 && index == sequence->picked_index ? -1 - sequence->pick
                                                                     : sequence->tokens[index],
                        index);
    for (int i = 0; i < entry->output_count; i++)
        input_want(builder, first_row + entry->outputs[i].index - entry->start);
}

static void add_entry(struct input_builder *builder, struct step_entry *entry) {
    input_add_sequence(builder, entry->pages);
    if (entry->round) entry->round->first_row = builder->input.batch.row_count;
    entry->first_number = builder->input.output_count;
    if (tree_of(entry))
        add_tree(builder, entry, tree_of(entry));
    else
        add_tokens(builder, entry);
    entry->next_number = entry->first_number;
    entry->end_number = builder->input.output_count;
}

/* Returns false if the host has to see the logits. */
static bool write_rules(struct step_entry *entry, struct draw_rule *rules) {
    const ud_request *request = sequence_request(entry->sequence);
    const struct draft_tree *tree = tree_of(entry);
    for (int i = 0; i < entry->end_number - entry->first_number; i++) {
        const int index = entry->outputs[tree ? tree->nodes[i].depth : i].index;
        const int generated = index + 1 - (int)request->prompt_length;
        if (generated < 0 || request->return_logprob ||
            !sampler_plain_rule(request, entry->sequence->sample, generated, &rules[entry->first_number + i]))
            return false;
    }
    return true;
}

static struct launch launch_pass(const struct runner *runner, const struct step *step) {
    struct executor *model = runner->options.model;
    const struct model_input *input = &runner->builder.input;
    bool greedy = true;
    for (struct step_entry *entry = step->entries; entry < step->entries + step->entry_count; entry++)
        if (!entry->skipped && !write_rules(entry, runner->rules))
            return model->ops->launch(model, input, YIELD_LOGITS, NULL);
    for (int i = 0; i < step->computed_count; i++) greedy &= runner->rules[i].temperature == 0;
    return model->ops->launch(model, input, YIELD_TOKENS, greedy ? NULL : runner->rules);
}

bool runner_launch(struct runner *runner, struct step *step) {
    struct model_input *input = &runner->builder.input;
    begin_entries(runner, step);
    input_clear(&runner->builder);
    for (struct step_entry *entry = step->entries; entry < step->entries + step->entry_count; entry++) {
        if (entry->skipped) continue;
        add_entry(&runner->builder, entry);
        picture_rows_add(&runner->pictures, entry->sequence->generation, input);
    }
    step->computed_count = input->output_count;
    step->launched = input->batch.row_count > 0;
    const struct launch launch = step->launched ? launch_pass(runner, step) : (struct launch){0};
    step->picked = launch.gives_tokens;

    /* The next round depends on how much of this one is accepted, and encoders need every rank idle. */
    if (runner->options.speculator || step->encodes) return false;
    for (struct step_entry *entry = step->entries; launch.chains && entry < step->entries + step->entry_count;
         entry++) {
        if (entry->skipped || entry->output_count == 0) continue;
        entry->sequence->picked_index = entry->outputs->index + 1;
        entry->sequence->pick = entry->first_number;
    }
    return launch.can_wait;
}

/* ---- Finishing ---- */

/* Returns whether the sequence goes on. One that does not is skipped by a step that is already planned. */
static bool use_output(const struct runner *runner, struct sequence *sequence, struct step_output *output,
                       int number, int thread) {
    const ud_request *request = sequence_request(sequence);
    const struct sampler *sampler = &runner->samplers[thread];
    const bool draws = output_draws(output, sequence);
    int32_t *next = &sequence->tokens[output->index + 1];
    if (runner->step->picked) {
        output->failed = runner->picked[number] < 0;
        if (!output->failed) *next = runner->picked[number];
        if (sequence->picked_index == output->index + 1) sequence->picked_index = 0;
    } else {
        float *logits = runner->logits + (size_t)(number - runner->first_number) * runner->vocab_size;
        const int32_t *generated = sequence->tokens + request->prompt_length;
        const struct sample_position position = {request, sequence->sample, generated,
                                                 (int)(next - generated)};
        struct token_scores *scores = request->return_logprob ? &output->scores : NULL;
        if (!draws)
            output->failed = !sampler_score(sampler, request, logits, *next, &output->scores);
        else if (sequence->constraint)
            output->failed = !constraint_draw(sequence->constraint, sampler, &position, logits, next, scores);
        else
            output->failed = !sampler_draw(sampler, &position, logits, next, scores);
    }
    if (draws) sequence->drawn = output->index + 2;
    const bool ends = output->failed || (draws && (sequence->drawn == sequence_max_length(sequence) ||
                                                   request_ends_at(&sequence->generation->request, *next)));
    if (ends) atomic_store(&sequence->over, true);
    return !ends;
}

/* Goes down the tree for as long as its nodes' outputs are at hand. */
static void descend(const struct runner *runner, struct step_entry *entry, int thread) {
    const struct draft_tree *tree = tree_of(entry);
    while (entry->next_number < MIN(runner->end_number, entry->end_number)) {
        const int node = entry->round->leaf = entry->next_number - entry->first_number;
        struct step_output *output = &entry->outputs[tree->nodes[node].depth];
        const bool goes_on = use_output(runner, entry->sequence, output, entry->next_number, thread);
        const int child = goes_on ? tree_child(tree, node, entry->sequence->tokens[output->index + 1]) : -1;
        entry->next_number = child < 0 ? entry->end_number : entry->first_number + child;
    }
}

static void run_task(const struct runner *runner, struct logits_task task, int thread) {
    if (tree_of(task.entry))
        descend(runner, task.entry, thread);
    else
        use_output(runner, task.entry->sequence, &task.entry->outputs[task.number - task.entry->first_number],
                   task.number, thread);
}

static void run_listed_task(void *context, int task, int thread) {
    const struct runner *runner = context;
    run_task(runner, runner->tasks[task], thread);
}

/* A prompt's outputs are independent of each other; a tree's are one task. */
static int list_tasks(struct runner *runner) {
    int count = 0;
    for (struct step_entry *entry = runner->step->entries;
         entry < runner->step->entries + runner->step->entry_count; entry++) {
        const int end = MIN(entry->end_number, runner->end_number);
        if (tree_of(entry) && entry->next_number < end)
            runner->tasks[count++] = (struct logits_task){entry, entry->next_number};
        while (!tree_of(entry) && entry->next_number < end)
            runner->tasks[count++] = (struct logits_task){entry, entry->next_number++};
    }
    return count;
}

static bool take_logits(struct runner *runner, struct step *step) {
    struct executor *model = runner->options.model;
    runner->end_number = 0;
    do {
        runner->first_number = runner->end_number;
        runner->end_number = MIN(runner->first_number + LOGIT_SLICE_ROWS, step->computed_count);
        if (!model->ops->read_logits(model, runner->first_number, runner->end_number - runner->first_number,
                                     runner->logits, &step->error))
            return false;
        thread_pool_run(runner->options.pool, list_tasks(runner), run_listed_task, runner);
    } while (runner->end_number < step->computed_count);
    return true;
}

static bool take_picks(struct runner *runner, struct step *step) {
    struct executor *model = runner->options.model;
    if (!model->ops->read_tokens(model, runner->picked, &step->error)) return false;
    runner->end_number = step->computed_count;
    for (struct step_entry *entry = step->entries; entry < step->entries + step->entry_count; entry++)
        if (entry->next_number < entry->end_number)
            run_task(runner, (struct logits_task){entry, entry->first_number}, 0);
    return true;
}

/* Moves the accepted nodes' KV to the indices that they have now, root first, since a later one may land
 * where an earlier lay. Returns whether any moved. */
static bool keep_path(const struct runner *runner, const struct step_entry *entry) {
    struct executor *model = runner->options.model;
    bool moved = false;
    const struct draft_tree *tree = tree_of(entry);
    for (int depth = 1, node = 0; depth < entry->count; depth++) {
        node = tree_child(tree, node, entry->sequence->tokens[entry->start + depth]);
        moved |= node != depth;
        if (node != depth)
            model->ops->copy_kv(model, tree->nodes[node].slot,
                                slot_in_pages(entry->pages, runner->builder.page_size, entry->start + depth),
                                1);
    }
    return moved;
}

/* Returns whether any KV was moved. */
static bool end_round(const struct runner *runner, struct step_entry *entry) {
    const struct sequence *sequence = entry->sequence;
    struct round *round = entry->round;
    if (entry->speculates) {
        entry->count = entry->output_count = round->verified.nodes[round->leaf].depth + 1;
        entry->guesses = round->verified.count - 1;
    }
    /* A row has no next token if its draw failed, or if it ends a prompt that is only scored. */
    const bool failed = entry->output_count > 0 && entry->outputs[entry->output_count - 1].failed;
    round->kept = failed ? 0 : MIN(entry->count, sequence->drawn - 1 - entry->start);
    const bool past_prompt = round_end(round) == sequence->drawn - 1 &&
                             sequence->drawn > (int)sequence_request(sequence)->prompt_length;
    round->goes_on = past_prompt && !atomic_load(&sequence->over);
    guidance_learn(round);
    return entry->speculates && keep_path(runner, entry);
}

/* Moves are awaited, since the cache is about to offer their slots to other requests. */
static bool end_rounds(struct runner *runner, struct step *step) {
    struct speculator *speculator = runner->options.speculator;
    struct executor *model = runner->options.model;
    bool moved = false;
    for (struct step_entry *entry = step->entries; entry < step->entries + step->entry_count; entry++)
        if (entry->round) moved |= end_round(runner, entry);
    return (!speculator || speculator_draft(speculator, step->rounds, step->round_count,
                                            &runner->builder.input.batch, &step->error)) &&
           (!moved || model->ops->await(model, &step->error));
}

void runner_finish(struct runner *runner, struct step *step) {
    runner->step = step;
    step->failed =
        step->launched &&
        !((step->picked ? take_picks(runner, step) : take_logits(runner, step)) && end_rounds(runner, step));
    /* An operator that refuses a step is no fault of the request's. */
    if (step->failed && step->error.status == UD_ERR_UNSUPPORTED) step->error.status = UD_ERR_INTERNAL;
    for (int i = 0; step->failed && i < step->entry_count; i++)
        atomic_store(&step->entries[i].sequence->over, true);
    if (step->encodes) encoders_run(&runner->options.encoders, step->tasks);
}
