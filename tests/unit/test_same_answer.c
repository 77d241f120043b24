/* A reply does not depend on what else is happening. Each round draws a model, settings and a workload, and
 * compares every reply, bit for bit, with that of the request alone on a cold, roomy engine with one thread.
 *
 * UPDRAFT_TEST_SEED picks the first round, and UPDRAFT_TEST_ROUNDS how many follow. A new feature joins with
 * a row in `models`, `flags`, `drafts`, `modes` or `traits`. */
#include "unit/dice.h"
#include "unit/tiny_engine.h"

enum { DEFAULT_ROUNDS = 50, MAX_JOBS = 12, MAX_N = 4, MAX_PROMPT = 300, MAX_CHOICES = 6 };
enum { FIRST_MODEL_WITH_EXPERTS = 3 };

static const char *const models[] = {
    TINY_LLAMA,
    "\"architectures\": [\"MistralForCausalLM\"], \"model_type\": \"mistral\", \"sliding_window\": 37",
    "\"architectures\": [\"Qwen3ForCausalLM\"], \"model_type\": \"qwen3\", \"head_dim\": 24, "
    "\"use_sliding_window\": true, \"sliding_window\": 130, \"max_window_layers\": 1",
    "\"architectures\": [\"Qwen2MoeForCausalLM\"], \"num_experts\": 7, \"num_experts_per_tok\": 3, "
    "\"moe_intermediate_size\": 21, \"shared_expert_intermediate_size\": 13",
    "\"architectures\": [\"GptOssForCausalLM\"], \"num_local_experts\": 5, \"num_experts_per_tok\": 2, "
    "\"head_dim\": 10, \"sliding_window\": 20, \"rope_scaling\": null",
    "\"architectures\": [\"DeepseekV3ForCausalLM\"], \"n_routed_experts\": 12, \"n_group\": 3, "
    "\"topk_group\": 2, "
    "\"num_experts_per_tok\": 3, \"moe_intermediate_size\": 11, \"first_k_dense_replace\": 1, "
    "\"kv_lora_rank\": 22, \"q_lora_rank\": 14, \"qk_nope_head_dim\": 10, \"qk_rope_head_dim\": 6, "
    "\"v_head_dim\": 9",
};

static const struct flag_choice {
    const char *name;
    const char *values[MAX_CHOICES]; /* an empty one leaves the flag out */
    bool changes_answer;             /* so the engine for lone requests gets it too */
} flags[] = {
    {"kv-cache-dtype", {"auto", "float32", "float16", "bfloat16", "fp8_e4m3"}, true},
    {"quantization", {"", "", "w8a8_int8", "w4a8_int8", "mxfp8", "mxfp4"}, true},
    {"chunked-prefill-size", {"1", "7", "33", "128", "200", "-1"}, false},
    {"page-size", {"16", "32", "48", "128"}, false},
    {"max-running-requests", {"1", "2", "5", "64", "64"}, false},
    {"threads", {"1", "1", "2", "3"}, false},
    {"schedule-policy", {"fcfs", "lpm", "priority"}, false},
    {"disable-radix-cache", {"false", "false", "true"}, false},
    {"disable-overlap-schedule", {"false", "true"}, false},
    {"stream-interval", {"1", "3"}, false},
    {"disable-jump-forward", {"false", "false", "false", "true"}, false},
    {"speculative-fixed-tree", {"true", "true", "false"}, false},
};

/* Random weights are the same on every run, so a model that drafts for itself is often right. */
enum draft_source { DRAFT_UNNAMED, DRAFT_ITSELF, DRAFT_ANOTHER };

#define TREE(steps, top_k, nodes)                                                                            \
    " speculative-num-steps=" #steps " speculative-eagle-topk=" #top_k " speculative-num-draft-"             \
    "tokens=" #nodes

static const struct draft_choice {
    const char *flags;
    enum draft_source source;
} drafts[] = {
    {"", DRAFT_UNNAMED},
    {"", DRAFT_UNNAMED},
    {"speculative-algorithm=NGRAM", DRAFT_UNNAMED},
    {"speculative-algorithm=NGRAM speculative-ngram-match-type=PROB speculative-num-draft-tokens=40 "
     "speculative-ngram-min-bfs-breadth=4 speculative-ngram-capacity=1",
     DRAFT_UNNAMED},
    {"speculative-algorithm=STANDALONE" TREE(3, 1, 4), DRAFT_ITSELF},
    {"speculative-algorithm=STANDALONE" TREE(4, 3, 14), DRAFT_ITSELF},
    {"speculative-algorithm=STANDALONE" TREE(2, 8, 20), DRAFT_ANOTHER},
};

