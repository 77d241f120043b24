#include "server/job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "engine/media.h"
#include "server/bounds.h"
#include "server/image_queue.h"
#include "server/relay.h"
#include "server/workers.h"
#include "text/text_stream.h"

/* ---- Ids ---- */

static bool copy_id(const json_t *rid, char **id, ud_error *error) {
    if (!json_is_string(rid)) return FAIL_FIELD("rid", "a string, or one for each prompt", rid, error);
    size_t length = json_string_length(rid);
    if (length == 0 || length > MAX_ID_BYTES || strlen(json_string_value(rid)) != length)
        return FAIL(error, UD_ERR_INVALID, "rid must have 1 to %d bytes, and no NUL", MAX_ID_BYTES);
    *id = strdup(json_string_value(rid));
    return *id || FAIL_MEMORY(error, "rid");
}

static bool name_prompts(struct job *job, const struct batch *batch, json_t *rid, ud_error *error) {
    if (json_is_array(rid)) {
        for (size_t i = 0; i < job->prompt_count; i++) {
            json_t *item = rid;
            if (!batch_pick(batch, i, "rid", &item, true, error) ||
                !copy_id(item, &job->prompts[i].id, error))
                return false;
        }
        return true;
    }
    if (rid && !copy_id(rid, &job->id, error)) return false;
    if (!rid && !(job->id = string_printf("%016" PRIx64 "%016" PRIx64, random_entropy(), random_entropy())))
        return FAIL_MEMORY(error, "rid");
    for (size_t i = 0; i < job->prompt_count; i++) {
        job->prompts[i].id = job->is_batch ? string_printf("%s_%zu", job->id, i) : strdup(job->id);
        if (!job->prompts[i].id) return FAIL_MEMORY(error, "rid");
    }
    return true;
}

const char *job_name(const struct job *job) {
    return job->id ? job->id : job->prompts[0].id;
}

void job_abort(struct job *job, const char *id) {
    const bool whole = !id || (job->id && strcmp(job->id, id) == 0);
    for (struct prompt *prompt = job->prompts; prompt < job->prompts + job->prompt_count; prompt++)
        if (prompt->generation && (whole || strcmp(prompt->id, id) == 0))
            ud_generation_abort(prompt->generation);
}

/* ---- Building and freeing ---- */

/* Both fields keep prefixes apart. Each goes in with its name and length, so that no two pairs look alike. */
static bool read_salt(const struct batch *batch, size_t index, const json_t *body, struct buffer *salt,
                      ud_error *error) {
    static const char *const names[] = {"cache_salt", "extra_key"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        json_t *value = field_get(body, names[i]);
        if (!batch_pick(batch, index, names[i], &value, json_is_array(value), error)) return false;
        if (value && !json_is_string(value))
            return FAIL_FIELD(names[i], "a string, or one for each prompt", value, error);
        size_t length = json_string_length(value);
        if (length > MAX_LABEL_BYTES)
            return FAIL(error, UD_ERR_INVALID, "%s must have at most %d bytes", names[i], MAX_LABEL_BYTES);
        if (length == 0) continue;
        buffer_printf(salt, "%s %zu ", names[i], length);
        buffer_append(salt, json_string_value(value), length);
    }
    return !salt->failed || FAIL_MEMORY(error, "cache_salt");
}

static bool job_init(struct job *job, const struct batch *batch, const json_t *body, ud_error *error) {
    ud_error no_tokenizer;
    job->tokenizer = engine_tokenizer(job->service->engine, &no_tokenizer);
    job->wake = event_new(job->service->base, -1, 0, relay_on_wake, job);
    job->prompts = calloc(batch->count, sizeof *job->prompts);
    if (!job->wake || !job->prompts) return FAIL_MEMORY(error, "the request");
    job->prompt_count = batch->count;
    job->is_batch = batch->is_list;
    for (size_t i = 0; i < batch->count; i++)
        if (!read_salt(batch, i, body, &job->prompts[i].salt, error)) return false;
    return name_prompts(job, batch, field_get(body, "rid"), error);
}

