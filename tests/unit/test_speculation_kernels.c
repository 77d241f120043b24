/* The public speculation kernels against SGLang's results, and against plain versions that know only each
 * node's parent. */
#include <math.h>

#include "unit/dice.h"
#include "unit/unit.h"
#include "updraft/speculation.h"

enum { MAX_BATCH = 3, MAX_NODES = 12, MAX_VOCAB = 20, PLACES = MAX_BATCH * MAX_NODES, UNWRITTEN = -1 };

struct results {
    int32_t predicts[PLACES], accept_index[PLACES], accept_token_num[MAX_BATCH];
    float draft_probs[PLACES * MAX_VOCAB];
};

static struct {
    ud_draft_trees trees;
    ud_tree_sampling sampling;
    int64_t tokens[PLACES], index[PLACES], child[PLACES], sibling[PLACES], predicted[PLACES];
    float samples[PLACES], final_samples[MAX_BATCH], probs[PLACES * MAX_VOCAB];
    struct results out;
} batch;

static ud_error error;

#define SET(array, ...)                                                                                      \
    memcpy(array, (__typeof__((array)[0])[]){__VA_ARGS__}, sizeof((__typeof__((array)[0])[]){__VA_ARGS__}))
#define assert_holds(array, ...)                                                                             \
    assert_memory_equal(array, ((__typeof__((array)[0])[]){__VA_ARGS__}),                                    \
                        sizeof((__typeof__((array)[0])[]){__VA_ARGS__}))

static void clear_results(void) {
    memset(&batch.out, UNWRITTEN, sizeof batch.out);
    memset(batch.out.draft_probs, 0, sizeof batch.out.draft_probs);
}

/* Trees of a root alone. */
static void begin(int trees, int nodes, int steps, int vocab) {
    memset(&batch, 0, sizeof batch);
    batch.trees = (ud_draft_trees){sizeof batch.trees,
                                   trees,
                                   nodes,
                                   steps,
                                   (size_t)trees * nodes,
                                   batch.tokens,
                                   batch.index,
                                   batch.child,
                                   batch.sibling,
                                   batch.out.predicts,
                                   batch.out.accept_index,
                                   batch.out.accept_token_num};
    batch.sampling = (ud_tree_sampling)UD_TREE_SAMPLING_INIT;
    batch.sampling.vocab_size = vocab;
    batch.sampling.uniform_samples = batch.samples;
    batch.sampling.uniform_samples_for_final_sampling = batch.final_samples;
    batch.sampling.target_probs = batch.probs;
    batch.sampling.draft_probs = batch.out.draft_probs;
    for (int at = 0; at < PLACES; at++) {
        batch.index[at] = at;
        batch.child[at] = batch.sibling[at] = -1;
        batch.samples[at] = 0.5f;
    }
    clear_results();
}

static bool verify(void) {
    return ud_verify_tree_greedy(&batch.trees, batch.predicted, &error);
}

static bool sample(void) {
    return ud_tree_speculative_sampling_target_only(&batch.trees, &batch.sampling, &error);
}

/* ---- Known results ---- */

/* The two trees of SGLang's kernel tests, whose target is certain of every token. */
static void begin_published(void) {
    begin(2, 6, 4, MAX_VOCAB);
    SET(batch.tokens, 0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12);
    SET(batch.child, 1, 2, -1, 4, 5, -1, 4, 2, 3, -1, 5, -1);
    SET(batch.sibling, -1, 3, -1, -1, -1, -1, -1, -1, -1, -1, 1, -1);
    SET(batch.predicted, 3, 18, 18, 4, 5, 18, 11, 18, 18, 18, 12, 18);
    for (int at = 0; at < 12; at++) batch.probs[at * MAX_VOCAB + batch.predicted[at]] = 1;
}

