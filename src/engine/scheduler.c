#include "engine/scheduler.h"

#include <string.h>

#include "base/clock.h"
#include "engine/admission.h"

bool scheduler_init(struct scheduler *scheduler, const struct scheduler_options *options, ud_error *error) {
    *scheduler = (struct scheduler){.options = *options};
    TAILQ_INIT(&scheduler->waiting);
    TAILQ_INIT(&scheduler->running);
    for (int kind = 0; kind < LINEUP_KINDS; kind++) scheduler->lineups[kind].kind = kind;
    scheduler->pool = kv_pool_new(options->pages, options->page_size, error);
    return scheduler->pool != NULL;
}

void scheduler_free(struct scheduler *scheduler) {
    kv_pool_free(scheduler->pool);
    buffer_free(&scheduler->text);
}

/* Puts a sequence in the line-ups where it now belongs, and takes it out of the others. Later samples reuse
 * the first one's prefill, so they are in none until that is done. */
static void line_up(struct scheduler *scheduler, struct sequence *sequence) {
    const ud_generation *generation = sequence->generation;
    const bool waits =
        sequence->state == SEQUENCE_WAITING && (sequence->sample == 0 || generation->prompt_computed);
    const bool pictured = waits && generation->request.prompt.picture_count > 0;
    const bool ready = waits && (!pictured || generation->has_features);
    const bool by_priority = scheduler->options.policy == POLICY_PRIORITY;
    const int32_t priority = sequence_request(sequence)->priority;
    const struct {
        bool belongs;
        int64_t standing;
    } rules[LINEUP_KINDS] = {
        [READY_BY_ARRIVAL] = {ready, 0},
        [READY_BY_PRIORITY] = {ready && by_priority, sequence->retractions > 0 ? INT64_MAX : priority},
        [PICTURED_BY_ARRIVAL] = {pictured, 0},
        [PICTURED_BY_PRIORITY] = {pictured && by_priority, priority},
    };
    for (int kind = 0; kind < LINEUP_KINDS; kind++)
        if (rules[kind].belongs)
            lineup_add(&scheduler->lineups[kind], sequence, rules[kind].standing);
        else
            lineup_remove(&scheduler->lineups[kind], sequence);
}

static void line_up_samples(struct scheduler *scheduler, ud_generation *generation) {
    for (int i = 0; i < generation->request.fields.n; i++) line_up(scheduler, &generation->sequences[i]);
}

static void enqueue(struct scheduler *scheduler, struct sequence *sequence) {
    TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, link);
    sequence->state = SEQUENCE_WAITING;
    scheduler->waiting_count++;
    scheduler->waiting_tokens += (int64_t)sequence_request(sequence)->prompt_length;
    line_up(scheduler, sequence);
}

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence) {
    ud_generation *generation = sequence->generation;
    if (sequence->sample == 0) {
        generation->arrival = ++scheduler->arrivals;
        if (!scheduler->options.share_prefixes) {
            const uint64_t unique[] = {generation->arrival, scheduler->options.part};
            generation->scope = (struct cache_scope){0};
            memcpy(generation->scope.digest, unique, sizeof unique);
        }
    }
    enqueue(scheduler, sequence);
}

void scheduler_remove(struct scheduler *scheduler, struct sequence *sequence) {
    if (sequence->state == SEQUENCE_RUNNING) {
        TAILQ_REMOVE(&scheduler->running, sequence, link);
        scheduler->running_count--;
    } else {
        TAILQ_REMOVE(&scheduler->waiting, sequence, link);
        scheduler->waiting_count--;
        scheduler->waiting_tokens -= (int64_t)sequence_request(sequence)->prompt_length;
    }
    kv_pool_release(scheduler->pool, &sequence->table);
    sequence->state = SEQUENCE_ENDED;
    line_up(scheduler, sequence);
}

void scheduler_forget(struct scheduler *scheduler, const ud_generation *generation) {
    if (!scheduler->options.share_prefixes && generation->admitted)
        kv_pool_flush(scheduler->pool, &generation->scope);
}

void scheduler_computed(struct scheduler *scheduler, struct sequence *sequence, int length) {
    ud_generation *generation = sequence->generation;
    if (!generation->prompt_computed && length >= (int)generation->request.fields.prompt_length) {
        generation->prompt_computed = true;
        line_up_samples(scheduler, generation);
    }
    const struct prefix computed = sequence_prefix(sequence, length);
    if (sequence->state == SEQUENCE_RUNNING) kv_pool_publish(scheduler->pool, &sequence->table, &computed);
}

void scheduler_set_has_features(struct scheduler *scheduler, ud_generation *generation, bool has_features) {
    if (generation->has_features == has_features) return;
    generation->has_features = has_features;
    line_up_samples(scheduler, generation);
}

void scheduler_accepted(struct sequence *sequence, int guesses) {
    sequence->length += guesses;
    sequence->next_output += guesses;
    if (sequence->state == SEQUENCE_RUNNING) sequence->planned += guesses;
}

/* The length that a sequence may have by the time its next rows run. */
static int greatest_length(const struct sequence *sequence) {
    return MIN(sequence->length + sequence->guesses_in_flight, sequence_max_length(sequence));
}

