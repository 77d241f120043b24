/* The scheduler and delivery, driven a step at a time. A stand-in for the runner counts upwards, so that each
 * token is the one before it plus 1. */
#include <stdlib.h>

#include "engine/admission.h"
#include "engine/delivery.h"
#include "unit/unit.h"

enum { PAGE = 16, CONTEXT = 2048, VOCAB = 1 << 20, MAX_CLIENTS = 256 };

struct client {
    ud_generation *generation;
    ud_output last; /* the counts and the ending only */
    int rows, first_step, finished_samples;
};

struct rig {
    struct scheduler scheduler;
    struct arena arena;
    struct step steps[2];
    int planned, delivered, rows;
    struct client clients[MAX_CLIENTS];
    int client_count;
};

/* What is left at 0 gets a roomy value. */
static struct rig *rig_new(void **state, struct scheduler_options options, bool share_prefixes) {
    struct rig *rig = *state = calloc(1, sizeof *rig);
    ud_error error;
    options.page_size = PAGE;
    options.share_prefixes = share_prefixes;
    if (!options.pages) options.pages = 512;
    if (!options.max_running) options.max_running = 16;
    if (!options.prefill_rows) options.prefill_rows = 512;
    const struct step_bounds bounds = {options.max_running, options.max_running + options.prefill_rows, PAGE,
                                       CONTEXT / PAGE, options.pages};
    assert_true(scheduler_init(&rig->scheduler, &options, &error));
    for (int i = 0; i < 2; i++) assert_true(step_reserve(&rig->steps[i], &bounds, &rig->arena, &error));
    return rig;
}

#define RIG(...) rig_new(state, (struct scheduler_options){__VA_ARGS__}, true)

/* The prompt counts up from `first`. */
static ud_request counting(int32_t first, int length, int max_new_tokens) {
    static int32_t numbers[VOCAB];
    for (int32_t token = first; token < first + length; token++) numbers[token] = token;
    ud_request request = UD_REQUEST_INIT;
    request.prompt = numbers + first;
    request.prompt_length = length;
    request.max_new_tokens = max_new_tokens;
    return request;
}

static struct client *submit(struct rig *rig, ud_request request) {
    static const int32_t no_tokens[1];
    const struct request_rules rules = {.vocab_size = VOCAB,
                                        .context_length = CONTEXT,
                                        .pool_tokens = rig->scheduler.options.pages * PAGE,
                                        .stream_interval = 1,
                                        .end_tokens = no_tokens};
    struct client *client = &rig->clients[rig->client_count++];
    ud_error error;
    request.context = client;
    client->generation =
        generation_new(&request, &(struct generation_setup){.rules = &rules, .page_size = PAGE}, &error);
    assert_non_null(client->generation);
    atomic_fetch_add(&client->generation->references, request.n);
    for (int i = 0; i < request.n; i++) scheduler_add(&rig->scheduler, &client->generation->sequences[i]);
    return client;
}

static void audit(struct rig *rig) {
    ud_error error;
    if (!scheduler_audit(&rig->scheduler, &error)) fail_msg("%s", error.message);
}

static const struct step *plan(struct rig *rig) {
    struct step *step = &rig->steps[rig->planned++ % 2];
    step_clear(step);
    scheduler_plan(&rig->scheduler, step);
    audit(rig);
    for (const struct step_entry *entry = step->entries; entry < step->entries + step->entry_count; entry++) {
        struct client *client = sequence_request(entry->sequence)->context;
        if (client->rows == 0) client->first_step = rig->planned;
        client->rows += entry->count;
    }
    rig->rows += step->row_count;
    return step;
}

