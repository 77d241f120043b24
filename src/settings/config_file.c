/* --config: a YAML map from flag names to values. */
#include "settings/arguments.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "base/file.h"

enum { MAX_FILE_BYTES = 1 << 20, MAX_EVENTS = 20000, MAX_DEPTH = 32, MAX_EXPANDED_BYTES = 8 << 20 };

struct config_file {
    const char *path;
    struct buffer text;
    yaml_document_t document;
    size_t expanded_bytes; /* aliases can make a small file describe a huge value */
};

static bool fail_syntax(const struct config_file *file, const yaml_parser_t *parser, ud_error *error) {
    /* libyaml names no problem after some failed allocations. */
    if (parser->error == YAML_MEMORY_ERROR || !parser->problem) return FAIL_MEMORY(error, file->path);
    size_t line = parser->problem_mark.line + 1;
    if (parser->error == YAML_READER_ERROR) /* which knows only its offset */
        for (size_t at = 0; at < MIN(parser->problem_offset, file->text.length); at++)
            line += file->text.data[at] == '\n';
    return FAIL(error, UD_ERR_INVALID, "%s:%zu: not valid YAML%s: %s%s%s", file->path, line,
                parser->error == YAML_READER_ERROR ? " in UTF-8" : "", parser->problem,
                parser->context ? " " : "", parser->context ? parser->context : "");
}

/* libyaml's loader takes quadratic time on deep nesting and on many anchors, so the shape is checked first.
 */
static bool check_shape(struct config_file *file, yaml_parser_t *parser, ud_error *error) {
    int depth = 0, documents = 0;
    for (int events = 0;; events++) {
        yaml_event_t event;
        if (!yaml_parser_parse(parser, &event)) return fail_syntax(file, parser, error);
        yaml_event_type_t type = event.type;
        size_t line = event.start_mark.line + 1;
        yaml_event_delete(&event);

        depth += (type == YAML_MAPPING_START_EVENT || type == YAML_SEQUENCE_START_EVENT) -
                 (type == YAML_MAPPING_END_EVENT || type == YAML_SEQUENCE_END_EVENT);
        documents += type == YAML_DOCUMENT_START_EVENT;
        if (type == YAML_STREAM_END_EVENT) return true;
        if (documents > 1)
            return FAIL(error, UD_ERR_INVALID, "%s:%zu: a second document begins; merge the two", file->path,
                        line);
        if (depth > MAX_DEPTH || events > MAX_EVENTS)
            return FAIL(error, UD_ERR_INVALID, "%s:%zu: beyond the limit of %d levels or %d items",
                        file->path, line, MAX_DEPTH, MAX_EVENTS);
    }
}

static bool load_document(struct config_file *file, yaml_parser_t *parser, ud_error *error) {
    return yaml_parser_load(parser, &file->document) || fail_syntax(file, parser, error);
}

static bool run_pass(struct config_file *file,
                     bool (*pass)(struct config_file *, yaml_parser_t *, ud_error *), ud_error *error) {
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser)) return FAIL_MEMORY(error, file->path);
    yaml_parser_set_input_string(&parser, (const unsigned char *)buffer_string(&file->text),
                                 file->text.length);
    bool passed = pass(file, &parser, error);
    yaml_parser_delete(&parser);
    return passed;
}

static const yaml_node_t *node_at(struct config_file *file, int index) {
    return yaml_document_get_node(&file->document, index);
}

/* NULL for a list, a map, or text with a NUL in it. */
static const char *text_of(const yaml_node_t *node) {
    if (node->type != YAML_SCALAR_NODE) return NULL;
    const char *text = (const char *)node->data.scalar.value;
    return strlen(text) == node->data.scalar.length ? text : NULL;
}

static bool is_null(const yaml_node_t *node) {
    const char *text = text_of(node);
    return text && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0);
}

static json_t *scalar_to_json(const yaml_node_t *node) {
    const char *text = (const char *)node->data.scalar.value;
    bool plain = node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE, truth;
    double real;
    if (is_null(node)) return json_null();
    if (plain && flag_parse_truth(text, &truth)) return json_boolean(truth);
    if (!plain || !flag_parse_real(text, &real)) return json_stringn(text, node->data.scalar.length);
    char *end;
    errno = 0;
    json_int_t integer = strtoll(text, &end, 10);
    return *end || errno ? json_real(real) : json_integer(integer);
}

static json_t *node_to_json(struct config_file *file, const yaml_node_t *node, int depth, ud_error *error);

static bool fill_array(struct config_file *file, const yaml_node_t *node, int depth, json_t *array,
                       ud_error *error) {
    for (yaml_node_item_t *item = node->data.sequence.items.start; item < node->data.sequence.items.top;
         item++) {
        json_t *value = node_to_json(file, node_at(file, *item), depth + 1, error);
        if (!value) return false;
        if (json_array_append_new(array, value) != 0) return FAIL_MEMORY(error, "a list");
    }
    return true;
}

static bool fill_object(struct config_file *file, const yaml_node_t *node, int depth, json_t *object,
                        ud_error *error) {
    for (yaml_node_pair_t *pair = node->data.mapping.pairs.start; pair < node->data.mapping.pairs.top;
         pair++) {
        const char *key = text_of(node_at(file, pair->key));
        if (!key || strcmp(key, "<<") == 0)
            return FAIL(error, UD_ERR_INVALID, "a key must be a name, not a list, a map or '<<'");
        file->expanded_bytes += strlen(key);
        json_t *value = node_to_json(file, node_at(file, pair->value), depth + 1, error);
        if (!value) return false;
        if (json_object_set_new(object, key, value) != 0) return FAIL_MEMORY(error, "a map");
    }
    return true;
}

