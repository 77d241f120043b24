#include "speculate/speculator.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "speculate/guidance.h"
#include "speculate/pace.h"

enum {
    PLAIN_STEP_INTERVAL =
        128, /* a step this often verifies nothing, so that the others have one to be compared with */
    LEAST_HORIZON =
        96, /* catching up must pay within this many tokens, or as many again as there have been */
};

/* While drafting does not seem to pay, this share of the time still goes into finding out. */
static const double PROBE_SHARE = 0.01;
/* A draft's cost follows each measurement, and drifts back to the first guess, lest a slow spell end all
 * measuring. */
static const double COST_SMOOTHING = 0.15, COST_DRIFT = 0.0005;
static const float HOPELESS_CHANCE = 0.05f;
/* A probe might show the odds to be this much better. */
static const float PROBE_HOPE = 0.2f;

/* Costs are in the pace's units. */
struct speculator {
    struct speculator_options options;
    struct arena arena;
    struct model_drafter *drafter; /* one of these two */
    struct ngram_corpus *corpus;
    struct odds odds;
    struct pace pace;

    double draft_cost;
    double spent;  /* on drafting the trees at hand */
    double credit; /* for probes */
    uint64_t decode_steps, probes;
    double step_start;

    float *chances;
    bool *wanted; /* per round: whether it takes part in the draft's next pass */
};

struct speculator *speculator_new(const struct speculator_options *options, ud_error *error) {
    struct speculator *speculator = allocate_zeroed(1, sizeof *speculator, "speculation", error);
    if (!speculator) return NULL;
    struct drafter_options drafter = options->drafter;
    struct arena *arena = &speculator->arena;
    drafter.odds = options->fixed_tree ? NULL : &speculator->odds;
    speculator->options = *options;
    speculator->draft_cost = options->draft_cost;
    pace_init(&speculator->pace, options->free_rows);
    if ((speculator->chances = arena_alloc(arena, drafter.bounds.sequences,
                                           drafter.shape.nodes * sizeof(float), "speculation", error)) &&
        (speculator->wanted =
             arena_alloc(arena, drafter.bounds.sequences, sizeof(bool), "speculation", error)) &&
        (drafter.model ? (speculator->drafter = drafter_new(&drafter, arena, error)) != NULL
                       : (speculator->corpus = ngram_new(&options->ngrams, error)) != NULL))
        return speculator;
    speculator_free(speculator);
    return NULL;
}

void speculator_free(struct speculator *speculator) {
    if (!speculator) return;
    ngram_free(speculator->corpus);
    arena_free(&speculator->arena);
    free(speculator);
}

void speculator_forget(struct speculator *speculator) {
    if (speculator->corpus) ngram_forget_all(speculator->corpus);
}

void speculator_copy_kv(struct speculator *speculator, int from_slot, int to_slot, int count) {
    if (speculator->drafter) drafter_copy_kv(speculator->drafter, from_slot, to_slot, count);
}

static bool all_decode(const struct round *rounds, int count) {
    for (int i = 0; i < count; i++)
        if (!rounds[i].decodes) return false;
    return true;
}

static int add_chances(float *chances, int count, const struct draft_tree *tree) {
    for (int node = 1; node < tree->count; node++) chances[count++] = tree->nodes[node].chance;
    return count;
}

/* A step with a prompt in it is bound by arithmetic already. */
static float least_chance_worth_a_row(struct speculator *speculator, const struct round *rounds, int count) {
    if (speculator->options.fixed_tree) return 0;
    if (!all_decode(rounds, count) || speculator->decode_steps++ % PLAIN_STEP_INTERVAL == 0) return INFINITY;
    int chances = 0;
    for (int i = 0; i < count; i++)
        chances = add_chances(speculator->chances, chances, &rounds[i].state->tree);
    const int guesses =
        pace_best_step(&speculator->pace, count, speculator->chances, chances, speculator->spent).guesses;
    return guesses ? speculator->chances[guesses - 1] : INFINITY;
}

void speculator_choose(struct speculator *speculator, struct round *rounds, int count) {
    for (struct round *round = rounds; round < rounds + count; round++) {
        if (round->decodes && (round->state->root_index != round->start || round->state->tree.count == 0))
            tree_reset(&round->state->tree, round->tokens[round->start]);
        guidance_prune(round);
    }
    const float least_chance = least_chance_worth_a_row(speculator, rounds, count);
    for (struct round *round = rounds; round < rounds + count; round++)
        if (round->decodes)
            tree_select(&round->state->tree, round_limits(round, least_chance), &round->verified);
    speculator->step_start = clock_seconds();
}

