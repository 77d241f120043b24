/* /abort_request. The loop carries the order out; see call.c. */
#include <string.h>

#include "server/bodies.h"
#include "server/routes.h"

struct abort_order {
    json_t *rid;
    bool all;
};

static const struct field abort_fields[] = {
    FIELD(struct abort_order, "rid", FIELD_STRING, rid),
    FIELD(struct abort_order, "abort_all", FIELD_BOOL, all),
    {0},
};

const struct field *const abort_tables[] = {abort_fields, NULL};

bool route_abort(struct call *call, ud_error *error) {
    struct abort_order order = {0};
    if (!fields_read(abort_fields, call->body, &order, NULL, error)) return false;
    call->abort_all = order.all;
    if (order.all) return true;
    if (!order.rid) return FAIL(error, UD_ERR_INVALID, "rid or abort_all is required");
    if (strlen(json_string_value(order.rid)) != json_string_length(order.rid))
        return FAIL(error, UD_ERR_INVALID, "rid must have no NUL");
    call->abort_id = strdup(json_string_value(order.rid));
    return call->abort_id || FAIL_MEMORY(error, "rid");
}
