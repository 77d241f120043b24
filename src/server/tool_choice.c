#include "server/tool_choice.h"

#include <string.h>

#include "text/reply/tool_set.h"

struct given {
    json_t *tools, *choice;
    bool parallel;
};

const struct field tool_fields[] = {
    FIELD(struct given, "tools", FIELD_LIST, tools),
    FIELD(struct given, "tool_choice", FIELD_ANY, choice),
    FIELD(struct given, "parallel_tool_calls", FIELD_BOOL, parallel),
    REFUSED("functions", "the older form of tools"),
    REFUSED("function_call", "the older form of tool_choice"),
    {0},
};

/* Adds {"type": "function", "function": {"name": ...}} to a set of names. */
static bool add_name(const struct tool_choice *choice, const json_t *item, json_t *names, ud_error *error) {
    const json_t *type = field_get(item, "type"), *name = tool_field(item, "name");
    if ((type && !field_equals(type, "function")) || !json_is_string(name))
        return FAIL(
            error, UD_ERR_INVALID,
            "tool_choice must name a tool as {\"type\": \"function\", \"function\": {\"name\": NAME}}");
    if (!tool_set_find(choice->set, text_of_json(name)))
        return FAIL(error, UD_ERR_INVALID, "tool_choice names '%.100s', which is not among the tools",
                    json_string_value(name));
    return json_object_set_new(names, json_string_value(name), json_true()) == 0 ||
           FAIL_MEMORY(error, "tools");
}

static bool read_names(struct tool_choice *choice, const json_t *given, json_t *names, ud_error *error) {
    if (!field_equals(field_get(given, "type"), "allowed_tools")) {
        choice->needs_call = choice->one_call = true;
        return add_name(choice, given, names, error);
    }
    const json_t *allowed = field_get(given, "allowed_tools"), *mode = field_get(allowed, "mode"),
                 *list = field_get(allowed, "tools");
    choice->needs_call = field_equals(mode, "required");
    if (!choice->needs_call && !field_equals(mode, "auto"))
        return FAIL(error, UD_ERR_INVALID, "tool_choice.allowed_tools.mode must be \"auto\" or \"required\"");
    if (!json_array_size(list))
        return FAIL(error, UD_ERR_INVALID,
                    "tool_choice.allowed_tools.tools must be a list of one tool or more");
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!add_name(choice, json_array_get(list, i), names, error)) return false;
    return true;
}

static bool allow_tools(struct tool_choice *choice, const struct given *given, ud_error *error) {
    json_t *names = json_object();
    choice->allowed = json_array();
    bool ok = ((names && choice->allowed) || FAIL_MEMORY(error, "tools")) &&
              (!json_is_object(given->choice) || read_names(choice, given->choice, names, error));
    for (size_t i = 0; ok && i < json_array_size(given->tools); i++) {
        json_t *tool = json_array_get(given->tools, i);
        if (json_object_size(names) && !tool_set_find(names, text_of_json(tool_field(tool, "name"))))
            continue;
        if (json_is_true(tool_field(tool, "strict"))) choice->demand = "a strict tool";
        ok = json_array_append(choice->allowed, tool) == 0 || FAIL_MEMORY(error, "tools");
    }
    json_decref(names);
    return ok;
}

static bool fail_without_form(const char *flag, ud_error *error) {
    return FAIL(error, UD_ERR_UNSUPPORTED,
                "tools cannot be called, because %s; name a form with --tool-call-parser, or set tool_choice "
                "to \"none\" to get the reply as text",
                strcmp(flag, "auto") == 0
                    ? "the chat template writes calls in a form that Updraft does not read"
                    : "the server runs without a parser for them");
}

bool tool_choice_read(struct tool_choice *choice, const json_t *body, const struct chat_habits *habits,
                      const struct settings *settings, ud_error *error) {
    struct given given = {.parallel = true};
    *choice = (struct tool_choice){.form = chat_habits_calls(habits, settings->tool_call_parser)};
    if (!fields_read(tool_fields, body, &given, NULL, error)) return false;
    if (field_equals(given.choice, "none")) return true;

    const bool is_auto = !given.choice || field_equals(given.choice, "auto");
    choice->needs_call = field_equals(given.choice, "required");
    choice->one_call = !given.parallel;
    if (!is_auto && !choice->needs_call && !json_is_object(given.choice))
        return FAIL(error, UD_ERR_INVALID,
                    "tool_choice must be \"auto\", \"none\", \"required\", or an object that names tools");
    if (!json_array_size(given.tools))
        return is_auto || FAIL(error, UD_ERR_INVALID, "tool_choice asks for a call, but there are no tools");
    if (!choice->form) return fail_without_form(settings->tool_call_parser, error);

    choice->set = tool_set_new(given.tools, error);
    if (!choice->set || !allow_tools(choice, &given, error)) return false;
    if (!given.parallel) choice->demand = "parallel_tool_calls";
    if (!is_auto) choice->demand = "tool_choice";
    return true;
}

void tool_choice_free(struct tool_choice *choice) {
    json_decref(choice->set);
    json_decref(choice->allowed);
}
