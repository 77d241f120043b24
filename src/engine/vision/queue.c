#include "engine/vision/queue.h"

#include "engine/admission.h"
#include "engine/delivery.h"

/* Encoding runs only this many waiting sequences ahead for each encoder, since features take room. */
enum { LOOKAHEAD = 8 };

bool encoding_queue_init(struct encoding_queue *queue, const struct encoding_options *options,
                         struct step *steps, size_t step_count, struct arena *arena, ud_error *error) {
    *queue = (struct encoding_queue){.options = *options};
    feature_cache_init(&queue->cache, options->cache_bytes);
    if (options->encoders == 0) return true;
    queue->views =
        arena_alloc(arena, step_count + 1, options->encoders * sizeof *queue->views, "a step", error);
    for (size_t i = 0; queue->views && i < step_count; i++)
        steps[i].tasks = queue->views + (i + 1) * options->encoders;
    return queue->views != NULL;
}

static void end_view(struct encoding_task *view) {
    if (view->generation) generation_release(view->generation);
    view->generation = NULL;
}

void encoding_queue_free(struct encoding_queue *queue) {
    for (int i = 0; queue->views && i < queue->options.encoders; i++) end_view(&queue->views[i]);
    feature_cache_clear(&queue->cache);
}

/* The first picture, of those that the sequence will run rows of, that is not done; or the count of them all.
 */
static size_t first_missing(const struct scheduler *scheduler, const struct sequence *sequence) {
    const struct expanded_prompt *prompt = &sequence->generation->request.prompt;
    struct features *const *features = sequence->generation->features;
    const struct prefix prefix = reusable_prefix(sequence);
    int cached = -1;
    for (size_t i = 0; i < prompt->picture_count; i++) {
        if (features && features_are_done(features[i])) continue;
        if (cached < 0) cached = kv_pool_match(scheduler->pool, &prefix).tokens;
        if (prompt->pictures[i].start + prompt->pictures[i].length > cached) return i;
    }
    return prompt->picture_count;
}

bool encoding_is_complete(struct scheduler *scheduler, const struct sequence *sequence) {
    ud_generation *generation = sequence->generation;
    scheduler_set_has_features(scheduler, generation,
                               first_missing(scheduler, sequence) ==
                                   generation->request.prompt.picture_count);
    return generation->has_features;
}

/* Gives idle encoders the picture's views that nobody has begun. */
static void begin_views(struct encoding_queue *queue, ud_generation *generation, size_t index) {
    const struct picture *picture = generation->request.prompt.pictures[index].picture;
    struct features *features = generation->features[index];
    for (int i = 0; i < queue->options.encoders && features->begun != features->all_views; i++) {
        if (queue->views[i].generation) continue;
        const int view = __builtin_ctz(~features->begun);
        features->begun |= 1U << view;
        atomic_fetch_add(&generation->references, 1);
        queue->views[i] = (struct encoding_task){
            generation, picture, features, view,
            .slice.view = picture_view(&queue->options.config->vision, &picture->plan, view)};
    }
}

static bool want_features(struct encoding_queue *queue, struct scheduler *scheduler,
                          const struct sequence *sequence, ud_error *error) {
    ud_generation *generation = sequence->generation;
    const struct expanded_prompt *prompt = &generation->request.prompt;
    if (!generation->features &&
        !(generation->features =
              allocate_zeroed(prompt->picture_count, sizeof(struct features *), "the request", error)))
        return false;
    bool all_done = true;
    for (size_t i = first_missing(scheduler, sequence); i < prompt->picture_count; i++) {
        struct features **features = &generation->features[i];
        if (!*features && !(*features = feature_cache_take(&queue->cache, queue->options.config,
                                                           &generation->scope, &prompt->pictures[i], error)))
            return false;
        if ((*features)->failure.status != UD_OK) {
            *error = (*features)->failure;
            return false;
        }
        all_done &= features_are_done(*features);
        begin_views(queue, generation, i);
    }
    scheduler_set_has_features(scheduler, generation, all_done);
    return true;
}

/* Of the foremost standing only. Returns false if it ended a request, which changes the line-up. */
static bool want_foremost(struct encoding_queue *queue, struct scheduler *scheduler, enum lineup_kind kind) {
    const struct lineup *lineup = &scheduler->lineups[kind];
    const struct sequence *const first = lineup_next(lineup, NULL), *sequence = first;
    for (int left = LOOKAHEAD * queue->options.encoders;
         left > 0 && sequence && sequence->places[kind].standing == first->places[kind].standing;
         left--, sequence = lineup_next(lineup, sequence)) {
        ud_error error;
        if (want_features(queue, scheduler, sequence, &error)) continue;
        deliver_error(scheduler, sequence->generation, &error);
        return false;
    }
    return true;
}

static bool look_ahead(struct encoding_queue *queue, struct scheduler *scheduler) {
    return want_foremost(queue, scheduler, PICTURED_BY_PRIORITY) &&
           want_foremost(queue, scheduler, PICTURED_BY_ARRIVAL);
}

void encoding_queue_plan(struct encoding_queue *queue, struct scheduler *schedulers, int parts,
                         struct step *step) {
    const struct encoding_options *options = &queue->options;
    struct encoding_task *const views = queue->views;
    step->encodes = false;
    for (int i = 0; i < options->encoders; i++) {
        if (!views[i].generation ||
            (views[i].generation->open_sequences > 0 && views[i].features->failure.status == UD_OK))
            continue;
        views[i].features->begun &= ~(1U << views[i].view); /* another request may want it yet */
        end_view(&views[i]);
    }
    for (int part = 0; options->encoders && part < parts;) part += look_ahead(queue, &schedulers[part]);
    for (int i = 0; i < options->encoders; i++) {
        if (views[i].generation) encoder_next_slice(options->config, options->slice_flops, &views[i].slice);
        step->tasks[i] = views[i];
        if (!views[i].generation) continue;
        step->encodes = true;
        atomic_fetch_add(&views[i].generation->references, 1);
        if (views[i].slice.last) end_view(&views[i]);
    }
}

const ud_error *encoding_queue_deliver(const struct encoding_queue *queue, const struct step *step,
                                       struct engine_totals *totals) {
    const ud_error *fault = NULL;
    for (int i = 0; step->encodes && i < queue->options.encoders; i++) {
        struct encoding_task *task = &step->tasks[i];
        if (!task->generation) continue;
        struct features *features = task->features;
        if (task->outcome.status == UD_ERR_DEVICE) fault = &task->outcome;
        if (features->failure.status == UD_OK) features->failure = task->outcome;
        if (features->failure.status == UD_OK && task->slice.last) {
            features->done |= 1U << task->view;
            totals->encoded_pictures += features_are_done(features);
        }
        end_view(task);
    }
    return fault;
}