static void retract(struct scheduler *scheduler, struct sequence *sequence) {
    scheduler_remove(scheduler, sequence);
    sequence->planned = 0;
    sequence->retractions++;
    scheduler->totals.retractions++;
    enqueue(scheduler, sequence);
}

/* Rows that the sequence could run now. Its last token needs none, unless it is the prompt's. */
static int rows_ready(const struct sequence *sequence) {
    bool complete =
        sequence->length >= sequence_max_length(sequence) && sequence_request(sequence)->max_new_tokens > 0;
    return complete ? 0 : sequence->length - sequence->planned;
}

/* The latest admission goes, since it has least to lose; so the earliest always gets to finish. */
static void secure_pages(struct scheduler *scheduler) {
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        while (rows_ready(sequence) > 0 &&
               !kv_pool_grow(scheduler->pool, &sequence->table, greatest_length(sequence))) {
            struct sequence *last = TAILQ_LAST(&scheduler->running, sequence_list);
            retract(scheduler, last);
            if (last == sequence) return;
        }
    }
}

static void admit(struct scheduler *scheduler, struct sequence *sequence, struct kv_copy *copy) {
    const struct prefix reusable = reusable_prefix(sequence);
    ud_generation *generation = sequence->generation;
    scheduler_remove(scheduler, sequence);
    TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
    scheduler->running_count++;
    sequence->state = SEQUENCE_RUNNING;
    sequence->planned = kv_pool_attach(scheduler->pool, &sequence->table, &reusable, copy);
    kv_pool_grow(scheduler->pool, &sequence->table, sequence->length);

    if (generation->admitted) return;
    generation->admitted = true;
    generation->cached_tokens = sequence->planned;
    totals_add_admission(&scheduler->totals, sequence->length, sequence->planned,
                         clock_seconds() - generation->arrival_time);
}

/* Returns the rows that are left of the budget. */
static int plan_prefill(struct scheduler *scheduler, struct step *step, struct sequence *sequence, int budget,
                        struct kv_copy copy) {
    int rows = MIN(rows_ready(sequence), budget);
    step_add(step, sequence, rows, draft_depth(scheduler->options.shape), copy);
    return budget - rows;
}

/* Without a drafter, a step has no rows set aside for guesses. Forced text shares out those that are idle:
 * one for each free place in the batch, and the prompts' if there are none to run. */
static int depth_of_forced_text(const struct scheduler *scheduler) {
    const int places = scheduler->options.max_running - scheduler->running_count;
    bool prompts = scheduler->waiting_count > 0 && places > 0;
    int constrained = 0;
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        prompts |= rows_ready(sequence) > 1;
        constrained += sequence->generation->drafts_forced_text;
    }
    const int idle_rows = places + (prompts ? 0 : scheduler->options.prefill_rows);
    return MIN(idle_rows / MAX(constrained, 1), MAX_FORCED_DEPTH);
}

/* Room for a draft is taken only if every running sequence could still grow by a page. Otherwise the tree is
 * cut to fit. */
static void plan_decode(struct scheduler *scheduler, struct step *step, struct sequence *sequence,
                        int forced_depth) {
    const struct scheduler_options *options = &scheduler->options;
    const struct draft_shape shape =
        options->shape.algorithm != DRAFT_NONE
            ? options->shape
            : draft_chain(sequence->generation->drafts_forced_text ? forced_depth : 0);
    const int length = greatest_length(sequence) - 1 + draft_room(shape);
    const int pages = MIN(DIV_UP(length, options->page_size), options->sequence_pages);
    if (draft_depth(shape) > 0 &&
        pages - sequence->table.count + scheduler->running_count - 1 <= kv_pool_available(scheduler->pool))
        kv_pool_grow(scheduler->pool, &sequence->table, pages * options->page_size);
    step_add(step, sequence, 1, draft_depth(shape), (struct kv_copy){0});
}

void scheduler_plan(struct scheduler *scheduler, struct step *step) {
    const struct scheduler_options *options = &scheduler->options;
    const int first_entry = step->entry_count, stages = MAX(options->stages, 1);
    int budget = options->prefill_rows;
    struct sequence *sequence;
    secure_pages(scheduler);
    const int forced_depth = depth_of_forced_text(scheduler);
    int decodes = DIV_UP(scheduler->running_count, stages);
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        const bool in_pipeline = stages > 1 && sequence->known < sequence->length;
        if (rows_ready(sequence) == 1 && !in_pipeline && decodes-- > 0)
            plan_decode(scheduler, step, sequence, forced_depth);
        else if (rows_ready(sequence) > 1 && budget > 0)
            budget = plan_prefill(scheduler, step, sequence, budget, (struct kv_copy){0});
    }
    while (budget > 0 && (sequence = admission_next(scheduler))) {
        struct kv_copy copy;
        admit(scheduler, sequence, &copy);
        budget = plan_prefill(scheduler, step, sequence, budget, copy);
    }
    step_shift_pages(step, first_entry, options->part * options->pages, options->page_size);
}

bool scheduler_audit(struct scheduler *scheduler, ud_error *error) {
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) kv_pool_audit_table(scheduler->pool, &sequence->table);
    return kv_pool_audit(scheduler->pool, error);
}
