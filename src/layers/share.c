#include "layers/share.h"

/* Devices work in whole panels, so shares start at multiples of a granule, unless that would leave a rank
 * so few of them that the shares are far from even. */
enum { GRANULE = 32, LEAST_GRANULES = 4 };

int team_size(const struct model_ranks *ranks, enum team team) {
    const int stage = MAX(ranks->size, 1), attention = stage / MAX(ranks->attention_groups, 1);
    const int sizes[] = {
        [TEAM_ALONE] = 1,
        [TEAM_ATTENTION] = attention,
        [TEAM_EXPERTS] = stage / MAX(ranks->expert_groups, 1),
        [TEAM_SHARED] = ranks->dispatch == DISPATCH_TENSOR ? stage : 1,
        [TEAM_HEAD] = ranks->head_by_group ? attention : stage,
        [TEAM_STAGE] = stage,
    };
    return sizes[team];
}

struct share share_evenly(int total, int ways, int index) {
    const int least = total / ways, larger = total % ways;
    return (struct share){index * least + MIN(index, larger), least + (index < larger)};
}

struct cut cut_columns(const struct model_ranks *ranks, enum team team, int total) {
    return (struct cut){.units = total, .size = 1, .ways = team_size(ranks, team)};
}

struct cut cut_heads(const struct model_ranks *ranks, struct head_shape shape, int head_size) {
    return (struct cut){shape.heads, head_size, team_size(ranks, TEAM_ATTENTION), shape.kv_heads};
}

static struct share plain_units(struct cut cut, int index) {
    int granule = GRANULE;
    while (granule > 1 && cut.units < LEAST_GRANULES * granule * cut.ways) granule /= 2;
    const struct share share =
        share_times(share_evenly(DIV_UP(cut.units, granule), cut.ways, index), granule);
    return (struct share){share.first, MIN(share.count, cut.units - share.first)};
}

static struct share head_units(struct cut cut, int index) {
    const int group = cut.units / cut.kv_heads;
    if (cut.ways <= cut.kv_heads) return share_times(share_evenly(cut.kv_heads, cut.ways, index), group);
    for (int kv_head = 0;; kv_head++) {
        const struct share holders = share_evenly(cut.ways, cut.kv_heads, kv_head);
        if (index >= holders.first + holders.count) continue;
        const struct share heads = share_evenly(group, holders.count, index - holders.first);
        return (struct share){kv_head * group + heads.first, heads.count};
    }
}

struct share cut_share(struct cut cut, int rank) {
    return share_times((cut.kv_heads ? head_units : plain_units)(cut, rank % cut.ways), cut.size);
}

struct share cut_kept(struct cut cut, int rank) {
    const struct share share = cut_share(cut, rank);
    return share.count || cut.units == 0 ? share : (struct share){share.first - cut.size, cut.size};
}

struct head_share share_heads(const struct model_ranks *ranks, struct head_shape shape) {
    const struct share heads = cut_kept(cut_heads(ranks, shape, 1), ranks->rank);
    const int first_kv = (int)((int64_t)heads.first * shape.kv_heads / shape.heads),
              end_kv = (int)DIV_UP((int64_t)(heads.first + heads.count) * shape.kv_heads, shape.heads);
    return (struct head_share){heads, {first_kv, end_kv - first_kv}};
}

struct share experts_of_group(const struct model_ranks *ranks, int experts, int group) {
    return share_evenly(experts, MAX(ranks->expert_groups, 1), group);
}

struct share share_experts(const struct model_ranks *ranks, int experts) {
    const struct share share = experts_of_group(ranks, experts, ranks->rank / team_size(ranks, TEAM_EXPERTS));
    return share.count || experts == 0 ? share : (struct share){experts - 1, 1};
}
