/* Refuses a prompt that is plainly too long for the context, before it is rendered or tokenized. Those cost
 * up to thirty times its bytes. */
#pragma once

#include <jansson.h>

#include "server/service.h"

/* Anything but a string passes. */
bool prompt_size_check_text(const struct service *service, const char *name, const json_t *text,
                            ud_error *error);

/* Counts the messages' texts, and a token for each message. */
bool prompt_size_check_chat(const struct service *service, const json_t *messages, ud_error *error);