/* Each runs on 2, 3 and 5 ranks, which take the place of every #. */
static const struct mode {
    const char *flags;
    bool needs_experts;
    bool never_drafts; /* a pipeline with drafts has only one batch in flight */
} modes[] = {
    {.flags = "tp-size=#"},
    {"pp-size=#", .never_drafts = true},
    {.flags = "dp-size=#"},
    {"tp-size=# ep-size=#", .needs_experts = true},
    {"tp-size=# moe-a2a-backend=deepep deepep-mode=normal", .needs_experts = true},
    {"tp-size=# moe-a2a-backend=deepep deepep-mode=low_latency enable-single-batch-overlap=true",
     .needs_experts = true},
    {.flags = "tp-size=# dp-size=# enable-dp-attention=true"},
    {"tp-size=# dp-size=# enable-dp-attention=true enable-dp-lm-head=true moe-a2a-backend=deepep",
     .needs_experts = true},
};
static const int rank_counts[] = {2, 3, 5};

static const struct mode mixed_modes[] = {
    {.flags = "dp-size=2 pp-size=2 tp-size=2"},
    {"tp-size=4 attn-dp-size=2 ep-size=2", .needs_experts = true},
    {"pp-size=2 tp-size=2 attn-dp-size=2 enable-dp-lm-head=true", .needs_experts = true,
     .never_drafts = true},
    {"dp-size=2 tp-size=2 attn-dp-size=2 load-balance-method=round_robin", .needs_experts = true},
};

enum { MODE_ROUNDS = COUNT_OF(modes) * COUNT_OF(rank_counts) + COUNT_OF(mixed_modes) };

enum fate { FATE_FINISH, FATE_ABORT, FATE_FREE };

/* A request and what happens to it. Times are in steps of the engine. */
struct job {
    ud_request request;
    int32_t prompt[MAX_PROMPT];
    int arrival, cut;
    enum fate fate;

    bool submitted;
    ud_generation *generation;
    struct reply alone[MAX_N], replies[MAX_N];
};

static void sample(struct dice *dice, ud_request *request) {
    request->temperature = ONE_OF(dice, float, 0.3f, 1, 1.7f);
    request->top_k = ONE_OF(dice, int, -1, -1, 5, 40);
    request->top_p = ONE_OF(dice, float, 1, 0.9f, 0.4f);
    request->min_p = ONE_OF(dice, float, 0, 0, 0.05f);
}

static void penalize(struct dice *dice, ud_request *request) {
    request->frequency_penalty = ONE_OF(dice, float, 0, 0.4f, -0.1f);
    request->presence_penalty = ONE_OF(dice, float, 0, 1);
    request->repetition_penalty = ONE_OF(dice, float, 1, 1.3f);
}

static void multiply(struct dice *dice, ud_request *request) {
    request->n = 2 + roll(dice, MAX_N - 1);
}

static void score(struct dice *dice, ud_request *request) {
    static const int32_t listed[] = {'a', TINY_END, 0};
    const int length = (int)request->prompt_length, somewhere = roll(dice, length);
    request->return_logprob = true;
    request->logprob_start_len = ONE_OF(dice, int, -1, -1, -1, 0, somewhere, length - 1, length);
    request->top_logprobs_num = ONE_OF(dice, int, 0, 1, 5);
    request->token_ids_logprob = listed;
    request->token_ids_logprob_count = roll(dice, COUNT_OF(listed) + 1);
}

static void stop_at_tokens(struct dice *dice, ud_request *request) {
    static const int32_t stops[] = {3, 50, 77, 'a', 120, 140, 201, 250};
    request->ignore_eos = false;
    request->stop_token_ids = stops;
    request->stop_token_count = roll(dice, COUNT_OF(stops) + 1);
    request->min_new_tokens = roll(dice, 2) * request->max_new_tokens / 4;
}

