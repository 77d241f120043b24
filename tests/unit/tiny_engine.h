/* Engines on a tiny model with random weights, and replies collected so that they can be compared. */
#pragma once

#include <semaphore.h>
#include <unistd.h>

#include "base/utf8.h"
#include "engine/engine.h"
#include "engine/options.h"
#include "text/tokenizer/byte_alphabet.h"
#include "unit/scratch.h"
#include "unit/thread_ranks.h"

/* A token's id is its byte. */
enum { TINY_END = 256, TINY_VOCAB = 257, TINY_CONTEXT = 512 };

#define TINY_LLAMA "\"architectures\": [\"LlamaForCausalLM\"], \"model_type\": \"llama\""

static inline void tiny_write_tokenizer(const char *folder) {
    json_t *vocab = json_object();
    for (int byte = 0; byte < 256; byte++) {
        char spelling[5] = {0};
        utf8_encode(byte_to_character(byte), spelling);
        json_object_set_new(vocab, spelling, json_integer(byte));
    }
    json_t *root =
        json_pack("{s{sssos[]} s{sssb} s{ss} s[{sisssb}]}", "model", "type", "BPE", "vocab", vocab, "merges",
                  "pre_tokenizer", "type", "ByteLevel", "add_prefix_space", false, "decoder", "type",
                  "ByteLevel", "added_tokens", "id", TINY_END, "content", "</s>", "special", true);
    char *text = json_dumps(root, 0);
    scratch_write(folder, "tokenizer.json", text);
    free(text);
    json_decref(root);
}

/* `family` holds the keys of config.json that name the architecture. Returns a scratch folder. */
static inline char *tiny_model_new(const char *family) {
    char *folder = scratch_new();
    char *config = string_printf(
        "{%s, \"hidden_size\": 32, \"intermediate_size\": 48, \"num_hidden_layers\": 2, "
        "\"num_attention_heads\": 2, \"num_key_value_heads\": 1, \"torch_dtype\": \"bfloat16\", "
        "\"vocab_size\": %d, \"eos_token_id\": %d, \"max_position_embeddings\": %d}",
        family, TINY_VOCAB, TINY_END, TINY_CONTEXT);
    scratch_write(folder, "config.json", config);
    free(config);
    tiny_write_tokenizer(folder);
    return folder;
}

/* `flags` is a list of NAME=VALUE with spaces between. A path may hold spaces, and comes last. */
static inline ud_options *tiny_options(const char *folder, const char *flags) {
    ud_error error;
    ud_options *options = ud_options_new();
    char *all = string_printf("load-format=dummy log-level=error %s", flags);
    bool set = ud_options_set(options, "model-path", folder, &error);
    for (char *rest = all, *value; set && rest;) {
        const bool path = strstr(rest, "=/") == rest + strcspn(rest, "= ");
        value = strsep(&rest, path ? "" : " ");
        const char *name = strsep(&value, "=");
        set = !value || ud_options_set(options, name, value, &error);
    }
    free(all);
    if (!set) fail_msg("%s", error.message);
    return options;
}

static inline ud_engine *tiny_engine_open(const char *folder, const char *flags) {
    ud_error error;
    ud_options *options = tiny_options(folder, flags);
    ud_engine *engine = ud_engine_open(options, &error);
    ud_options_free(options);
    if (!engine) fail_msg("%s", error.message);
    return engine;
}

/* An engine whose other ranks are threads. */
struct tiny_ranks {
    void (*body)(ud_engine *engine, void *context); /* is not called if the engine does not open */
    void *context;
    const struct settings *settings[MAX_THREAD_RANKS]; /* NULL takes the first rank's */
    ud_error errors[MAX_THREAD_RANKS];
};

static inline void tiny_rank_main(struct comm_world *world, void *context) {
    struct tiny_ranks *ranks = context;
    const int rank = comm_place(world)->along[AXIS_WORLD].index;
    const struct settings *settings = ranks->settings[ranks->settings[rank] ? rank : 0];
    ud_engine *engine = NULL;
    ud_error error;
    if (rank ? !engine_follow_in(settings, world, &error)
             : !(engine = engine_open_in(settings, world, &error)))
        ranks->errors[rank] = error;
    if (engine) ranks->body(engine, ranks->context);
    ud_engine_close(engine);
}

static inline void tiny_ranks_run(struct tiny_ranks *ranks, const char *folder, const char *flags) {
    ud_options *options = tiny_options(folder, flags);
    ud_error error;
    if (!settings_check(&options->settings, &error)) fail_msg("%s", error.message);
    ranks->settings[0] = &options->settings;
    thread_ranks_run(&options->settings, tiny_rank_main, ranks);
    ud_options_free(options);
}

/* No rank may fail. */
static inline void tiny_engine_use(const char *folder, const char *flags,
                                   void (*body)(ud_engine *engine, void *context), void *context) {
    struct tiny_ranks ranks = {.body = body, .context = context};
    tiny_ranks_run(&ranks, folder, flags);
    for (int rank = 0; rank < MAX_THREAD_RANKS; rank++)
        if (ranks.errors[rank].status != UD_OK) fail_msg("%s: %s", flags, ranks.errors[rank].message);
}

static inline ud_generation *tiny_generate(ud_engine *engine, const ud_request *request) {
    ud_error error;
    ud_generation *generation = ud_generate(engine, request, &error);
    if (!generation) fail_msg("%s", error.message);
    return generation;
}

