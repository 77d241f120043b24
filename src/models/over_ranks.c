/* Connecting a model's ranks, and the hand-over between its stages. */
#include "comm/comm.h"
#include "models/internal.h"

static bool check_groups(const char *what, int groups, int size, ud_error *error) {
    return size % groups == 0 ||
           FAIL(error, UD_ERR_INVALID, "there are %d groups of %s, but that must divide --tp-size %d", groups,
                what, size);
}

bool ranks_settle(struct model_ranks *ranks, const struct model_ranks *given,
                  const struct model_config *config, ud_error *error) {
    *ranks = *given;
    ranks->size = MAX(ranks->size, 1);
    ranks->stages = MAX(ranks->stages, 1);
    ranks->attention_groups = MAX(ranks->attention_groups, 1);
    if (ranks->size == 1) ranks->dispatch = DISPATCH_TENSOR;
    ranks->expert_groups = ranks->dispatch == DISPATCH_TENSOR ? MAX(ranks->expert_groups, 1) : ranks->size;
    if (ranks->size > MAX_STAGE_RANKS || ranks->stages > MAX_STAGES)
        return FAIL(error, UD_ERR_INVALID,
                    "--tp-size is %d and --pp-size %d, but at most %d and %d are allowed", ranks->size,
                    ranks->stages, MAX_STAGE_RANKS, MAX_STAGES);
    if (ranks->stages > config->layer_count)
        return FAIL(error, UD_ERR_INVALID,
                    "--pp-size is %d, but each stage needs a layer and the model has %d", ranks->stages,
                    config->layer_count);
    return check_groups("attention", ranks->attention_groups, ranks->size, error) &&
           check_groups("experts", ranks->expert_groups, ranks->size, error);
}

bool model_connect(struct model *model, struct device *device, struct comm_group *stage,
                   struct comm_group *pipeline, ud_error *error) {
    const struct model_ranks *ranks = &model->pass.ranks;
    const struct logger *logger = model->loader.logger;
    struct model_links *links = &model->links;
    if ((ranks->stages > 1 && !(links->pipeline = link_open(device, pipeline, logger, error))) ||
        (ranks->size > 1 && !(links->stage = link_open(device, stage, logger, error))))
        return false;
    links->undecided = links->stage ? stage : NULL;

    const int team = team_size(ranks, TEAM_HEAD);
    if (team == 1 || team == ranks->size || !is_last_stage(model)) return true;
    struct comm_group *group = comm_split(stage, ranks->rank / team, error);
    return group && (links->group = link_open(device, group, logger, error));
}

const struct model_links *links_of(const struct model *model) {
    return model->target ? &model->target->links : &model->links;
}

struct link *head_link(const struct model *model) {
    const struct model_links *links = links_of(model);
    return model->head.tokens.ways == model->pass.ranks.size ? links->stage : links->group;
}

void links_close(struct model_links *links) {
    link_close(links->stage);
    link_close(links->pipeline);
    link_close(links->group);
}

bool links_check(const struct model *model, ud_error *error) {
    const struct model_links *links = links_of(model);
    struct link *const in_order[] = {links->pipeline, links->stage, links->group};
    bool sound = true;
    for (size_t i = 0; i < COUNT_OF(in_order); i++)
        sound &= !in_order[i] || link_check(in_order[i], sound ? error : &(ud_error){0});
    return sound;
}

struct link_traffic model_traffic(const struct model *model) {
    const struct model_links *links = links_of(model);
    const struct link *const all[] = {links->group, links->stage, links->pipeline};
    struct link_traffic total = {0};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        if (!all[i]) continue;
        total.collectives += link_traffic(all[i]).collectives;
        total.bytes += link_traffic(all[i]).bytes;
    }
    return total;
}

/* Ranks have different shapes, so the fallback may have wrapped the devices of only some. */
void links_agree(struct model *model) {
    struct model_abilities *can = &model->can;
    if (!model->links.undecided) return;
    int64_t all[] = {can->picks, can->draws, can->repeats};
    ud_error error;
    if (!comm_minimum(model->links.undecided, all, COUNT_OF(all), &error))
        link_fail(model->links.stage, &error);
    *can = (struct model_abilities){all[0], all[1], all[2]};
    model->links.undecided = NULL;
}

/* The first `columns` of a buffer's rows go to the next stage, or come from the one before. */
static void hand_over(const struct model *model, bool sends, struct device_buffer *buffer, int width,
                      int columns) {
    const struct pass *pass = &model->pass;
    const struct block block = {0, pass->rows, 0, columns};
    if (block_is_empty(block)) return;
    struct block sent[MAX_STAGES] = {0}, received[MAX_STAGES] = {0};
    *(sends ? &sent[pass->ranks.stage + 1] : &received[pass->ranks.stage - 1]) = block;
    const struct exchange_op op = {.kind = EXCHANGE_PAIR,
                                   .in = sends ? buffer : NULL,
                                   .out = sends ? NULL : buffer,
                                   .in_width = width,
                                   .out_width = width,
                                   .out_rows = sends ? 0 : pass->rows,
                                   .sent = sent,
                                   .received = received};
    link_exchange(model->links.pipeline, pass->device, &op);
}

static void hand_over_all(const struct model *model, bool sends, int next_layer) {
    const int hidden = model->pass.config->hidden_size;
    int taps = 0;
    while (taps < model->taps.count && model->taps.layers[taps] < next_layer) taps++;
    hand_over(model, sends, model->pass.residual, hidden, hidden);
    hand_over(model, sends, model->tapped, model->taps.count * hidden, taps * hidden);
}

void stage_receive(struct model *model) {
    hand_over_all(model, false, model->pass.layers.first);
}

void stage_send(struct model *model) {
    hand_over_all(model, true, model->pass.layers.first + model->pass.layers.count);
}
