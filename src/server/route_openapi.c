/* /openapi.json. The route table gives the paths, methods and keys, and the field tables give the requests'
 * fields and their types. web/openapi.json adds the words, and the shapes that no table holds. */
#include <stdio.h>
#include <string.h>

#include "base/json_text.h"
#include "server/bodies.h"
#include "server/routes.h"
#include "server/web.h"

/* The setters of jansson take NULL, from a failed allocation or a missing part, and report it. */
static bool set(json_t *object, const char *key, json_t *value) {
    return json_object_set_new(object, key, value) == 0;
}

/* ---- Fields ---- */

static const struct {
    const char *schema;
    const struct field *const *tables;
} bodies[] = {
    {"GenerateRequest", generate_tables},
    {"SamplingParams", sampling_params_tables},
    {"AbortRequest", abort_tables},
    {"CompletionRequest", completion_tables},
    {"StreamOptions", stream_option_tables},
    {"ChatRequest", chat_tables},
    {"ChatRequest", conversation_tables},
    {"TokenizeRequest", conversation_tables},
    {"ParseCallsRequest", parse_function_call_tables},
    {"SeparateReasoningRequest", separate_reasoning_tables},
};

static json_t *nullable(const char *type) {
    return json_pack("{s[ss]}", "type", type, "null");
}

static json_t *schema_of(const struct field *field) {
    switch (field->type) {
    case FIELD_BOOL: return nullable("boolean");
    case FIELD_INTEGER: return json_pack("{s[ss] ss}", "type", "integer", "null", "format", "int32");
    case FIELD_COUNT:
        return json_pack("{s[ss] ss si}", "type", "integer", "null", "format", "int32", "minimum", 0);
    case FIELD_FLOAT: return nullable("number");
    case FIELD_SEED: return json_pack("{s[ss] ss}", "type", "integer", "null", "format", "int64");
    case FIELD_TEXTS:
        return json_pack("{s[sss] s{ss}}", "type", "string", "array", "null", "items", "type", "string");
    case FIELD_TOKENS:
        return json_pack("{s[ss] s{ss}}", "type", "array", "null", "items", "$ref",
                         "#/components/schemas/Token");
    case FIELD_BIASES:
        return json_pack("{s[ss] s{ss}}", "type", "object", "null", "additionalProperties", "type", "number");
    case FIELD_JSON: return json_pack("{s[sss]}", "type", "string", "object", "null");
    case FIELD_TEXT:
    case FIELD_STRING: return nullable("string");
    case FIELD_LIST: return nullable("array");
    case FIELD_OBJECT: return nullable("object");
    case FIELD_ANY: return json_object();
    case FIELD_INERT: return json_pack("{ss}", "description", "Accepted, and without effect.");
    case FIELD_REFUSED:
        return json_pack("{s[nbs[]] so}", "enum", false, "", "description",
                         json_sprintf("Asks for %s, which is not supported.", field->feature));
    }
    return NULL;
}

/* A row's type is refined by the notes on all fields of its name, and then by those in its own schema. */
static bool add_field(json_t *properties, const struct field *field, const json_t *notes) {
    json_t *schema = schema_of(field);
    json_t *refinements[] = {field->type == FIELD_REFUSED ? NULL : json_object_get(notes, field->name),
                             json_object_get(properties, field->name)};
    bool ok = true;
    for (size_t i = 0; i < COUNT_OF(refinements); i++)
        ok &= !refinements[i] || json_object_update(schema, refinements[i]) == 0;
    return set(properties, field->name, schema) && ok;
}

static bool add_fields(const json_t *schemas, const json_t *notes) {
    for (size_t i = 0; i < COUNT_OF(bodies); i++) {
        json_t *properties = json_object_get(json_object_get(schemas, bodies[i].schema), "properties");
        for (const struct field *const *table = bodies[i].tables; *table; table++)
            for (const struct field *field = *table; field->name; field++)
                if (!add_field(properties, field, notes)) return false;
    }
    return true;
}

/* ---- Routes ---- */

static const struct {
    enum evhttp_cmd_type method;
    const char *name;
} methods[] = {{EVHTTP_REQ_GET, "get"}, {EVHTTP_REQ_POST, "post"}, {EVHTTP_REQ_PUT, "put"}};

/* Such as post_v1_chat_completions. Code generators name functions by it. */
static json_t *operation_id(const struct route *route, const char *method) {
    char id[128];
    snprintf(id, sizeof id, "%s%s%s", method, route->path[1] ? route->path : "/page",
             route->parameter ? route->parameter : "");
    for (char *at = id; (at = strpbrk(at, "/."));) *at = '_';
    return json_string(id);
}

static json_t *security_of(enum access key) {
    return key == ACCESS_OPEN ? json_array()
                              : json_pack("[{s[]}]", key == ACCESS_ADMIN ? "adminKey" : "apiKey");
}

static bool add_route(json_t *paths, const struct route *route, const json_t *operations, enum access key) {
    char path[128];
    snprintf(path, sizeof path, route->parameter ? "%s{%s}" : "%s", route->path, route->parameter);
    if (!set(paths, path, json_object())) return false;
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        if (!(route->methods & methods[i].method)) continue;
        json_t *operation = json_deep_copy(json_object_get(operations, route->operation));
        if (!set(json_object_get(paths, path), methods[i].name, operation) ||
            !set(operation, "operationId", operation_id(route, methods[i].name)) ||
            !set(operation, "security", security_of(key)) ||
            !set(json_object_get(operation, "responses"), "default",
                 json_pack("{ss}", "$ref", "#/components/responses/Error")))
            return false;
    }
    return true;
}

void route_openapi(const struct service *service, struct exchange *exchange) {
    json_t *source = json_parse(web_openapi.data, web_openapi.length, JSON_REJECT_DUPLICATES, NULL);
    json_t *document = json_object_get(source, "document");
    bool ok = set(json_object_get(document, "info"), "version", json_string(ud_version())) &&
              add_fields(json_object_get(json_object_get(document, "components"), "schemas"),
                         json_object_get(source, "fields"));
    for (const struct route *route = routes; ok && route->path; route++)
        ok = add_route(json_object_get(document, "paths"), route, json_object_get(source, "operations"),
                       routes_key_for(service->settings, route->access));
    exchange_reply_json(exchange, ok ? json_incref(document) : NULL);
    json_decref(source);
}
