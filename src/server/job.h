/* A job is one HTTP request's work for the engine: a generation for each prompt, and a choice for each of its
 * samples. A worker prepares it; from relay_start on, which submits it, it belongs to the loop. */
#pragma once

#include "server/batch.h"
#include "server/fields.h"
#include "server/service.h"

enum { CHOICE_LISTS = 7 };

/* One sample's share of the reply. Each output is rendered into the buffers once. They hold all that has
 * come, or in a stream of deltas what has come since the last event. */
struct choice {
    const struct prompt *prompt;
    size_t index; /* in the job: by prompt, then by sample */

    struct buffer text;                /* the inside of a JSON string */
    struct buffer lists[CHOICE_LISTS]; /* the insides of JSON lists; the format says of what */
    struct buffer speculation;         /* members of meta_info, each after a comma */
    struct buffer matched;             /* the stop token or string as JSON; empty if there is none */
    size_t outputs;                    /* rendered so far, counting the current one */
    size_t prompt_tokens, completion_tokens, cached_tokens, reasoning_tokens, retractions;
    ud_finish finish;
    double seconds; /* from the request's arrival to the finish */
};

struct prompt {
    char *id;
    struct token_list tokens;
    struct buffer salt; /* cache_salt and extra_key in one */
    struct buffer echo; /* escaped text that comes before each choice's own */
    ud_request request; /* of its pointers, only `prompt` and `token_ids_logprob` outlive job_prepare */
    ud_generation *generation; /* NULL again once it is done */
    struct choice *choices;    /* [request.n] */
};

/* How one API lays out its replies. */
struct reply_format {
    /* Renders an output into the choice's lists. Its text and totals are there already. */
    void (*collect)(const struct job *job, struct choice *choice, const ud_output *output);

    /* Writes the events that follow one output of a stream. */
    void (*write_events)(const struct job *job, const struct choice *choice, struct buffer *out);

    /* Writes what comes after the last output: the whole reply, or a stream's closing events. */
    void (*write_end)(const struct job *job, struct buffer *out);

    /* Frees what the format keeps in the job. May be NULL. */
    void (*release)(struct job *job);
};

/* A field of ud_request and the client's name for it. A list of them ends with {0}. */
struct spelling {
    const char *engine, *client;
};

struct job {
    const struct service *service;
    const struct tokenizer *tokenizer; /* NULL if the model has none */
    const struct reply_format *format;
    char *id; /* NULL if each prompt was given its own */
    struct prompt *prompts;
    size_t prompt_count, choice_count, entry_count;
    bool is_batch;
    struct field_store store;
    struct event *wake;
    int64_t pixel_bytes; /* that the image queue counts for it */

    /* Set by the route. */
    bool stream, cumulative;
    bool token_texts;                   /* /generate: logprobs carry their tokens' text */
    bool reasons;                       /* /generate: each reply begins inside a thought */
    bool final_usage, continuous_usage; /* OpenAI streams */
    struct buffer envelope;             /* OpenAI: the members that open every reply and chunk */
    struct chat_reply *chat;            /* chat: what takes its replies apart; NULL if nothing does */

    /* Set by the relay. */
    struct exchange *exchange;
    LIST_ENTRY(job) link;
    struct buffer out;
    size_t unfinished_prompts, next_prompt, held_bytes;
};

/* A job with a prompt for each item of the batch, with the body's rid and cache salts. */
struct job *job_new(const struct service *service, const struct reply_format *format,
                    const struct batch *batch, const json_t *body, ud_error *error);

/* Makes the generation of a prompt whose tokens are filled in. Errors name its field, and the others as
 * `spellings` has them. */
bool job_prepare(struct job *job, struct prompt *prompt, const ud_request *request, const char *prompt_field,
                 const struct spelling *spellings, ud_error *error);

/* Says which prompt of a batch the error is about, and returns false. */
bool job_blame(const struct job *job, size_t index, ud_error *error);

/* Gives every prompt to the engine at once, or none. */
bool job_submit(struct job *job, ud_error *error);

/* Aborts the job or its prompt with this id, or the job if that is NULL. */
void job_abort(struct job *job, const char *id);

/* Aborts what still runs. On the loop only. */
void job_free(struct job *job);

/* The id that stands for the whole job. */
const char *job_name(const struct job *job);

/* Empty without a tokenizer. */
ud_text job_token_bytes(const struct job *job, int32_t token);

struct usage {
    size_t prompt_tokens, completion_tokens, cached_tokens, reasoning_tokens;
};

/* Counts each prompt once, whatever its n. */
struct usage job_usage(const struct job *job);

/* Writes every choice in order, with commas between. */
typedef void choice_writer(const struct job *job, const struct choice *choice, struct buffer *out);
void job_write_choices(const struct job *job, choice_writer *write, struct buffer *out);
