#include "checkpoint/hub/client.h"

#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/cancel.h"
#include "base/clock.h"
#include "checkpoint/hub/trust.h"
#include "checkpoint/hub/url.h"

enum {
    MAX_REDIRECTS = 10,
    CONNECT_SECONDS = 10,
    STALL_SECONDS = 30,
    HURRIED_MILLISECONDS = 700,
    MAX_RETRY_AFTER_SECONDS = 60,
    RECEIVE_BUFFER_BYTES = 512 << 10,
    MAX_HEADER_BYTES = 256 << 10, /* of a response, all together */
    MAX_ASIDE_BYTES = 1 << 20,    /* of the page that comes with an error or a redirect */
    RETRIES_BEFORE_CONTACT = 2,   /* a hub that has never answered is probably out of reach for good */
};

/* The waits after each failure in a row that brought no new byte. */
static const double retry_seconds[] = {0.05, 0.25, 1, 4, 10, 20};

enum header { CONTENT_RANGE, ERROR_CODE, LINK, RETRY_AFTER, HEADER_COUNT };
static const char *const header_names[HEADER_COUNT] = {
    "Content-Range:", "X-Error-Code:", "Link:", "Retry-After:"};

struct client {
    const struct repo *repo;
    const char *endpoint;
    struct origin origin;
    CURL *curl; /* kept, with its connections, from one request to the next */
    struct curl_slist *authorization;
    struct buffer headers[HEADER_COUNT]; /* of the last response */
    char detail[CURL_ERROR_SIZE];
    bool initialized, has_answered;
};

/* One request and its response. */
struct exchange {
    struct client *client;
    struct client_request *request;
    struct origin origin;
    bool with_hub; /* rather than a host to which it redirected */
    size_t header_bytes;
    bool body_started;
    uint64_t position; /* in the file, of the body's next byte */
    bool refused;      /* the response was, and `error` says why */
    bool transient;    /* another try may succeed */
    ud_error *error;
};

/* ---- Setting up ---- */

static bool prepare_token(struct client *client, const char *token, ud_error *error) {
    if (!token || !*token) return true;
    for (const char *at = token; *at; at++)
        if (*at <= ' ' || *at > '~')
            return FAIL(error, UD_ERR_INVALID,
                        "HF_TOKEN holds a space or a character that no token has; copy the token again");
    char *header = string_printf("Authorization: Bearer %s", token);
    client->authorization = header ? curl_slist_append(NULL, header) : NULL;
    free(header);
    return client->authorization || FAIL_MEMORY(error, "a request");
}

/* libcurl asks about once a second even while nothing arrives. */
static int should_give_up(void *context, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d) {
    (void)a, (void)b, (void)c, (void)d;
    return is_cancelled(((const struct client *)context)->repo->settings->cancelled);
}

static bool prepare_curl(struct client *client, const struct hub_settings *settings, ud_error *error) {
    client->initialized = curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
    CURL *curl = client->curl = client->initialized ? curl_easy_init() : NULL;
    if (!curl) return FAIL(error, UD_ERR_INTERNAL, "libcurl could not start");
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "updraft/" UPDRAFT_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, should_give_up);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, client);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->detail);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L); /* or a timeout waits for a silent name server */
#endif
    const CURLcode code = trust_apply(curl, settings);
    return code == CURLE_OK ||
           FAIL(error, UD_ERR_UNSUPPORTED, "libcurl refuses SSL_CERT_FILE or SSL_CERT_DIR (%s); unset it",
                curl_easy_strerror(code));
}

static bool prepare(struct client *client, const struct repo *repo, ud_error *error) {
    const struct hub_settings *settings = repo->settings;
    client->repo = repo;
    client->endpoint = settings->endpoint ? settings->endpoint : "https://huggingface.co";
    errno = 0;
    if (!url_origin(client->endpoint, &client->origin))
        return errno == ENOMEM ? FAIL_MEMORY(error, "a download")
                               : FAIL(error, UD_ERR_INVALID,
                                      "HF_ENDPOINT must be an address that starts with https:// or http://");
    return prepare_curl(client, settings, error) && prepare_token(client, settings->token, error);
}

