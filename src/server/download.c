#include "server/download.h"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "checkpoint/hub/trust.h"

enum { MAX_REDIRECTS = 5 };

/* ---- Which hosts ---- */

/* The parts of an address that a rule can name. */
struct place {
    char *host, *port;
};

static void place_free(struct place *place) {
    curl_free(place->host);
    curl_free(place->port);
    *place = (struct place){0};
}

/* Rules go through the parser that addresses do, so that two spellings of one host are equal. */
static bool parse_rule(const char *rule, struct place *place) {
    CURLU *url = curl_url();
    char *text = string_printf("http://%s", rule);
    const bool parsed = url && text && !strpbrk(rule, "/@?#*,") &&
                        curl_url_set(url, CURLUPART_URL, text, 0) == CURLUE_OK &&
                        curl_url_get(url, CURLUPART_HOST, &place->host, 0) == CURLUE_OK &&
                        curl_url_get(url, CURLUPART_PORT, &place->port, 0) != CURLUE_OUT_OF_MEMORY;
    free(text);
    curl_url_cleanup(url);
    return parsed;
}

static bool is_allowed(const json_t *rules, const struct place *place) {
    bool allowed = false;
    for (size_t i = 0; !allowed && i < json_array_size(rules); i++) {
        struct place rule = {0};
        allowed = parse_rule(json_string_value(json_array_get(rules, i)), &rule) &&
                  strcasecmp(rule.host, place->host) == 0 &&
                  (!rule.port || strcmp(rule.port, place->port) == 0);
        place_free(&rule);
    }
    return allowed;
}

bool downloads_start(const struct settings *settings, ud_error *error) {
    const json_t *rules = settings->media.domains;
    for (size_t i = 0; i < json_array_size(rules); i++) {
        const char *text = json_string_value(json_array_get(rules, i));
        struct place rule = {0};
        const bool parsed = parse_rule(text, &rule);
        place_free(&rule);
        if (!parsed)
            return FAIL(error, UD_ERR_INVALID,
                        "--allowed-media-domains has '%.100s', but takes exact hosts, each with or without a "
                        "port, such as example.com",
                        text);
    }
    return curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK ||
           FAIL(error, UD_ERR_IO, "cannot start libcurl");
}

void downloads_stop(void) {
    curl_global_cleanup();
}

/* This machine, or its own link, where clouds keep their metadata services. */
static bool is_near(const struct sockaddr *address) {
    const uint8_t *bytes = (const uint8_t *)&((const struct sockaddr_in *)address)->sin_addr;
    if (address->sa_family == AF_INET6) {
        const struct in6_addr *six = &((const struct sockaddr_in6 *)address)->sin6_addr;
        if (!IN6_IS_ADDR_V4MAPPED(six))
            return IN6_IS_ADDR_LOOPBACK(six) || IN6_IS_ADDR_UNSPECIFIED(six) || IN6_IS_ADDR_LINKLOCAL(six);
        bytes = six->s6_addr + 12;
    }
    return bytes[0] == 0 || bytes[0] == 127 || (bytes[0] == 169 && bytes[1] == 254);
}

static bool says_where_it_is(const char *host) {
    struct in_addr address;
    return host[0] == '[' || inet_pton(AF_INET, host, &address) == 1 || strcasecmp(host, "localhost") == 0;
}

/* ---- One file ---- */

struct transfer {
    const struct download *download;
    double deadline;
    CURL *curl;
    CURLU *url; /* libcurl is given the very parts that were checked */
    struct place place;
    struct buffer *file;
    bool too_large, too_near;
};

/* Whoever answers for an allowed name could point it anywhere. */
static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *address) {
    (void)purpose;
    struct transfer *transfer = context;
    if (says_where_it_is(transfer->place.host) || !is_near(&address->addr))
        return socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
    transfer->too_near = true;
    return CURL_SOCKET_BAD;
}

static size_t take_bytes(char *bytes, size_t one, size_t count, void *context) {
    (void)one;
    struct transfer *transfer = context;
    transfer->too_large = count > transfer->download->max_bytes - transfer->file->length;
    if (!transfer->too_large) buffer_append(transfer->file, bytes, count);
    return transfer->too_large || transfer->file->failed ? 0 : count;
}

static int is_abandoned(void *context, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d) {
    (void)a, (void)b, (void)c, (void)d;
    return *((const struct transfer *)context)->download->abandoned;
}

