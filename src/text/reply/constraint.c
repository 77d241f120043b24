/* Each builder takes over the formats that it is given, and gives NULL if any of them is NULL. */
#include "text/reply/constraint.h"

#include "base/json_build.h"

/* Keeps the array, or frees it if the item cannot be added. */
static json_t *append(json_t *array, json_t *item) {
    if (json_array_append_new(array, item) == 0) return array;
    json_decref(array);
    return NULL;
}

/* Two markers as they are written. */
static json_t *spell(const char *first, const char *second, ud_text name) {
    struct buffer text = {0};
    marker_write(first ? first : "", name, &text);
    marker_write(second ? second : "", name, &text);
    json_t *string = text.failed ? NULL : json_stringn(buffer_string(&text), text.length);
    buffer_free(&text);
    return string;
}

static json_t *literal(const char *first, const char *second) {
    return json_pack("{ss so}", "type", "const_string", "value", spell(first, second, (ud_text){0}));
}

static json_t *regex(const char *pattern) {
    return json_pack("{ss ss}", "type", "regex", "pattern", pattern);
}

static json_t *optional(json_t *content) {
    return json_pack("{ss so}", "type", "optional", "content", content);
}

static json_t *group(const char *type, json_t *elements) {
    return json_pack("{ss so}", "type", type, "elements", elements);
}

static json_t *both(json_t *first, json_t *second) {
    return group("sequence", append(append(json_array(), first), second));
}

static json_t *either(json_t *first, json_t *second) {
    return group("or", append(append(json_array(), first), second));
}

/* ---- Calls ---- */

static json_t *arguments_schema(const json_t *tool, bool is_enforced) {
    json_t *parameters = tool_field(tool, "parameters");
    if (!is_enforced) return json_pack("{ss}", "type", "object");
    if (!json_object_size(parameters))
        return json_pack("{ss s{} sb}", "type", "object", "properties", "additionalProperties", false);
    json_t *schema = json_object_clone(parameters);
    if (json_object_set_new(schema, "type", json_string("object")) == 0) return schema;
    json_decref(schema);
    return NULL;
}

static json_t *call_of(const struct call_form *form, const json_t *tool, bool is_enforced) {
    const ud_text name = text_of_json(tool_field(tool, "name"));
    json_t *content =
        json_pack("{ss ss so}", "type", "json_schema", "style", form->body == BODY_TAGS ? "qwen_xml" : "json",
                  "json_schema", arguments_schema(tool, is_enforced));
    return json_pack("{ss so so so}", "type", "tag", "begin", spell(form->heads[0], NULL, name), "content",
                     content, "end", spell(call_form_body_end(form), form->end, name));
}

static json_t *calls_of(const struct call_form *form, const struct reply_demands *demands) {
    json_t *opens = json_array(), *tags = json_array();
    for (const char *const *open = form->opens; *open; open++)
        opens = append(opens, literal(form->lead, *open));
    for (size_t i = 0; i < json_array_size(demands->tools); i++) {
        const json_t *tool = json_array_get(demands->tools, i);
        tags = append(tags,
                      call_of(form, tool, demands->needs_call || json_is_true(tool_field(tool, "strict"))));
    }
    json_t *list = json_pack("{ss so so sb sb}", "type", "tags_with_separator", "tags", tags, "separator",
                             spell(form->next, NULL, (ud_text){0}), "at_least_one", true, "stop_after_first",
                             demands->one_call || form->is_single);
    json_t *elements = append(append(json_array(), group("or", opens)), list);
    return group("sequence", *form->close ? append(elements, literal(form->close, NULL)) : elements);
}

/* ---- The rest of the reply ---- */

/* Text in which the parser finds neither a call nor a thought. */
static json_t *plain_text(const struct reply_syntax *syntax) {
    const struct call_form *form = syntax->calls;
    json_t *excludes = json_array();
    for (const char *const *open = form->opens + form->is_bare; *open; open++)
        excludes = append(excludes, json_stringn(*open, marker_head(*open).length));
    if (syntax->thoughts && syntax->start == REPLY_MAY_THINK)
        excludes = append(excludes, json_string(syntax->thoughts->open));
    json_t *text = json_pack("{ss so}", "type", "any_text", "excludes", excludes);
    return form->is_bare ? both(regex("[ \\t\\r\\n]{0,4}[^ \\t\\r\\n{]"), text) : text;
}

static json_t *spaces(void) {
    return regex("[ \\n]{0,4}");
}

static json_t *thought_of(const struct thought_form *form) {
    json_t *tag = json_pack("{ss ss s{ss} ss}", "type", "tag", "begin", form->open, "content", "type",
                            "any_text", "end", form->close);
    return both(tag, form->next_message ? literal(form->next_message, NULL) : spaces());
}

static json_t *after_thought(const struct reply_syntax *syntax, const struct reply_demands *demands) {
    const struct thought_form *thoughts = syntax->thoughts;
    const bool in_message = thoughts && thoughts->answer && syntax->start != REPLY_ANSWERS;
    if (demands->needs_call) return calls_of(syntax->calls, demands);

    json_t *answer = demands->answer ? json_incref(demands->answer) : plain_text(syntax);
    if (in_message) answer = both(literal(thoughts->answer, NULL), answer);
    if (!demands->tools) return answer;
    json_t *calls = calls_of(syntax->calls, demands);
    const bool may_precede = !demands->answer && !in_message && !syntax->calls->is_bare;
    return may_precede ? both(answer, optional(calls)) : either(answer, calls);
}

json_t *reply_constraint_new(const struct reply_syntax *syntax, const struct reply_demands *demands) {
    json_t *format = after_thought(syntax, demands);
    if (syntax->thoughts && syntax->start == REPLY_MAY_THINK)
        format = both(optional(thought_of(syntax->thoughts)), format);
    if (syntax->thoughts && syntax->start == REPLY_THINKS) {
        const char *next = syntax->thoughts->next_message;
        format = both(next ? literal(next, NULL) : spaces(), format);
    }
    return json_pack("{ss so}", "type", "structural_tag", "format", format);
}
