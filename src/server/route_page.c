/* The web page. */
#include <stdio.h>

#include "server/routes.h"
#include "server/web.h"

/* Only the page's own script and style run, and they reach only this server. With Trusted Types and no
 * policy, the browser refuses to turn any string into HTML. */
#define POLICY                                                                                               \
    "default-src 'none'; script-src 'sha256-%s'; style-src 'sha256-%s'; connect-src 'self'; img-src data:; " \
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "      \
    "trusted-types 'none'"

enum { DIGEST_LENGTH = 44 };

void route_page(const struct service *service, struct exchange *exchange) {
    (void)service;
    char policy[sizeof POLICY + DIGEST_LENGTH + DIGEST_LENGTH];
    snprintf(policy, sizeof policy, POLICY, web_script_digest, web_style_digest);
    exchange_set_header(exchange, "Content-Security-Policy", policy);
    exchange_set_header(exchange, "Cache-Control", "no-cache");
    exchange_set_header(exchange, "Referrer-Policy", "no-referrer");
    exchange_set_header(exchange, "X-Content-Type-Options", "nosniff");
    exchange_set_header(exchange, "X-DNS-Prefetch-Control", "off"); /* of the links in a reply */

    struct buffer body = {0};
    buffer_append(&body, web_page.data, web_page.length);
    exchange_reply_as(exchange, HTTP_OK, "text/html; charset=utf-8", &body);
    buffer_free(&body);
}
