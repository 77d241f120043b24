/* GET requests to the hub, with redirects, retries and errors in the user's terms. */
#pragma once

#include "base/buffer.h"
#include "checkpoint/hub/progress.h"
#include "checkpoint/hub/repo.h"

#define CHECK_ROUTE "check HF_ENDPOINT and any proxy"

struct client;

struct client_request {
    const char *url;
    bool hurried; /* one short try, for when there is something to fall back on */

    /* A file has exactly `size` bytes, and is resumed after the `received` that the caller already holds. Any
     * other body has at most `size`, and starts again at 0 after a failure. */
    bool is_file;
    uint64_t size, received;

    /* Takes the bytes that belong at `offset`. */
    bool (*write)(void *context, uint64_t offset, const char *bytes, size_t length, ud_error *error);
    void *context;
    struct progress *progress; /* optional */

    struct buffer *next_query; /* optional: gets the "?..." of the next page's address, if there is one */
};

/* Makes no connection yet. The repo must outlive the client. */
struct client *client_open(const struct repo *repo, ud_error *error);
void client_close(struct client *client);

/* An address on the hub, as a new string: the endpoint, then `pattern`, in which each '$' stands for the next
 * of `parts`, escaped, and each '*' likewise but with its slashes kept. NULL when out of memory. */
char *client_url(const struct client *client, const char *pattern, const char *const *parts);

/* UD_ERR_CORRUPT means that bytes already written must not be trusted. */
bool client_get(struct client *client, struct client_request *request, ud_error *error);

/* The error for a model whose terms the user has not accepted. */
void client_set_gated_error(const struct client *client, ud_error *error);