static void gives_the_results_that_sglang_publishes(void **state) {
    (void)state;
    for (int sampled = 0; sampled < 2; sampled++) {
        begin_published();
        assert_true(sampled ? sample() : verify());
        assert_holds(batch.out.predicts, 3, -1, -1, 4, 5, 18, 11, -1, -1, -1, 12, 18);
        assert_holds(batch.out.accept_index, 0, 3, 4, 5, 6, 10, 11, -1);
        assert_holds(batch.out.accept_token_num, 3, 2);
    }
    begin_published();
    batch.sampling.threshold_single = batch.sampling.threshold_acc = 0;
    assert_true(sample());
    assert_holds(batch.out.predicts, 1, 2, 18, -1, -1, -1, 11, -1, -1, -1, 12, 18);
    assert_holds(batch.out.accept_index, 0, 1, 2, -1, 6, 10, 11, -1);
    assert_holds(batch.out.accept_token_num, 2, 2);
}

/* An EAGLE tree of 3 steps, top-k 2 and 6 nodes: the paths 0-1-3-5 and 0-2-4. */
static void begin_eagle(int vocab) {
    begin(1, 6, 4, vocab);
    SET(batch.tokens, 0, 1, 2, 0, 2, 1);
    SET(batch.child, 1, 3, 4, 5, -1, -1);
    SET(batch.sibling, -1, 2, -1, -1, -1, -1);
}

static void follows_each_branch_of_an_eagle_tree(void **state) {
    (void)state;
    begin_eagle(4);
    SET(batch.predicted, 1, 0, 2, 1, 3, 3);
    assert_true(verify());
    assert_holds(batch.out.accept_index, 0, 1, 3, 5);
    assert_holds(batch.out.predicts, 1, 0, -1, 1, -1, 3);

    clear_results();
    batch.predicted[0] = 2;
    assert_true(verify());
    assert_holds(batch.out.accept_index, 0, 2, 4, -1);
    assert_holds(batch.out.predicts, 2, -1, 2, -1, 3, -1);
}

static void never_emits_an_impossible_token(void **state) {
    const struct {
        float probs[4], sample, final_sample;
        int accepted, token;
    } cases[] = {
        {{0, 0, 0, 1}, 0, 0, 0, 3},                /* a sample of 0 */
        {{0.5f, 0.25f, 0.25f, 0}, 1, 1, 0, 0},     /* a final sample of 1 */
        {{0, 0.5f, 0.4999f, 0}, 1, 0.75f, 0, 2},   /* no mass outside the children */
        {{0.5f, 0.25f, 0.25f, 0}, 0.25f, 0, 1, 1}, /* a sample equal to the sum accepts */
    };
    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        begin(1, 3, 2, 4);
        SET(batch.tokens, 0, 1, 2);
        batch.child[0] = 1;
        batch.sibling[1] = 2;
        for (int node = 0; node < 3; node++)
            memcpy(batch.probs + 4 * node, cases[i].probs, sizeof cases[i].probs);
        batch.samples[0] = cases[i].sample;
        batch.final_samples[0] = cases[i].final_sample;
        assert_true(sample());
        assert_int_equal(batch.out.accept_token_num[0], cases[i].accepted);
        assert_int_equal(batch.out.predicts[0], cases[i].token);
    }
}

/* ---- Random trees ---- */

/* Nodes in the order in which siblings are tried, each with its parent; -1 is a root or a spare node. */
static int order[PLACES], parent[PLACES];

static void shuffle(struct dice *dice, int *values, int count) {
    for (int i = count - 1; i > 0; i--) {
        const int other = roll(dice, i + 1), value = values[i];
        values[i] = values[other];
        values[other] = value;
    }
}