struct client *client_open(const struct repo *repo, ud_error *error) {
    struct client *client = calloc(1, sizeof *client);
    if (client ? prepare(client, repo, error) : FAIL_MEMORY(error, "a download")) return client;
    client_close(client);
    return NULL;
}

static void forget_headers(struct client *client) {
    for (size_t i = 0; i < HEADER_COUNT; i++) buffer_free(&client->headers[i]);
}

void client_close(struct client *client) {
    if (!client) return;
    forget_headers(client);
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->authorization);
    if (client->initialized) curl_global_cleanup();
    free(client);
}

char *client_url(const struct client *client, const char *pattern, const char *const *parts) {
    struct buffer url = {0};
    buffer_append_string(&url, client->endpoint);
    while (url.length && url.data[url.length - 1] == '/') buffer_truncate(&url, url.length - 1);
    for (const char *at = pattern; *at; at++) {
        if (*at == '$' || *at == '*')
            url_append_escaped(&url, *parts++, *at == '*');
        else
            buffer_append_byte(&url, *at);
    }
    return buffer_release(&url);
}

/* ---- Reading a response ---- */

static long response_status(const struct client *client) {
    long status = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

/* Empty if there is none. */
static const char *response_header(const struct client *client, enum header header) {
    return buffer_string(&client->headers[header]);
}

static size_t take_header(char *line, size_t one, size_t length, void *context) {
    (void)one;
    struct exchange *exchange = context;
    struct client *client = exchange->client;
    exchange->header_bytes += length;
    exchange->refused = exchange->header_bytes > MAX_HEADER_BYTES;
    if (exchange->refused)
        return FAIL(exchange->error, UD_ERR_IO, "%s sent more than %d bytes of headers; " CHECK_ROUTE,
                    exchange->origin.text, MAX_HEADER_BYTES);
    for (size_t i = 0; i < HEADER_COUNT; i++) {
        size_t start = strlen(header_names[i]), end = length;
        if (length < start || strncasecmp(line, header_names[i], start) != 0) continue;
        while (start < end && line[start] == ' ') start++;
        while (start < end && strchr(" \r\n", line[end - 1])) end--;
        buffer_append(&client->headers[i], line + start, end - start);
        if (client->headers[i].failed) return 0;
    }
    return length;
}

static bool fail_size(const struct exchange *exchange) {
    return FAIL(exchange->error, UD_ERR_CORRUPT, "%s sent more than %" PRIu64 " bytes; " CHECK_ROUTE,
                exchange->origin.text, exchange->request->size);
}

/* Finds where in the file the body starts. It is checked before a byte is written, so that a proxy's sign-in
 * page cannot spoil a partial download. */
static bool start_body(struct exchange *exchange) {
    const struct client_request *request = exchange->request;
    curl_off_t total = -1;
    if (response_status(exchange->client) == 206) {
        const char *range = response_header(exchange->client, CONTENT_RANGE); /* bytes FIRST-LAST/TOTAL */
        const char *slash = strchr(range, '/');
        exchange->position = strtoull(range + strcspn(range, " "), NULL, 10);
        if (slash && slash[1] != '*') total = strtoll(slash + 1, NULL, 10);
    } else {
        curl_easy_getinfo(exchange->client->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &total);
    }
    exchange->body_started = true;

    if (exchange->position > request->received)
        return FAIL(exchange->error, UD_ERR_IO, "%s sent a range that was not asked for; " CHECK_ROUTE,
                    exchange->origin.text);
    if (total < 0 || (uint64_t)total == request->size) return true;
    if (!request->is_file) return (uint64_t)total < request->size || fail_size(exchange);
    return FAIL(exchange->error, UD_ERR_IO,
                "%s offers %" PRIu64 " bytes, but the file is listed with %" PRIu64 "; " CHECK_ROUTE,
                exchange->origin.text, (uint64_t)total, request->size);
}

static bool deliver(struct exchange *exchange, const char *bytes, size_t length) {
    struct client_request *request = exchange->request;
    if (!exchange->body_started && !start_body(exchange)) return false;
    if (length > request->size - exchange->position) return fail_size(exchange);

    /* A server that ignores Range starts again from the first byte. */
    size_t known = MIN(length, request->received - exchange->position);
    exchange->position += length;
    if (!request->write(request->context, request->received, bytes + known, length - known, exchange->error))
        return false;
    request->received += length - known;
    if (request->progress) progress_update(request->progress, request->received);
    return true;
}

static size_t take_body(char *bytes, size_t one, size_t length, void *context) {
    (void)one;
    struct exchange *exchange = context;
    long status = response_status(exchange->client);
    if (status != 200 && status != 206) {
        exchange->position += length;
        return exchange->position <= MAX_ASIDE_BYTES ? length : 0;
    }
    exchange->refused = !deliver(exchange, bytes, length);
    return exchange->refused ? 0 : length;
}

/* ---- Explaining failures ---- */

void client_set_gated_error(const struct client *client, ud_error *error) {
    error_set(
        error, UD_ERR_NOT_FOUND,
        "the model is gated; accept its terms at %s/%s, and set HF_TOKEN to a token of the same account",
        client->origin.text, client->repo->id);
}

/* Nothing that a server wrote is quoted: it could repeat the token. */
static void explain_status(struct exchange *exchange, long status) {
    const struct client *client = exchange->client;
    const char *origin = exchange->origin.text, *code = response_header(client, ERROR_CODE);
    ud_error *error = exchange->error;
    exchange->transient = status == 408 || status == 429 || status >= 500;

    if (exchange->transient || !exchange->with_hub || (status != 401 && status != 403 && status != 404))
        error_set(error, UD_ERR_IO, "%s answered with HTTP status %ld; try again later%s", origin, status,
                  status == 429 && !client->authorization ? ", or set HF_TOKEN for a higher rate limit" : "");
    else if (strcmp(code, "GatedRepo") == 0)
        client_set_gated_error(client, error);
    else if (strcmp(code, "RevisionNotFound") == 0)
        error_set(error, UD_ERR_NOT_FOUND, "the model has no branch, tag or commit \"%s\"; check --revision",
                  client->repo->revision);
    else if (status == 404 && exchange->request->is_file)
        error_set(error, UD_ERR_NOT_FOUND, "%s lists the file but does not have it; check HF_ENDPOINT",
                  origin);
    else if (status == 403 || (status == 401 && client->authorization))
        error_set(error, UD_ERR_NOT_FOUND,
                  "%s refuses access (HTTP status %ld); check the name, and set HF_TOKEN to a valid token "
                  "that may read the model",
                  origin, status);
    else /* the hub answers alike for a model that is private and one that does not exist */
        error_set(error, UD_ERR_NOT_FOUND,
                  "there is no such folder, and no such model on %s; check the name, and set HF_TOKEN if the "
                  "model is private",
                  origin);
}

static void explain_transport(struct exchange *exchange, CURLcode code) {
    const struct client *client = exchange->client;
    const char *detail = *client->detail ? client->detail : curl_easy_strerror(code);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
        error_set(exchange->error, UD_ERR_IO,
                  "the certificate of %s cannot be verified (%s); set SSL_CERT_FILE to a file of the "
                  "authorities that you trust",
                  exchange->origin.text, detail);
    } else if (code == CURLE_OUT_OF_MEMORY) {
        /* An older libcurl also says this of a line that is too long for it. */
        error_set(exchange->error, UD_ERR_MEMORY, "out of memory for a download%s",
                  exchange->header_bytes && !exchange->body_started ? ", or a header is over 100 KiB" : "");
    } else {
        exchange->transient = true;
        error_set(exchange->error, UD_ERR_IO, "%s %s (%s); check the network, any proxy and HF_ENDPOINT",
                  exchange->body_started ? "lost the connection to" : "cannot reach", exchange->origin.text,
                  detail);
    }
}

