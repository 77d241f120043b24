/* Takes a chat's replies apart into reasoning, content and tool calls. Streamed and whole replies differ only
 * in when the parts are written out. */
#pragma once

#include "server/job.h"
#include "server/routes.h"

/* What a chat's choice keeps in its lists. The reasoning is the inside of a string. */
enum { CHAT_LOGPROBS, CHAT_REASONING, CHAT_CALLS };

extern const struct field reasoning_fields[];

/* Encodes the conversation into the job's prompt, and completes the request for it. */
bool chat_reply_prepare(struct call *call, ud_request *request, ud_error *error);

/* Rewrites an error about the constraint that chat_reply_prepare wrote, so that it names the client's own
 * field. */
void chat_reply_blame(const struct job *job, ud_error *error);

/* For a job with a `chat`: renders an output into the choice's text and lists. */
void chat_reply_collect(const struct job *job, struct choice *choice, const ud_output *output);

bool chat_reply_has_calls(const struct job *job, const struct choice *choice);

void chat_reply_free(struct job *job);
