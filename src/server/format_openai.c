/* Replies of /v1/completions and /v1/chat/completions, which differ only inside a choice. */
#include <string.h>
#include <time.h>

#include "base/utf8.h"
#include "server/chat_reply.h"
#include "server/emit.h"
#include "server/formats.h"

/* ---- Around the choices ---- */

void format_openai_envelope(struct job *job, const char *object, ud_text model) {
    struct buffer *out = &job->envelope;
    emit(out, "{\"id\":");
    emit_string(out, job_name(job), strlen(job_name(job)));
    buffer_printf(out, ",\"object\":\"%s\",\"created\":%lld,\"model\":", object, (long long)time(NULL));
    emit_string(out, model.data, model.length);
}

static void write_usage(const struct job *job, struct usage usage, struct buffer *out) {
    buffer_printf(out,
                  ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,"
                  "\"reasoning_tokens\":%zu",
                  usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens + usage.completion_tokens,
                  usage.reasoning_tokens);
    /* Where OpenAI's clients look for it. */
    if (usage.reasoning_tokens)
        buffer_printf(out, ",\"completion_tokens_details\":{\"reasoning_tokens\":%zu}",
                      usage.reasoning_tokens);
    if (job->service->settings->enable_cache_report)
        buffer_printf(out, ",\"prompt_tokens_details\":{\"cached_tokens\":%zu}", usage.cached_tokens);
    emit(out, "}");
}

static void open_choice(const struct choice *choice, struct buffer *out) {
    emit(out, "{\"index\":");
    emit_integer(out, (int64_t)choice->index);
}

static void close_choice(const struct choice *choice, ud_finish finish, struct buffer *out) {
    if (finish == UD_FINISH_NONE)
        emit(out, ",\"finish_reason\":null,\"matched_stop\":null}");
    else if (finish == UD_FINISH_LENGTH)
        emit(out, ",\"finish_reason\":\"length\",\"matched_stop\":null}");
    else if (finish == UD_FINISH_ABORT)
        emit(out, ",\"finish_reason\":\"abort\",\"matched_stop\":null}");
    else
        emit_piece(out, ",\"finish_reason\":\"stop\",\"matched_stop\":", &choice->matched, "}");
}

static void write_chunk(const struct job *job, const struct choice *choice, choice_writer *write,
                        struct buffer *out) {
    emit_piece(out, "data: ", &job->envelope, ",\"choices\":[");
    write(job, choice, out);
    emit(out, "]");
    if (job->continuous_usage)
        write_usage(job,
                    (struct usage){choice->prompt_tokens, choice->completion_tokens, choice->cached_tokens,
                                   choice->reasoning_tokens},
                    out);
    else
        emit(out, ",\"usage\":null");
    emit(out, "}\n\n");
}

static void write_end(const struct job *job, choice_writer *write, struct buffer *out) {
    if (!job->stream) {
        emit_piece(out, "", &job->envelope, ",\"choices\":[");
        job_write_choices(job, write, out);
        emit(out, "]");
        write_usage(job, job_usage(job), out);
        emit(out, ",\"metadata\":{\"weight_version\":\"default\"}}");
    } else if (job->final_usage) {
        emit_piece(out, "data: ", &job->envelope, ",\"choices\":[]");
        write_usage(job, job_usage(job), out);
        emit(out, "}\n\n");
    }
}

/* ---- Completions ---- */

enum { TOKENS, TOKEN_LOGPROBS, TOP_LOGPROBS, TEXT_OFFSETS };

/* These names are the keys of an object, so parts of characters must not all become U+FFFD. */
static void write_token_name(const struct job *job, int32_t token, struct buffer *out) {
    ud_text bytes = job_token_bytes(job, token);
    if (bytes.length == 0) {
        buffer_printf(out, "\"token_id:%d\"", token);
    } else if (utf8_is_valid(bytes.data, bytes.length)) {
        emit_string(out, bytes.data, bytes.length);
    } else {
        emit(out, "\"bytes:");
        for (size_t i = 0; i < bytes.length; i++) buffer_printf(out, "\\\\x%02x", (uint8_t)bytes.data[i]);
        emit(out, "\"");
    }
}

static void collect_completion_token(const struct job *job, struct choice *choice, int32_t token) {
    write_token_name(job, token, emit_item(&choice->lists[TOKENS]));
    emit(emit_item(&choice->lists[TEXT_OFFSETS]), "-1");
}