/* ---- Requests ---- */

static CURLcode send_request(struct exchange *exchange, const char *url, double deadline) {
    struct client *client = exchange->client;
    struct client_request *request = exchange->request;
    CURL *curl = client->curl;
    if (!request->is_file) request->received = 0;
    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", request->received);
    long milliseconds = request->hurried ? MAX(1L, (long)((deadline - clock_seconds()) * 1000)) : 0;

    forget_headers(client);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, milliseconds);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, exchange->with_hub ? client->authorization : NULL);
    CURLcode code = curl_easy_setopt(curl, CURLOPT_URL, url);
    if (code == CURLE_OK) code = curl_easy_setopt(curl, CURLOPT_RANGE, request->received ? range : NULL);
    if (code == CURLE_OK)
        code = curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, request->is_file ? NULL : "");
    return code == CURLE_OK ? curl_easy_perform(curl) : code;
}

static bool judge_response(struct exchange *exchange, CURLcode code) {
    const struct client_request *request = exchange->request;
    long status = response_status(exchange->client);
    if (exchange->refused) return false;
    if (status >= 200 && status != 200 && status != 206) {
        explain_status(exchange, status);
        return false;
    }
    if (code == CURLE_OK && request->is_file && request->received < request->size) code = CURLE_PARTIAL_FILE;
    if (code != CURLE_OK) explain_transport(exchange, code);
    return code == CURLE_OK;
}

