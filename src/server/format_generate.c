/* Replies of /generate: {text, output_ids, meta_info}, with logprobs as [logprob, id, text]. */
#include <string.h>

#include "server/emit.h"
#include "server/formats.h"

/* The prompt and the output each have three lists of scores. */
enum { CHOSEN, TOP, LISTED, SCORE_LISTS };
enum { OUTPUT_IDS, INPUT_SCORES, OUTPUT_SCORES = INPUT_SCORES + SCORE_LISTS };
_Static_assert(OUTPUT_SCORES + SCORE_LISTS <= CHOICE_LISTS, "a choice has too few lists");

static void write_triple(const struct job *job, const float *logprob, int32_t token, struct buffer *out) {
    emit(out, "[");
    if (logprob)
        emit_float(out, *logprob);
    else
        emit(out, "null");
    emit(out, ",");
    emit_integer(out, token);
    emit(out, ",");
    if (job->token_texts) {
        ud_text text = job_token_bytes(job, token);
        emit_string(out, text.data, text.length);
    } else {
        emit(out, "null");
    }
    emit(out, "]");
}

static void write_triples(const struct job *job, const float *logprobs, const int32_t *tokens, size_t count,
                          struct buffer *out) {
    emit(out, "[");
    for (size_t i = 0; i < count; i++) {
        if (i) emit(out, ",");
        write_triple(job, &logprobs[i], tokens[i], out);
    }
    emit(out, "]");
}

static void collect_scores(const struct job *job, const ud_request *request, const ud_scores *scores,
                           struct buffer lists[SCORE_LISTS]) {
    for (size_t i = 0; scores && i < scores->count; i++) {
        size_t top = scores->top_count, listed = scores->listed_count;
        write_triple(job, &scores->logprobs[i], scores->tokens[i], emit_item(&lists[CHOSEN]));
        if (top)
            write_triples(job, scores->top_logprobs + i * top, scores->top_tokens + i * top, top,
                          emit_item(&lists[TOP]));
        if (listed)
            write_triples(job, scores->listed_logprobs + i * listed, request->token_ids_logprob, listed,
                          emit_item(&lists[LISTED]));
    }
}

/* As in SGLang, the length counts the first token too, which no round gave. */
static void collect_speculation(const ud_output *output, struct buffer *out) {
    const ud_speculation *counts = output->speculation;
    if (!counts || counts->rounds == 0) return;
    buffer_printf(out,
                  ",\"spec_verify_ct\":%zu,\"spec_num_proposed_drafts\":%zu,\"spec_num_correct_drafts\":%zu,"
                  "\"spec_accept_length\":",
                  counts->rounds, counts->proposed, counts->accepted);
    emit_float(out, (float)output->completion_tokens / (float)counts->rounds);
    emit(out, ",\"spec_accept_rate\":");
    emit_float(out, (float)counts->accepted / (float)MAX(counts->proposed, 1));
    for (size_t i = 0; i < counts->histogram_length; i++)
        buffer_printf(out, "%s%zu", i ? "," : ",\"spec_correct_drafts_histogram\":[", counts->histogram[i]);
    emit(out, "]");
}

static void collect(const struct job *job, struct choice *choice, const ud_output *output) {
    collect_speculation(output, &choice->speculation);
    for (size_t i = 0; i < output->token_count; i++)
        emit_integer(emit_item(&choice->lists[OUTPUT_IDS]), output->tokens[i]);

    struct buffer *input = &choice->lists[INPUT_SCORES];
    if (output->prompt_scores && output->unscored_token >= 0) {
        write_triple(job, NULL, output->unscored_token, &input[CHOSEN]);
        emit(&input[TOP], "null");
        emit(&input[LISTED], "null");
    }
    collect_scores(job, &choice->prompt->request, output->prompt_scores, input);
    collect_scores(job, &choice->prompt->request, output->scores, &choice->lists[OUTPUT_SCORES]);
}

static void write_finish_reason(const struct choice *choice, struct buffer *out) {
    if (choice->finish == UD_FINISH_NONE)
        emit(out, "null");
    else if (choice->finish == UD_FINISH_LENGTH)
        buffer_printf(out, "{\"type\":\"length\",\"length\":%zu}", choice->completion_tokens);
    else if (choice->finish == UD_FINISH_ABORT)
        emit(out, "{\"type\":\"abort\",\"message\":\"Aborted\",\"status_code\":null,\"err_type\":null}");
    else
        emit_piece(out, "{\"type\":\"stop\",\"matched\":", &choice->matched, "}");
}

static void write_logprobs(const struct choice *choice, struct buffer *out) {
    const ud_request *request = &choice->prompt->request;
    const struct buffer *input = &choice->lists[INPUT_SCORES], *output = &choice->lists[OUTPUT_SCORES];
    emit_piece(out, ",\"input_token_logprobs\":[", &input[CHOSEN], "]");
    emit_piece(out, ",\"output_token_logprobs\":[", &output[CHOSEN], "],\"output_token_logprobs_length\":");
    emit_integer(out, (int64_t)choice->completion_tokens);
    if (request->top_logprobs_num) {
        emit_piece(out, ",\"input_top_logprobs\":[", &input[TOP], "]");
        emit_piece(out, ",\"output_top_logprobs\":[", &output[TOP], "]");
    }
    if (request->token_ids_logprob_count) {
        emit_piece(out, ",\"input_token_ids_logprobs\":[", &input[LISTED], "]");
        emit_piece(out, ",\"output_token_ids_logprobs\":[", &output[LISTED], "]");
    }
}

static bool has_many_choices(const struct job *job) {
    return job->is_batch || job->choice_count > 1;
}

static void write_choice(const struct job *job, const struct choice *choice, struct buffer *out) {
    emit_piece(out, "{\"text\":\"", &choice->text, "\"");
    emit_piece(out, ",\"output_ids\":[", &choice->lists[OUTPUT_IDS], "],\"meta_info\":{\"id\":");
    emit_string(out, choice->prompt->id, strlen(choice->prompt->id));
    emit(out, ",\"finish_reason\":");
    write_finish_reason(choice, out);
    buffer_printf(
        out,
        ",\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"cached_tokens\":%zu,\"reasoning_tokens\":%zu"
        ",\"num_retractions\":%zu,\"weight_version\":\"default\"",
        choice->prompt_tokens, choice->completion_tokens, choice->cached_tokens, choice->reasoning_tokens,
        choice->retractions);
    if (choice->prompt->request.return_logprob) write_logprobs(choice, out);
    emit_piece(out, "", &choice->speculation, "");
    if (choice->finish) buffer_printf(out, ",\"e2e_latency\":%.6f", choice->seconds);
    emit(out, "}");
    if (job->stream && has_many_choices(job)) buffer_printf(out, ",\"index\":%zu", choice->index);
    emit(out, "}");
}

static void write_events(const struct job *job, const struct choice *choice, struct buffer *out) {
    emit(out, "data: ");
    write_choice(job, choice, out);
    emit(out, "\n\n");
}

static void write_end(const struct job *job, struct buffer *out) {
    if (job->stream) return;
    if (has_many_choices(job)) emit(out, "[");
    job_write_choices(job, write_choice, out);
    if (has_many_choices(job)) emit(out, "]");
}

const struct reply_format generate_format = {
    .collect = collect, .write_events = write_events, .write_end = write_end};
