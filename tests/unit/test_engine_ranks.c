/* Engines over ranks, which here are threads: what they agree on, how they fail, and who gets which request.
 * This file stands in for the list of back ends, and gives each rank a CPU that it can tamper with. */
#include "device/cpu/cpu.h"
#include "engine/ranks/layout.h"
#include "sample/sampler.h"
#include "unit/tiny_engine.h"

enum { MAX_OUTPUTS = 1024, USERS = 6 };

struct test_picks {
    int32_t tokens[MAX_OUTPUTS];
    int count;
};

static struct card {
    /* What a test asks for. */
    size_t free_memory;
    _Atomic ud_status next_read; /* fails with this */
    atomic_bool hangs;           /* in a read, for as long as this is set */
    bool is_missing, picks, draws;

    struct device *_Atomic device;
    const struct device_ops *cpu;
    struct device_ops ops;
    struct test_picks made[2];
    int made_count, chained_tokens;
} cards[MAX_THREAD_RANKS];

static struct card *card_of(const struct device *device) {
    struct card *card = cards;
    while (card->device != device) card++;
    return card;
}

static bool read_rows(struct device *device, const struct device_buffer *buffer, int rows, float *values,
                      ud_error *error) {
    struct card *card = card_of(device);
    while (card->hangs) usleep(1000);
    const ud_status status = atomic_exchange(&card->next_read, UD_OK);
    return status == UD_OK ? card->cpu->read_rows(device, buffer, rows, values, error)
                           : FAIL(error, status, "the card is unwell");
}

static struct device_picks *new_picks(struct device *device, int count, ud_error *error) {
    struct card *card = card_of(device);
    (void)count, (void)error;
    return (struct device_picks *)&card->made[card->made_count++ % 2];
}

static void draw_tokens(struct device *device, int rows, const struct device_buffer *logits,
                        const struct draw_rule *rules, struct device_picks *picks, int first) {
    struct arena arena = {0};
    struct sampler sampler;
    ud_error error;
    float *values = arena_alloc(&arena, rows, TINY_VOCAB * sizeof(float), "logits", &error);
    if (!values || !sampler_reserve(&sampler, TINY_VOCAB, &arena, &error) ||
        !card_of(device)->cpu->read_rows(device, logits, rows, values, &error))
        abort();
    for (int row = 0; row < rows; row++)
        ((struct test_picks *)picks)->tokens[first + row] = sampler_apply_rule(
            &sampler, rules ? &rules[row] : &(struct draw_rule){0}, values + (size_t)row * TINY_VOCAB);
    arena_free(&arena);
}

static void pick_tokens(struct device *device, int rows, const struct device_buffer *logits,
                        struct device_picks *picks, int first) {
    draw_tokens(device, rows, logits, NULL, picks, first);
}

static void send_picks(struct device *device, struct device_picks *picks, int count) {
    (void)device;
    ((struct test_picks *)picks)->count = count;
}

static bool read_picks(struct device *device, struct device_picks *picks, int32_t *tokens, ud_error *error) {
    const struct test_picks *own = (struct test_picks *)picks;
    (void)device, (void)error;
    memcpy(tokens, own->tokens, own->count * sizeof *tokens);
    return true;
}

static void embed(struct device *device, const struct batch *batch, const struct device_matrix *table,
                  float scale, struct device_buffer *out) {
    struct card *card = card_of(device);
    int32_t tokens[MAX_OUTPUTS];
    struct batch known = *batch;
    for (int i = 0; i < batch->row_count; i++) {
        const int32_t token = batch->tokens[i];
        tokens[i] =
            token >= 0 ? token : ((const struct test_picks *)batch->earlier_picks)->tokens[-1 - token];
        card->chained_tokens += token < 0;
    }
    known.tokens = tokens;
    card->cpu->embed(device, &known, table, scale, out);
}

