/* Updraft's C interface.
 *
 * An engine holds one model and runs all its requests, batched, on threads of its own. Submitting a
 * request gives a generation, from which outputs are read as they become ready:
 *
 *     ud_options *options = ud_options_new();
 *     ud_options_set(options, "model-path", "HuggingFaceTB/SmolLM2-135M-Instruct", &error);
 *     ud_engine *engine = ud_engine_open(options, &error);
 *
 *     ud_request request = UD_REQUEST_INIT;
 *     request.prompt = ud_tokenize(engine, text, strlen(text), true, &request.prompt_length, &error);
 *     ud_generation *generation = ud_generate(engine, &request, &error);
 *     for (const ud_output *output; (output = ud_generation_next(generation, UD_WAIT));)
 *         fwrite(output->text.data, 1, output->text.length, stdout);
 *     ud_generation_free(generation);
 *
 * A function that can fail returns NULL or false and fills in its ud_error. Nothing here exits. An engine
 * may be called from any number of threads; a generation is read by one thread at a time.
 *
 * Later releases add fields only at the end of ud_image_options, ud_request, ud_scores and ud_output, and
 * values only at the end of an enum. */
#ifndef UPDRAFT_UPDRAFT_H
#define UPDRAFT_UPDRAFT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

const char *ud_version(void);

/* Releases memory that a function below hands to the caller. */
void ud_free(const void *memory);

/* ---- Errors ---- */

typedef enum ud_status {
    UD_OK,
    UD_ERR_INVALID,     /* a bad argument, option or request */
    UD_ERR_UNSUPPORTED, /* well formed, but not something Updraft does */
    UD_ERR_NOT_FOUND,   /* a missing file, tensor or model */
    UD_ERR_CORRUPT,     /* a file that is truncated or breaks its format */
    UD_ERR_IO,          /* the disk or the network failed */
    UD_ERR_MEMORY,
    UD_ERR_BUSY, /* try again later: the queue is full, or the engine is stopping */
    UD_ERR_INTERNAL,
    UD_ERR_DEVICE, /* the accelerator has faulted, and this engine serves nothing more */
} ud_status;

typedef struct ud_error {
    ud_status status;
    char message[1020]; /* one line of UTF-8 */
} ud_error;

/* ---- Options and the engine ---- */

typedef struct ud_options ud_options;
typedef struct ud_engine ud_engine;

/* NULL when out of memory. */
ud_options *ud_options_new(void);
void ud_options_free(ud_options *options);

/* Sets what the flag --NAME sets. A switch takes "true" or "false", and a list one item or a JSON array of
 * strings. */
bool ud_options_set(ud_options *options, const char *name, const char *value, ud_error *error);

/* Takes HF_HOME, HF_TOKEN and their like from a NULL-terminated list of NAME=VALUE, such as `environ`.
 * The library never reads the environment by itself. */
bool ud_options_read_environment(ud_options *options, char *const *environment, ud_error *error);

/* Downloads the model if need be, and loads it. The options are copied. */
ud_engine *ud_engine_open(const ud_options *options, ud_error *error);

/* Makes a ud_engine_open with these options, under way or to come, give up soon with UD_ERR_BUSY unless it is
 * nearly done. May be called from any thread, and from a signal handler. */
void ud_options_cancel(ud_options *options);

/* Free every generation first. */
void ud_engine_close(ud_engine *engine);

/* Returns JSON, to be released with ud_free: "server_info", "model_info" and "loads" hold what the routes of
 * those names give, and "reasoning_end" the model's text for the request's field of that name. */
char *ud_engine_describe(ud_engine *engine, ud_error *error);

/* Forgets the cached prefixes and grammars. False, with nothing done, if any request is running or waiting.
 */
bool ud_engine_flush_cache(ud_engine *engine);

/* Returns `*count` token ids, to be released with ud_free. */
int32_t *ud_tokenize(const ud_engine *engine, const char *text, size_t length, bool add_special_tokens,
                     size_t *count, ud_error *error);

/* The same for a conversation, through the model's chat template. `json` is an object with "messages", and
 * maybe "tools", "chat_template_kwargs", "add_generation_prompt" (true) and "continue_final_message". */
int32_t *ud_tokenize_chat(const ud_engine *engine, const char *json, size_t length, size_t *count,
                          ud_error *error);

/* Returns `*length` bytes of UTF-8 and a NUL, to be released with ud_free. */
char *ud_detokenize(const ud_engine *engine, const int32_t *tokens, size_t count, bool skip_special_tokens,
                    size_t *length, ud_error *error);