static void learn(struct speculator *speculator, struct round *rounds, int count, const struct batch *batch) {
    if (all_decode(rounds, count)) {
        pace_learn(&speculator->pace, batch->row_count, clock_seconds() - speculator->step_start);
        speculator->credit += PROBE_SHARE * pace_cost(&speculator->pace, batch->row_count);
    } else {
        speculator->pace.last_rows = 0;
    }
    speculator->draft_cost += COST_DRIFT * (speculator->options.draft_cost - speculator->draft_cost);
    odds_age(&speculator->odds);
    for (struct round *round = rounds; round < rounds + count; round++) {
        struct draft_state *state = round->state;
        if (round->decodes)
            odds_learn(&speculator->odds, &state->odds, &state->tree, round->tokens + round->start + 1,
                       round->kept);
        odds_age_sequence(&state->odds);
        state->rounds += round->decodes;
        state->root_index = round_end(round);
        state->tree.count = 0;
        if (round->goes_on) tree_reset(&state->tree, round->tokens[state->root_index]);
    }
}

/* The deepest node that could still become a token. */
static int useful_depth(const struct round *round) {
    return round->goes_on ? round->max_length - round_end(round) - 2 : 0;
}

static void draft_ngrams(struct speculator *speculator, struct round *round) {
    const struct draft_shape shape = speculator->options.drafter.shape;
    struct draft_state *state = round->state;
    struct draft_node *nodes = state->tree.nodes;
    ngram_draft(speculator->corpus, &state->reader, round->scope, round->tokens, round_end(round) + 1,
                shape.nodes, MIN(draft_depth(shape), useful_depth(round)), &state->tree);
    for (int node = 1; node < state->tree.count; node++)
        nodes[node].chance = nodes[nodes[node].parent].chance *
                             odds_of_guess(&speculator->odds, &state->odds, nodes[node].confidence);
}

static double pass_cost(const struct speculator *speculator, int rows) {
    return rows ? speculator->draft_cost * pace_cost(&speculator->pace, rows) : 0;
}

/* Whether a pass at this cost promises a better next step than the trees have now. `first` is the pass that
 * gives the roots children. */
static bool pass_pays(struct speculator *speculator, const struct round *rounds, int count, bool first,
                      double cost) {
    int sequences = 0, chances = 0;
    for (int i = 0; i < count; i++) {
        sequences += rounds[i].goes_on;
        chances = add_chances(speculator->chances, chances, &rounds[i].state->tree);
    }
    const double without =
        pace_best_step(&speculator->pace, sequences, speculator->chances, chances, speculator->spent).rate;
    for (int i = 0; i < count; i++)
        if (speculator->wanted[i])
            speculator->chances[chances++] =
                (first ? 1 : drafter_best_frontier(speculator->drafter, &rounds[i])) *
                odds_of_next(&speculator->odds, &rounds[i].state->odds);
    return pace_best_step(&speculator->pace, sequences, speculator->chances, chances,
                          speculator->spent + cost)
               .rate > without;
}

/* -1 for a round that cannot be drafted for. A prompt's last step drafts nothing, so that the first token is
 * not held up. */
static int backlog_of(const struct speculator *speculator, const struct round *round) {
    return round->decodes && useful_depth(round) > 0 ? drafter_backlog(speculator->drafter, round) : -1;
}

/* Not where the batch is so bound by arithmetic that better odds would change nothing. */
static bool probe_may_help(const struct speculator *speculator, const struct round *round, int count) {
    const double tokens = 1 + odds_of_next(&speculator->odds, &round->state->odds) + PROBE_HOPE;
    return count == 1 || tokens * pace_cost(&speculator->pace, count) >
                             pace_cost(&speculator->pace, 2 * count) + pass_cost(speculator, count);
}

/* Drafts one level for one sequence, in turn, if there is credit for it. The next token judges that without a
 * row. */
