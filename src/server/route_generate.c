/* /generate, SGLang's own route. */
#include <string.h>

#include "server/bodies.h"
#include "server/formats.h"
#include "server/logit_processor.h"
#include "server/prompt_size.h"
#include "server/routes.h"
#include "server/shared_fields.h"

static const struct field job_fields[] = {
    FIELD(struct job, "stream", FIELD_BOOL, stream),
    FIELD(struct job, "return_text_in_logprobs", FIELD_BOOL, token_texts),
    FIELD(struct job, "require_reasoning", FIELD_BOOL, reasons),
    INERT("log_metrics"),
    INERT("no_logs"),
    INERT("background"),
    INERT("modalities"),
    REFUSED("audio_data", "audio input"),
    REFUSED("input_embeds", "embeddings as input"),
    REFUSED("max_thinking_tokens", "a thinking budget"),
    REFUSED("return_bytes", "raw bytes in the reply"),
    REFUSED("return_entropy", "entropies"),
    {0},
};

/* Each may be a list with a value for each prompt. */
static const struct field logprob_fields[] = {
    REQUEST_FIELD("return_logprob", FIELD_BOOL, return_logprob),
    REQUEST_FIELD("logprob_start_len", FIELD_INTEGER, logprob_start_len),
    REQUEST_FIELD("top_logprobs_num", FIELD_COUNT, top_logprobs_num),
    REQUEST_PAIR("token_ids_logprob", FIELD_TOKENS, token_ids_logprob, token_ids_logprob_count),
    {0},
};

static const struct field sampling_fields[] = {
    REQUEST_FIELD("max_new_tokens", FIELD_COUNT, max_new_tokens),
    REQUEST_FIELD("min_new_tokens", FIELD_COUNT, min_new_tokens),
    REQUEST_PAIR("sampling_seed", FIELD_SEED, sampling_seed, has_sampling_seed),
    REQUEST_FIELD("stream_interval", FIELD_COUNT, stream_interval),
    {0},
};

const struct field *const generate_tables[] = {job_fields, logprob_fields, shared_top_fields, NULL};
const struct field *const sampling_params_tables[] = {sampling_fields, shared_sampling_fields, NULL};

static bool read_sampling(struct job *job, json_t *params, ud_request *request, ud_error *error) {
    if (!params) return true;
    if (!json_is_object(params))
        return FAIL_FIELD("sampling_params", "an object, or one for each prompt", params, error);
    const char *key;
    json_t *value;
    json_object_foreach(params, key, value) {
        if (!fields_include(sampling_fields, key) && !fields_include(shared_sampling_fields, key))
            return FAIL(error, UD_ERR_INVALID, "sampling_params has the unknown key '%.64s'%s", key,
                        strcmp(key, "max_tokens") == 0 ? "; use max_new_tokens"
                        : strcmp(key, "seed") == 0     ? "; use sampling_seed"
                                                       : "");
    }
    if (json_is_null(json_object_get(params, "max_new_tokens"))) request->max_new_tokens = -1;
    return fields_read(sampling_fields, params, request, &job->store, error) &&
           fields_read(shared_sampling_fields, params, request, &job->store, error);
}

static bool read_logprob_fields(struct job *job, const json_t *body, const struct batch *batch, size_t index,
                                ud_request *request, ud_error *error) {
    for (const struct field *field = logprob_fields; field->name; field++) {
        json_t *value = field_get(body, field->name), *first = json_array_get(value, 0);
        bool per_prompt =
            field->type == FIELD_TOKENS ? first && !json_is_number(first) : json_is_array(value);
        if (!batch_pick(batch, index, field->name, &value, per_prompt, error) ||
            !field_read(field, value, request, &job->store, error))
            return false;
    }
    return true;
}

static bool read_processor(struct job *job, const json_t *body, const struct batch *batch, size_t index,
                           const json_t *params, ud_request *request, ud_error *error) {
    json_t *processor = field_get(body, "custom_logit_processor");
    return batch_pick(batch, index, "custom_logit_processor", &processor, json_array_size(processor),
                      error) &&
           logit_processor_read(job->service->settings, processor, field_get(params, "custom_params"),
                                request, &job->store, error);
}

static bool prepare_prompts(struct call *call, const struct batch *batch, ud_error *error) {
    struct job *job = call->job;
    const json_t *body = call->body;
    json_t *params = field_get(body, "sampling_params");
    bool per_prompt = json_is_array(params);
    ud_request common = UD_REQUEST_INIT;
    const char *reasoning_end = job->reasons ? engine_reasoning_end(job->service->engine) : "";
    common.reasoning_end = (ud_text){reasoning_end, strlen(reasoning_end)};
    if (!fields_read(shared_top_fields, body, &common, NULL, error) ||
        (!per_prompt && !read_sampling(job, params, &common, error)))
        return false;

    for (size_t i = 0; i < batch->count; i++) {
        struct prompt *prompt = &job->prompts[i];
        ud_request request = common;
        json_t *own = per_prompt ? params : NULL;
        if (!batch_pick(batch, i, "sampling_params", &own, per_prompt, error) ||
            !read_sampling(job, own, &request, error) ||
            !read_logprob_fields(job, body, batch, i, &request, error) ||
            !read_processor(job, body, batch, i, per_prompt ? own : params, &request, error) ||
            !prompt_size_check_text(job->service, batch->name, batch_item(batch, i), error) ||
            !batch_tokens(batch, i, job->service->engine, true, &prompt->tokens, error) ||
            !attachments_pick(&call->attachments, body, batch, i, error))
            return job_blame(job, i, error);
        request.media = call->attachments.media;
        if (!job_prepare(job, prompt, &request, batch->name, NULL, error)) return job_blame(job, i, error);
    }
    return true;
}

static bool open_prompts(struct batch *batch, const json_t *body, ud_error *error) {
    bool has_text = field_get(body, "text"), has_ids = field_get(body, "input_ids");
    if (has_text && has_ids)
        return FAIL(error, UD_ERR_INVALID, "text and input_ids are both given; give one");
    if (has_text) return batch_open(batch, body, "text", BATCH_TEXT, error);
    if (has_ids) return batch_open(batch, body, "input_ids", BATCH_IDS, error);
    return FAIL(error, UD_ERR_INVALID, "text or input_ids is required");
}

bool route_generate(struct call *call, ud_error *error) {
    struct batch batch;
    if (!open_prompts(&batch, call->body, error)) return false;
    struct job *job = call->job = job_new(call->service, &generate_format, &batch, call->body, error);
    if (!job || !fields_read(job_fields, call->body, job, NULL, error)) return false;
    job->cumulative = !call->service->settings->incremental_streaming_output;
    job->token_texts = job->token_texts && job->tokenizer;
    return prepare_prompts(call, &batch, error);
}