/* Waits for the engine to be idle. No page may then be held, and a flush must free the rest. */
static inline void assert_pool_whole(ud_engine *engine) {
    while (!ud_engine_flush_cache(engine)) usleep(100);
    assert_int_equal(engine_load(engine).used_tokens, 0);
    assert_int_equal(engine_load(engine).idle_tokens, 0);
}

/* Holds the engine's thread in a request's first on_ready, so that a test can act at a known moment. */
struct brake {
    sem_t reached, released;
    bool spent;
    ud_generation *generation;
};

static inline void wait_at_brake(void *context) {
    struct brake *brake = context;
    if (brake->spent) return;
    brake->spent = true;
    sem_post(&brake->reached);
    sem_wait(&brake->released);
}

static inline void brake_arm(struct brake *brake, ud_engine *engine, ud_request request) {
    *brake = (struct brake){0};
    sem_init(&brake->reached, 0, 0);
    sem_init(&brake->released, 0, 0);
    request.on_ready = wait_at_brake;
    request.context = brake;
    brake->generation = tiny_generate(engine, &request);
}

static inline void brake_apply(struct brake *brake, ud_engine *engine, ud_request request) {
    brake_arm(brake, engine, request);
    sem_wait(&brake->reached);
}

static inline void brake_free(struct brake *brake) {
    sem_post(&brake->released);
    ud_generation_free(brake->generation);
}

/* All the outputs of one sample, joined. Scores are kept as their bytes, position by position. */
struct reply {
    struct buffer tokens, text, scores, prompt_scores, ending;
    ud_finish finish;
    size_t cached_tokens, retractions, outputs;
};

#define REPLY_PARTS(reply)                                                                                   \
    { &(reply)->tokens, &(reply)->scores, &(reply)->prompt_scores, &(reply)->text, &(reply)->ending }

static inline size_t reply_length(const struct reply *reply) {
    return reply->tokens.length / sizeof(int32_t);
}

static inline void reply_add_scores(struct buffer *bytes, const ud_scores *scores) {
    for (size_t i = 0; scores && i < scores->count; i++) {
        const size_t top = scores->top_count, listed = scores->listed_count;
        buffer_append(bytes, &scores->tokens[i], sizeof(int32_t));
        buffer_append(bytes, &scores->logprobs[i], sizeof(float));
        if (top) buffer_append(bytes, scores->top_tokens + i * top, top * sizeof(int32_t));
        if (top) buffer_append(bytes, scores->top_logprobs + i * top, top * sizeof(float));
        if (listed) buffer_append(bytes, scores->listed_logprobs + i * listed, listed * sizeof(float));
    }
}

/* Reads until the generation is done or the timeout passes. There is a reply for each sample. */
static inline void replies_read(struct reply *replies, ud_generation *generation, int timeout_ms) {
    for (const ud_output *output; (output = ud_generation_next(generation, timeout_ms));) {
        struct reply *reply = &replies[output->sample];
        assert_int_equal(reply->finish, UD_FINISH_NONE);
        assert_true(utf8_is_valid(output->text.data, output->text.length));
        buffer_append(&reply->tokens, output->tokens, output->token_count * sizeof *output->tokens);
        buffer_append(&reply->text, output->text.data, output->text.length);
        reply_add_scores(&reply->scores, output->scores);
        reply_add_scores(&reply->prompt_scores, output->prompt_scores);
        assert_int_equal(output->completion_tokens, reply_length(reply));
        reply->finish = output->finish;
        reply->cached_tokens = output->cached_tokens;
        reply->retractions = output->retractions;
        reply->outputs++;
        if (output->finish == UD_FINISH_NONE || output->finish == UD_FINISH_ABORT) continue;
        buffer_printf(&reply->ending, "%d %d %zu %s", output->finish, output->matched_token,
                      output->reasoning_tokens, output->error ? output->error->message : "");
        buffer_append(&reply->ending, output->matched_text.data, output->matched_text.length);
    }
}

static inline void replies_finish(struct reply *replies, ud_generation *generation) {
    replies_read(replies, generation, UD_WAIT);
    assert_true(ud_generation_done(generation));
    ud_generation_free(generation);
}

/* The replies of a request that has the engine to itself, with nothing cached. */
static inline void replies_alone(struct reply *replies, ud_engine *engine, const ud_request *request) {
    assert_pool_whole(engine);
    replies_finish(replies, tiny_generate(engine, request));
    assert_int_equal(replies->cached_tokens, 0);
}

static inline void replies_free(struct reply *replies, size_t count) {
    for (struct reply *reply = replies; reply < replies + count; reply++) {
        struct buffer *parts[] = REPLY_PARTS(reply);
        for (size_t i = 0; i < COUNT_OF(parts); i++) buffer_free(parts[i]);
        *reply = (struct reply){0};
    }
}

/* The part in which a reply differs from the expected one, or NULL. One that was cut short need only begin
 * alike. */
static inline const char *reply_difference(const struct reply *reply, const struct reply *expected) {
    static const char *const names[] = {"tokens", "logprobs", "prompt logprobs", "text", "ending"};
    const struct buffer *parts[] = REPLY_PARTS(reply), *wanted[] = REPLY_PARTS(expected);
    const bool cut = reply->finish == UD_FINISH_ABORT || reply->finish == UD_FINISH_NONE;
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        const char *bytes = buffer_string(parts[i]);
        const size_t length = parts[i]->length;
        if ((cut ? length > wanted[i]->length : length != wanted[i]->length) ||
            memcmp(bytes, buffer_string(wanted[i]), length) != 0)
            return names[i];
    }
    return NULL;
}
