#include "engine/load/joining.h"

#include "device/host.h"
#include "settings/speculation.h"

/* Tokens can stay on a device only where each rank holds all of them, and one pass follows from the last
 * without the host. */
static bool may_chain(const ud_engine *engine) {
    return engine->device->ops->new_picks && !engine->settings.disable_overlap_schedule &&
           speculation_shape(&engine->settings).algorithm == DRAFT_NONE &&
           ranks_along(engine, AXIS_STAGE) == 1 && ranks_along(engine, AXIS_ATTENTION_DATA) == 1;
}

struct model_ranks joining_model_ranks(const ud_engine *engine) {
    const struct rank_place *place = comm_place(engine->world);
    return (struct model_ranks){
        .rank = place->along[AXIS_TENSOR].index,
        .size = place->along[AXIS_TENSOR].size,
        .stage = place->along[AXIS_STAGE].index,
        .stages = place->along[AXIS_STAGE].size,
        .attention_groups = place->along[AXIS_ATTENTION_DATA].size,
        .expert_groups = place->along[AXIS_EXPERT].size,
        .dispatch = place->dispatch,
        .dispatch_capacity = place->dispatch_capacity,
        .head_by_group = place->own_lm_head,
        .overlap_shared = place->overlap_shared_experts,
        .whole_embedding = may_chain(engine),
    };
}

/* Something that all ranks must have alike. */
struct term {
    const char *name;
    int64_t value;
};

enum { MAX_TERMS = 16 };

static bool check_alike(const ud_engine *engine, const struct term *terms, size_t count, ud_error *error) {
    int64_t bounds[2 * MAX_TERMS];
    for (size_t i = 0; i < count; i++) {
        bounds[2 * i] = terms[i].value;
        bounds[2 * i + 1] = -terms[i].value;
    }
    if (!comm_minimum(comm_along(engine->world, AXIS_WORLD), bounds, 2 * count, error)) return false;
    for (size_t i = 0; i < count; i++)
        if (bounds[2 * i] != -bounds[2 * i + 1])
            return FAIL(error, UD_ERR_INVALID,
                        "the ranks differ in %s, from %lld to %lld; give every host the same model and flags",
                        terms[i].name, (long long)bounds[2 * i], (long long)-bounds[2 * i + 1]);
    return true;
}

bool joining_connect(ud_engine *engine, ud_error *error) {
    const struct model_facts *facts = model_facts(engine->model);
    const struct draft_shape shape = speculation_shape(&engine->settings);
    const struct term terms[] = {
        {"the model's layers", engine->config.layer_count},
        {"the model's hidden size", engine->config.hidden_size},
        {"the model's vocabulary", facts->logit_count},
        {"the bytes of the model's weights", (int64_t)facts->whole_weight_bytes},
        {"the bytes of the draft's weights", facts->draft ? (int64_t)facts->draft->whole_weight_bytes : 0},
        {"the rows of a draft", draft_rows(shape)},
        {"whether they have found an accelerator (see --device)", !device_is_host(engine->device)},
        {"whether their device has collectives", engine->device->ops->join != NULL},
        {"whether steps overlap on the device", may_chain(engine)},
    };
    return check_alike(engine, terms, COUNT_OF(terms), error) &&
           model_connect(engine->model, engine->device, comm_along(engine->world, AXIS_TENSOR),
                         comm_along(engine->world, AXIS_STAGE), error);
}

bool joining_agree_on_sizes(ud_engine *engine, ud_error *error) {
    struct sizes *sizes = &engine->sizes;
    const struct term terms[] = {
        {"--page-size", sizes->kv.page_size},
        {"--context-length", sizes->context_length},
        {"--max-running-requests", sizes->bounds.sequences},
        {"the number of the KV cache's type", sizes->kv.dtype},
    };
    int64_t least[] = {sizes->pages, sizes->prefill_rows};
    if (!check_alike(engine, terms, COUNT_OF(terms), error) ||
        !comm_minimum(comm_along(engine->world, AXIS_WORLD), least, COUNT_OF(least), error))
        return false;
    sizes_lower(sizes, (int)least[0], (int)least[1]);
    return true;
}

static bool agree_on_layout(ud_engine *engine, ud_error *error) {
    const struct device_ops *ops = fallback_device(engine->fallback)->ops;
    const bool picks = may_chain(engine) && ops->new_picks;
    int64_t can[] = {picks, picks && ops->draw_tokens};
    if (!comm_minimum(comm_along(engine->world, AXIS_WORLD), can, COUNT_OF(can), error)) return false;
    engine->layout =
        rank_layout_of(comm_place(engine->world), engine->sizes.bounds, model_facts(engine->model));
    engine->layout.chains_picks = can[0];
    engine->layout.chains_draws = can[1];
    return true;
}

static bool open_channels(ud_engine *engine, ud_error *error) {
    const struct rank_position replica = comm_place(engine->world)->along[AXIS_REPLICA];
    engine->channels =
        arena_alloc(&engine->arena, replica.size, sizeof(struct comm_group *), "the ranks", error);
    for (int i = 0; engine->channels && i < replica.size; i++) {
        const bool member = is_first_rank(engine) || replica.index == i;
        if (!(engine->channels[i] = comm_split(comm_along(engine->world, AXIS_WORLD), member, error)))
            return false;
    }
    return engine->channels != NULL;
}

bool joining_finish(ud_engine *engine, ud_error *error) {
    const int ranks = ranks_along(engine, AXIS_WORLD);
    const double own = engine->sizes.weight_bytes;
    double *weights = arena_alloc(&engine->arena, ranks, sizeof own, "the ranks", error);
    engine->rank_weight_bytes = weights;
    return weights && agree_on_layout(engine, error) && (ranks == 1 || open_channels(engine, error)) &&
           comm_all_gather_even(comm_along(engine->world, AXIS_WORLD), &own, weights, sizeof own, error);
}

struct rank_share_options joining_share_options(const ud_engine *engine, int replica) {
    return (struct rank_share_options){engine->world,
                                       engine->channels[replica],
                                       &engine->layout,
                                       {engine->model, engine->draft},
                                       engine->pool};
}

void joining_fail(ud_engine *engine, ud_error *error) {
    if (engine->world && comm_is_sound(engine->world, error)) comm_fail(engine->world, error);
}
