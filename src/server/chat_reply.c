#include "server/chat_reply.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/random.h"
#include "server/chat_constraint.h"
#include "server/conversation.h"
#include "server/emit.h"

struct sample {
    struct reply_parser *parser;

    /* An output's text does not say where its tokens begin, so a second parser reads them one by one. */
    struct reply_parser *counter;
    size_t tokens, reasoning_tokens;
    size_t written_calls;
};

struct chat_reply {
    struct reply_syntax syntax;
    json_t *tools, *allowed; /* the set and the list of struct tool_choice */
    bool separate_reasoning, stream_reasoning;
    const char *constraint_field; /* from chat_constraint_apply */
    struct sample samples[MAX_SAMPLES];
};

const struct field reasoning_fields[] = {
    FIELD(struct chat_reply, "separate_reasoning", FIELD_BOOL, separate_reasoning),
    FIELD(struct chat_reply, "stream_reasoning", FIELD_BOOL, stream_reasoning),
    {0},
};

/* ---- Setting up ---- */

static bool prepare(struct call *call, const struct chat_habits *habits, const struct tool_choice *tools,
                    ud_request *request, ud_error *error) {
    struct job *job = call->job;
    struct chat_reply *chat = job->chat = allocate_zeroed(1, sizeof *chat, "the request", error);
    if (!chat) return false;
    chat->separate_reasoning = chat->stream_reasoning = true;
    size_t continued;
    if (!fields_read(reasoning_fields, call->body, chat, NULL, error) ||
        !conversation_encode_for(call, tools, &job->prompts->tokens, &continued, error))
        return false;

    const struct thought_form *thoughts =
        chat_habits_thoughts(habits, call->service->settings->reasoning_parser);
    chat->tools = json_incref(tools->set);
    chat->allowed = json_incref(tools->allowed);
    chat->syntax = (struct reply_syntax){
        .thoughts = thoughts,
        .start = reply_start_after(thoughts, job->tokenizer, &job->prompts->tokens, continued),
        .keeps_thoughts = !chat->separate_reasoning,
        .calls = tools->set ? tools->form : NULL,
        .tools = tools->set};
    if (forms_use_special_tokens(thoughts, chat->syntax.calls, job->tokenizer))
        request->skip_special_tokens = false;
    if (!chat_constraint_apply(call, &chat->syntax, tools, request, &chat->constraint_field, error))
        return false;
    if (!thoughts && !tools->set) chat_reply_free(job);
    return true;
}

bool chat_reply_prepare(struct call *call, ud_request *request, ud_error *error) {
    struct tool_choice tools = {0};
    const struct chat_habits *habits = conversation_habits(call, error);
    const bool ok = habits && tool_choice_read(&tools, call->body, habits, call->service->settings, error) &&
                    prepare(call, habits, &tools, request, error);
    tool_choice_free(&tools);
    return ok;
}

void chat_reply_blame(const struct job *job, ud_error *error) {
    if (job->chat) chat_constraint_blame(job->chat->constraint_field, job->chat->allowed, error);
}

void chat_reply_free(struct job *job) {
    struct chat_reply *chat = job->chat;
    if (!chat) return;
    for (struct sample *sample = chat->samples; sample < chat->samples + MAX_SAMPLES; sample++) {
        reply_parser_free(sample->parser);
        reply_parser_free(sample->counter);
    }
    json_decref(chat->tools);
    json_decref(chat->allowed);
    free(chat);
    job->chat = NULL;
}

/* ---- Outputs ---- */

/* All tokens up to the one that closes the thought count as reasoning. */
static bool count_reasoning(const struct job *job, struct sample *sample, const ud_output *output) {
    const struct reply_syntax syntax = {.thoughts = job->chat->syntax.thoughts,
                                        .start = job->chat->syntax.start};
    if (!syntax.thoughts) return true;
    if (!sample->counter && !(sample->counter = reply_parser_new(&syntax))) return false;
    for (size_t i = 0; i < output->token_count; i++) {
        const bool was_thinking = reply_parser_is_thinking(sample->counter);
        if (!reply_parser_push(sample->counter, job_token_bytes(job, output->tokens[i]), false)) return false;
        sample->tokens++;
        if (was_thinking || reply_parser_is_thinking(sample->counter))
            sample->reasoning_tokens = sample->tokens;
    }
    return true;
}

static void move_escaped(struct buffer *out, struct buffer *text) {
    emit_escaped(out, text->data, text->length);
    buffer_truncate(text, 0);
}

/* A call's first item has its id and name. In a stream, later items add to its arguments. */
static void write_calls(struct sample *sample, struct reply_parts *parts, struct buffer *list) {
    for (size_t i = sample->written_calls ? sample->written_calls - 1 : 0; i < parts->call_count; i++) {
        struct reply_call *call = &parts->calls[i];
        if (i < sample->written_calls && !call->arguments.length) continue;
        buffer_printf(emit_item(list), "{\"index\":%zu,", i);
        if (i < sample->written_calls) {
            emit(list, "\"function\":{");
        } else {
            buffer_printf(list, "\"id\":\"call_%016" PRIx64 "%08" PRIx32 "\",", random_entropy(),
                          (uint32_t)random_entropy());
            emit(list, "\"type\":\"function\",\"function\":{\"name\":");
            emit_string(list, call->name.data, call->name.length);
            emit(list, ",");
        }
        emit(list, "\"arguments\":\"");
        move_escaped(list, &call->arguments);
        emit(list, "\"}}");
    }
    sample->written_calls = parts->call_count;
}

void chat_reply_collect(const struct job *job, struct choice *choice, const ud_output *output) {
    struct sample *sample = &job->chat->samples[output->sample];
    const bool is_last = output->finish != UD_FINISH_NONE;
    if (!sample->parser) sample->parser = reply_parser_new(&job->chat->syntax);
    if (!sample->parser || !reply_parser_push(sample->parser, output->text, is_last) ||
        !count_reasoning(job, sample, output)) {
        choice->text.failed = true;
        return;
    }
    choice->reasoning_tokens = sample->reasoning_tokens;
    if (!job->stream && !is_last) return;

    struct reply_parts *parts = reply_parser_parts(sample->parser);
    if (job->chat->stream_reasoning || is_last || !reply_parser_is_thinking(sample->parser))
        move_escaped(&choice->lists[CHAT_REASONING], &parts->thought);
    move_escaped(&choice->text, &parts->text);
    write_calls(sample, parts, &choice->lists[CHAT_CALLS]);
}

bool chat_reply_has_calls(const struct job *job, const struct choice *choice) {
    return job->chat && job->chat->samples[choice->index].written_calls;
}