static void draw_tree(struct dice *dice, int first) {
    const int nodes = (int)batch.trees.num_draft_tokens, spare = roll(dice, MIN(nodes, 3));
    int length[PLACES] = {0};
    for (int at = first; at < first + nodes; at++) order[at] = at, parent[at] = -1;
    shuffle(dice, order + first + 1, nodes - 1);
    length[first] = 1;
    for (int i = 1; i < nodes - spare; i++) {
        const int node = order[first + i], above = order[first + roll(dice, i)];
        int64_t *link = &batch.child[above];
        while (*link >= 0) link = &batch.sibling[first + *link];
        *link = node - first;
        parent[node] = above;
        length[node] = length[above] + 1;
        batch.trees.num_spec_step = MAX(batch.trees.num_spec_step, (size_t)length[node]);
    }
    for (int i = nodes - spare; i < nodes; i++)
        batch.child[order[first + i]] = batch.tokens[order[first + i]] = 99;
}

/* Probabilities and samples are multiples of 1/32, so sums are exact and ties are real. */
static void draw_batch(struct dice *dice) {
    const int trees = 1 + roll(dice, MAX_BATCH), nodes = 1 + roll(dice, MAX_NODES);
    const int vocab = ONE_OF(dice, int, 1, 2, 3, 5, MAX_VOCAB), drafted = roll(dice, 2);
    int index[PLACES];
    begin(trees, nodes, 1 + roll(dice, 3), vocab);
    for (int at = 0; at < PLACES; at++) index[at] = at;
    shuffle(dice, index, trees * nodes);
    for (int at = 0; at < trees * nodes; at++) {
        batch.index[at] = index[at];
        batch.tokens[at] = roll(dice, vocab);
        batch.predicted[at] = roll(dice, vocab);
        batch.samples[at] = (float)(1 + roll(dice, 31)) / 32;
        for (int i = 0; i < 32; i++) batch.probs[at * vocab + roll(dice, vocab)] += 1.0f / 32;
        for (int i = 0; drafted && i < 8; i++)
            batch.out.draft_probs[at * vocab + roll(dice, vocab)] += 1.0f / 32;
    }
    for (int tree = 0; tree < trees; tree++) {
        draw_tree(dice, tree * nodes);
        batch.final_samples[tree] = (float)roll(dice, 32) / 32;
    }
    batch.sampling.threshold_single = ONE_OF(dice, float, 1, 1, 0.25f, 0);
    batch.sampling.threshold_acc = ONE_OF(dice, float, 1, 1, 0.5f, 0);
    if (!drafted && roll(dice, 2)) batch.sampling.draft_probs = NULL;
}

static int plain_child(struct results *out, int first, int node, bool sampled) {
    const ud_tree_sampling *rule = &batch.sampling;
    double sum = 0;
    for (size_t i = 0; i < batch.trees.num_draft_tokens; i++) {
        const int child = order[first + i];
        if (parent[child] != node) continue;
        const size_t at = node * rule->vocab_size + batch.tokens[child];
        sum += batch.probs[at];
        if (sampled ? (sum > 0 && sum >= batch.samples[node] * rule->threshold_acc) ||
                          batch.probs[at] >= rule->threshold_single
                    : batch.tokens[child] == batch.predicted[batch.index[node]])
            return child;
        if (sampled) out->draft_probs[at] = batch.probs[at];
    }
    return -1;
}

static int plain_draw(const float *target, const float *draft, float fraction) {
    const int vocab = (int)batch.sampling.vocab_size;
    float sums[MAX_VOCAB + 1] = {0};
    for (int i = 0; i < vocab; i++) sums[i + 1] = sums[i] + fmaxf(target[i] - (draft ? draft[i] : 0), 0);
    for (int i = 0; i < vocab; i++)
        if (sums[i + 1] > fraction * sums[vocab]) return i;
    return plain_draw(target, NULL, fraction);
}

static void plain_walk(struct results *out, int tree, bool sampled) {
    const int first = tree * (int)batch.trees.num_draft_tokens, steps = (int)batch.trees.num_spec_step;
    int node = first, count = 0;
    for (int child; (child = plain_child(out, first, node, sampled)) >= 0; node = child) {
        out->accept_index[tree * steps + count++] = (int32_t)batch.index[node];
        out->predicts[batch.index[node]] = (int32_t)batch.tokens[child];
    }
    const size_t row = node * batch.sampling.vocab_size;
    out->accept_index[tree * steps + count] = (int32_t)batch.index[node];
    out->accept_token_num[tree] = count;
    out->predicts[batch.index[node]] =
        sampled ? plain_draw(batch.probs + row, count + 1 < steps ? out->draft_probs + row : NULL,
                             batch.final_samples[tree])
                : (int32_t)batch.predicted[batch.index[node]];
}