static void read_outputs(struct rig *rig) {
    deliver_to_readers(&rig->scheduler);
    for (struct client *client = rig->clients; client < rig->clients + rig->client_count; client++) {
        const int32_t first = client->generation->request.fields.prompt[0];
        for (const ud_output *output; (output = ud_generation_next(client->generation, 0));) {
            const size_t start = output->prompt_tokens + output->completion_tokens - output->token_count;
            for (size_t i = 0; i < output->token_count; i++)
                assert_int_equal(output->tokens[i], first + start + i);
            client->last = *output;
            client->finished_samples += output->finish != UD_FINISH_NONE;
        }
    }
}

/* Runs and delivers the oldest planned step. */
static void complete(struct rig *rig) {
    const struct step *step = &rig->steps[rig->delivered++ % 2];
    for (const struct step_entry *entry = step->entries; entry < step->entries + step->entry_count; entry++)
        for (const struct step_output *output = entry->outputs; output < entry->outputs + entry->output_count;
             output++)
            if (output_draws(output, entry->sequence))
                entry->sequence->tokens[output->index + 1] = entry->sequence->tokens[output->index] + 1;
    deliver_step(&rig->scheduler, step);
    audit(rig);
    read_outputs(rig);
}

static void advance(struct rig *rig, int steps) {
    for (int i = 0; i < steps; i++) {
        assert_true(plan(rig)->entry_count > 0);
        complete(rig);
    }
}

static void drain(struct rig *rig) {
    while (rig->scheduler.running_count + rig->scheduler.waiting_count > 0) advance(rig, 1);
}

static const struct client *run_alone(struct rig *rig, ud_request request) {
    const struct client *client = submit(rig, request);
    drain(rig);
    return client;
}

static int held_pages(const struct rig *rig) {
    return rig->scheduler.options.pages - kv_pool_available(rig->scheduler.pool);
}

/* Every test also shows that closing ends what is left, and that all pages and references come back. */
static int rig_free(void **state) {
    struct rig *rig = *state;
    deliver_failure(&rig->scheduler, &(ud_error){UD_ERR_BUSY, "closing"});
    while (rig->delivered < rig->planned) complete(rig);
    read_outputs(rig);
    assert_int_equal(held_pages(rig), 0);
    assert_int_equal(rig->scheduler.waiting_tokens, 0);
    for (struct client *client = rig->clients; client < rig->clients + rig->client_count; client++) {
        assert_true(ud_generation_done(client->generation));
        assert_int_equal(atomic_load(&client->generation->references), 1);
        ud_generation_free(client->generation);
    }
    scheduler_free(&rig->scheduler);
    arena_free(&rig->arena);
    free(rig);
    return 0;
}

static void decodes_get_a_row_in_every_step_of_a_long_prefill(void **state) {
    struct rig *rig = RIG(.prefill_rows = 50);
    const struct client *stream = submit(rig, counting(0, 5, 100));
    advance(rig, 1);
    const struct client *reader = submit(rig, counting(1000, 1000, 1));
    for (int step = 1; step <= 20; step++) {
        advance(rig, 1);
        assert_int_equal(stream->last.completion_tokens, 1 + step);
        assert_int_equal(reader->rows, 50 * step);
    }
    assert_int_equal(reader->last.finish, UD_FINISH_LENGTH);
}

static void admits_what_the_pool_can_hold_and_nothing_slips_past(void **state) {
    struct rig *rig = RIG(.pages = 16);
    const struct client *first = submit(rig, counting(0, 150, 10)),
                        *large = submit(rig, counting(1000, 100, 10)),
                        *small = submit(rig, counting(2000, 3, 1));
    advance(rig, 10);
    assert_int_equal(first->last.finish, UD_FINISH_LENGTH);
    assert_int_equal(large->rows + small->rows, 0);
    advance(rig, 1);
    assert_int_equal(large->rows + small->rows, 103);
}

static void retracts_the_latest_and_resumes_it_from_the_cache(void **state) {
    struct rig *rig = RIG(.pages = 16);
    const struct client *first = submit(rig, counting(0, 10, 150)),
                        *second = submit(rig, counting(1000, 10, 150));
    drain(rig);
    assert_int_equal(first->last.retractions, 0);
    assert_int_equal(second->last.retractions, 1);
    assert_int_equal(second->last.completion_tokens, 150);
    assert_int_equal(second->last.cached_tokens, 0);
    /* It had 8 pages, and the first one took 2 of them. */
    assert_int_equal(second->rows, 159 + 2 * PAGE);
}

