/* What the server and the command line need of an engine beyond the public interface. */
#pragma once

#include "checkpoint/config.h"
#include "engine/statistics.h"
#include "settings/settings.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

/* Limits on one request. ud_generate refuses what goes beyond them. */
enum { MAX_SAMPLES = 128, MAX_TOP_LOGPROBS = 128, MAX_LISTED_TOKENS = 1024 };

/* Facts fixed at load, and the values chosen for settings that were left open. */
struct engine_info {
    const char *architecture, *model_type;
    const char *device;         /* as --device names it */
    const char *device_details; /* for people: the instruction level and threads */
    const char *dtype, *kv_cache_dtype;
    int vocab_size, context_length;
    int threads, page_size;
    int64_t random_seed;
    int max_prompt_tokens; /* the longest prompt that is accepted */
    struct sampling_defaults sampling;

    int ranks;
    const double *rank_weight_bytes; /* for each */

    /* A dp rank has its own queue, KV pool and prefix cache: it is a replica, or an attention group of one.
     * The limits are those of each. */
    int dp_ranks;
    int max_running_requests, chunked_prefill_size;
    int64_t max_total_tokens;
};

/* A snapshot, which never waits for a step. It counts samples, not requests. */
struct engine_load {
    int running, waiting;
    int64_t used_tokens;      /* of the KV pool, by running samples */
    int64_t idle_tokens;      /* of the KV pool, by cached prefixes that none of them uses */
    int64_t waiting_tokens;   /* in the prompts that wait */
    double tokens_per_second; /* generated lately */
    double step_seconds;      /* how long the current step has been running; 0 when idle */
    bool faulted;             /* every request now fails */
    struct engine_totals totals;
};

struct engine_work {
    double bytes; /* read from memory */
    double flops;
};

struct comm_world;

/* The settings are copied. Over ranks, this is for the first. */
ud_engine *engine_open(const struct settings *settings, ud_error *error);

/* What every other rank does instead. It returns true once the first has closed its engine. */
bool engine_follow(const struct settings *settings, ud_error *error);

/* The same in a world that the caller has opened, and closes. */
ud_engine *engine_open_in(const struct settings *settings, struct comm_world *world, ud_error *error);
bool engine_follow_in(const struct settings *settings, struct comm_world *world, ud_error *error);

struct comm_world *engine_world(ud_engine *engine);

const struct engine_info *engine_info(const ud_engine *engine);

/* Of all dp ranks together, and of one. */
struct engine_load engine_load(ud_engine *engine);
struct engine_load engine_load_of(ud_engine *engine, int dp_rank);

struct grammar_totals engine_grammar_totals(ud_engine *engine);

/* The two halves of ud_generate. The first checks a request and takes its memory, which can be slow; until
 * the second has taken it, its generation can only be freed. The second never waits for a step. It takes all
 * or none, and they arrive together. */
ud_generation *engine_prepare(ud_engine *engine, const ud_request *request, ud_error *error);
bool engine_submit(ud_engine *engine, ud_generation *const *generations, size_t count, ud_error *error);

/* Whether engine_prepare would have to compile the request's constraint, or wait until another thread has. */
bool engine_would_compile(ud_engine *engine, const ud_request *request);

struct engine_limits {
    double bytes, flops;
    double sustained_bytes; /* less than `bytes` where others share the memory */
};

/* The most that the hardware does in a second. It takes a second or two, during which no request may run.
 * Only the first rank is measured, and the others count as its like. */
bool engine_measure_limits(ud_engine *engine, struct engine_limits *per_second, ud_error *error);

/* The model's nominal work for one step, in which each sequence runs `rows` rows from index `first`. */
struct engine_work engine_step_work(const ud_engine *engine, int sequences, int first, int rows);

/* A dummy model may have no tokenizer. It then takes token ids only, and its outputs have no text. */
const struct tokenizer *engine_tokenizer(const ud_engine *engine, ud_error *error);

/* NULL, with the reason, if the model has no template that can be used. */
const struct chat_template *engine_chat_template(const ud_engine *engine, ud_error *error);

/* Renders a conversation, with --default-chat-template-kwargs under the input's variables, and appends the
 * prompt's ids. */
bool engine_encode_chat(const ud_engine *engine, const struct chat_input *input, struct token_list *tokens,
                        ud_error *error);

/* The field that constrains a request's reply, such as "regex", or NULL if none does. */
const char *request_constraint_name(const ud_request *request);

/* What ends a thought, by --reasoning-parser or the template; "</think>" if neither says. */
const char *engine_reasoning_end(const ud_engine *engine);

/* A request with the defaults of chat: no length limit, and the model's sampling settings unless
 * --sampling-defaults says otherwise. */
ud_request engine_chat_request(const ud_engine *engine);