/* Biases make the strings likely enough to turn up. */
static void stop_at_strings(struct dice *dice, ud_request *request) {
    static const ud_logit_bias biases[] = {{'a', 3.5f}, {'b', 3.5f}, {0xC3, 3}, {0xA9, 3}};
    static const ud_text stops[] = {{"aab", 3}, {"ba", 2}, {"é", 2}};
    request->logit_bias = biases;
    request->logit_bias_count = COUNT_OF(biases);
    request->stop = stops;
    request->stop_count = 1 + roll(dice, COUNT_OF(stops));
    request->no_stop_trim = roll(dice, 2);
}

/* Its first token is impossible, so it fails in the midst of the others. */
static void doom(struct dice *dice, ud_request *request) {
    static const ud_logit_bias overflow[] = {{1, 3e38f}, {1, 3e38f}};
    (void)dice;
    request->logit_bias = overflow;
    request->logit_bias_count = COUNT_OF(overflow);
    request->logprob_start_len = -1;
}

/* Each has forced runs, short and long, between free choices. */
static void constrain(struct dice *dice, ud_request *request) {
    static const char regex[] = "([^;]{1,9}; and then, after a long while, [ab]{2}é)+",
                      ebnf[] = "root ::= item+\nitem ::= \"open(\" item* \")shut\" | [^(]",
                      schema[] =
                          "{\"type\":\"array\",\"minItems\":3,\"items\":{\"type\":\"object\",\"properties\":"
                          "{\"name\":{\"type\":\"string\",\"maxLength\":9}},\"required\":[\"name\"]}}";
    const int kind = roll(dice, 3);
    if (kind == 0) request->regex = (ud_text){regex, sizeof regex - 1};
    if (kind == 1) request->ebnf = (ud_text){ebnf, sizeof ebnf - 1};
    if (kind == 2) request->json_schema = (ud_text){schema, sizeof schema - 1};
}

static void reason(struct dice *dice, ud_request *request) {
    static const ud_logit_bias bias = {'!', 4};
    request->reasoning_end = (ud_text){"!!", 1 + roll(dice, 2)};
    request->logit_bias = &bias;
    request->logit_bias_count = 1;
}

static void salt(struct dice *dice, ud_request *request) {
    request->cache_salt = (ud_text){"tenant", 5 + roll(dice, 2)};
}

static void prioritize(struct dice *dice, ud_request *request) {
    request->priority = roll(dice, 5) - 2;
}

static const struct {
    int percent;
    bool needs_logits; /* on the scheduler's rank, where otherwise only tokens come */
    void (*add)(struct dice *dice, ud_request *request);
} traits[] = {
    {60, false, sample},         {30, true, penalize},        {25, false, multiply}, {85, true, score},
    {25, false, stop_at_tokens}, {25, true, stop_at_strings}, {3, true, doom},       {20, false, salt},
    {50, false, prioritize},     {35, true, constrain},       {10, true, reason},
};

/* Many prompts continue an earlier conversation: they repeat it, part from it, or go on into its reply. */
static size_t draw_prompt(struct dice *dice, int32_t *prompt, size_t longest, const struct job *earlier) {
    size_t length = 1 + roll(dice, ONE_OF(dice, int, 4, 40, 140, MAX_PROMPT)), kept = 0;
    if (earlier) {
        const size_t asked = earlier->request.prompt_length;
        const size_t whole = MIN(asked + reply_length(earlier->alone), (size_t)MAX_PROMPT);
        memcpy(prompt, earlier->prompt, asked * sizeof *prompt);
        memcpy(prompt + asked, buffer_string(&earlier->alone->tokens), (whole - asked) * sizeof *prompt);
        const size_t somewhere = 1 + roll(dice, (int)whole);
        kept = ONE_OF(dice, size_t, asked, whole, somewhere);
        length = kept + ONE_OF(dice, int, 0, 0, 1, 20);
    }
    length = MIN(length, longest);
    for (size_t i = kept; i < length; i++) prompt[i] = roll(dice, TINY_VOCAB);
    return length;
}