static void a_token_in_flight_survives_retraction(void **state) {
    struct rig *rig = RIG(.pages = 16);
    submit(rig, counting(0, 10, 150));
    const struct client *second = submit(rig, counting(1000, 10, 150));
    for (plan(rig); !second->finished_samples; complete(rig)) plan(rig);
    assert_int_equal(second->last.retractions, 1);
    assert_int_equal(second->last.completion_tokens, 150);
}

/* After a first request that warms the cache, three wait for one place. */
static void expect_order(void **state, enum schedule_policy policy, int plain, int cached, int urgent) {
    struct rig *rig = RIG(.max_running = 1, .policy = policy);
    ud_request pressing = counting(2000, 40, 1);
    pressing.priority = 1;
    run_alone(rig, counting(0, 40, 1));
    submit(rig, counting(1000, 40, 1));
    submit(rig, counting(0, 50, 1));
    run_alone(rig, pressing);
    assert_int_equal(rig->clients[1].first_step, 1 + plain);
    assert_int_equal(rig->clients[2].first_step, 1 + cached);
    assert_int_equal(rig->clients[3].first_step, 1 + urgent);
}

static void fcfs_goes_by_arrival(void **state) {
    expect_order(state, POLICY_FCFS, 1, 2, 3);
}

static void lpm_prefers_a_cached_prefix(void **state) {
    expect_order(state, POLICY_LPM, 2, 1, 3);
}

static void priority_prefers_the_higher(void **state) {
    expect_order(state, POLICY_PRIORITY, 2, 3, 1);
}

/* Fewer than MAX_OVERTAKES wait, so only priority and arrival decide. Some leave from the middle. */
static void priority_orders_a_whole_queue(void **state) {
    enum { COUNT = MAX_OVERTAKES, LEVELS = 5, ABORTED = 3 };
    struct rig *rig = RIG(.max_running = 1, .policy = POLICY_PRIORITY);
    for (int i = 0; i < COUNT; i++) {
        ud_request request = counting(100 * i, 4, 1);
        request.priority = i * 7 % LEVELS - 2;
        submit(rig, request);
    }
    for (int i = 0; i < COUNT; i += ABORTED) deliver_abort(&rig->scheduler, rig->clients[i].generation);
    drain(rig);
    int step = 0;
    for (int level = LEVELS - 1; level >= 0; level--)
        for (int i = 0; i < COUNT; i++)
            if (i * 7 % LEVELS == level)
                assert_int_equal(rig->clients[i].first_step, i % ABORTED ? ++step : 0);
}

static void a_retracted_sample_passes_a_higher_priority(void **state) {
    struct rig *rig = RIG(.pages = 12, .max_running = 2, .policy = POLICY_PRIORITY);
    submit(rig, counting(0, 10, 150));
    const struct client *retracted = submit(rig, counting(1000, 10, 150));
    while (rig->scheduler.totals.retractions == 0) advance(rig, 1);
    ud_request pressing = counting(2000, 4, 1);
    pressing.priority = INT32_MAX;
    const struct client *urgent = submit(rig, pressing);
    for (const int rows = retracted->rows; retracted->rows == rows; advance(rig, 1))
        assert_int_equal(urgent->rows, 0);
    drain(rig);
}

