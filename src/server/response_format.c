#include "server/response_format.h"

#include "engine/engine.h"

/* Some clients put the schema beside the type. A name, a description and `strict` change nothing. */
static bool read_schema(const json_t *format, bool required, ud_request *request, struct field_store *store,
                        ud_error *error) {
    static const char any_object[] = "{\"type\":\"object\"}";
    const json_t *wrapper = field_get(format, "json_schema");
    if (wrapper && !json_is_object(wrapper))
        return FAIL_FIELD("response_format.json_schema", "an object", wrapper, error);
    const json_t *schema = field_get(wrapper ? wrapper : format, "schema");
    if (!schema && !required) {
        request->json_schema = (ud_text){any_object, sizeof any_object - 1};
        return true;
    }
    if (!json_is_object(schema) && !json_is_boolean(schema))
        return FAIL_FIELD("response_format.json_schema.schema", "a JSON Schema", schema, error);
    return field_store_json(store, schema, &request->json_schema, error);
}

bool response_format_read(json_t *format, ud_request *request, struct field_store *store, ud_error *error) {
    const json_t *type = field_get(format, "type");
    if (!format || field_equals(type, "text")) return true;
    const char *other = request_constraint_name(request);
    if (other)
        return FAIL(error, UD_ERR_INVALID, "response_format and %s are both given; keep one constraint",
                    other);
    if (field_equals(type, "json_object")) return read_schema(format, false, request, store, error);
    if (field_equals(type, "json_schema")) return read_schema(format, true, request, store, error);
    if (field_equals(type, "structural_tag"))
        return field_store_json(store, format, &request->structural_tag, error);
    return FAIL(
        error, UD_ERR_INVALID,
        "response_format.type must be \"text\", \"json_object\", \"json_schema\" or \"structural_tag\"");
}