static bool configure(struct transfer *transfer) {
    const struct hub_settings *trust = &transfer->download->settings->hub;
    CURL *curl = transfer->curl;
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "updraft/" UPDRAFT_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXFILESIZE_LARGE, (curl_off_t)transfer->download->max_bytes);
    curl_easy_setopt(curl, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(curl, CURLOPT_OPENSOCKETDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_bytes);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, is_abandoned);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, transfer);
    curl_easy_setopt(curl, CURLOPT_CURLU, transfer->url);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L); /* or a timeout waits for a silent name server */
#endif
    /* A proxy would hide the address that a name leads to. */
    return curl_easy_setopt(curl, CURLOPT_PROXY, "") == CURLE_OK && trust_apply(curl, trust) == CURLE_OK;
}

/* Errors name the host alone, since the rest of an address may be a secret. */
static bool aim(struct transfer *transfer, const char *url, ud_error *error) {
    struct place *place = &transfer->place;
    place_free(place);
    if ((strncasecmp(url, "http://", 7) != 0 && strncasecmp(url, "https://", 8) != 0) ||
        curl_url_set(transfer->url, CURLUPART_URL, url, 0) != CURLUE_OK ||
        curl_url_get(transfer->url, CURLUPART_HOST, &place->host, 0) != CURLUE_OK ||
        curl_url_get(transfer->url, CURLUPART_PORT, &place->port, CURLU_DEFAULT_PORT) != CURLUE_OK)
        return FAIL(error, UD_ERR_INVALID, "the address is not a valid one of HTTP or HTTPS");
    return is_allowed(transfer->download->settings->media.domains, place) ||
           FAIL(error, UD_ERR_INVALID,
                "%.200s:%s is not in the server's --allowed-media-domains; send the image as a data URI",
                place->host, place->port);
}

static bool perform(struct transfer *transfer, long *status, ud_error *error) {
    const char *host = transfer->place.host;
    const long milliseconds = (long)(1000 * (transfer->deadline - clock_seconds()));
    buffer_truncate(transfer->file, 0);
    curl_easy_setopt(transfer->curl, CURLOPT_TIMEOUT_MS, milliseconds);
    const CURLcode code = milliseconds > 0 ? curl_easy_perform(transfer->curl) : CURLE_OPERATION_TIMEDOUT;
    curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, status);
    if (code == CURLE_OK || code == CURLE_HTTP_RETURNED_ERROR) return true;
    if (transfer->file->failed) return FAIL_MEMORY(error, "a download");
    if (transfer->too_large || code == CURLE_FILESIZE_EXCEEDED)
        return FAIL(error, UD_ERR_INVALID, "the file on %s has more than %zu bytes (--media-max-bytes)", host,
                    transfer->download->max_bytes);
    if (transfer->too_near)
        return FAIL(
            error, UD_ERR_INVALID,
            "%s leads to a loopback or link-local address, which must be allowed and asked for by number",
            host);
    if (code == CURLE_OPERATION_TIMEDOUT)
        return FAIL(error, UD_ERR_INVALID, "%s took the request's downloads over %g s (--media-timeout)",
                    host, transfer->download->settings->media.timeout);
    return FAIL(error, UD_ERR_INVALID, "cannot download from %s: %s", host, curl_easy_strerror(code));
}

static bool follow(struct transfer *transfer, const char *url, ud_error *error) {
    for (int redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
        long status = 0;
        if (!aim(transfer, url, error)) return redirects ? FAIL_IN(error, "after a redirect") : false;
        if (!perform(transfer, &status, error)) return false;
        if (status == 200) return true;
        if (curl_easy_getinfo(transfer->curl, CURLINFO_REDIRECT_URL, &url) != CURLE_OK || !url)
            return FAIL(error, UD_ERR_INVALID, "%s answered with the status %ld", transfer->place.host,
                        status);
    }
    return FAIL(error, UD_ERR_INVALID, "the address redirects more than %d times", MAX_REDIRECTS);
}

bool download_file(struct download *download, const char *url, struct buffer *file, ud_error *error) {
    struct transfer transfer = {.download = download,
                                .deadline = clock_seconds() + download->seconds_left,
                                .curl = curl_easy_init(),
                                .url = curl_url(),
                                .file = file};
    const bool downloaded = transfer.curl && transfer.url && configure(&transfer)
                                ? follow(&transfer, url, error)
                                : FAIL_MEMORY(error, "a download");
    curl_easy_cleanup(transfer.curl);
    curl_url_cleanup(transfer.url);
    place_free(&transfer.place);
    download->seconds_left = transfer.deadline - clock_seconds();
    return downloaded;
}
