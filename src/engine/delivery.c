#include "engine/delivery.h"

#include "base/clock.h"
#include "engine/engine.h"

/* The engine's reference lasts until no step points at the sequence. */
static void release_if_finished(struct sequence *sequence) {
    if (sequence->state == SEQUENCE_ENDED && sequence->steps_in_flight == 0)
        generation_release(sequence->generation);
}

static void notify_later(struct scheduler *scheduler, ud_generation *generation) {
    if (generation->will_notify) return;
    atomic_fetch_add(&generation->references, 1);
    generation->will_notify = true;
    generation->next_to_notify = scheduler->to_notify;
    scheduler->to_notify = generation;
}

void deliver_to_readers(struct scheduler *scheduler) {
    for (ud_generation *generation; (generation = scheduler->to_notify);) {
        scheduler->to_notify = generation->next_to_notify;
        generation->will_notify = false;
        mailbox_notify(generation->mailbox);
        generation_release(generation);
    }
}

/* Sends the letter, with the scheduler's text, and ends the sequence if the letter or its loss does. */
static void post(struct scheduler *scheduler, struct sequence *sequence, struct letter letter) {
    ud_generation *generation = sequence->generation;
    ud_error out_of_memory;
    /* An abort drops what was held back, which may be the start of a stop string or of a character. */
    if (sequence->text && letter.ending.finish != UD_FINISH_NONE && letter.ending.finish != UD_FINISH_ABORT)
        text_stream_finish(sequence->text, &scheduler->text);
    if (scheduler->text.failed) {
        buffer_free(&scheduler->text);
        error_set_memory(&out_of_memory, "the reply");
        letter.ending = (struct ending){.finish = UD_FINISH_ERROR, .error = &out_of_memory};
    }
    letter.sample = sequence->sample;
    letter.text = (ud_text){scheduler->text.data, scheduler->text.length};
    letter.cached_tokens = generation->cached_tokens;
    letter.reasoning_tokens = sequence->reasoning_tokens;
    letter.retractions = sequence->retractions;
    letter.speculation = sequence->accepted_counts ? &sequence->speculation : NULL;
    bool posted = mailbox_post(generation->mailbox, &letter);
    buffer_truncate(&scheduler->text, 0);
    notify_later(scheduler, generation);
    if (posted && letter.ending.finish == UD_FINISH_NONE) return;

    atomic_store(&sequence->over, true);
    scheduler_remove(scheduler, sequence);
    if (--generation->open_sequences > 0) return;
    scheduler_forget(scheduler, generation);
    totals_add_request(&scheduler->totals, sequence_request(sequence),
                       letter.ending.finish == UD_FINISH_ABORT, clock_seconds() - generation->arrival_time);
}

static void end_sequence(struct scheduler *scheduler, struct sequence *sequence, ud_finish finish,
                         const ud_error *error) {
    post(scheduler, sequence, (struct letter){.ending = {.finish = finish, .error = error}});
}

/* Posting takes a reference, so the generation outlives this. */
static void end_samples(struct scheduler *scheduler, ud_generation *generation, ud_finish finish,
                        const ud_error *error) {
    for (int i = 0; i < generation->request.fields.n; i++) {
        if (generation->sequences[i].state == SEQUENCE_ENDED) continue;
        end_sequence(scheduler, &generation->sequences[i], finish, error);
        release_if_finished(&generation->sequences[i]);
    }
}

/* If the prompt has failed, so have the samples that wait for it. */
static void fail_sequence(struct scheduler *scheduler, struct sequence *sequence, const ud_error *error) {
    if (sequence->generation->prompt_computed)
        end_sequence(scheduler, sequence, UD_FINISH_ERROR, error);
    else
        end_samples(scheduler, sequence->generation, UD_FINISH_ERROR, error);
}

/* In SGLang's order: a stop string, an end token, the length. */
static struct ending read_token(struct scheduler *scheduler, struct sequence *sequence, int32_t token,
                                ud_error *error) {
    const bool ends = request_ends_at(&sequence->generation->request, token);
    enum text_status status = TEXT_MORE;
    if (sequence->text && (!ends || sequence_request(sequence)->no_stop_trim))
        status = text_stream_push(sequence->text, token, &scheduler->text, error);
    if (status == TEXT_FAILED) return (struct ending){.finish = UD_FINISH_ERROR, .error = error};
    if (status == TEXT_STOPPED)
        return (struct ending){.finish = UD_FINISH_STOP_STRING,
                               .matched_text = text_stream_matched(sequence->text)};
    if (ends) return (struct ending){.finish = UD_FINISH_STOP_TOKEN, .matched_token = token};
    return (struct ending){.finish = sequence->known == sequence_max_length(sequence) ? UD_FINISH_LENGTH
                                                                                      : UD_FINISH_NONE};
}

static void deliver_token(struct scheduler *scheduler, struct sequence *sequence,
                          const struct step_output *output, double now) {
    const ud_request *request = sequence_request(sequence);
    const bool first = sequence->known == (int)request->prompt_length;
    totals_add_token(&scheduler->totals, request, first,
                     now - (first ? sequence->generation->arrival_time : sequence->last_token_time));
    sequence->last_token_time = now;

    ud_error error;
    struct letter letter = {.has_token = true, .token = sequence->tokens[sequence->known++]};
    letter.scores = request->return_logprob ? &output->scores : NULL;
    if (!phrase_is_found(&sequence->reasoning_end)) {
        phrase_read(&sequence->reasoning_end, letter.token);
        sequence->reasoning_tokens++;
    }
    letter.ending = read_token(scheduler, sequence, letter.token, &error);
    post(scheduler, sequence, letter);
}