/* Short prompts with long replies are what outgrow a pool. */
static void draw_job(struct dice *dice, struct job *jobs, int number, bool talkative, bool plain) {
    struct job *job = &jobs[number];
    ud_request *request = &job->request;
    const struct job *earlier = number > 0 && roll(dice, 3) ? &jobs[roll(dice, number)] : NULL;
    *request = (ud_request)UD_REQUEST_INIT;
    request->prompt = job->prompt;
    request->prompt_length = draw_prompt(dice, job->prompt, talkative ? 25 : MAX_PROMPT, earlier);
    request->max_new_tokens = talkative ? 120 + roll(dice, 90) : ONE_OF(dice, int, 0, 1, 2, 9, 30, 150);
    request->temperature = 0;
    request->ignore_eos = request->has_sampling_seed = true;
    request->sampling_seed = roll(dice, 3);
    for (size_t i = 0; i < COUNT_OF(traits); i++)
        if (roll(dice, 100) < traits[i].percent && !(plain && traits[i].needs_logits))
            traits[i].add(dice, request);

    job->arrival = (number ? job[-1].arrival : 0) + ONE_OF(dice, int, 0, 0, 0, 1, 5, 60);
    job->fate =
        ONE_OF(dice, enum fate, FATE_FINISH, FATE_FINISH, FATE_FINISH, FATE_FINISH, FATE_ABORT, FATE_FREE);
    job->cut = job->arrival + ONE_OF(dice, int, 0, 1, 2, 5, 20, 90);
}

static void draw_flags(struct dice *dice, struct buffer *lone, struct buffer *busy) {
    for (const struct flag_choice *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        int choices = 1;
        while (choices < MAX_CHOICES && flag->values[choices]) choices++;
        const char *value = flag->values[roll(dice, choices)];
        if (!*value) continue;
        buffer_printf(busy, "%s=%s ", flag->name, value);
        if (flag->changes_answer) buffer_printf(lone, "%s=%s ", flag->name, value);
    }
}

/* The seed picks the kind, so that consecutive rounds go through them all. */
static int draw_draft(struct dice *dice, uint64_t seed, char *const *folders, int model,
                      struct buffer *busy) {
    const int choice = (int)(seed % COUNT_OF(drafts)), another = roll(dice, COUNT_OF(models));
    buffer_printf(busy, " %s", drafts[choice].flags);
    if (drafts[choice].source != DRAFT_UNNAMED)
        buffer_printf(busy, " speculative-draft-model-path=%s",
                      folders[drafts[choice].source == DRAFT_ITSELF ? model : another]);
    return choice;
}

/* Whether the job has more to come. */
static bool advance(struct job *job, ud_engine *engine, int now) {
    if (!job->submitted && now >= job->arrival) {
        job->generation = tiny_generate(engine, &job->request);
        job->submitted = true;
    }
    if (!job->generation) return !job->submitted;
    if (job->fate == FATE_ABORT && now >= job->cut) ud_generation_abort(job->generation);
    replies_read(job->replies, job->generation, 0);
    if (ud_generation_done(job->generation) || (job->fate == FATE_FREE && now >= job->cut)) {
        ud_generation_free(job->generation);
        job->generation = NULL;
    }
    return job->generation != NULL;
}

/* Lets the engine go once round its loop and holds it again, at a request that is aborted before it starts.
 */
static void tick(struct brake *held, struct brake *next, ud_engine *engine) {
    ud_request request = UD_REQUEST_INIT;
    request.prompt = &(int32_t){0};
    request.prompt_length = 1;
    request.max_new_tokens = 0;
    brake_arm(next, engine, request);
    ud_generation_abort(next->generation);
    if (held) brake_free(held);
    sem_wait(&next->reached);
}

/* Until `paced_until` the engine keeps step with this thread, so that requests meet even on a busy machine,
 * where one could end before the next is sent. After that the two race. */
static void run_together(struct job *jobs, int count, ud_engine *engine, int paced_until) {
    struct brake brakes[2], *held = NULL;
    for (int open = count, now = 0, idle_time = 0; open > 0; usleep(20)) {
        struct brake *next = now < paced_until ? &brakes[held == brakes] : NULL;
        if (next) tick(held, next, engine);
        if (held && !next) brake_free(held);
        held = next;

        const struct engine_load load = engine_load(engine);
        now = (int)load.totals.steps + idle_time;
        idle_time += load.running + load.waiting == 0 ? 5 : 0;
        open = 0;
        for (int i = 0; i < count; i++) open += advance(&jobs[i], engine, now);
    }
    if (held) brake_free(held);
    assert_pool_whole(engine);
}

