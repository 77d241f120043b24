/* Carries a request with a body to a worker, and its outcome back to the loop. */
#pragma once

#include "server/routes.h"

/* Takes over the exchange. */
void call_start(struct service *service, struct exchange *exchange, body_handler *handler);