static void close_card(struct device *device) {
    struct card *card = card_of(device);
    card->device = NULL;
    card->cpu->close(device);
}

struct device *device_open(const struct device_options *options, ud_error *error) {
    struct card *card = &cards[options->card];
    if (card->is_missing) error_set(error, UD_ERR_NOT_FOUND, "there is no card %d", options->card);
    struct device *device = card->is_missing ? NULL : cpu_open(options, error);
    if (!device) return NULL;
    card->device = device;
    card->ops = *(card->cpu = device->ops);
    card->ops.close = close_card;
    card->ops.read_rows = read_rows;
    if (card->picks) {
        card->ops.new_picks = new_picks;
        card->ops.pick_tokens = pick_tokens;
        card->ops.draw_tokens = card->draws ? draw_tokens : NULL;
        card->ops.send_picks = send_picks;
        card->ops.read_picks = read_picks;
        card->ops.embed = embed;
    }
    device->ops = &card->ops;
    if (card->free_memory) device->free_memory = card->free_memory;
    return device;
}

static int reset_cards(void **state) {
    (void)state;
    memset(cards, 0, sizeof cards);
    return 0;
}

/* Prompts that differ in `first` share nothing. The request borrows until the next call. */
static ud_request request_of(int first, int length, int max_new_tokens) {
    static int32_t prompt[TINY_CONTEXT];
    for (int i = 0; i < length; i++) prompt[i] = (first + i * i) % TINY_END;
    ud_request request = UD_REQUEST_INIT;
    request.prompt = prompt;
    request.prompt_length = length;
    request.max_new_tokens = max_new_tokens;
    request.temperature = 0;
    request.ignore_eos = request.has_sampling_seed = true;
    return request;
}

/* ---- The same answer, by ways that a CPU's random rounds do not take ---- */

enum { SAMPLES = 40, MIXED_REPLIES = USERS * SAMPLES };

struct mixed_run {
    struct reply replies[MIXED_REPLIES];
    struct engine_totals totals;
};

/* They end one by one, so steps give logits, then drawn tokens, and then the best ones. One has more outputs
 * than a window holds, and a step of decodes has more than a slice. */
static void run_mixed(ud_engine *engine, void *context) {
    struct mixed_run *run = context;
    ud_generation *generations[USERS];
    struct brake brake;
    brake_apply(&brake, engine, request_of(99, 1, 1));
    for (int i = 0; i < USERS; i++) {
        ud_request request = request_of(i, i < 2 ? 330 : 5 + i, 3 + 3 * i);
        request.n = i < 4 ? SAMPLES : 1;
        request.temperature = i < 4 ? 1 : 0;
        request.return_logprob = i < 2;
        request.routed_dp_rank = i % engine_info(engine)->dp_ranks;
        request.logprob_start_len = 0;
        generations[i] = tiny_generate(engine, &request);
    }
    brake_free(&brake);
    for (size_t i = 0; i < USERS; i++) replies_finish(run->replies + i * SAMPLES, generations[i]);
    run->totals = engine_load(engine).totals;
}

static struct engine_totals compare_mixed(const char *folder, const char *flags) {
    static struct mixed_run expected, run;
    static const char common[] = "threads=1 chunked-prefill-size=700 max-total-tokens=8000 "
                                 "json-model-override-args={\"num_hidden_layers\":3}";
    char *all = string_printf("%s %s", common, flags);
    tiny_engine_use(folder, all, run_mixed, &run);
    cards[0].picks = false;
    tiny_engine_use(folder, common, run_mixed, &expected);
    for (int i = 0; i < MIXED_REPLIES; i++) {
        const char *difference = reply_difference(&run.replies[i], &expected.replies[i]);
        if (difference) fail_msg("reply %d differs in its %s with %s", i, difference, flags);
    }
    replies_free(run.replies, MIXED_REPLIES);
    replies_free(expected.replies, MIXED_REPLIES);
    free(all);
    return run.totals;
}

