#include "text/reply/tool_set.h"

#include <string.h>

#include "text/reply/marker.h"

/* Of the subschemas that decide one parameter's type. References may form loops. */
enum { MAX_VISITS = 256 };

/* ---- Types ---- */

static unsigned kinds_of_value(const json_t *value) {
    static const unsigned kinds[] = {[JSON_OBJECT] = PARAMETER_OBJECT, [JSON_ARRAY] = PARAMETER_ARRAY,
                                     [JSON_STRING] = PARAMETER_STRING, [JSON_INTEGER] = PARAMETER_INTEGER,
                                     [JSON_REAL] = PARAMETER_FRACTION, [JSON_TRUE] = PARAMETER_BOOLEAN,
                                     [JSON_FALSE] = PARAMETER_BOOLEAN, [JSON_NULL] = PARAMETER_NULL};
    return kinds[json_typeof(value)];
}

static unsigned kinds_of_type(const json_t *type) {
    static const struct {
        const char *name;
        unsigned kinds;
    } types[] = {{"string", PARAMETER_STRING},   {"integer", PARAMETER_INTEGER},
                 {"boolean", PARAMETER_BOOLEAN}, {"number", PARAMETER_INTEGER | PARAMETER_FRACTION},
                 {"null", PARAMETER_NULL},       {"array", PARAMETER_ARRAY},
                 {"object", PARAMETER_OBJECT}};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strcmp(text_of_json(type).data, types[i].name) == 0) return types[i].kinds;
    return PARAMETER_ANY;
}

/* What a schema's "$ref" points to in the same document, or NULL. */
static const json_t *follow_reference(const json_t *root, const json_t *schema) {
    const char *path = text_of_json(json_object_get(schema, "$ref")).data;
    if (*path++ != '#') return NULL;
    for (size_t length; root && *path == '/'; path += length) {
        length = strcspn(++path, "/");
        root = json_object_getn(root, path, length);
    }
    return root;
}

static unsigned join_kinds(const json_t *list, unsigned (*kinds_of)(const json_t *), int *visits) {
    unsigned kinds = 0;
    if (!json_array_size(list)) return PARAMETER_ANY;
    for (size_t i = 0; i < json_array_size(list) && (i == 0 || --*visits > 0); i++)
        kinds |= kinds_of(json_array_get(list, i));
    return kinds;
}

static unsigned kinds_of_schema(const json_t *root, const json_t *schema, int *visits) {
    static const char *const unions[] = {"anyOf", "oneOf"};
    if (!json_is_object(schema) || --*visits < 0) return PARAMETER_ANY;
    const json_t *type = json_object_get(schema, "type"), *constant = json_object_get(schema, "const"),
                 *all = json_object_get(schema, "allOf");
    unsigned kinds = json_is_array(type) ? join_kinds(type, kinds_of_type, visits) : kinds_of_type(type);
    if (constant) kinds &= kinds_of_value(constant);
    if (!type) kinds &= join_kinds(json_object_get(schema, "enum"), kinds_of_value, visits);
    kinds &= kinds_of_schema(root, follow_reference(root, schema), visits);
    for (size_t i = 0; i < json_array_size(all) && *visits > 0; i++, --*visits)
        kinds &= kinds_of_schema(root, json_array_get(all, i), visits);

    for (size_t i = 0; i < COUNT_OF(unions); i++) {
        const json_t *branches = json_object_get(schema, unions[i]);
        unsigned any = 0;
        for (size_t at = 0; at < json_array_size(branches) && any != PARAMETER_ANY; at++)
            any |= kinds_of_schema(root, json_array_get(branches, at), visits);
        if (any) kinds &= any;
    }
    return kinds ? kinds : PARAMETER_ANY;
}

/* A tool is an object from its parameters' names to their kinds. */
static json_t *describe_parameters(const json_t *root) {
    const json_t *target = follow_reference(root, root);
    json_t *properties = json_object_get(target ? target : root, "properties"), *tool = json_object(),
           *schema;
    const char *key;
    json_object_foreach(properties, key, schema) {
        int visits = MAX_VISITS;
        if (json_object_set_new(tool, key, json_integer(kinds_of_schema(root, schema, &visits))) == 0)
            continue;
        json_decref(tool);
        return NULL;
    }
    return tool;
}

unsigned tool_parameter_kinds(const json_t *tool, ud_text key) {
    const json_t *kinds = json_object_getn(tool, key.data, key.length);
    return kinds ? (unsigned)json_integer_value(kinds) : PARAMETER_ANY;
}

/* ---- The set ---- */

json_t *tool_field(const json_t *item, const char *name) {
    json_t *value = json_object_get(json_object_get(item, "function"), name);
    return json_is_null(value) ? NULL : value;
}

static bool is_name(ud_text name) {
    for (size_t i = 0; i < name.length; i++)
        if (!marker_is_name_byte(name.data[i])) return false;
    return name.length > 0 && name.length <= MAX_TOOL_NAME_BYTES;
}

/* Errors begin with a path inside the item. */
static bool add_tool(json_t *set, const json_t *item, ud_error *error) {
    const json_t *type = json_object_get(item, "type"), *parameters = tool_field(item, "parameters"),
                 *strict = tool_field(item, "strict"), *description = tool_field(item, "description");
    const ud_text name = text_of_json(tool_field(item, "name"));
    if (type && !json_is_null(type) && strcmp(text_of_json(type).data, "function") != 0)
        return FAIL(error, UD_ERR_UNSUPPORTED, "type is '%.40s', and Updraft supports only \"function\"",
                    text_of_json(type).data);
    if (!json_is_object(json_object_get(item, "function")))
        return FAIL(error, UD_ERR_INVALID, "function must be an object with a name");
    if (!is_name(name))
        return FAIL(error, UD_ERR_INVALID,
                    "function.name must be a string of 1 to %d bytes, without spaces or any of \"\\<>[]{}",
                    MAX_TOOL_NAME_BYTES);
    if (tool_set_find(set, name))
        return FAIL(error, UD_ERR_INVALID, "function.name is '%s' again; give each tool its own", name.data);
    if (parameters && !json_is_object(parameters))
        return FAIL(error, UD_ERR_INVALID, "function.parameters must be a JSON Schema, as an object");
    if (description && !json_is_string(description))
        return FAIL(error, UD_ERR_INVALID, "function.description must be a string");
    if (strict && !json_is_boolean(strict))
        return FAIL(error, UD_ERR_INVALID, "function.strict must be true or false");
    return json_object_set_new(set, name.data, describe_parameters(parameters)) == 0 ||
           FAIL(error, UD_ERR_MEMORY, "function does not fit in memory");
}

json_t *tool_set_new(const json_t *tools, ud_error *error) {
    json_t *set = json_object();
    bool ok = (set || FAIL_MEMORY(error, "tools")) &&
              (json_array_size(tools) <= MAX_TOOLS ||
               FAIL(error, UD_ERR_INVALID, "tools has %zu items, and the limit is %d", json_array_size(tools),
                    MAX_TOOLS));
    for (size_t i = 0; ok && i < json_array_size(tools); i++)
        ok = add_tool(set, json_array_get(tools, i), error) ||
             FAIL(error, error->status, "tools[%zu].%s", i, error->message);
    if (ok) return set;
    json_decref(set);
    return NULL;
}

const json_t *tool_set_find(const json_t *set, ud_text name) {
    return json_object_getn(set, name.data, name.length);
}