static void collect_completion_scores(const struct job *job, struct choice *choice, const ud_scores *scores) {
    for (size_t i = 0; scores && i < scores->count; i++) {
        collect_completion_token(job, choice, scores->tokens[i]);
        emit_float(emit_item(&choice->lists[TOKEN_LOGPROBS]), scores->logprobs[i]);
        struct buffer *top = emit_item(&choice->lists[TOP_LOGPROBS]);
        emit(top, "{");
        for (size_t rank = 0, at = i * scores->top_count; rank < scores->top_count; rank++, at++) {
            if (rank) emit(top, ",");
            write_token_name(job, scores->top_tokens[at], top);
            emit(top, ":");
            emit_float(top, scores->top_logprobs[at]);
        }
        emit(top, "}");
    }
}

static void collect_completion(const struct job *job, struct choice *choice, const ud_output *output) {
    if (output->prompt_scores && output->unscored_token >= 0) {
        collect_completion_token(job, choice, output->unscored_token);
        emit(&choice->lists[TOKEN_LOGPROBS], "null");
        emit(&choice->lists[TOP_LOGPROBS], "null");
    }
    collect_completion_scores(job, choice, output->prompt_scores);
    collect_completion_scores(job, choice, output->scores);
}

static void write_completion(const struct job *job, const struct choice *choice, struct buffer *out) {
    (void)job;
    open_choice(choice, out);
    emit_piece(out, ",\"text\":\"", &choice->text, "\",\"logprobs\":");
    if (choice->prompt->request.return_logprob) {
        emit_piece(out, "{\"tokens\":[", &choice->lists[TOKENS], "]");
        emit_piece(out, ",\"token_logprobs\":[", &choice->lists[TOKEN_LOGPROBS], "]");
        emit_piece(out, ",\"top_logprobs\":[", &choice->lists[TOP_LOGPROBS], "]");
        emit_piece(out, ",\"text_offset\":[", &choice->lists[TEXT_OFFSETS], "]}");
    } else {
        emit(out, "null");
    }
    close_choice(choice, choice->finish, out);
}

static void write_completion_events(const struct job *job, const struct choice *choice, struct buffer *out) {
    write_chunk(job, choice, write_completion, out);
}

static void write_completion_end(const struct job *job, struct buffer *out) {
    write_end(job, write_completion, out);
}

const struct reply_format completion_format = {.collect = collect_completion,
                                               .write_events = write_completion_events,
                                               .write_end = write_completion_end};

/* ---- Chat ---- */

/* Leaves the object open. */
static void open_chat_score(const struct job *job, int32_t token, float logprob, struct buffer *out) {
    ud_text bytes = job_token_bytes(job, token);
    emit(out, "{\"token\":");
    emit_string(out, bytes.data, bytes.length);
    emit(out, ",\"bytes\":[");
    for (size_t i = 0; i < bytes.length; i++) {
        if (i) emit(out, ",");
        emit_integer(out, (uint8_t)bytes.data[i]);
    }
    emit(out, "],\"logprob\":");
    emit_float(out, logprob);
}

static void collect_chat(const struct job *job, struct choice *choice, const ud_output *output) {
    if (job->chat) chat_reply_collect(job, choice, output);
    const ud_scores *scores = output->scores;
    for (size_t i = 0; scores && i < scores->count; i++) {
        struct buffer *out = emit_item(&choice->lists[CHAT_LOGPROBS]);
        open_chat_score(job, scores->tokens[i], scores->logprobs[i], out);
        emit(out, ",\"top_logprobs\":[");
        for (size_t rank = 0, at = i * scores->top_count; rank < scores->top_count; rank++, at++) {
            if (rank) emit(out, ",");
            open_chat_score(job, scores->top_tokens[at], scores->top_logprobs[at], out);
            emit(out, "}");
        }
        emit(out, "]}");
    }
}

static void write_chat_logprobs(const struct choice *choice, struct buffer *out) {
    if (choice->prompt->request.return_logprob)
        emit_piece(out, ",\"logprobs\":{\"content\":[", &choice->lists[CHAT_LOGPROBS], "]}");
    else
        emit(out, ",\"logprobs\":null");
}

/* Calls turn only a stop into "tool_calls": at the length limit the last of them may be cut off. */
static void close_chat_choice(const struct job *job, const struct choice *choice, struct buffer *out) {
    const bool has_stopped =
        choice->finish == UD_FINISH_STOP_TOKEN || choice->finish == UD_FINISH_STOP_STRING;
    if (has_stopped && chat_reply_has_calls(job, choice))
        emit(out, ",\"finish_reason\":\"tool_calls\",\"matched_stop\":null}");
    else
        close_choice(choice, choice->finish, out);
}