/* A favoured request arrives at every step. The backlog moves, and the favoured still go first. */
static void expect_no_starvation(void **state, enum schedule_policy policy) {
    struct rig *rig = RIG(.max_running = 1, .policy = policy);
    ud_request favoured = counting(0, 20, 1);
    favoured.priority = 1;
    run_alone(rig, favoured);
    for (int i = 1; i <= 50; i++) submit(rig, counting(1000 * i, 20, 1));
    for (int i = 0; i < 3 * (MAX_OVERTAKES + 1); i++) {
        submit(rig, favoured);
        advance(rig, 1);
    }
    for (int i = 1; i <= 3; i++) assert_int_equal(rig->clients[i].first_step, 1 + i * (MAX_OVERTAKES + 1));
    assert_int_equal(rig->clients[4].rows, 0);
}

static void lpm_starves_nobody(void **state) {
    expect_no_starvation(state, POLICY_LPM);
}

static void priority_starves_nobody(void **state) {
    expect_no_starvation(state, POLICY_PRIORITY);
}

/* Each later sample runs the prompt's last row again, for its logits. */
static void expect_one_prefill(void **state, bool share_prefixes) {
    struct rig *rig =
        rig_new(state, (struct scheduler_options){.max_running = 4, .prefill_rows = 64}, share_prefixes);
    for (int new_tokens = 1; new_tokens <= 21; new_tokens += 20) {
        ud_request request = counting(1000 * new_tokens, 203, new_tokens);
        request.n = 128;
        const struct client *client = run_alone(rig, request);
        assert_int_equal(client->finished_samples, 128);
        assert_int_equal(client->rows, 202 + 128 * new_tokens);
        assert_int_equal(client->last.cached_tokens, 0);
        assert_int_equal(kv_pool_idle(rig->scheduler.pool) > 0, share_prefixes);
    }
}

static void samples_share_one_prefill(void **state) {
    expect_one_prefill(state, true);
}

static void samples_share_one_prefill_without_the_cache(void **state) {
    expect_one_prefill(state, false);
}

static void requests_share_nothing_without_the_cache(void **state) {
    struct rig *rig = rig_new(state, (struct scheduler_options){0}, false);
    submit(rig, counting(0, 100, 10));
    advance(rig, 2);
    assert_int_equal(run_alone(rig, counting(0, 100, 1))->rows, 100);
}

static void simultaneous_requests_compute_a_common_prefix_once(void **state) {
    struct rig *rig = RIG(.prefill_rows = 300);
    for (int i = 0; i < 8; i++) submit(rig, counting(0, 1000 + i, 1));
    drain(rig);
    for (int i = 1; i < 8; i++) assert_true(rig->clients[i].last.cached_tokens >= 1000);
    assert_true(rig->rows <= 1000 + 8 * 8);
}

static void cached_tokens_are_exact_and_salts_keep_apart(void **state) {
    struct rig *rig = RIG(0);
    run_alone(rig, counting(0, 37, 6));
    assert_int_equal(run_alone(rig, counting(0, 21, 1))->last.cached_tokens, 20);
    /* The reply is cached too, but for its last token, which was never run. */
    assert_int_equal(run_alone(rig, counting(0, 90, 1))->last.cached_tokens, 42);
    assert_int_equal(run_alone(rig, counting(1, 90, 1))->last.cached_tokens, 0);

    ud_request salted = counting(0, 90, 1);
    salted.cache_salt = (ud_text){"a", 1};
    assert_int_equal(run_alone(rig, salted)->last.cached_tokens, 0);
    assert_int_equal(run_alone(rig, salted)->last.cached_tokens, 89);
}

static void a_match_stops_before_the_first_wanted_logits(void **state) {
    struct rig *rig = RIG(0);
    ud_request request = counting(0, 100, 0);
    request.return_logprob = true;
    run_alone(rig, request);
    for (request.logprob_start_len = 0; request.logprob_start_len < 100; request.logprob_start_len += 11) {
        const struct client *client = run_alone(rig, request);
        assert_int_equal(client->last.cached_tokens, request.logprob_start_len);
        assert_int_equal(client->last.prompt_scores->count, 99 - request.logprob_start_len);
    }
}