/* What the rounds have been through, to show that they test something. */
struct coverage {
    int retractions, hits, hits_within_a_page;
    int finishes[UD_FINISH_ERROR + 1];
    uint64_t accepted[COUNT_OF(drafts)], rejected[COUNT_OF(drafts)];
    uint64_t overlapped_steps;
};

static const char *check_job(const struct job *job, int page_size, struct coverage *seen) {
    for (int i = 0; i < job->request.n; i++) {
        const struct reply *reply = &job->replies[i];
        const char *difference = reply_difference(reply, &job->alone[i]);
        if (difference) return difference;
        if (reply->finish == UD_FINISH_ABORT && job->fate != FATE_ABORT) return "ending";
        seen->retractions += (int)reply->retractions;
        seen->hits += reply->cached_tokens > 0;
        seen->hits_within_a_page += reply->cached_tokens % page_size != 0;
        seen->finishes[reply->finish]++;
    }
    return NULL;
}

struct round_plan {
    uint64_t seed;
    int model, draft, count, paced_until;
    struct job jobs[MAX_JOBS];
    struct buffer lone_flags, busy_flags;
    struct coverage *seen;
};

static void run_and_compare(ud_engine *engine, void *context) {
    struct round_plan *plan = context;
    struct coverage *seen = plan->seen;
    struct job *jobs = plan->jobs;
    run_together(jobs, plan->count, engine, plan->paced_until);
    for (int i = 0; i < plan->count; i++) {
        const char *difference = check_job(&jobs[i], engine_info(engine)->page_size, seen);
        if (difference)
            fail_msg("request %d differs in its %s; UPDRAFT_TEST_SEED=%llu, model %d, %s; last ending: %s", i,
                     difference, (unsigned long long)plan->seed, plan->model, plan->busy_flags.data,
                     buffer_string(&jobs[i].replies->ending));
        replies_free(jobs[i].alone, MAX_N);
        replies_free(jobs[i].replies, MAX_N);
    }
    const struct engine_totals totals = engine_load(engine).totals;
    seen->accepted[plan->draft] += totals.accepted_drafts;
    seen->rejected[plan->draft] += totals.proposed_drafts - totals.accepted_drafts;
    seen->overlapped_steps += totals.overlapped_steps;
}

/* The seed picks the mode, so that consecutive rounds go through them all. */
static const struct mode *add_mode(struct round_plan *plan) {
    const size_t turn = plan->seed % MODE_ROUNDS, plain_turns = MODE_ROUNDS - COUNT_OF(mixed_modes);
    const struct mode *mode =
        turn < plain_turns ? &modes[turn / COUNT_OF(rank_counts)] : &mixed_modes[turn - plain_turns];
    const int ranks = rank_counts[turn % COUNT_OF(rank_counts)];
    for (const char *next = mode->flags; *next; next++)
        buffer_append_byte(&plan->busy_flags, (char)(*next == '#' ? '0' + ranks : *next));
    buffer_append_string(&plan->busy_flags, " threads=1 ");
    struct buffer *both[] = {&plan->lone_flags, &plan->busy_flags};
    for (size_t i = 0; strstr(mode->flags, "pp-size=#") && i < COUNT_OF(both); i++)
        buffer_printf(both[i], "json-model-override-args={\"num_hidden_layers\":%d} ", ranks);
    return mode;
}

