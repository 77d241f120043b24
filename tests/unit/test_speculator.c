/* How much is drafted, on a simulated machine. This file stands in for the draft model and for the clock, so
 * no real time counts. */
#include <time.h>

#include "speculate/speculator.h"
#include "unit/dice.h"
#include "unit/unit.h"

enum { VOCAB = 64, PAGE = 16, LONGEST = 1 << 14, USERS = 16, NODES = 4, FREE_ROWS = 4 };

/* The text counts up, and the draft guesses that, or with some chance the token after. */
static struct {
    double now, draft_cost;
    int percent_right;
    struct dice dice;
    const struct model_input *input;
    int32_t tokens[LONGEST], pages[USERS][LONGEST / PAGE], slots[LONGEST];
} world;

static double step_seconds(int rows) {
    return 0.01 * (rows <= FREE_ROWS ? 1 + rows / 50.0 : 1.08 * rows / FREE_ROWS);
}

/* Takes the place of the C library's function, for this program alone. */
int simulated_clock(clockid_t clock, struct timespec *now) __asm__("clock_gettime");

int simulated_clock(clockid_t clock, struct timespec *now) {
    (void)clock;
    now->tv_sec = (time_t)world.now;
    now->tv_nsec = (long)((world.now - (double)now->tv_sec) * 1e9);
    return 0;
}

static struct launch launch(struct executor *model, const struct model_input *input, enum yield yield,
                            const struct draw_rule *rules) {
    (void)model, (void)yield, (void)rules;
    world.input = input;
    world.now += world.draft_cost * step_seconds(input->batch.row_count);
    return (struct launch){0};
}

static bool read_logits(struct executor *model, int first, int count, float *logits, ud_error *error) {
    (void)model, (void)error;
    memset(logits, 0, sizeof *logits * VOCAB * count);
    for (int i = 0; i < count; i++) {
        const int index = world.input->batch.indices[world.input->output_rows[first + i]];
        logits[i * VOCAB + (index + 1 + (roll(&world.dice, 100) >= world.percent_right)) % VOCAB] = 6;
    }
    return true;
}

static struct executor draft_model = {
    .ops = &(const struct executor_ops){.launch = launch, .read_logits = read_logits},
    .facts = &(const struct model_facts){.logit_count = VOCAB, .context_length = LONGEST},
};

struct rig {
    struct thread_pool *pool;
    struct speculator *speculator;
    struct draft_state states[USERS];
    struct draft_node nodes[USERS][2][NODES];
    struct round rounds[USERS];
    int users;
};

static int open_rig(void **state) {
    static struct rig rig;
    ud_error error;
    rig.users = 0;
    world.draft_cost = 0.15;
    world.percent_right = 90;
    for (int i = 0; i < LONGEST; i++) world.tokens[i] = i % VOCAB;
    for (int i = 0; i < USERS * LONGEST / PAGE; i++)
        world.pages[i / (LONGEST / PAGE)][i % (LONGEST / PAGE)] = i;
    rig.pool = thread_pool_new(1, &error);
    rig.speculator = speculator_new(
        &(struct speculator_options){.drafter = {.model = &draft_model,
                                                 .shape = {DRAFT_STANDALONE, NODES - 1, 1, NODES},
                                                 .bounds = {USERS, 1024, PAGE, NODES - 1},
                                                 .pages = USERS * LONGEST / PAGE,
                                                 .parts = 1,
                                                 .vocab_size = VOCAB,
                                                 .pool = rig.pool},
                                     .free_rows = 8,
                                     .draft_cost = world.draft_cost},
        &error);
    *state = &rig;
    return !rig.speculator;
}

static int close_rig(void **state) {
    const struct rig *rig = *state;
    speculator_free(rig->speculator);
    thread_pool_free(rig->pool);
    return 0;
}

static void end_step(struct rig *rig, struct round *rounds, int count, int rows) {
    ud_error error;
    world.now += step_seconds(rows);
    assert_true(speculator_draft(rig->speculator, rounds, count,
                                 &(struct batch){.row_count = rows, .slots = world.slots}, &error));
}