/* ---- Images and video ---- */

/* The images and videos of one prompt, decoded and resized for one engine's model. One thread at a time may
 * add to it, and any number of requests may then use it. */
typedef struct ud_media ud_media;

/* The contents of a PNG, JPEG or WebP file. */
typedef struct ud_file {
    const void *data;
    size_t size;
} ud_file;

/* Start from UD_IMAGE_OPTIONS_INIT. A field left at zero takes the engine's option, else the model's own. */
typedef struct ud_image_options {
    size_t size;                    /* of this struct as the caller was compiled */
    const char *image_mode;         /* DeepSeek-OCR: tiny, small, base, large or gundam */
    int32_t max_tiles;              /* in that last mode */
    int32_t min_pixels, max_pixels; /* Qwen3-VL: the area that an image or a frame is resized to */
    double fps;                     /* how many of a video's frames make a second */
} ud_image_options;

/* clang-format off */
#define UD_IMAGE_OPTIONS_INIT {.size = sizeof(ud_image_options)}
/* clang-format on */

/* Fails if the model takes only text. Free it before the engine is closed. */
ud_media *ud_media_new(const ud_engine *engine, ud_error *error);
void ud_media_free(ud_media *media);

/* Both work on the caller's thread, keep no pointer, and add nothing if they fail. `options` may be NULL. */
bool ud_media_add_image(ud_media *media, ud_file file, const ud_image_options *options, ud_error *error);
bool ud_media_add_video(ud_media *media, const ud_file *frames, size_t count, const ud_image_options *options,
                        ud_error *error);

/* ---- Requests ---- */

typedef struct ud_text {
    const char *data; /* UTF-8, which may hold NULs */
    size_t length;
} ud_text;

typedef struct ud_logit_bias {
    int32_t token;
    float bias;
} ud_logit_bias;

/* Start from UD_REQUEST_INIT. Names and meanings are those of SGLang's sampling parameters. */
typedef struct ud_request {
    size_t size; /* of this struct as the caller was compiled */

    const int32_t *prompt;
    size_t prompt_length;
    int32_t n;              /* samples to draw */
    int32_t max_new_tokens; /* 0 only scores the prompt; -1 runs to the end of the context */
    int32_t min_new_tokens;

    int32_t top_k; /* -1 is off */
    float temperature, top_p, min_p;
    float frequency_penalty, presence_penalty, repetition_penalty;
    const ud_logit_bias *logit_bias;
    size_t logit_bias_count;
    int64_t sampling_seed;
    bool has_sampling_seed; /* otherwise one is drawn */

    bool ignore_eos; /* also disables stop_token_ids */
    bool no_stop_trim;
    bool skip_special_tokens;
    /* Tokens to collect per output. 0 takes the engine's option, and INT32_MAX gives one output a sample. */
    int32_t stream_interval;
    const ud_text *stop;
    size_t stop_count;
    const ud_text *stop_regex;
    size_t stop_regex_count;
    const int32_t *stop_token_ids;
    size_t stop_token_count;

    const int32_t *token_ids_logprob; /* tokens to score at every position */
    size_t token_ids_logprob_count;
    int32_t logprob_start_len; /* first prompt position to score, or -1 for none */
    int32_t top_logprobs_num;
    bool return_logprob; /* without it, the fields just above have no effect */

    int32_t priority;   /* higher goes first, under the priority policy */
    ud_text cache_salt; /* requests share cached prefixes only if their salts are equal */

    /* Called on an engine thread when ud_generation_next has something new, and never after
     * ud_generation_free returns. It must only wake the reader: no blocking, no calls into the engine. */
    void (*on_ready)(void *context);
    void *context;

    /* The prompt then holds one of the model's placeholder tokens for each image and video, in their order.
     * Each grows to its picture's length, and every position and count is one of that longer prompt. */
    const ud_media *media;

    /* No token may complete a run of no_repeat_ngram_size tokens that is among the latest
     * no_repeat_window_size, unless it is whitelisted. A run of 0 is off; -1 and NULL take the engine's
     * options. */
    int32_t no_repeat_ngram_size, no_repeat_window_size;
    const int32_t *no_repeat_whitelist;
    size_t no_repeat_whitelist_count;

    int32_t routed_dp_rank; /* the data-parallel rank that runs it; -1 lets the engine choose */

    /* At most one of these constrains the reply, and an empty one is unset. The first and the last are JSON.
     */
    ud_text json_schema, regex, ebnf, structural_tag;

    /* If set, the reply begins with reasoning, which lasts up to and including this text, such as "</think>".
     * It is counted in reasoning_tokens, and a constraint holds only for what follows it. */
    ud_text reasoning_end;
} ud_request;