static void walks_random_trees_as_the_plain_version_does(void **state) {
    struct dice dice = {1, 0};
    int long_paths[2] = {0};
    (void)state;
    for (int round = 0; round < 3000; round++) {
        const bool sampled = round % 2;
        draw_batch(&dice);
        struct results expected = batch.out;
        for (int tree = 0; tree < (int)batch.trees.batch_size; tree++) plain_walk(&expected, tree, sampled);
        if (!batch.sampling.draft_probs) memset(expected.draft_probs, 0, sizeof expected.draft_probs);
        if (!(sampled ? sample() : verify())) fail_msg("round %d: %s", round, error.message);
        assert_memory_equal(&batch.out, &expected, sizeof expected);
        long_paths[sampled] += expected.accept_token_num[0] >= 3;
    }
    assert_true(long_paths[0] > 20 && long_paths[1] > 20);
}

/* ---- The distribution ---- */

/* A sequence is a number in base VOCAB, after a leading 1 so that each prefix has a number of its own. */
enum { VOCAB = 3, SEQUENCES = VOCAB * VOCAB * VOCAB * VOCAB, DRAWS = 30000 };

static void target_after(int prefix, float *probs) {
    float sum = 0;
    for (int token = 0; token < VOCAB; token++)
        sum += probs[token] = (float)(2 + random_at(prefix, token) % 4);
    for (int token = 0; token < VOCAB; token++) probs[token] /= sum;
}

/* Rounds on the EAGLE tree, one after another, until they have emitted four tokens. */
static int draw_sequence(struct dice *dice) {
    static const int parents[] = {-1, 0, 0, 1, 2, 3};
    int sequence = 1;
    while (sequence < SEQUENCES) {
        int prefixes[COUNT_OF(parents)];
        for (size_t node = 0; node < COUNT_OF(parents); node++) {
            prefixes[node] = node == 0 ? sequence : prefixes[parents[node]] * VOCAB + (int)batch.tokens[node];
            target_after(prefixes[node], batch.probs + node * VOCAB);
            batch.samples[node] = (float)roll_unit(dice);
        }
        batch.final_samples[0] = (float)roll_unit(dice);
        assert_true(sample());
        for (int i = 0; i <= batch.out.accept_token_num[0] && sequence < SEQUENCES; i++)
            sequence = sequence * VOCAB + batch.out.predicts[batch.out.accept_index[i]];
    }
    return sequence;
}

static double chi_squared(float threshold_single, float threshold_acc) {
    struct dice dice = {2, 0};
    int counts[SEQUENCES] = {0};
    begin_eagle(VOCAB);
    batch.sampling.draft_probs = NULL;
    batch.sampling.threshold_single = threshold_single;
    batch.sampling.threshold_acc = threshold_acc;
    for (int draw = 0; draw < DRAWS; draw++) counts[draw_sequence(&dice) - SEQUENCES]++;
    double sum = 0;
    for (int i = 0; i < SEQUENCES; i++) {
        double expected = DRAWS;
        for (int prefix = SEQUENCES + i; prefix > 1; prefix /= VOCAB) {
            float probs[VOCAB];
            target_after(prefix / VOCAB, probs);
            expected *= probs[prefix % VOCAB];
        }
        sum += pow(counts[i] - expected, 2) / expected;
    }
    return sum;
}

