#include "server/chat_constraint.h"

#include <stdlib.h>
#include <string.h>

#include "server/job.h"
#include "server/json_input.h"
#include "text/reply/constraint.h"

/* Takes the request's schema, pattern or grammar out of it, as a format of a structural tag. */
static json_t *take_answer_format(struct call *call, ud_request *request, ud_error *error) {
    json_t *format;
    ud_text *text = &request->json_schema;
    if (text->length) {
        json_t *schema =
            text->length == 4 && memcmp(text->data, "true", 4) == 0
                ? json_true()
                : json_input_parse(text->data, text->length, "json_schema", &call->values_left, error);
        if (!schema) return NULL;
        format = json_pack("{ss so}", "type", "json_schema", "json_schema", schema);
    } else if (request->regex.length) {
        text = &request->regex;
        format = json_pack("{ss ss%}", "type", "regex", "pattern", text->data, text->length);
    } else {
        text = &request->ebnf;
        format = json_pack("{ss ss%}", "type", "grammar", "grammar", text->data, text->length);
    }
    *text = (ud_text){0};
    if (!format) error_set_memory(error, "the constraint");
    return format;
}

static bool write_constraint(struct call *call, const struct reply_syntax *syntax,
                             const struct tool_choice *tools, ud_request *request, ud_error *error) {
    struct reply_demands demands = {tools->allowed, tools->needs_call, tools->one_call, NULL};
    const char *own = request_constraint_name(request);
    if (own && !(demands.answer = take_answer_format(call, request, error))) return false;
    const char *second = request_constraint_name(request);
    json_t *tag = reply_constraint_new(syntax, &demands);
    const bool ok = (!second || FAIL(error, UD_ERR_INVALID, "%s and %s are both given; keep one constraint",
                                     own, second)) &&
                    (tag || FAIL_MEMORY(error, "the constraint")) &&
                    field_store_json(&call->job->store, tag, &request->structural_tag, error);
    json_decref(tag);
    json_decref(demands.answer);
    return ok;
}

bool chat_constraint_apply(struct call *call, const struct reply_syntax *syntax,
                           const struct tool_choice *tools, ud_request *request, const char **asked_in,
                           ud_error *error) {
    const char *own = request_constraint_name(request);
    const bool has_tag = request->structural_tag.length;
    if (own && field_get(call->body, "response_format") && field_is_empty(field_get(call->body, own)))
        own = "response_format";
    if (own && tools->demand && (tools->needs_call || has_tag))
        return FAIL(error, UD_ERR_INVALID, "%s and %s both constrain the whole reply; keep one", own,
                    tools->demand);

    const struct thought_form *thoughts = syntax->thoughts;
    if ((own || tools->demand) && syntax->start == REPLY_THINKS)
        request->reasoning_end = (ud_text){thoughts->close, strlen(thoughts->close)};
    if (!tools->demand && (!own || has_tag || (!tools->set && syntax->start != REPLY_MAY_THINK))) return true;
    *asked_in = own ? own : "tools";
    return write_constraint(call, syntax, tools, request, error);
}

/* Skips a path through the formats of a tag, up to the place in a schema. `*tool` is the tag's own index. */
static const char *skip_formats(const char *path, size_t *tool) {
    static const char tags[] = "/tags/", schema[] = "/json_schema";
    while (*path == '/' && strncmp(path, schema, strlen(schema)) != 0) {
        if (strncmp(path, tags, strlen(tags)) == 0) *tool = strtoul(path + strlen(tags), NULL, 10);
        path += 1 + strcspn(path + 1, "/: ");
    }
    return *path == '/' ? path + strlen(schema) : path;
}

void chat_constraint_blame(const char *asked_in, const json_t *allowed, ud_error *error) {
    static const char field[] = "structural_tag", root[] = " at #/format";
    if (!asked_in || strncmp(error->message, field, strlen(field)) != 0) return;
    const char *start = error->message + strlen(field), *path = strstr(start, root);
    size_t tool = SIZE_MAX;
    const char *rest = path ? skip_formats(path + strlen(root), &tool) : "";
    const ud_text name = text_of_json(tool_field(json_array_get(allowed, tool), "name"));
    error_set(error, error->status, "%s%s%.*s%s%s", name.length ? "tools: the parameters of " : asked_in,
              name.data, (int)(path ? (size_t)(path - start) : strlen(start)), start,
              *rest == '/' ? " at #" : "", rest);
}