static void choose_probe(struct speculator *speculator, const struct round *rounds, int count) {
    const int turn = (int)(speculator->probes++ % count), backlog = backlog_of(speculator, &rounds[turn]);
    memset(speculator->wanted, 0, count * sizeof *speculator->wanted);
    speculator->wanted[turn] = backlog >= 0 && speculator->credit >= pass_cost(speculator, 1 + backlog) &&
                               probe_may_help(speculator, &rounds[turn], count);
    if (speculator->wanted[turn]) speculator->credit = 0;
}

/* Marks the rounds whose roots are to get children. False if that does not pay. */
static bool choose_sequences(struct speculator *speculator, const struct round *rounds, int count) {
    const bool fixed = speculator->options.fixed_tree;
    const double token_cost = pace_cost(&speculator->pace, count) / count;
    int sequences = 0;
    double catching_up = 0; /* for each step of its horizon */
    bool prompts_remain = false;
    for (int i = 0; i < count; i++) {
        const struct round *round = &rounds[i];
        const int backlog = backlog_of(speculator, round);
        const double cost = backlog > 0
                                ? pass_cost(speculator, backlog) /
                                      MIN(useful_depth(round), MAX(round->state->rounds, LEAST_HORIZON))
                                : 0;
        /* One long prompt must not spoil it for the others. */
        speculator->wanted[i] =
            backlog >= 0 &&
            (fixed || cost < token_cost * odds_of_next(&speculator->odds, &round->state->odds) / 2);
        sequences += speculator->wanted[i];
        catching_up += speculator->wanted[i] ? cost : 0;
        prompts_remain |= !round->decodes && !round->goes_on;
    }
    return fixed ||
           (sequences > 0 && !prompts_remain &&
            pass_pays(speculator, rounds, count, true, pass_cost(speculator, sequences) + catching_up));
}

static bool choose_deeper(struct speculator *speculator, const struct round *rounds, int count) {
    const bool fixed = speculator->options.fixed_tree;
    int sequences = 0;
    for (int i = 0; i < count; i++) {
        speculator->wanted[i] =
            speculator->wanted[i] &&
            drafter_best_frontier(speculator->drafter, &rounds[i]) > (fixed ? 0 : HOPELESS_CHANCE);
        sequences += speculator->wanted[i];
    }
    return sequences > 0 &&
           (fixed || pass_pays(speculator, rounds, count, false,
                               pass_cost(speculator, sequences * speculator->options.drafter.shape.top_k)));
}

/* A pass that only follows the target makes no logits, so it says little of one that does. Catching up is
 * paid once, so it is no part of what a round costs. */
static void note_pass(struct speculator *speculator, int count, double seconds) {
    const int rows = drafter_rows(speculator->drafter);
    int sequences = 0;
    for (int i = 0; i < count; i++) sequences += speculator->wanted[i];
    if (sequences == 0 || rows == 0 || !speculator->pace.unit_seconds) return;
    const double share = seconds / speculator->pace.unit_seconds / pace_cost(&speculator->pace, rows);
    speculator->draft_cost +=
        COST_SMOOTHING * (fmin(share, 2 * speculator->draft_cost) - speculator->draft_cost);
    speculator->spent +=
        pass_cost(speculator, MIN(rows, sequences * draft_rows(speculator->options.drafter.shape)));
}

static bool draft_with_model(struct speculator *speculator, struct round *rounds, int count,
                             ud_error *error) {
    const bool pays = choose_sequences(speculator, rounds, count);
    if (!pays) choose_probe(speculator, rounds, count);
    for (bool first = true; first || (pays && choose_deeper(speculator, rounds, count)); first = false) {
        const double start = clock_seconds();
        if (!(first ? drafter_begin : drafter_deepen)(speculator->drafter, rounds, speculator->wanted, count,
                                                      error))
            return false;
        note_pass(speculator, count, clock_seconds() - start);
    }
    return true;
}

bool speculator_draft(struct speculator *speculator, struct round *rounds, int count,
                      const struct batch *batch, ud_error *error) {
    learn(speculator, rounds, count, batch);
    speculator->spent = 0;
    if (speculator->drafter) {
        drafter_note_rows(speculator->drafter, batch);
        return draft_with_model(speculator, rounds, count, error);
    }
    for (int i = 0; i < count; i++)
        if (rounds[i].decodes && rounds[i].goes_on) draft_ngrams(speculator, &rounds[i]);
    return true;
}