static void keeps_the_targets_distribution_unless_a_threshold_is_lowered(void **state) {
    const double limit = 135.8; /* the 99.99th percentile for 80 degrees of freedom */
    const double exact = chi_squared(1, 1), single = chi_squared(0.45f, 1), summed = chi_squared(1, 0.9f);
    (void)state;
    print_message("chi-squared is %.1f; with lowered thresholds, %.1f and %.1f\n", exact, single, summed);
    assert_true(exact < limit && single > limit && summed > limit);
}

/* ---- Bad trees ---- */

/* Makes one change to the published trees, which must then be refused with nothing written. */
#define assert_refused(run, change, text)                                                                    \
    do {                                                                                                     \
        begin_published();                                                                                   \
        (void)(change);                                                                                      \
        check_refused(run, text);                                                                            \
    } while (0)

static void check_refused(bool (*run)(void), const char *text) {
    const struct results before = batch.out;
    assert_false(run());
    assert_int_equal(error.status, UD_ERR_INVALID);
    assert_contains(error.message, text);
    assert_memory_equal(&batch.out, &before, sizeof before);
}

static void check_malformed_trees(bool (*run)(void)) {
    ud_draft_trees *trees = &batch.trees;
    assert_refused(run, batch.child[11] = 0, "tree 1, node 5: retrive_next_token is 0, a node already in");
    assert_refused(run, batch.sibling[7] = 4, "tree 1, node 1: retrive_next_sibling is 4, a node already in");
    assert_refused(run, batch.sibling[9] = 3, "retrive_next_sibling is 3, a node already in");
    assert_refused(run, batch.child[2] = 5, "a node already in");
    assert_refused(run, batch.child[11] = 6, "retrive_next_token is 6, but must be from -1 to 5");
    assert_refused(run, batch.sibling[11] = -2, "retrive_next_sibling is -2");
    assert_refused(run, batch.child[6] = (1LL << 32) + 4, "retrive_next_token is 4294967300");
    assert_refused(run, batch.index[11] = -1, "retrive_index is -1");
    assert_refused(run, trees->predicts_length = 11, "retrive_index is 11, but must be from 0 to 10");
    assert_refused(run, trees->num_spec_step = 3,
                   "its path has 4 nodes with the root, but accept_index has room for 3");
    assert_refused(run, trees->num_spec_step = 0, "num_spec_step is 0");
    assert_refused(run, trees->num_draft_tokens = 0, "num_draft_tokens is 0");
    assert_refused(run, trees->batch_size = SIZE_MAX / 2 + 1, "batch_size is");
    assert_refused(run, trees->predicts_length = SIZE_MAX, "predicts_length is");
    assert_refused(run, trees->size = 0, "start from UD_DRAFT_TREES_INIT");
    assert_refused(run, trees->size += 8, "start from UD_DRAFT_TREES_INIT");
    assert_refused(run, trees->candidates = NULL, "candidates is NULL");
    assert_refused(run, trees->accept_index = trees->predicts + 11, "accept_index overlaps predicts");
    assert_refused(run, trees->predicts = (int32_t *)batch.child, "predicts overlaps retrive_next_token");
}