/* It is the caller's fault only if the request changes the logits in a way that could cause it. */
static bool explain_no_token(const struct step_output *output, const struct sequence *sequence,
                             ud_error *error) {
    const ud_request *request = sequence_request(sequence);
    const bool draws = output_draws(output, sequence);
    const ud_error *failure = draws && sequence->constraint ? constraint_failure(sequence->constraint) : NULL;
    if (failure)
        return FAIL(error, failure->status, "%s could not be followed: %s", request_constraint_name(request),
                    failure->message);
    const bool adjusted = draws && (request->logit_bias_count > 0 || request->min_new_tokens > 0 ||
                                    request->repetition_penalty != 1 || request->no_repeat_ngram_size > 0);
    return FAIL(error, adjusted ? UD_ERR_INVALID : UD_ERR_INTERNAL,
                "no token is possible after position %d: the logits are not finite%s", output->index,
                adjusted ? ", or all are masked; check logit_bias, repetition_penalty, min_new_tokens and "
                           "no_repeat_ngram_size"
                         : "; check the model's weights");
}

/* Those that come before the outputs that draw. Returns false if one failed, or the first that draws did. */
static bool deliver_prompt_scores(const struct step_entry *entry, ud_error *error) {
    const struct sequence *sequence = entry->sequence;
    for (const struct step_output *output = entry->outputs; output < entry->outputs + entry->output_count;
         output++) {
        if (output->failed) return explain_no_token(output, sequence, error);
        if (output_draws(output, sequence)) break;
        if (!mailbox_add_prompt_score(sequence->generation->mailbox, sequence->tokens[output->index + 1],
                                      &output->scores))
            return FAIL_MEMORY(error, "the prompt's logprobs");
    }
    return true;
}

static void count_round(struct engine_totals *totals, struct sequence *sequence,
                        const struct step_entry *entry) {
    ud_speculation *own = &sequence->speculation;
    const size_t accepted = entry->count - 1;
    own->rounds++;
    own->proposed += entry->guesses;
    own->accepted += accepted;
    own->histogram_length = MAX(own->histogram_length, accepted + 1);
    sequence->accepted_counts[accepted]++;
    totals->draft_rounds++;
    totals->proposed_drafts += entry->guesses;
    totals->accepted_drafts += accepted;
}

/* A stop string may end the sequence in the middle of an accepted run. */
static void deliver_tokens(struct scheduler *scheduler, const struct step_entry *entry, double now) {
    struct sequence *sequence = entry->sequence;
    const struct step_output *const end = entry->outputs + entry->output_count;
    for (const struct step_output *output = entry->speculates ? entry->outputs : end - 1;
         output < end && sequence->state != SEQUENCE_ENDED; output++) {
        ud_error error;
        if (output->failed && !explain_no_token(output, sequence, &error))
            fail_sequence(scheduler, sequence, &error);
        else
            deliver_token(scheduler, sequence, output, now);
    }
}

static void deliver_entry(struct scheduler *scheduler, const struct step *step,
                          const struct step_entry *entry, double now) {
    struct sequence *sequence = entry->sequence;
    const int end = entry->start + entry->count;
    ud_error error;
    if (step->failed || !deliver_prompt_scores(entry, &error)) {
        fail_sequence(scheduler, sequence, step->failed ? &step->error : &error);
        return;
    }
    if (entry->speculates) {
        count_round(&scheduler->totals, sequence, entry);
        scheduler_accepted(sequence, entry->count - 1);
    }
    if (!entry->speculates || !entry->outputs[entry->output_count - 1].failed)
        scheduler_computed(scheduler, sequence, end);
    if (end < sequence->known) return;
    if (sequence_request(sequence)->max_new_tokens == 0)
        end_sequence(scheduler, sequence, UD_FINISH_LENGTH, NULL);
    else
        deliver_tokens(scheduler, entry, now);
}

/* What a step computed for a sequence that had ended meanwhile goes nowhere. */
void deliver_step(struct scheduler *schedulers, const struct step *step) {
    const double now = clock_seconds();
    for (int i = 0; i < step->entry_count; i++) {
        struct sequence *sequence = step->entries[i].sequence;
        if (sequence->state != SEQUENCE_ENDED && !step->entries[i].skipped)
            deliver_entry(&schedulers[sequence->generation->part], step, &step->entries[i], now);
        sequence->steps_in_flight--;
        sequence->guesses_in_flight -= step->entries[i].depth;
        release_if_finished(sequence);
    }
}

void deliver_abort(struct scheduler *scheduler, ud_generation *generation) {
    end_samples(scheduler, generation, UD_FINISH_ABORT, NULL);
}

void deliver_error(struct scheduler *scheduler, ud_generation *generation, const ud_error *error) {
    end_samples(scheduler, generation, UD_FINISH_ERROR, error);
}

void deliver_failure(struct scheduler *scheduler, const ud_error *error) {
    for (const struct sequence *sequence;
         (sequence = TAILQ_FIRST(&scheduler->running)) || (sequence = TAILQ_FIRST(&scheduler->waiting));)
        end_samples(scheduler, sequence->generation, UD_FINISH_ERROR, error);
}