/* Redirects are followed here, not by libcurl, so that one rule decides who sees the token. */
static bool try_once(struct client *client, struct client_request *request, bool *transient,
                     ud_error *error) {
    double deadline = clock_seconds() + HURRIED_MILLISECONDS / 1000.0;
    const char *url = request->url;
    struct origin origin = client->origin;
    *transient = false;
    for (int redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
        struct exchange exchange = {.client = client, .request = request, .origin = origin, .error = error};
        exchange.with_hub = strcasecmp(origin.text, client->origin.text) == 0;
        CURLcode code = send_request(&exchange, url, deadline);
        client->has_answered |= response_status(client) != 0;

        url = NULL;
        if (code == CURLE_OK) curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &url);
        if (!url) {
            bool ok = judge_response(&exchange, code);
            *transient = exchange.transient;
            return ok;
        }
        if (!url_origin(url, &origin) || (exchange.origin.secure && !origin.secure))
            return FAIL(error, UD_ERR_IO, "%s redirects to an address that is not %s; " CHECK_ROUTE,
                        exchange.origin.text, exchange.origin.secure ? "HTTPS" : "HTTP or HTTPS");
    }
    return FAIL(error, UD_ERR_IO, "%s redirects more than %d times; " CHECK_ROUTE, client->origin.text,
                MAX_REDIRECTS);
}

static void wait_to_retry(const struct client *client, const struct client_request *request, size_t failures,
                          const ud_error *error) {
    const char *asked = response_header(client, RETRY_AFTER);
    char *end;
    unsigned long asked_seconds = strtoul(asked, &end, 10);
    double seconds =
        end > asked ? (double)MIN(asked_seconds, MAX_RETRY_AFTER_SECONDS) : retry_seconds[failures];

    if (request->progress) progress_erase(request->progress);
    const struct logger *logger = client->repo->logger;
    log_line(logger, seconds >= 1 ? progress_level(logger) : LOG_INFO, "%.*s; trying again in %g s",
             (int)strcspn(error->message, ";"), error->message, seconds);
    const double until = clock_seconds() + seconds;
    while (clock_seconds() < until && !is_cancelled(client->repo->settings->cancelled))
        nap_before_next_check();
}

bool client_get(struct client *client, struct client_request *request, ud_error *error) {
    for (size_t failures = 0;; failures++) {
        uint64_t before = request->received;
        bool transient;
        if (try_once(client, request, &transient, error)) break;
        if (!check_not_cancelled(client->repo->settings->cancelled, error)) return false;
        if (!transient || request->hurried) return false;
        if (request->is_file && request->received == request->size) break; /* only the goodbye was lost */
        if (request->is_file && request->received > before) failures = 0;
        if (failures >= (client->has_answered ? COUNT_OF(retry_seconds) : RETRIES_BEFORE_CONTACT))
            return false;
        wait_to_retry(client, request, failures, error);
    }
    if (request->next_query) url_append_next_query(request->next_query, response_header(client, LINK));
    return true;
}