static void refuses_bad_trees_and_writes_nothing(void **state) {
    ud_tree_sampling *rule = &batch.sampling;
    (void)state;
    check_malformed_trees(verify);
    check_malformed_trees(sample);
    assert_refused(verify, batch.predicted[9] = -1,
                   "verify_tree_greedy: tree 1, node 3: target_predict is -1");
    assert_refused(verify, batch.predicted[9] = 1LL << 31, "target_predict is 2147483648");
    assert_refused(verify, batch.trees.predicts_length = 1 + (batch.index[9] = 12), "retrive_index is 12");
    assert_refused(sample, batch.tokens[9] = 20, "candidates is 20, but must be from 0 to 19");
    assert_refused(sample, batch.tokens[9] = -1, "candidates is -1");
    assert_refused(sample, batch.probs[9 * 20 + 7] = NAN, "tree 1, node 3: target_probs: token 7 has nan");
    assert_refused(sample, batch.probs[7] = INFINITY, "token 7 has inf");
    assert_refused(sample, batch.probs[7] = -0.5f, "token 7 has -0.5");
    assert_refused(sample, batch.probs[3] = 0, "every probability is 0");
    assert_refused(sample, batch.out.draft_probs[7] = NAN, "draft_probs: token 7 has nan");
    assert_refused(sample, batch.samples[9] = NAN, "uniform_samples is nan");
    assert_refused(sample, batch.final_samples[1] = 1.5f, "uniform_samples_for_final_sampling is 1.5");
    assert_refused(sample, rule->threshold_single = NAN, "threshold_single is nan");
    assert_refused(sample, rule->threshold_acc = -1, "threshold_acc is -1");
    assert_refused(sample, rule->vocab_size = 0, "vocab_size is 0");
    assert_refused(sample, rule->size = 0, "start from UD_TREE_SAMPLING_INIT");
    assert_refused(sample, rule->uniform_samples = NULL, "uniform_samples is NULL");
    assert_refused(sample, rule->draft_probs = batch.probs, "draft_probs overlaps target_probs");
    assert_false(ud_verify_tree_greedy(NULL, batch.predicted, &error));
    assert_false(ud_tree_speculative_sampling_target_only(&batch.trees, NULL, &error));

    begin_published();
    assert_false(ud_verify_tree_greedy(&batch.trees, NULL, &error));
    assert_contains(error.message, "target_predict is NULL");
}

static void takes_an_empty_batch(void **state) {
    ud_draft_trees trees = UD_DRAFT_TREES_INIT;
    ud_tree_sampling sampling = UD_TREE_SAMPLING_INIT;
    (void)state;
    trees.num_draft_tokens = trees.num_spec_step = sampling.vocab_size = 4;
    assert_true(ud_verify_tree_greedy(&trees, NULL, &error));
    assert_true(ud_tree_speculative_sampling_target_only(&trees, &sampling, &error));
    assert_true(ud_top_k_renorm_prob(0, 4, NULL, NULL, NULL, &error));
    assert_true(ud_top_p_renorm_prob(0, 4, NULL, NULL, NULL, &error));
}

/* ---- Renormalization ---- */

enum { ROWS = 2, MAX_WIDTH = 150 };

/* A token stays if the tokens strictly likelier than it fall short of both limits. */
static void check_row(const float *probs, int width, int top_k, float top_p, const float *output) {
    double total = 0, kept_total = 0, kept[MAX_WIDTH];
    for (int i = 0; i < width; i++) total += probs[i];
    for (int token = 0; token < width; token++) {
        int count = 0;
        double mass = 0;
        for (int i = 0; i < width; i++)
            if (probs[i] > probs[token]) count++, mass += probs[i];
        const bool stays =
            count == 0 || ((top_k < 0 || count < top_k) && (top_p == 1 || mass < top_p * total));
        kept_total += kept[token] = stays ? probs[token] : 0;
    }
    for (int token = 0; token < width; token++)
        if (!(fabs(output[token] - kept[token] / kept_total) <= 0x1p-23 * kept[token] / kept_total))
            fail_msg("top_k %d, top_p %g: token %d has %g, not %g", top_k, top_p, token, output[token],
                     kept[token] / kept_total);
}

