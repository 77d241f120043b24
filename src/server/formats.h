/* The layouts of replies. */
#pragma once

#include "server/job.h"

extern const struct reply_format generate_format, completion_format, chat_format;

/* Fills in the envelope of a job in one of the two OpenAI formats. */
void format_openai_envelope(struct job *job, const char *object, ud_text model);