static void tokens_stay_on_the_cards_of_a_stage(void **state) {
    static const char *const modes[] = {"tp-size=3", "dp-size=2 tp-size=2"};
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        reset_cards(state);
        for (int rank = 0; rank < 4; rank++) {
            cards[rank].picks = true;
            cards[rank].draws = i == 0;
        }
        assert_true(compare_mixed(*state, modes[i]).overlapped_steps > 0);
        assert_true(cards[1].chained_tokens > 0 && cards[2].chained_tokens > 0);
    }
}

static void cards_pick_for_stages_and_attention_groups(void **state) {
    for (int rank = 0; rank < 4; rank++) cards[rank].picks = cards[rank].draws = true;
    compare_mixed(*state, "pp-size=2 tp-size=2 attn-dp-size=2 enable-dp-lm-head=true");
}

static void every_attention_group_sends_its_own_logits(void **state) {
    compare_mixed(*state, "tp-size=2 attn-dp-size=2 enable-dp-lm-head=true");
}

static void a_pipeline_has_a_batch_in_each_stage(void **state) {
    assert_int_equal(compare_mixed(*state, "pp-size=3").most_steps_in_flight, 3);
    assert_int_equal(
        compare_mixed(*state, "pp-size=2 dp-size=2 disable-overlap-schedule=true").most_steps_in_flight, 2);
}

/* ---- Opening ---- */

static void must_not_open(ud_engine *engine, void *context) {
    (void)engine, (void)context;
    fail_msg("the engine opened");
}

static void a_rank_that_cannot_open_gives_all_its_reason(void **state) {
    for (int missing = 0; missing < 3; missing++) {
        struct tiny_ranks ranks = {.body = must_not_open};
        reset_cards(state);
        cards[missing].is_missing = true;
        tiny_ranks_run(&ranks, *state, "tp-size=3 log-level=critical");
        for (int rank = 0; rank < 3; rank++) assert_contains(ranks.errors[rank].message, "there is no card");
        if (missing == 2) assert_string_equal(ranks.errors[0].message, "rank 2: there is no card 2");
    }
}

