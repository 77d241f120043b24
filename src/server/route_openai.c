/* /v1/completions and /v1/chat/completions. */
#include <string.h>

#include "server/bodies.h"
#include "server/bounds.h"
#include "server/chat_reply.h"
#include "server/emit.h"
#include "server/formats.h"
#include "server/logit_processor.h"
#include "server/prompt_size.h"
#include "server/response_format.h"
#include "server/shared_fields.h"

/* ---- What both take ---- */

struct options {
    json_t *model, *stream_options, *response_format;
    bool stream;
};

static const struct field option_fields[] = {
    FIELD(struct options, "model", FIELD_STRING, model),
    FIELD(struct options, "stream", FIELD_BOOL, stream),
    FIELD(struct options, "stream_options", FIELD_OBJECT, stream_options),
    FIELD(struct options, "response_format", FIELD_OBJECT, response_format),
    INERT("user"),
    REFUSED("image_data", "images outside a chat's messages"),
    REFUSED("video_data", "videos outside a chat's messages"),
    REFUSED("return_token_ids", "token ids in the reply"),
    {0},
};

static const struct field stream_option_fields[] = {
    FIELD(struct job, "include_usage", FIELD_BOOL, final_usage),
    FIELD(struct job, "continuous_usage_stats", FIELD_BOOL, continuous_usage),
    {0},
};

static const struct field sampling_fields[] = {
    REQUEST_FIELD("max_tokens", FIELD_COUNT, max_new_tokens),
    REQUEST_FIELD("min_tokens", FIELD_COUNT, min_new_tokens),
    REQUEST_PAIR("seed", FIELD_SEED, sampling_seed, has_sampling_seed),
    {0},
};

/* Makes the call's job, and reads into it and the request all that the two routes share. */
static bool start_job(struct call *call, const struct reply_format *format, const struct batch *batch,
                      ud_request *request, ud_error *error) {
    const json_t *body = call->body;
    struct options options = {0};
    struct job *job = call->job = job_new(call->service, format, batch, body, error);
    if (!job || !fields_read(option_fields, body, &options, NULL, error) ||
        !fields_read(stream_option_fields, options.stream_options, job, NULL, error) ||
        !fields_read(shared_top_fields, body, request, NULL, error) ||
        !fields_read(shared_sampling_fields, body, request, &job->store, error) ||
        !fields_read(sampling_fields, body, request, &job->store, error) ||
        !response_format_read(options.response_format, request, &job->store, error) ||
        !logit_processor_read(call->service->settings, field_get(body, "custom_logit_processor"),
                              field_get(body, "custom_params"), request, &job->store, error))
        return false;

    job->stream = options.stream;
    ud_text model = {call->service->model_name, strlen(call->service->model_name)};
    if (options.model) model = (ud_text){json_string_value(options.model), json_string_length(options.model)};
    if (json_string_length(options.model) > MAX_LABEL_BYTES)
        return FAIL(error, UD_ERR_INVALID, "model must have at most %d bytes", MAX_LABEL_BYTES);
    const char *object = format == &completion_format ? "text_completion"
                         : job->stream                ? "chat.completion.chunk"
                                                      : "chat.completion";
    format_openai_envelope(job, object, model);
    return true;
}

/* ---- Completions ---- */

struct completion {
    bool echo;
    int32_t logprobs;
};

static const struct field completion_fields[] = {
    FIELD(struct completion, "echo", FIELD_BOOL, echo),
    FIELD(struct completion, "logprobs", FIELD_COUNT, logprobs),
    INERT("best_of"),
    REFUSED("suffix", "filling in the middle"),
    {0},
};

static const struct spelling completion_spellings[] = {
    {"max_new_tokens", "max_tokens"},
    {"min_new_tokens", "min_tokens"},
    {"top_logprobs_num", "logprobs"},
    {0},
};

