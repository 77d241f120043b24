/* The one path from the engine's outputs to a client, streamed or whole. It runs on the loop. */
#pragma once

#include "server/http.h"
#include "server/job.h"

/* Takes over the job and the exchange, and sees both to their end. False if the job was refused, and is gone.
 */
bool relay_start(struct service *service, struct job *job, struct exchange *exchange);

/* Aborts the job or the prompt with this id, or all if it is NULL. Their clients get what was generated. */
void relay_abort(struct service *service, const char *id);

/* The callback of a job's `wake` event. */
void relay_on_wake(evutil_socket_t fd, short what, void *context);