struct job *job_new(const struct service *service, const struct reply_format *format,
                    const struct batch *batch, const json_t *body, ud_error *error) {
    struct job *job = allocate_zeroed(1, sizeof *job, "the request", error);
    if (!job) return NULL;
    job->service = service;
    job->format = format;
    if (job_init(job, batch, body, error)) return job;
    job_free(job);
    return NULL;
}

static void prompt_free(struct prompt *prompt) {
    if (prompt->generation) ud_generation_free(prompt->generation);
    for (int32_t i = 0; prompt->choices && i < prompt->request.n; i++) {
        struct choice *choice = &prompt->choices[i];
        buffer_free(&choice->text);
        buffer_free(&choice->matched);
        buffer_free(&choice->speculation);
        for (size_t list = 0; list < CHOICE_LISTS; list++) buffer_free(&choice->lists[list]);
    }
    free(prompt->choices);
    buffer_free(&prompt->salt);
    buffer_free(&prompt->echo);
    free(prompt->tokens.ids);
    free(prompt->id);
}

void job_free(struct job *job) {
    if (!job) return;
    if (job->format->release) job->format->release(job);
    /* The generations go first, since they wake the event. */
    for (size_t i = 0; i < job->prompt_count; i++) prompt_free(&job->prompts[i]);
    if (job->pixel_bytes) image_queue_release(job->service->image_queue, job->pixel_bytes);
    if (job->wake) event_free(job->wake);
    field_store_free(&job->store);
    buffer_free(&job->envelope);
    buffer_free(&job->out);
    free(job->prompts);
    free(job->id);
    free(job);
}

/* ---- Preparing and submitting ---- */

/* Rewrites the engine's message in the client's names. "prompt" is a plain word anywhere but at the start. */
static void respell(ud_error *error, const char *prompt_field, const struct spelling *spellings) {
    struct buffer message = {0};
    for (const char *word = error->message; *word;) {
        size_t length = MAX(strspn(word, "abcdefghijklmnopqrstuvwxyz_"), (size_t)1);
        const char *name =
            word == error->message && length == 6 && !memcmp(word, "prompt", 6) ? prompt_field : NULL;
        for (const struct spelling *spelling = spellings; spelling && spelling->engine; spelling++)
            if (strlen(spelling->engine) == length && memcmp(spelling->engine, word, length) == 0)
                name = spelling->client;
        buffer_append(&message, name ? name : word, name ? strlen(name) : length);
        word += length;
    }
    if (!message.failed) error_set(error, error->status, "%s", buffer_string(&message));
    buffer_free(&message);
}

/* A short body can ask for much, because n and the batch multiply what it holds. Values beyond the engine's
 * own limits are left for the engine to name. */
static bool count_in(struct job *job, const ud_request *request, ud_error *error) {
    if (request->n < 1 || request->n > MAX_SAMPLES) return true;
    if (job->choice_count + (size_t)request->n > MAX_BATCH_SAMPLES)
        return FAIL(error, UD_ERR_INVALID, "n takes the batch over %d samples; split it", MAX_BATCH_SAMPLES);

    size_t length = request->prompt_length + (request->media ? media_cost(request->media).tokens : 0);
    length = MIN(length, (size_t)engine_info(job->service->engine)->max_prompt_tokens);
    size_t start = request->return_logprob && request->logprob_start_len >= 0
                       ? MIN((size_t)request->logprob_start_len, length)
                       : length;
    size_t per_position = 1 + (size_t)MIN(request->top_logprobs_num, MAX_TOP_LOGPROBS) +
                          MIN(request->token_ids_logprob_count, (size_t)MAX_LISTED_TOKENS);
    job->entry_count += (size_t)request->n * (length - start) * per_position + request->logit_bias_count +
                        request->stop_token_count + (request->media ? request->n * length : 0);
    for (size_t i = 0; i < request->stop_count; i++)
        job->entry_count += MIN(request->stop[i].length, (size_t)MAX_STOP_BYTES);
    return job->entry_count <= MAX_BATCH_ENTRIES ||
           FAIL(error, UD_ERR_INVALID,
                "prompt logprobs, images, logit_bias, stop and stop_token_ids come to over %d entries for "
                "all prompts and samples; split the request",
                MAX_BATCH_ENTRIES);
}