static void play_round(char *const *folders, uint64_t seed, bool over_ranks, struct coverage *seen) {
    struct dice dice = {random_at(seed, over_ranks), 0};
    struct round_plan *plan = calloc(1, sizeof *plan);
    struct job *jobs = plan->jobs;
    plan->seed = seed;
    plan->seen = seen;
    plan->count = over_ranks ? 3 + roll(&dice, 5) : MAX_JOBS - roll(&dice, MAX_JOBS - 1);
    const bool talkative = roll(&dice, 3) == 0, plain = over_ranks && roll(&dice, 3) == 0;
    draw_flags(&dice, &plan->lone_flags, &plan->busy_flags);
    const struct mode mode = over_ranks ? *add_mode(plan) : (struct mode){0};
    const int least_model = mode.needs_experts ? FIRST_MODEL_WITH_EXPERTS : 0;
    plan->model = least_model + roll(&dice, (int)COUNT_OF(models) - least_model);

    int need = 0;
    buffer_append_string(&plan->lone_flags,
                         "disable-jump-forward=true threads=1"); /* the default would spin on every core */
    ud_engine *engine = tiny_engine_open(folders[plan->model], buffer_string(&plan->lone_flags));
    for (int i = 0; i < plan->count; i++) {
        draw_job(&dice, jobs, i, talkative, plain);
        replies_alone(jobs[i].alone, engine, &jobs[i].request);
        need = MAX(need, (int)jobs[i].request.prompt_length + MAX(jobs[i].request.max_new_tokens, 1));
    }
    ud_engine_close(engine);

    buffer_printf(&plan->busy_flags, "max-total-tokens=%d audit-kv-pool=true",
                  need + (talkative ? roll(&dice, 100) : ONE_OF(&dice, int, 0, 0, 60, 200, 4000)));
    if (!mode.never_drafts) plan->draft = draw_draft(&dice, seed, folders, plan->model, &plan->busy_flags);
    plan->paced_until = roll(&dice, 4) ? jobs[plan->count - 1].arrival + 10 : 0;
    tiny_engine_use(folders[plan->model], buffer_string(&plan->busy_flags), run_and_compare, plan);
    buffer_free(&plan->lone_flags);
    buffer_free(&plan->busy_flags);
    free(plan);
}

static uint64_t number_from(const char *variable, uint64_t otherwise) {
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : otherwise;
}

/* Returns whether there were enough for the coverage to mean something. */
static bool play_rounds(char *const *folders, bool over_ranks, uint64_t usual_rounds, struct coverage *seen) {
    const uint64_t first = number_from("UPDRAFT_TEST_SEED", 1);
    const uint64_t rounds = number_from("UPDRAFT_TEST_ROUNDS", usual_rounds);
    for (uint64_t round = 0; round < rounds; round++) play_round(folders, first + round, over_ranks, seen);
    print_message("%d retractions, %d cache hits (%d within a page), %d aborted, %d freed early\n",
                  seen->retractions, seen->hits, seen->hits_within_a_page, seen->finishes[UD_FINISH_ABORT],
                  seen->finishes[UD_FINISH_NONE]);
    if (rounds < usual_rounds) return false;
    assert_true(seen->retractions > 0 && seen->hits > 0 && seen->hits_within_a_page > 0);
    assert_true(seen->accepted[0] > 0); /* forced text, with no drafter */
    for (size_t i = 0; i < COUNT_OF(drafts); i++)
        if (*drafts[i].flags && (seen->accepted[i] == 0 || seen->rejected[i] == 0))
            fail_msg("guesses were not both accepted and rejected with %s", drafts[i].flags);
    return true;
}

static void every_reply_equals_the_request_alone(void **state) {
    struct coverage seen = {0};
    if (!play_rounds(*state, false, DEFAULT_ROUNDS, &seen)) return;
    for (size_t i = 0; i < COUNT_OF(seen.finishes); i++) assert_true(seen.finishes[i] > 0);
}

static void ranks_give_the_bits_of_one(void **state) {
    struct coverage seen = {0};
    const bool enough = play_rounds(*state, true, MODE_ROUNDS, &seen);
    print_message("%llu steps overlapped in a pipeline\n", (unsigned long long)seen.overlapped_steps);
    if (enough) assert_true(seen.overlapped_steps > 0);
}

static int write_models(void **state) {
    static char *folders[COUNT_OF(models)];
    for (size_t i = 0; i < COUNT_OF(models); i++) folders[i] = tiny_model_new(models[i]);
    *state = folders;
    return 0;
}

static int remove_models(void **state) {
    for (size_t i = 0; i < COUNT_OF(models); i++) scratch_free(((char **)*state)[i]);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_reply_equals_the_request_alone),
                                       cmocka_unit_test(ranks_give_the_bits_of_one)};
    return cmocka_run_group_tests(tests, write_models, remove_models);
}
