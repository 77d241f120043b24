/* Where the engine leaves a generation's outputs for its reader. Each sample has one unread output at most,
 * to which new tokens are added, so the engine never waits for a reader. */
#pragma once

#include "engine/token_run.h"

struct mailbox;

/* How a sample ended. */
struct ending {
    ud_finish finish;
    int32_t matched_token;
    ud_text matched_text; /* must outlive the mailbox */
    const ud_error *error;
};

/* What a sample has to report. */
struct letter {
    int sample;
    bool has_token;
    int32_t token;
    const struct token_scores *scores; /* or NULL */
    ud_text text;
    size_t cached_tokens, reasoning_tokens, retractions;
    struct ending ending;
    const ud_speculation *speculation; /* or NULL; taken with an ending, after which it must not change */
};

/* The request must outlive the mailbox. */
struct mailbox *mailbox_new(const ud_request *request, ud_error *error);
void mailbox_free(struct mailbox *mailbox);

/* The engine's side. Prompt scores all come before the first letter. Both return false when out of memory;
 * a letter has then ended its sample with that error. */
bool mailbox_add_prompt_score(struct mailbox *mailbox, int32_t token, const struct token_scores *scores);
bool mailbox_post(struct mailbox *mailbox, const struct letter *letter);

/* Lets the reader see what has been posted. */
void mailbox_notify(struct mailbox *mailbox);

/* The reader's side, as ud_generation_next and ud_generation_done. */
const ud_output *mailbox_next(struct mailbox *mailbox, int timeout_ms);
bool mailbox_done(const struct mailbox *mailbox);

/* The reader has gone: the request's on_ready is not called again. */
void mailbox_abandon(struct mailbox *mailbox);