/* clang-format off */
#define UD_REQUEST_INIT {                                                                               \
    .size = sizeof(ud_request), .n = 1, .max_new_tokens = 128, .top_k = -1, .temperature = 1,           \
    .top_p = 1, .repetition_penalty = 1, .skip_special_tokens = true, .logprob_start_len = -1,          \
    .no_repeat_ngram_size = -1, .no_repeat_window_size = -1, .routed_dp_rank = -1 }
/* clang-format on */

/* ---- Outputs ---- */

/* Log-probabilities of a run of tokens. All are finite: an impossible token has UD_LOGPROB_FLOOR. */
typedef struct ud_scores {
    size_t count;
    const int32_t *tokens; /* [count] */
    const float *logprobs; /* [count] */
    size_t top_count;
    const int32_t *top_tokens; /* [count][top_count], likeliest first */
    const float *top_logprobs; /* [count][top_count] */
    size_t listed_count;
    const float *listed_logprobs; /* [count][listed_count], for the request's token_ids_logprob */
} ud_scores;

#define UD_LOGPROB_FLOOR (-9999.0f)

typedef enum ud_finish {
    UD_FINISH_NONE, /* more will follow */
    UD_FINISH_STOP_TOKEN,
    UD_FINISH_STOP_STRING,
    UD_FINISH_LENGTH,
    UD_FINISH_ABORT,
    UD_FINISH_ERROR,
} ud_finish;

/* How speculative decoding fared. A round is one pass of the model that gave a sample one or more tokens
 * after its first. */
typedef struct ud_speculation {
    size_t rounds, proposed, accepted; /* the last two count guessed tokens */
    const size_t *histogram;           /* rounds, by how many guesses they accepted */
    size_t histogram_length;
} ud_speculation;

/* What one sample has produced since its last output. */
typedef struct ud_output {
    int32_t sample; /* 0 to n - 1 */
    ud_text text;   /* whole characters, with no part of a stop string unless no_stop_trim */
    const int32_t *tokens;
    size_t token_count;
    const ud_scores *scores; /* of `tokens`; NULL without return_logprob */

    /* Only in a sample's first output, with return_logprob and a logprob_start_len of 0 or more: the prompt's
     * tokens after position logprob_start_len. That position itself is context and has no score. */
    const ud_scores *prompt_scores;

    size_t prompt_tokens, completion_tokens, cached_tokens; /* totals so far */
    size_t retractions; /* times the sample gave up its KV cache to others and was recomputed */

    ud_finish finish;
    int32_t matched_token; /* with UD_FINISH_STOP_TOKEN */
    ud_text matched_text;  /* with UD_FINISH_STOP_STRING: the stop string or the pattern */
    const ud_error *error; /* with UD_FINISH_ERROR */

    /* In a sample's last output, if the engine drafts or a constraint may force text; otherwise NULL. */
    const ud_speculation *speculation;

    size_t reasoning_tokens; /* how many of completion_tokens are reasoning; see reasoning_end */

    /* With prompt_scores: the token at logprob_start_len, or -1 if the prompt ends before it. */
    int32_t unscored_token;
} ud_output;

typedef struct ud_generation ud_generation;

/* Checks and queues a request. Everything that it points to is copied. The message of a UD_ERR_INVALID
 * begins with the name of the field at fault. A constraint that is not in the engine's cache is compiled on
 * the caller's thread. */
ud_generation *ud_generate(ud_engine *engine, const ud_request *request, ud_error *error);

#define UD_WAIT (-1)

/* The next output, valid until the next call. NULL if none came within the timeout (0 polls, UD_WAIT
 * waits), or if every sample's last output has been read. Unread outputs merge, so a slow reader holds
 * nothing up. */
const ud_output *ud_generation_next(ud_generation *generation, int timeout_ms);

/* Whether every sample's last output has been read. */
bool ud_generation_done(const ud_generation *generation);

/* Ends the unfinished samples with UD_FINISH_ABORT. May be called from any thread. */
void ud_generation_abort(ud_generation *generation);

/* Aborts what is still running. Does not wait for the engine. */
void ud_generation_free(ud_generation *generation);

#ifdef __cplusplus
}
#endif

#endif
