#include "speculate/executor.h"

static struct local_executor *local_of(struct executor *executor) {
    return (struct local_executor *)executor;
}

static struct launch launch(struct executor *executor, const struct model_input *given, enum yield yield,
                            const struct draw_rule *rules) {
    struct local_executor *local = local_of(executor);
    struct model_input input = *given;
    input.batch.earlier_picks = local->unread_count ? local->unread[0] : NULL;
    model_forward(local->model, &input);
    struct device_picks *picks =
        yield == YIELD_TOKENS ? model_pick(local->model, input.output_count, rules) : NULL;
    if (!picks) return (struct launch){0};
    local->unread[local->unread_count++] = picks;
    return (struct launch){.gives_tokens = true, .can_wait = true, .chains = true};
}

static bool read_logits(struct executor *executor, int first, int count, float *logits, ud_error *error) {
    return model_read_logits(local_of(executor)->model, first, count, logits, error);
}

static bool read_tokens(struct executor *executor, int32_t *tokens, ud_error *error) {
    struct local_executor *local = local_of(executor);
    struct device_picks *picks = local->unread[0];
    local->unread[0] = local->unread[1];
    local->unread_count--;
    return model_read_picks(local->model, picks, tokens, error);
}

static void copy_kv(struct executor *executor, int from_slot, int to_slot, int count) {
    model_copy_kv(local_of(executor)->model, from_slot, to_slot, count);
}

static bool await(struct executor *executor, ud_error *error) {
    return read_logits(executor, 0, 0, &(float){0}, error);
}

struct executor *local_executor_init(struct local_executor *local, struct model *model) {
    static const struct executor_ops ops = {launch, read_logits, read_tokens, copy_kv, await};
    *local = (struct local_executor){{&ops, model_facts(model), model_token_map(model)}, .model = model};
    return &local->executor;
}