static void write_or_null(const char *key, const char *before, const struct buffer *piece, const char *after,
                          struct buffer *out) {
    out->failed |= piece->failed;
    emit(out, key);
    if (piece->length)
        emit_piece(out, before, piece, after);
    else
        emit(out, "null");
}

static void write_message(const struct job *job, const struct choice *choice, struct buffer *out) {
    open_choice(choice, out);
    emit(out, ",\"message\":{\"role\":\"assistant\"");
    if (chat_reply_has_calls(job, choice))
        write_or_null(",\"content\":", "\"", &choice->text, "\"", out);
    else
        emit_piece(out, ",\"content\":\"", &choice->text, "\"");
    write_or_null(",\"reasoning_content\":", "\"", &choice->lists[CHAT_REASONING], "\"", out);
    write_or_null(",\"tool_calls\":", "[", &choice->lists[CHAT_CALLS], "]", out);
    emit(out, "}");
    write_chat_logprobs(choice, out);
    close_chat_choice(job, choice, out);
}

static void write_role_delta(const struct job *job, const struct choice *choice, struct buffer *out) {
    (void)job;
    open_choice(choice, out);
    emit(out, ",\"delta\":{\"role\":\"assistant\",\"content\":\"\"},\"logprobs\":null");
    close_choice(choice, UD_FINISH_NONE, out);
}

static void write_reasoning_delta(const struct job *job, const struct choice *choice, struct buffer *out) {
    (void)job;
    open_choice(choice, out);
    emit_piece(out, ",\"delta\":{\"reasoning_content\":\"", &choice->lists[CHAT_REASONING],
               "\"},\"logprobs\":null");
    close_choice(choice, UD_FINISH_NONE, out);
}

static void write_content_delta(const struct job *job, const struct choice *choice, struct buffer *out) {
    (void)job;
    open_choice(choice, out);
    emit_piece(out, ",\"delta\":{\"content\":\"", &choice->text, "\"}");
    write_chat_logprobs(choice, out);
    close_choice(choice, UD_FINISH_NONE, out);
}

static void write_calls_delta(const struct job *job, const struct choice *choice, struct buffer *out) {
    (void)job;
    open_choice(choice, out);
    emit_piece(out, ",\"delta\":{\"tool_calls\":[", &choice->lists[CHAT_CALLS], "]},\"logprobs\":null");
    close_choice(choice, UD_FINISH_NONE, out);
}

static void write_finish_delta(const struct job *job, const struct choice *choice, struct buffer *out) {
    open_choice(choice, out);
    emit(out, ",\"delta\":{},\"logprobs\":null");
    close_chat_choice(job, choice, out);
}

/* The job's first output opens all choices, because OpenAI's client needs to meet them in their order. */
static void open_choices(const struct job *job, const struct choice *first, struct buffer *out) {
    const struct choice *choices = first->prompt->choices;
    for (size_t i = 0; i < job->choice_count; i++)
        if (choices[i].outputs && &choices[i] != first) return;
    for (size_t i = 0; i < job->choice_count; i++) {
        const struct choice waiting = {
            .index = i, .prompt_tokens = first->prompt_tokens, .cached_tokens = first->cached_tokens};
        write_chunk(job, &choices[i] == first ? first : &waiting, write_role_delta, out);
    }
}

static void write_chat_events(const struct job *job, const struct choice *choice, struct buffer *out) {
    const struct buffer *text = &choice->text, *logprobs = &choice->lists[CHAT_LOGPROBS],
                        *reasoning = &choice->lists[CHAT_REASONING], *calls = &choice->lists[CHAT_CALLS];
    out->failed |= text->failed || logprobs->failed || reasoning->failed || calls->failed;
    if (choice->outputs == 1) open_choices(job, choice, out);
    if (reasoning->length) write_chunk(job, choice, write_reasoning_delta, out);
    if (text->length || logprobs->length) write_chunk(job, choice, write_content_delta, out);
    if (calls->length) write_chunk(job, choice, write_calls_delta, out);
    if (choice->finish) write_chunk(job, choice, write_finish_delta, out);
}

static void write_chat_end(const struct job *job, struct buffer *out) {
    write_end(job, write_message, out);
}

const struct reply_format chat_format = {.collect = collect_chat,
                                         .write_events = write_chat_events,
                                         .write_end = write_chat_end,
                                         .release = chat_reply_free};