static json_t *node_to_json(struct config_file *file, const yaml_node_t *node, int depth, ud_error *error) {
    bool scalar = node->type == YAML_SCALAR_NODE, list = node->type == YAML_SEQUENCE_NODE;
    file->expanded_bytes += sizeof *node + (scalar ? node->data.scalar.length : 0);
    if (depth > MAX_DEPTH || file->expanded_bytes > MAX_EXPANDED_BYTES) {
        error_set(error, UD_ERR_INVALID, "aliases expand beyond the limit of %d levels or %d bytes",
                  MAX_DEPTH, MAX_EXPANDED_BYTES);
        return NULL;
    }
    if (scalar && !text_of(node)) {
        error_set(error, UD_ERR_INVALID, "a text must have no NUL");
        return NULL;
    }
    json_t *value = scalar ? scalar_to_json(node) : list ? json_array() : json_object();
    if (!value) error_set(error, UD_ERR_MEMORY, "out of memory for a value");
    if (!value || scalar || (list ? fill_array : fill_object)(file, node, depth, value, error)) return value;
    json_decref(value);
    return NULL;
}

static json_t *parse_scalar(struct config_file *file, const struct flag *flag, const yaml_node_t *node,
                            ud_error *error) {
    const char *text = text_of(node);
    if (!text)
        error_set(error, UD_ERR_INVALID, "expected text or a number, not a list, a map or a NUL");
    else if ((file->expanded_bytes += node->data.scalar.length) > MAX_EXPANDED_BYTES)
        error_set(error, UD_ERR_INVALID, "aliases expand beyond the limit of %d bytes", MAX_EXPANDED_BYTES);
    else
        return flag_parse(flag, is_null(node) && flag->secret ? "" : text, error);
    return NULL;
}

static bool assign_list(struct config_file *file, struct flag_match match, const yaml_node_t *node,
                        ud_error *error) {
    json_t *list = json_array();
    bool assigned = list || FAIL_MEMORY(error, "a list");
    for (yaml_node_item_t *item = node->data.sequence.items.start;
         assigned && item < node->data.sequence.items.top; item++) {
        json_t *value = parse_scalar(file, match.flag, node_at(file, *item), error);
        assigned = value && (json_array_extend(list, value) == 0 || FAIL_MEMORY(error, "a list"));
        json_decref(value);
    }
    if (assigned && json_array_size(list)) assigned = flag_assign(match, list, error);
    json_decref(list);
    return assigned;
}

static bool assign_node(struct config_file *file, struct flag_match match, const yaml_node_t *node,
                        ud_error *error) {
    const struct flag *flag = match.flag;
    if (is_null(node) && !flag->secret) return true; /* a key left blank must not open the server */
    if (node->type == YAML_SEQUENCE_NODE && flag_is_list(flag)) return assign_list(file, match, node, error);
    json_t *value = node->type == YAML_MAPPING_NODE && flag->type == FLAG_JSON
                        ? node_to_json(file, node, 0, error)
                        : parse_scalar(file, flag, node, error);
    bool assigned = value && flag_assign(match, value, error);
    json_decref(value);
    return assigned;
}

static bool assign_document(struct config_file *file, const struct flag_set *sets, size_t set_count,
                            const json_t *overridden, ud_error *error) {
    const yaml_node_t *root = yaml_document_get_root_node(&file->document);
    if (!root || is_null(root)) return true;
    if (root->type != YAML_MAPPING_NODE)
        return FAIL(error, UD_ERR_INVALID, "%s:%zu: expected lines such as 'port: 30000'", file->path,
                    root->start_mark.line + 1);

    for (yaml_node_pair_t *pair = root->data.mapping.pairs.start; pair < root->data.mapping.pairs.top;
         pair++) {
        const char *key = text_of(node_at(file, pair->key));
        size_t line = node_at(file, pair->key)->start_mark.line + 1;
        if (!key) return FAIL(error, UD_ERR_INVALID, "%s:%zu: a key must be a flag's name", file->path, line);
        key += strspn(key, "-");
        struct flag_match match;
        if (!flag_find(sets, set_count, key, strlen(key), &match, error))
            return FAIL_IN(error, "%s:%zu", file->path, line);
        if (json_object_get(overridden, match.flag->name)) continue;
        if (!assign_node(file, match, node_at(file, pair->value), error))
            return FAIL_IN(error, "%s:%zu: %s", file->path, line, key);
    }
    return true;
}

bool config_file_assign(const struct flag_set *sets, size_t set_count, const char *path,
                        const json_t *overridden, ud_error *error) {
    struct config_file file = {.path = path};
    bool assigned = file_read_text(path, MAX_FILE_BYTES, &file.text, error) &&
                    run_pass(&file, check_shape, error) && run_pass(&file, load_document, error);
    if (assigned) {
        assigned = assign_document(&file, sets, set_count, overridden, error);
        yaml_document_delete(&file.document);
    }
    buffer_free(&file.text);
    return assigned;
}