static bool make_way_to_compile(const struct service *service, const ud_request *request, ud_error *error) {
    return !engine_would_compile(service->engine, request) || workers_step_aside(service->workers) ||
           FAIL(error, UD_ERR_BUSY, "too many requests are waiting for grammars to compile; try again later");
}

static void wake_loop(void *event) {
    event_active(event, 0, 0);
}

bool job_prepare(struct job *job, struct prompt *prompt, const ud_request *request, const char *prompt_field,
                 const struct spelling *spellings, ud_error *error) {
    ud_request *own = &prompt->request;
    *own = *request;
    own->prompt = prompt->tokens.ids;
    own->prompt_length = prompt->tokens.count;
    own->cache_salt = (ud_text){prompt->salt.data, prompt->salt.length};
    own->on_ready = wake_loop;
    own->context = job->wake;
    if (!job->stream) own->stream_interval = INT32_MAX;
    if (!count_in(job, own, error) || !make_way_to_compile(job->service, own, error)) return false;

    prompt->generation = engine_prepare(job->service->engine, own, error);
    if (!prompt->generation) {
        if (error->status == UD_ERR_INVALID) respell(error, prompt_field, spellings);
        return false;
    }
    prompt->choices = calloc((size_t)own->n, sizeof *prompt->choices);
    if (!prompt->choices) return FAIL_MEMORY(error, "the request");
    for (int32_t i = 0; i < own->n; i++)
        prompt->choices[i] = (struct choice){.prompt = prompt, .index = job->choice_count++};
    return true;
}

bool job_blame(const struct job *job, size_t index, ud_error *error) {
    if (job->is_batch)
        error_set(error, error->status, "%s (at index %zu of the batch)", error->message, index);
    return false;
}

bool job_submit(struct job *job, ud_error *error) {
    ud_generation *generations[MAX_BATCH_PROMPTS];
    for (size_t i = 0; i < job->prompt_count; i++) generations[i] = job->prompts[i].generation;
    return engine_submit(job->service->engine, generations, job->prompt_count, error);
}

/* ---- For the formats ---- */

ud_text job_token_bytes(const struct job *job, int32_t token) {
    bool known = job->tokenizer && token < tokenizer_vocab_size(job->tokenizer);
    return known ? tokenizer_token_bytes(job->tokenizer, token) : (ud_text){"", 0};
}

struct usage job_usage(const struct job *job) {
    struct usage usage = {0};
    for (const struct prompt *prompt = job->prompts; prompt < job->prompts + job->prompt_count; prompt++) {
        usage.prompt_tokens += prompt->choices[0].prompt_tokens;
        usage.cached_tokens += prompt->choices[0].cached_tokens;
        for (int32_t i = 0; i < prompt->request.n; i++) {
            usage.completion_tokens += prompt->choices[i].completion_tokens;
            usage.reasoning_tokens += prompt->choices[i].reasoning_tokens;
        }
    }
    return usage;
}

void job_write_choices(const struct job *job, choice_writer *write, struct buffer *out) {
    for (const struct prompt *prompt = job->prompts; prompt < job->prompts + job->prompt_count; prompt++) {
        for (const struct choice *choice = prompt->choices; choice < prompt->choices + prompt->request.n;
             choice++) {
            if (choice->index) buffer_append_byte(out, ',');
            write(job, choice, out);
        }
    }
}
