#include "checkpoint/hub/url.h"

#include <curl/curl.h>
#include <stdio.h>
#include <string.h>

#define UNRESERVED "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~"

bool url_origin(const char *url, struct origin *origin) {
    char *scheme = NULL, *host = NULL, *port = NULL;
    CURLU *parsed = curl_url();
    bool ok = parsed && curl_url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK &&
              curl_url_get(parsed, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
              curl_url_get(parsed, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
              curl_url_get(parsed, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) == CURLUE_OK;
    if (ok) {
        origin->secure = strcmp(scheme, "https") == 0;
        bool usual_port = strcmp(port, origin->secure ? "443" : "80") == 0;
        int length = snprintf(origin->text, sizeof origin->text, "%s://%s%s%s", scheme, host,
                              usual_port ? "" : ":", usual_port ? "" : port);
        ok = (size_t)length < sizeof origin->text && (origin->secure || strcmp(scheme, "http") == 0);
    }
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parsed);
    return ok;
}

void url_append_escaped(struct buffer *url, const char *text, bool keep_slashes) {
    for (const char *at = text; *at; at++) {
        if (strchr(keep_slashes ? UNRESERVED "/" : UNRESERVED, *at))
            buffer_append_byte(url, *at);
        else
            buffer_printf(url, "%%%02X", (unsigned char)*at);
    }
}

void url_append_next_query(struct buffer *query, const char *link) {
    const char *relation = strstr(link, "rel=\"next\"");
    const char *start = relation ? memrchr(link, '<', (size_t)(relation - link)) : NULL;
    if (!start) return;
    start += strcspn(start, "?>");
    buffer_append(query, start, strcspn(start, ">"));
}
