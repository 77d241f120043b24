#include "engine/mailbox.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "engine/request.h"

struct contents {
    struct buffer text;
    struct token_run run;
};

struct slot {
    struct contents unread;
    ud_output output; /* the counts and the ending */
    int tokens_since_ready;
    bool ready, read_before;
};

struct mailbox {
    const ud_request *request;
    struct token_run prompt_run;

    pthread_mutex_t mutex;
    pthread_cond_t arrived;
    bool being_filled; /* hides the slots until the engine notifies */
    bool has_news, abandoned;
    ud_error error; /* of the first sample that failed */

    /* The reader's own. */
    struct contents read;
    ud_output output;
    ud_scores scores, prompt_scores;
    int next_slot, open_samples;

    struct slot slots[];
};

struct mailbox *mailbox_new(const ud_request *request, ud_error *error) {
    struct mailbox *mailbox =
        allocate_zeroed(1, sizeof *mailbox + request->n * sizeof(struct slot), "the request", error);
    if (!mailbox) return NULL;
    mailbox->request = request;
    mailbox->open_samples = request->n;
    pthread_mutex_init(&mailbox->mutex, NULL);
    condition_init(&mailbox->arrived);
    for (int i = 0; i < request->n; i++)
        mailbox->slots[i].output = (ud_output){.sample = i, .prompt_tokens = request->prompt_length};
    return mailbox;
}

static void contents_free(struct contents *contents) {
    buffer_free(&contents->text);
    token_run_free(&contents->run);
}

void mailbox_free(struct mailbox *mailbox) {
    if (!mailbox) return;
    for (int i = 0; i < mailbox->request->n; i++) contents_free(&mailbox->slots[i].unread);
    contents_free(&mailbox->read);
    token_run_free(&mailbox->prompt_run);
    pthread_mutex_destroy(&mailbox->mutex);
    pthread_cond_destroy(&mailbox->arrived);
    free(mailbox);
}

bool mailbox_add_prompt_score(struct mailbox *mailbox, int32_t token, const struct token_scores *scores) {
    return token_run_append(&mailbox->prompt_run, mailbox->request, token, scores);
}

static bool store(const struct mailbox *mailbox, struct slot *slot, const struct letter *letter) {
    if (!buffer_reserve(&slot->unread.text, letter->text.length)) return false;
    if (letter->has_token &&
        !token_run_append(&slot->unread.run, mailbox->request, letter->token, letter->scores))
        return false;
    buffer_append(&slot->unread.text, letter->text.data, letter->text.length);
    slot->output.completion_tokens += letter->has_token;
    slot->tokens_since_ready += letter->has_token;
    return true;
}

static void store_ending(struct mailbox *mailbox, ud_output *output, const struct ending *ending) {
    output->finish = ending->finish;
    output->matched_token = ending->matched_token;
    output->matched_text = ending->matched_text;
    if (ending->finish != UD_FINISH_ERROR) return;
    if (mailbox->error.status == UD_OK) mailbox->error = *ending->error;
    output->error = &mailbox->error;
}

bool mailbox_post(struct mailbox *mailbox, const struct letter *letter) {
    struct slot *slot = &mailbox->slots[letter->sample];
    pthread_mutex_lock(&mailbox->mutex);
    bool stored = store(mailbox, slot, letter);
    if (stored) {
        store_ending(mailbox, &slot->output, &letter->ending);
    } else {
        ud_error error;
        error_set_memory(&error, "the reply");
        store_ending(mailbox, &slot->output, &(struct ending){.finish = UD_FINISH_ERROR, .error = &error});
    }
    slot->output.cached_tokens = letter->cached_tokens;
    slot->output.reasoning_tokens = letter->reasoning_tokens;
    slot->output.retractions = letter->retractions;
    if (slot->output.finish != UD_FINISH_NONE) slot->output.speculation = letter->speculation;

    if (slot->output.finish != UD_FINISH_NONE ||
        slot->tokens_since_ready >= mailbox->request->stream_interval) {
        slot->tokens_since_ready = 0;
        mailbox->has_news |= !slot->ready;
        slot->ready = true;
    }
    mailbox->being_filled = true;
    pthread_mutex_unlock(&mailbox->mutex);
    return stored;
}

void mailbox_notify(struct mailbox *mailbox) {
    const ud_request *request = mailbox->request;
    pthread_mutex_lock(&mailbox->mutex);
    if (mailbox->has_news) {
        if (!mailbox->abandoned && request->on_ready) request->on_ready(request->context);
        pthread_cond_signal(&mailbox->arrived);
    }
    mailbox->has_news = mailbox->being_filled = false;
    pthread_mutex_unlock(&mailbox->mutex);
}

/* Samples take turns. */
static struct slot *ready_slot(struct mailbox *mailbox) {
    for (int tried = 0; tried < mailbox->request->n; tried++) {
        struct slot *slot = &mailbox->slots[mailbox->next_slot];
        mailbox->next_slot = (mailbox->next_slot + 1) % mailbox->request->n;
        if (!slot->ready) continue;
        mailbox->has_news |= mailbox->being_filled;
        return mailbox->being_filled ? NULL : slot;
    }
    return NULL;
}

/* The slot and the reader trade buffers, so nothing is copied. */
static const ud_output *take(struct mailbox *mailbox, struct slot *slot) {
    const ud_request *request = mailbox->request;
    struct contents spent = mailbox->read;
    buffer_truncate(&spent.text, 0);
    token_run_clear(&spent.run);
    mailbox->read = slot->unread;
    slot->unread = spent;

    ud_output *output = &mailbox->output;
    mailbox->scores = token_run_view(&mailbox->read.run, request);
    *output = slot->output;
    output->text = (ud_text){buffer_string(&mailbox->read.text), mailbox->read.text.length};
    output->tokens = mailbox->scores.tokens;
    output->token_count = mailbox->scores.count;
    output->scores = request->return_logprob ? &mailbox->scores : NULL;
    if (!slot->read_before && request_scores_prompt(request)) {
        mailbox->prompt_scores = token_run_view(&mailbox->prompt_run, request);
        output->prompt_scores = &mailbox->prompt_scores;
        const size_t start = (size_t)request->logprob_start_len;
        output->unscored_token = start < request->prompt_length ? request->prompt[start] : -1;
    }
    slot->read_before = true;
    slot->ready = false;
    mailbox->open_samples -= output->finish != UD_FINISH_NONE;
    return output;
}

const ud_output *mailbox_next(struct mailbox *mailbox, int timeout_ms) {
    if (mailbox_done(mailbox)) return NULL;
    const double deadline = timeout_ms > 0 ? clock_seconds() + timeout_ms / 1e3 : 0;
    struct slot *slot;
    pthread_mutex_lock(&mailbox->mutex);
    for (bool in_time = timeout_ms != 0; !(slot = ready_slot(mailbox)) && in_time;) {
        if (timeout_ms < 0)
            pthread_cond_wait(&mailbox->arrived, &mailbox->mutex);
        else
            in_time = condition_wait_until(&mailbox->arrived, &mailbox->mutex, deadline);
    }
    const ud_output *output = slot ? take(mailbox, slot) : NULL;
    pthread_mutex_unlock(&mailbox->mutex);
    return output;
}

bool mailbox_done(const struct mailbox *mailbox) {
    return mailbox->open_samples == 0;
}

void mailbox_abandon(struct mailbox *mailbox) {
    pthread_mutex_lock(&mailbox->mutex);
    mailbox->abandoned = true;
    pthread_mutex_unlock(&mailbox->mutex);
}
