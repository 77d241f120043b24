#include "speculate/guidance.h"

#include "base/clock.h"
#include "sample/grammar/constraint.h"
#include "settings/settings.h"

/* A guess takes microseconds to check. A grammar that is far slower loses the rest, rather than hold up the
 * step once for each. */
static const double MOST_PRUNING_SECONDS = 0.02;

static bool is_guided(const struct round *round) {
    return round->decodes && round->constraint && constraint_holds(round->constraint);
}

void guidance_prune(struct round *round) {
    if (!is_guided(round)) return;
    struct draft_tree *tree = &round->state->tree;
    struct {
        grammar_state state;
        int number; /* among those that stay */
    } places[MAX_DRAFT_NODES] = {{constraint_state(round->constraint), 0}};
    int kept = 1;
    const double deadline = clock_seconds() + MOST_PRUNING_SECONDS;
    for (int i = 1; i < tree->count && clock_seconds() < deadline; i++) {
        struct draft_node node = tree->nodes[i];
        places[i].state = constraint_after(round->constraint, places[node.parent].state, node.token);
        if (places[i].state == GRAMMAR_REJECTED) continue;
        node.parent = places[node.parent].number;
        places[i].number = kept;
        tree->nodes[kept++] = node;
    }
    tree->count = kept;
}

void guidance_extend(struct round *round, struct tree_limits limits) {
    struct draft_tree *tree = &round->verified;
    round->first_forced = tree->count;
    if (!is_guided(round)) return;

    /* The nodes lie depth first, so first children follow one another. */
    grammar_state state = constraint_state(round->constraint);
    int last = 0;
    while (last + 1 < tree->count && tree->nodes[last + 1].parent == last)
        state = constraint_after(round->constraint, state, tree->nodes[++last].token);

    const struct token_list *forced = constraint_forced(
        round->constraint, state, MIN(limits.nodes - tree->count, limits.depth - tree->nodes[last].depth));
    const float odds = odds_of_forced(&round->state->odds);
    for (size_t i = 0; i < forced->count && tree->nodes[last].chance * odds >= limits.least_chance; i++) {
        const struct draft_node *parent = &tree->nodes[last];
        tree->nodes[tree->count] =
            (struct draft_node){forced->ids[i], last, parent->depth + 1, 1, parent->chance * odds, -1, -1};
        last = tree->count++;
    }
}

void guidance_learn(struct round *round) {
    if (!round->decodes || !round->constraint) return;
    const struct draft_tree *tree = &round->verified;
    bool missed = false;
    for (int node = round->first_forced; node < tree->count; node++)
        missed |= tree->nodes[node].parent == round->leaf;
    odds_learn_forced(&round->state->odds, MAX(round->leaf + 1 - round->first_forced, 0), missed);
}