static void tokens_past_a_stop_reach_neither_reply_nor_usage_nor_cache(void **state) {
    struct rig *rig = RIG(0);
    ud_request request = counting(0, 10, 50);
    request.stop_token_ids = &(int32_t){14};
    request.stop_token_count = 1;
    const struct client *client = submit(rig, request);
    for (plan(rig); !client->finished_samples; complete(rig)) assert_int_equal(plan(rig)->row_count, 1);
    complete(rig);
    assert_int_equal(client->rows, 15);
    assert_int_equal(client->last.finish, UD_FINISH_STOP_TOKEN);
    assert_int_equal(client->last.completion_tokens, 5);
    assert_int_equal(totals_generated(&rig->scheduler.totals), 5);
    assert_int_equal(run_alone(rig, counting(0, 30, 1))->last.cached_tokens, 14);
}

static void an_abort_frees_a_request_at_any_stage(void **state) {
    struct rig *rig = RIG(.prefill_rows = 40);
    const int steps_before[] = {0, 1, 5}; /* queued, in prefill, decoding */
    for (size_t i = 0; i < 2 * COUNT_OF(steps_before); i++) {
        const bool in_flight = i % 2;
        ud_request request = counting(1000 * (int)i, 100, 50);
        request.n = 3;
        const struct client *client = submit(rig, request);
        advance(rig, steps_before[i / 2]);
        if (in_flight) plan(rig);
        deliver_abort(&rig->scheduler, client->generation);
        read_outputs(rig);
        assert_int_equal(client->finished_samples, 3);
        assert_int_equal(client->last.finish, UD_FINISH_ABORT);
        assert_int_equal(held_pages(rig), 0);
        if (in_flight) complete(rig);
        assert_int_equal(atomic_load(&client->generation->references), 1);
        assert_int_equal(rig->scheduler.totals.aborted_requests, i + 1);
    }
    /* Of the one that was aborted in its second chunk, only the first is cached. */
    assert_int_equal(run_alone(rig, counting(3000, 100, 1))->last.cached_tokens, 40);
}

static void a_failed_prompt_ends_its_samples_and_no_others(void **state) {
    struct rig *rig = RIG(0);
    ud_request request = counting(0, 10, 5);
    request.n = 3;
    const struct client *failing = submit(rig, request), *other = submit(rig, counting(1000, 10, 5));
    plan(rig)->outputs[0].failed = true;
    complete(rig);
    assert_int_equal(failing->finished_samples, 3);
    assert_contains(failing->last.error->message, "no token is possible");
    assert_int_equal(failing->last.error->status, UD_ERR_INTERNAL);
    drain(rig);
    assert_int_equal(other->last.finish, UD_FINISH_LENGTH);
}

#define TEST(name) cmocka_unit_test_teardown(name, rig_free)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(decodes_get_a_row_in_every_step_of_a_long_prefill),
        TEST(admits_what_the_pool_can_hold_and_nothing_slips_past),
        TEST(retracts_the_latest_and_resumes_it_from_the_cache),
        TEST(a_token_in_flight_survives_retraction),
        TEST(fcfs_goes_by_arrival),
        TEST(lpm_prefers_a_cached_prefix),
        TEST(priority_prefers_the_higher),
        TEST(priority_orders_a_whole_queue),
        TEST(a_retracted_sample_passes_a_higher_priority),
        TEST(lpm_starves_nobody),
        TEST(priority_starves_nobody),
        TEST(samples_share_one_prefill),
        TEST(samples_share_one_prefill_without_the_cache),
        TEST(requests_share_nothing_without_the_cache),
        TEST(simultaneous_requests_compute_a_common_prefix_once),
        TEST(cached_tokens_are_exact_and_salts_keep_apart),
        TEST(a_match_stops_before_the_first_wanted_logits),
        TEST(tokens_past_a_stop_reach_neither_reply_nor_usage_nor_cache),
        TEST(an_abort_frees_a_request_at_any_stage),
        TEST(a_failed_prompt_ends_its_samples_and_no_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
