/* Trees, n-grams, and what drafting learns of cost and acceptance. No clock is read: times are made up. */
#include <math.h>

#include "speculate/ngram.h"
#include "speculate/odds.h"
#include "speculate/pace.h"
#include "unit/dice.h"
#include "unit/unit.h"

enum { ROOM = 32, ROOT = 99 };

#define TREE(name)                                                                                           \
    struct draft_node name##_nodes[ROOM];                                                                    \
    struct draft_tree name = {name##_nodes, 0}

static void offer(struct draft_tree *tree, int capacity, int32_t parent_token, int32_t token, float chance) {
    for (int parent = 0; parent < tree->count; parent++)
        if (tree->nodes[parent].token == parent_token) {
            tree_offer(
                tree, capacity,
                (struct draft_node){token, parent, tree->nodes[parent].depth + 1, chance, chance, -1, -1});
            return;
        }
}

static void assert_tree(const struct draft_tree *tree, int count, const int32_t *tokens, const int *parents) {
    assert_int_equal(tree->count, count);
    for (int node = 0; node < count; node++) {
        assert_int_equal(tree->nodes[node].token, tokens[node]);
        assert_int_equal(tree->nodes[node].parent, parents[node]);
    }
}

/* SGLang keeps candidates 0, 1, 2, 4 and 6 of these, at top-k 2, 3 steps and 6 tokens. Each one's token is
 * its id. */
static void grow_example(struct draft_tree *tree) {
    static const float scores[] = {.6f, .3f, .42f, .06f, .27f, .015f, .336f, .04f, .135f, .05f};
    static const int32_t parents[] = {ROOT, 0, 1, 2, 4};
    tree_reset(tree, ROOT);
    for (int32_t id = 0; id < (int32_t)COUNT_OF(scores); id++)
        offer(tree, 6, parents[id / 2], id, scores[id]);
}

static void a_full_tree_keeps_the_likeliest(void **state) {
    (void)state;
    TREE(tree);
    grow_example(&tree);
    assert_tree(&tree, 6, (int32_t[]){ROOT, 0, 1, 2, 4, 6}, (int[]){-1, 0, 0, 1, 2, 3});
    assert_int_equal(tree_child(&tree, 2, 4), 4);
    assert_int_equal(tree_child(&tree, 1, 4), -1);
    assert_false(tree_is_chain(&tree));
}

static void a_child_that_ties_never_displaces_its_parent(void **state) {
    (void)state;
    TREE(tree);
    tree_reset(&tree, ROOT);
    for (int32_t token = 0; token < 5; token++) offer(&tree, 3, token ? token - 1 : ROOT, token, 1);
    assert_tree(&tree, 3, (int32_t[]){ROOT, 0, 1}, (int[]){-1, 0, 1});
    assert_true(tree_is_chain(&tree));
}

static void selection_is_depth_first_and_within_its_limits(void **state) {
    (void)state;
    TREE(tree);
    TREE(chosen);
    grow_example(&tree);
    tree_select(&tree, (struct tree_limits){ROOM, ROOM, 0}, &chosen);
    assert_tree(&chosen, 6, (int32_t[]){ROOT, 0, 2, 6, 1, 4}, (int[]){-1, 0, 1, 2, 0, 4});
    tree_select(&tree, (struct tree_limits){4, ROOM, 0}, &chosen);
    assert_tree(&chosen, 4, (int32_t[]){ROOT, 0, 2, 6}, (int[]){-1, 0, 1, 2});
    tree_select(&tree, (struct tree_limits){ROOM, 1, 0}, &chosen);
    assert_tree(&chosen, 3, (int32_t[]){ROOT, 0, 1}, (int[]){-1, 0, 0});
    tree_select(&tree, (struct tree_limits){ROOM, ROOM, .4f}, &chosen);
    assert_tree(&chosen, 3, (int32_t[]){ROOT, 0, 2}, (int[]){-1, 0, 1});
    tree_select(&tree, (struct tree_limits){ROOM, ROOM, INFINITY}, &chosen);
    assert_int_equal(chosen.count, 1);
}

/* ---- N-grams, over text whose bytes are its tokens ---- */

static struct ngram_corpus *corpus_of(struct ngram_options options) {
    ud_error error;
    options.capacity = options.capacity ? options.capacity : 100000;
    options.min_match = MAX(options.min_match, 1);
    options.max_match = options.max_match ? options.max_match : 18;
    options.min_breadth = MAX(options.min_breadth, 1);
    options.max_breadth = MAX(options.max_breadth, options.min_breadth);
    return ngram_new(&options, &error);
}

/* The tree's tokens, depth first. */
static const char *draft_text(struct ngram_corpus *corpus, uint8_t scope, const char *text, int nodes) {
    static char guessed[ROOM];
    int32_t tokens[512];
    struct cache_scope cache_scope = {0};
    const int length = (int)strlen(text);
    TREE(tree);
    TREE(ordered);
    memcpy(cache_scope.digest, &scope, 1);
    for (int i = 0; i < length; i++) tokens[i] = (unsigned char)text[i];
    tree_reset(&tree, tokens[length - 1]);
    ngram_draft(corpus, &(struct ngram_reader){0}, &cache_scope, tokens, length, nodes, nodes - 1, &tree);
    tree_select(&tree, (struct tree_limits){ROOM, ROOM, 0}, &ordered);
    for (int node = 1; node <= ordered.count; node++)
        guessed[node - 1] = (char)(node < ordered.count ? ordered.nodes[node].token : 0);
    return guessed;
}

static void ngrams_follow_the_longest_match(void **state) {
    (void)state;
    struct ngram_corpus *corpus = corpus_of((struct ngram_options){0});
    assert_string_equal(draft_text(corpus, 1, "abc", 5), "");
    assert_string_equal(draft_text(corpus, 2, "red fox ran; a box fell; red fox", 5), " ran");
    assert_string_equal(draft_text(corpus, 3, "xyzxyz", 8), "xyzxyzx");
    ngram_free(corpus);
}

static void ngrams_prefer_the_recent_or_the_frequent(void **state) {
    (void)state;
    const char *text = "1ab2ab3ac4a";
    struct ngram_corpus *recent = corpus_of((struct ngram_options){0});
    struct ngram_corpus *frequent = corpus_of((struct ngram_options){.by_frequency = true});
    struct ngram_corpus *broad = corpus_of((struct ngram_options){.min_breadth = 2});
    struct ngram_corpus *strict = corpus_of((struct ngram_options){.min_match = 2});
    assert_string_equal(draft_text(recent, 0, text, 2), "c");
    assert_string_equal(draft_text(frequent, 0, text, 2), "b");
    assert_string_equal(draft_text(recent, 1, text, 3), "c4");
    assert_string_equal(draft_text(broad, 0, text, 3), "cb");
    assert_string_equal(draft_text(strict, 0, text, 3), "");
    ngram_free(recent), ngram_free(frequent), ngram_free(broad), ngram_free(strict);
}

static void ngrams_cross_requests_but_not_scopes_and_are_forgotten(void **state) {
    (void)state;
    char filler[300] = {0};
    struct ngram_corpus *corpus = corpus_of((struct ngram_options){.capacity = 1});
    draft_text(corpus, 1, "pin: 1234", 2);
    assert_string_equal(draft_text(corpus, 2, "pin: ", 5), "");
    assert_string_equal(draft_text(corpus, 1, "pin: ", 5), "1234");
    draft_text(corpus, 1, memset(filler, '.', sizeof filler - 1), 2);
    assert_string_equal(draft_text(corpus, 1, "pin: ", 5), "");
    draft_text(corpus, 1, "key: 56", 2);
    ngram_forget_all(corpus);
    assert_string_equal(draft_text(corpus, 1, "key: ", 3), "");
    ngram_free(corpus);
}

/* ---- Learning ---- */

static void teach(struct odds *odds, struct sequence_odds *own, float confidence, int percent_right) {
    struct dice dice = {1, 0};
    TREE(tree);
    tree_reset(&tree, ROOT);
    offer(&tree, ROOM, ROOT, 1, confidence);
    for (int round = 0; round < 600; round++)
        odds_learn(odds, own, &tree, &(int32_t){roll(&dice, 100) < percent_right}, 1);
}

static void odds_follow_what_happens_and_not_what_is_claimed(void **state) {
    (void)state;
    struct odds odds = {0};
    struct sequence_odds boastful = {0}, modest = {0}, fresh = {0};
    assert_float_equal(odds_of_guess(&odds, &fresh, .9f), .9f, 1e-6);
    teach(&odds, &boastful, .9f, 20);
    assert_float_equal(odds_of_guess(&odds, &fresh, .9f), .2f, .08);
    assert_float_equal(odds_of_next(&odds, &fresh), .2f, .08);
    teach(&odds, &modest, .3f, 90);
    assert_float_equal(odds_of_guess(&odds, &modest, .3f), .9f, .1);
    assert_true(odds_of_next(&odds, &boastful) < odds_of_next(&odds, &modest) - .3f);
}

/* Steps of a machine on which `free_rows` cost as much as one, with noise and a drift, while the pace picks
 * their sizes. */
static int settled_guesses(int sequences, double free_rows, float odds) {
    struct dice dice = {2, 0};
    struct pace pace;
    int guesses = 0;
    pace_init(&pace, 8);
    for (int step = 0; step < 400; step++) {
        float chances[16 * 7];
        for (int i = 0; i < sequences * 7; i++) chances[i] = powf(odds, (float)(1 + i % 7));
        guesses = pace_best_step(&pace, sequences, chances, sequences * 7, 0).guesses;
        const int rows = sequences + (step % 4 ? guesses : roll(&dice, guesses + 1));
        pace_learn(&pace, rows,
                   fmax(rows / free_rows, 1) * (1 + step / 200.0) * (0.95 + roll(&dice, 100) / 1000.0));
    }
    return guesses;
}

static void the_tree_grows_to_what_the_machine_gives_for_free(void **state) {
    (void)state;
    assert_in_range(settled_guesses(1, 4, .7f), 2, 4);
    assert_in_range(settled_guesses(1, 64, .9f), 6, 7);
    assert_int_equal(settled_guesses(1, 1, .5f), 0);
    assert_int_equal(settled_guesses(16, 4, .7f), 0);
    assert_in_range(settled_guesses(16, 64, .8f), 32, 56);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_full_tree_keeps_the_likeliest),
        cmocka_unit_test(a_child_that_ties_never_displaces_its_parent),
        cmocka_unit_test(selection_is_depth_first_and_within_its_limits),
        cmocka_unit_test(ngrams_follow_the_longest_match),
        cmocka_unit_test(ngrams_prefer_the_recent_or_the_frequent),
        cmocka_unit_test(ngrams_cross_requests_but_not_scopes_and_are_forgotten),
        cmocka_unit_test(odds_follow_what_happens_and_not_what_is_claimed),
        cmocka_unit_test(the_tree_grows_to_what_the_machine_gives_for_free),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