static void hosts_with_different_flags_are_refused(void **state) {
    static const char *const cases[][2] = {
        {"dp-size=2 page-size=32", "the ranks differ in --page-size, from 16 to 32"},
        {"dp-size=2 dtype=float32", "the ranks differ in the bytes of the model's weights"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ud_options *other = tiny_options(*state, cases[i][0]);
        struct tiny_ranks ranks = {.body = must_not_open, .settings[1] = &other->settings};
        tiny_ranks_run(&ranks, *state, "dp-size=2 log-level=critical");
        assert_contains(ranks.errors[0].message, cases[i][1]);
        ud_options_free(other);
    }
}

static void note_pool(ud_engine *engine, void *context) {
    *(int64_t *)context = engine_info(engine)->max_total_tokens;
}

/* Threads of one process have one host's memory between them. The second rank also needs a window. */
static void the_pool_is_that_of_the_rank_with_least_memory(void **state) {
    int64_t alone, roomy, tight;
    cards[0].free_memory = 8 << 20;
    tiny_engine_use(*state, "threads=1", note_pool, &alone);
    cards[0].free_memory = cards[1].free_memory = 1 << 30;
    tiny_engine_use(*state, "dp-size=2", note_pool, &roomy);
    cards[1].free_memory = 2 * ((8 << 20) + sizeof(float[LOGIT_SLICE_ROWS][TINY_VOCAB]));
    tiny_engine_use(*state, "dp-size=2", note_pool, &tight);
    assert_int_equal(tight, alone);
    assert_true(roomy > tight);
}

static void the_first_rank_leaves_room_for_the_logits_of_every_replica(void **state) {
    int64_t pools[2];
    for (int i = 0; i < 2; i++) {
        const size_t replicas = i ? 4 : 2;
        cards[0].free_memory = replicas * (8 << 20);
        tiny_engine_use(*state, i ? "dp-size=4" : "dp-size=2", note_pool, &pools[i]);
    }
    assert_true(pools[1] < pools[0]);
}

static void a_window_of_logits_fits_one_message(void **state) {
    ud_options *options = tiny_options(*state, "pp-size=2 tp-size=32 attn-dp-size=32");
    const struct rank_place place = parallel_place(&options->settings, 0);
    const struct rank_layout layout =
        rank_layout_of(&place, (struct step_bounds){.sequences = 256, .rows = 4096},
                       &(struct model_facts){.logit_count = 151936});
    assert_true(layout.window_rows > LOGIT_SLICE_ROWS && layout.window_rows % LOGIT_SLICE_ROWS == 0);
    assert_true(window_bytes(&layout) <= INT32_MAX);
    ud_options_free(options);
}

/* ---- Failing ---- */

static struct reply ask(ud_engine *engine, int dp_rank) {
    struct reply reply = {0};
    ud_request request = request_of(1, 60, 4);
    request.routed_dp_rank = dp_rank;
    request.return_logprob = true;
    request.logprob_start_len = 0;
    replies_finish(&reply, tiny_generate(engine, &request));
    return reply;
}

static void assert_fails(ud_engine *engine, int dp_rank, const char *message) {
    struct reply reply = ask(engine, dp_rank);
    assert_int_equal(reply.finish, UD_FINISH_ERROR);
    assert_contains(buffer_string(&reply.ending), message);
    replies_free(&reply, 1);
}

static void fail_each_rank_once(ud_engine *engine, void *context) {
    const struct engine_info *info = engine_info(engine);
    struct reply replies[2] = {ask(engine, 0)};
    (void)context;
    for (int rank = 0; rank < info->ranks; rank++) {
        const int dp_rank = rank * info->dp_ranks / info->ranks;
        char message[64];
        snprintf(message, sizeof message, "rank %d: the card is unwell", rank);
        cards[rank].next_read = UD_ERR_UNSUPPORTED;
        assert_fails(engine, dp_rank, message);
        replies[1] = ask(engine, dp_rank);
        assert_null(reply_difference(&replies[1], &replies[0]));
        replies_free(&replies[1], 1);
    }
    replies_free(replies, 1);
    assert_false(engine_load(engine).faulted);
}

static void a_step_that_fails_on_any_rank_fails_its_requests_alone(void **state) {
    tiny_engine_use(*state, "dp-size=2 pp-size=2 tp-size=2", fail_each_rank_once, NULL);
    tiny_engine_use(*state, "tp-size=2 attn-dp-size=2 enable-dp-lm-head=true", fail_each_rank_once, NULL);
}

static void break_a_card(ud_engine *engine, void *context) {
    (void)context;
    cards[1].next_read = UD_ERR_DEVICE;
    assert_fails(engine, 0, "rank 1: the card is unwell");
    assert_fails(engine, 1, "rank 1: the card is unwell");
    assert_true(engine_load(engine).faulted);
}

/* Here the first replica is rank 0 alone, and needs no other rank. */
static void break_the_first_card(ud_engine *engine, void *context) {
    (void)context;
    cards[0].next_read = UD_ERR_DEVICE;
    assert_fails(engine, 0, "the card is unwell");
    assert_fails(engine, 1, "the card is unwell");
}

static void fail_while_idle(ud_engine *engine, void *context) {
    (void)context;
    comm_fail(engine_world(engine), &(ud_error){UD_ERR_DEVICE, "the card is unwell"});
    while (!engine_load(engine).faulted) usleep(100);
    assert_fails(engine, 1, "the card is unwell");
}

static void a_lost_rank_faults_every_replica_and_ends_the_others(void **state) {
    void (*const bodies[])(ud_engine *, void *) = {break_a_card, fail_while_idle, break_the_first_card};
    for (size_t i = 0; i < COUNT_OF(bodies); i++) {
        struct tiny_ranks ranks = {.body = bodies[i]};
        tiny_ranks_run(&ranks, *state,
                       bodies[i] == break_the_first_card ? "dp-size=4" : "dp-size=2 tp-size=2");
        for (int rank = 1; rank < 4; rank++)
            assert_contains(ranks.errors[rank].message, "the card is unwell");
    }
}

static void hang_the_first_card(ud_engine *engine, void *context) {
    (void)context;
    cards[0].hangs = true;
    assert_fails(engine, 0, "rank 0 has been in one step for 0.2 s");
    cards[0].hangs = false;
}

static void a_replica_that_no_other_rank_waits_for_has_a_watchdog_too(void **state) {
    struct tiny_ranks ranks = {.body = hang_the_first_card};
    tiny_ranks_run(&ranks, *state, "dp-size=2 watchdog-timeout=0.2");
    assert_contains(ranks.errors[1].message, "--watchdog-timeout");
}

/* ---- Dp ranks ---- */

static size_t cached_tokens_of(ud_engine *engine, ud_request request) {
    struct reply reply = {0};
    replies_finish(&reply, tiny_generate(engine, &request));
    const size_t cached = reply.cached_tokens;
    replies_free(&reply, 1);
    return cached;
}

static void come_back(ud_engine *engine, void *context) {
    (void)context;
    for (int user = 0; user < 3; user++)
        assert_int_equal(cached_tokens_of(engine, request_of(user, 70, 1)), 0);
    for (int user = 2; user >= 0; user--)
        assert_int_equal(cached_tokens_of(engine, request_of(user, 90, 1)), 70);
    for (int rank = 0; rank < 3; rank++)
        assert_int_equal(engine_load_of(engine, rank).totals.whole.requests +
                             engine_load_of(engine, rank).totals.streamed.requests,
                         2);
    const struct engine_load all = engine_load(engine);
    assert_int_equal(all.totals.cached_tokens, 3 * 70);
    assert_int_equal(all.idle_tokens, 3 * 96);

    ud_request elsewhere = request_of(0, 90, 1);
    elsewhere.routed_dp_rank = 1;
    assert_int_equal(cached_tokens_of(engine, elsewhere), 0);
    assert_pool_whole(engine);
    assert_int_equal(cached_tokens_of(engine, elsewhere), 0);

    ud_error error;
    elsewhere.routed_dp_rank = 3;
    assert_null(ud_generate(engine, &elsewhere, &error));
    assert_contains(error.message, "routed_dp_rank is 3");
}

static void a_conversation_returns_to_the_rank_that_has_its_start(void **state) {
    tiny_engine_use(*state, "dp-size=3", come_back, NULL);
    tiny_engine_use(*state, "dp-size=3 tp-size=3 enable-dp-attention=true", come_back, NULL);
}

struct arrivals {
    bool as_one_batch;
    int waiting[2];
};

/* One long prompt and then short ones arrive while the engine is held, so all still count as load. */
static void arrive_together(ud_engine *engine, void *context) {
    struct arrivals *arrivals = context;
    ud_generation *generations[USERS];
    struct brake brake;
    ud_request held = request_of(99, 1, 1);
    held.routed_dp_rank = 1;
    brake_apply(&brake, engine, held);
    for (int i = 0; i < USERS; i++) {
        const ud_request request = request_of(0, i ? 64 : 480, 1);
        generations[i] =
            arrivals->as_one_batch ? engine_prepare(engine, &request, NULL) : tiny_generate(engine, &request);
        assert_non_null(generations[i]);
    }
    if (arrivals->as_one_batch) assert_true(engine_submit(engine, generations, USERS, NULL));
    for (int rank = 0; rank < 2; rank++) arrivals->waiting[rank] = engine_load_of(engine, rank).waiting;
    assert_int_equal(engine_load(engine).waiting, USERS);
    assert_false(ud_engine_flush_cache(engine));
    for (int i = 0; i < USERS; i++) ud_generation_free(generations[i]);
    brake_free(&brake);
    assert_pool_whole(engine);
    assert_int_equal(engine_load(engine).totals.aborted_requests, USERS);
}

static void each_method_spreads_requests_by_its_own_measure(void **state) {
    static const struct {
        const char *method;
        int on_first;
    } cases[] = {{"round_robin", 3}, {"total_requests", 3}, {"total_tokens", 1}, {"auto", 2}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *flags = string_printf("tp-size=2 attn-dp-size=2 load-balance-method=%s", cases[i].method);
        for (int as_one_batch = 0; as_one_batch < 2; as_one_batch++) {
            struct arrivals arrivals = {.as_one_batch = as_one_batch};
            tiny_engine_use(*state, flags, arrive_together, &arrivals);
            if (arrivals.waiting[0] != cases[i].on_first)
                fail_msg("%s gave %d and %d%s", flags, arrivals.waiting[0], arrivals.waiting[1],
                         as_one_batch ? " of a batch" : "");
        }
        free(flags);
    }
}

/* The first dp rank has seen the long prompt, so affinity prefers it even when a short one has filled it. */
static void fill_the_queues(ud_engine *engine, void *context) {
    ud_request request = request_of(0, 480, 1);
    ud_generation *generations[3];
    ud_error error;
    struct brake brake;
    (void)context;
    brake_apply(&brake, engine, request);
    for (int i = 0; i < 3; i++) {
        request.prompt_length = i ? 480 : 1;
        request.routed_dp_rank = i ? -1 : 0;
        generations[i] = ud_generate(engine, &request, &error);
    }
    brake_free(&brake);
    for (int i = 0; i < 3; i++) {
        assert_int_equal(generations[i] != NULL, i < 2);
        ud_generation_free(generations[i]);
    }
    assert_int_equal(error.status, UD_ERR_BUSY);
}

static void a_request_is_refused_only_when_every_queue_is_full(void **state) {
    tiny_engine_use(*state, "tp-size=2 attn-dp-size=2 max-running-requests=2 max-queued-requests=0",
                    fill_the_queues, NULL);
}

static int write_model(void **state) {
    *state = tiny_model_new("\"architectures\": [\"Qwen2MoeForCausalLM\"], \"num_experts\": 5, "
                            "\"num_experts_per_tok\": 2, \"moe_intermediate_size\": 21, "
                            "\"shared_expert_intermediate_size\": 13");
    return 0;
}

static int remove_model(void **state) {
    scratch_free(*state);
    return 0;
}

#define TEST(name) cmocka_unit_test_setup(name, reset_cards)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(tokens_stay_on_the_cards_of_a_stage),
        TEST(cards_pick_for_stages_and_attention_groups),
        TEST(every_attention_group_sends_its_own_logits),
        TEST(a_pipeline_has_a_batch_in_each_stage),
        TEST(a_rank_that_cannot_open_gives_all_its_reason),
        TEST(hosts_with_different_flags_are_refused),
        TEST(the_pool_is_that_of_the_rank_with_least_memory),
        TEST(the_first_rank_leaves_room_for_the_logits_of_every_replica),
        TEST(a_window_of_logits_fits_one_message),
        TEST(a_step_that_fails_on_any_rank_fails_its_requests_alone),
        TEST(a_lost_rank_faults_every_replica_and_ends_the_others),
        TEST(a_replica_that_no_other_rank_waits_for_has_a_watchdog_too),
        TEST(a_conversation_returns_to_the_rank_that_has_its_start),
        TEST(each_method_spreads_requests_by_its_own_measure),
        TEST(a_request_is_refused_only_when_every_queue_is_full),
    };
    return cmocka_run_group_tests(tests, write_model, remove_model);
}