static void render_echo(const struct job *job, struct prompt *prompt, const json_t *given) {
    if (json_is_string(given)) {
        emit_escaped(&prompt->echo, json_string_value(given), json_string_length(given));
    } else if (job->tokenizer) {
        struct buffer text = {0};
        tokenizer_decode(job->tokenizer, prompt->tokens.ids, prompt->tokens.count,
                         prompt->request.skip_special_tokens, &text);
        emit_escaped(&prompt->echo, text.data, text.length);
        prompt->echo.failed |= text.failed;
        buffer_free(&text);
    }
}

bool route_completions(struct call *call, ud_error *error) {
    struct batch batch;
    struct completion completion = {.logprobs = -1};
    ud_request request = UD_REQUEST_INIT;
    request.max_new_tokens = 16;
    if (!batch_open(&batch, call->body, "prompt", BATCH_TEXT_OR_IDS, error) ||
        !fields_read(completion_fields, call->body, &completion, NULL, error) ||
        !start_job(call, &completion_format, &batch, &request, error))
        return false;
    request.return_logprob = completion.logprobs >= 0;
    request.top_logprobs_num = MAX(completion.logprobs, 0);
    request.logprob_start_len = request.return_logprob && completion.echo ? 0 : -1;

    struct job *job = call->job;
    for (size_t i = 0; i < batch.count; i++) {
        struct prompt *prompt = &job->prompts[i];
        if (!prompt_size_check_text(call->service, batch.name, batch_item(&batch, i), error) ||
            !batch_tokens(&batch, i, call->service->engine, true, &prompt->tokens, error) ||
            !job_prepare(job, prompt, &request, batch.name, completion_spellings, error))
            return job_blame(job, i, error);
        if (completion.echo) render_echo(job, prompt, batch_item(&batch, i));
    }
    return true;
}

/* ---- Chat ---- */

static const struct field chat_fields[] = {
    REQUEST_FIELD("max_completion_tokens", FIELD_COUNT, max_new_tokens), /* read last, so it wins */
    REQUEST_FIELD("logprobs", FIELD_BOOL, return_logprob),
    REQUEST_FIELD("top_logprobs", FIELD_COUNT, top_logprobs_num),
    REFUSED("audio", "audio output"),
    REFUSED("input_ids", "token ids in place of messages"),
    REFUSED("return_meta_info", "meta_info in the reply"),
    {0},
};

const struct field *const completion_tables[] = {option_fields,          completion_fields, sampling_fields,
                                                 shared_sampling_fields, shared_top_fields, NULL};
const struct field *const chat_tables[] = {
    option_fields,     chat_fields, reasoning_fields, sampling_fields, shared_sampling_fields,
    shared_top_fields, NULL};
const struct field *const stream_option_tables[] = {stream_option_fields, NULL};

bool route_chat(struct call *call, ud_error *error) {
    const struct batch batch = {.name = "messages", .count = 1};
    const struct spelling spellings[] = {
        {"max_new_tokens",
         field_get(call->body, "max_completion_tokens") ? "max_completion_tokens" : "max_tokens"},
        {"min_new_tokens", "min_tokens"},
        {"top_logprobs_num", "top_logprobs"},
        {0},
    };
    ud_request request = engine_chat_request(call->service->engine);
    if (!start_job(call, &chat_format, &batch, &request, error) ||
        !fields_read(chat_fields, call->body, &request, NULL, error))
        return false;
    if (request.top_logprobs_num && !request.return_logprob)
        return FAIL(error, UD_ERR_INVALID, "top_logprobs needs logprobs to be true");

    if (!prompt_size_check_chat(call->service, field_get(call->body, "messages"), error) ||
        !chat_reply_prepare(call, &request, error))
        return false;
    request.media = call->attachments.media;
    if (job_prepare(call->job, call->job->prompts, &request, batch.name, spellings, error)) return true;
    chat_reply_blame(call->job, error);
    return false;
}