static void renormalizes_as_the_plain_version_does(void **state) {
    struct dice dice = {3, 0};
    (void)state;
    for (int round = 0; round < 1000; round++) {
        const int width = ONE_OF(&dice, int, 1, 2, 4, 17, MAX_WIDTH),
                  levels = ONE_OF(&dice, int, 2, 4, 100000);
        const int spread = ONE_OF(&dice, int, 1, 20), scale = ONE_OF(&dice, int, -140, -20, -2, 80);
        float probs[ROWS * MAX_WIDTH], output[ROWS * MAX_WIDTH], top_p[ROWS];
        int32_t top_k[ROWS];
        for (int i = 0; i < ROWS * width; i++) {
            probs[i] = ldexpf((float)(roll(&dice, levels) + (i % width == 0)), scale + roll(&dice, spread));
            if (probs[i] == 0 && roll(&dice, 2)) probs[i] = -0.0f;
        }
        for (int row = 0; row < ROWS; row++) {
            top_k[row] = round % 2 ? ONE_OF(&dice, int, -1, 1, 2, 16, width, INT32_MAX) : -1;
            top_p[row] = round % 2 ? 1 : ONE_OF(&dice, float, 0, 0.1f, 0.5f, 0.75f, 0.999f, 1);
        }
        const float *input = roll(&dice, 2) ? probs : memcpy(output, probs, ROWS * width * sizeof *probs);
        assert_true(round % 2 ? ud_top_k_renorm_prob(ROWS, width, input, top_k, output, &error)
                              : ud_top_p_renorm_prob(ROWS, width, input, top_p, output, &error));
        for (int row = 0; row < ROWS; row++)
            check_row(probs + row * width, width, top_k[row], top_p[row], output + row * width);
    }
}

static void keeps_ties_and_stops_on_reaching_top_p(void **state) {
    const float probs[] = {0.125f, 0.5f, 0.125f, 0.25f};
    float output[4];
    (void)state;
    assert_true(ud_top_k_renorm_prob(1, 4, probs, &(int32_t){3}, output, &error));
    assert_holds(output, 0.125f, 0.5f, 0.125f, 0.25f);
    assert_true(ud_top_p_renorm_prob(1, 4, probs, &(float){0.5f}, output, &error));
    assert_holds(output, 0, 1, 0, 0);
}

static void refuses_bad_rows_and_writes_nothing(void **state) {
    const struct {
        float last, top_p;
        const char *message;
    } cases[] = {
        {NAN, 1, "top_p_renorm_prob: row 1: token 1 has nan"},
        {INFINITY, 1, "token 1 has inf"},
        {-1, 1, "token 1 has -1"},
        {0, 1, "every probability is 0"},
        {1, NAN, "row 1: top_p is nan"},
        {1, 1.5f, "top_p is 1.5"},
    };
    float output[5] = {0}, probs[] = {0.5f, 0.5f, 0, 1, 0};
    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_false(ud_top_p_renorm_prob(2, 2, (float[]){0.5f, 0.5f, 0, cases[i].last},
                                          (float[]){1, cases[i].top_p}, output, &error));
        assert_contains(error.message, cases[i].message);
    }
    assert_false(ud_top_k_renorm_prob(2, 2, probs, (int32_t[]){1, 0}, output, &error));
    assert_contains(error.message, "top_k_renorm_prob: row 1: top_k is 0");
    assert_false(ud_top_k_renorm_prob(2, 2, probs, NULL, output, &error));
    assert_contains(error.message, "top_k is NULL");
    assert_false(ud_top_k_renorm_prob(2, 0, probs, (int32_t[]){1, 1}, output, &error));
    assert_contains(error.message, "vocab_size is 0");
    assert_false(ud_top_k_renorm_prob(2, 2, probs, (int32_t[]){1, 1}, probs + 1, &error));
    assert_contains(error.message, "probs overlaps output");
    assert_holds(output, 0, 0, 0, 0, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gives_the_results_that_sglang_publishes),
        cmocka_unit_test(follows_each_branch_of_an_eagle_tree),
        cmocka_unit_test(never_emits_an_impossible_token),
        cmocka_unit_test(walks_random_trees_as_the_plain_version_does),
        cmocka_unit_test(keeps_the_targets_distribution_unless_a_threshold_is_lowered),
        cmocka_unit_test(refuses_bad_trees_and_writes_nothing),
        cmocka_unit_test(takes_an_empty_batch),
        cmocka_unit_test(renormalizes_as_the_plain_version_does),
        cmocka_unit_test(keeps_ties_and_stops_on_reaching_top_p),
        cmocka_unit_test(refuses_bad_rows_and_writes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