static void add_user(struct rig *rig, int prompt_length) {
    const int user = rig->users++;
    struct round *round = &rig->rounds[user];
    rig->states[user] = (struct draft_state){.tree.nodes = rig->nodes[user][0]};
    *round = (struct round){.state = &rig->states[user],
                            .tokens = world.tokens,
                            .pages = world.pages[user],
                            .capacity = LONGEST,
                            .max_length = LONGEST,
                            .verified.nodes = rig->nodes[user][1],
                            .kept = prompt_length,
                            .goes_on = true};
    for (int i = 0; i < prompt_length; i++) world.slots[i] = slot_in_pages(round->pages, PAGE, i);
    speculator_choose(rig->speculator, round, 1);
    end_step(rig, round, 1, prompt_length);
}

/* Decodes until the first user has this many more tokens, and gives the speed of all over that of plain
 * decoding. */
static double speed_over(struct rig *rig, int tokens) {
    const double start = world.now;
    int total = 0;
    for (const int end = round_end(rig->rounds) + tokens; round_end(rig->rounds) < end;) {
        int rows = 0;
        for (struct round *round = rig->rounds; round < rig->rounds + rig->users; round++) {
            round->start = round_end(round);
            round->decodes = true;
        }
        speculator_choose(rig->speculator, rig->rounds, rig->users);
        for (struct round *round = rig->rounds; round < rig->rounds + rig->users; round++) {
            for (int i = 0; i < round->verified.count; i++)
                world.slots[rows++] = slot_in_pages(round->pages, PAGE, round->start + i);
            for (round->kept = 1;
                 tree_child(&round->verified, round->kept - 1, world.tokens[round_end(round)]) > 0;)
                round->kept++;
            total += round->kept;
        }
        end_step(rig, rig->rounds, rig->users, rows);
    }
    return total * step_seconds(rig->users) / rig->users / (world.now - start);
}

static double speed_of_requests(struct rig *rig, int requests, int users) {
    double slowness = 0;
    for (int i = 0; i < requests; i++) {
        for (rig->users = 0; rig->users < users;) add_user(rig, 100);
        slowness += 1 / speed_over(rig, 200);
    }
    return requests / slowness;
}

#define assert_above(value, bound) assert_in_range((int)(100 * (value)), (int)(100 * (bound)), 100 * NODES)

static void a_good_draft_is_used(void **state) {
    assert_above(speed_of_requests(*state, 3, 1), 2);
}

static void a_bad_draft_costs_little(void **state) {
    world.percent_right = 5;
    assert_above(speed_of_requests(*state, 10, 1), 0.95);
}

static void a_dear_draft_costs_little(void **state) {
    world.draft_cost = 1;
    assert_above(speed_of_requests(*state, 10, 1), 0.95);
}

static void a_full_batch_costs_little(void **state) {
    assert_above(speed_of_requests(*state, 3, USERS), 0.95);
}

static void drafting_resumes_when_the_text_gets_easier(void **state) {
    add_user(*state, 50);
    world.percent_right = 5;
    speed_over(*state, 200);
    world.percent_right = 90;
    assert_above(speed_over(*state, 3000), 1.5);
}

static void drafting_resumes_after_a_slow_spell(void **state) {
    world.draft_cost *= 8;
    speed_of_requests(*state, 1, 1);
    world.draft_cost /= 8;
    assert_above(speed_of_requests(*state, 10, 1), 1.5);
}

static void a_long_prompt_does_not_stop_its_neighbour(void **state) {
    add_user(*state, 50);
    add_user(*state, 8000);
    assert_above(speed_over(*state, 300), 1.15);
}

#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, open_rig, close_rig)

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_good_draft_is_used),
        RIG_TEST(a_bad_draft_costs_little),
        RIG_TEST(a_dear_draft_costs_little),
        RIG_TEST(a_full_batch_costs_little),
        RIG_TEST(drafting_resumes_when_the_text_gets_easier),
        RIG_TEST(drafting_resumes_after_a_slow_spell),
        RIG_TEST(a_long_prompt_does_not_stop_its_neighbour),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
