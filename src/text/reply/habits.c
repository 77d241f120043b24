#include "text/reply/habits.h"

#include <string.h>

#include "base/json_text.h"
#include "text/chat_template.h"
#include "text/reply/parser.h"

#define SHORT_ID "probe0001"
#define LONG_ID "call_0123456789abcdef01234567"

#define TOOL(name, rest) "{\"type\": \"function\", \"function\": {\"name\": \"" name "\"" rest "}}"
#define FULL_TOOL                                                                                            \
    TOOL("probe_tool", ", \"description\": \"A tool.\", \"parameters\": {\"type\": \"object\", "             \
                       "\"properties\": {\"key\": {\"type\": \"string\", \"description\": \"A key.\"}}, "    \
                       "\"required\": [\"key\"]}")
#define CALL(id, value)                                                                                      \
    "{\"id\": \"" id "\", \"type\": \"function\", "                                                          \
    "\"function\": {\"name\": \"probe_tool\", \"arguments\": {\"key\": \"" value "\"}}}"
#define QUESTION "{\"role\": \"user\", \"content\": \"probe-question\"}"
#define ANSWER(rest) ", {\"role\": \"assistant\", " rest "}"
#define CALLS(calls) "\"content\": \"\", \"tool_calls\": [" calls "]"
#define RESULT(id)                                                                                           \
    ", {\"role\": \"tool\", \"name\": \"probe_tool\", \"tool_call_id\": \"" id "\", \"content\": "           \
    "\"probe-result\"}"
#define INPUT(tool, messages) "{\"tools\": [" tool "], \"messages\": [" QUESTION messages "]}"

struct probe {
    const struct chat_template *template;
    struct buffer prompt; /* empty if the template refused */
    bool failed;
};

/* Whether the prompt for this input holds `wanted`. */
static bool shows(struct probe *probe, const char *json, const char *wanted) {
    json_t *root = json_parse_string(json, 0, NULL);
    const struct chat_input input = {.messages = json_object_get(root, "messages"),
                                     .tools = json_object_get(root, "tools"),
                                     .add_generation_prompt = true};
    ud_error error = {.status = UD_ERR_MEMORY};
    buffer_truncate(&probe->prompt, 0);
    if (!root || !chat_template_render(probe->template, &input, &probe->prompt, &error))
        probe->failed |= error.status == UD_ERR_MEMORY;
    json_decref(root);
    return strstr(buffer_string(&probe->prompt), wanted) != NULL;
}

/* Whether the form reads the probe's call back from a turn. */
static bool reads_call(struct probe *probe, const struct call_form *form, const json_t *tools, ud_text turn) {
    struct reply_parser *parser = reply_parser_new(&(struct reply_syntax){.calls = form, .tools = tools});
    const bool parsed = parser && reply_parser_push(parser, turn, true);
    const struct reply_parts *parts = parsed ? reply_parser_parts(parser) : NULL;
    bool found =
        parts && parts->call_count && strstr(buffer_string(&parts->calls[0].arguments), "probe-first");
    probe->failed |= !parsed;
    reply_parser_free(parser);

    /* A parser reads more than its row: other openings, and the other rows of its name, which differ in
     * whether the tool's name is in quotes. */
    const ud_text opening = marker_head(form->opens[0]);
    const char *name = strstr(turn.data, "probe_tool");
    return found && memmem(turn.data, turn.length, opening.data, opening.length) && name &&
           (form->body == BODY_OBJECT) == (name > turn.data && name[-1] == '"');
}

/* Renders a call, and finds the form that gives it back. */
static const struct call_form *find_form(struct probe *probe) {
    shows(probe, INPUT(FULL_TOOL, ""), "");
    struct buffer before = probe->prompt;
    probe->prompt = (struct buffer){0};
    shows(probe, INPUT(FULL_TOOL, ANSWER(CALLS(CALL(SHORT_ID, "probe-first"))) RESULT(SHORT_ID)), "");
    const char *prompt = buffer_string(&probe->prompt), *question = strstr(prompt, "probe-question");
    const char *turn = strncmp(prompt, buffer_string(&before), before.length) == 0 ? prompt + before.length
                       : question                                                  ? question
                                                                                   : prompt;
    buffer_free(&before);

    size_t count;
    const struct call_form *forms = call_forms(&count), *found = NULL;
    json_t *tools = json_pack("{s{}}", "probe_tool");
    probe->failed |= !tools;
    for (size_t i = 0; tools && !found && i < count; i++)
        if (reads_call(probe, &forms[i], tools, (ud_text){turn, strlen(turn)})) found = &forms[i];
    json_decref(tools);
    return found;
}

static void try_calls(struct probe *probe, struct chat_habits *habits) {
    habits->shows_results = strstr(buffer_string(&probe->prompt), "probe-result") != NULL;
    habits->needs_short_ids = !shows(
        probe, INPUT(FULL_TOOL, ANSWER(CALLS(CALL(LONG_ID, "probe-first"))) RESULT(LONG_ID)), "probe-first");
    habits->shows_several_calls = shows(
        probe,
        INPUT(FULL_TOOL, ANSWER(CALLS(CALL(SHORT_ID, "probe-first") ", " CALL("probe0002", "probe-second")))
                             RESULT(SHORT_ID) RESULT("probe0002")),
        "probe-second");
    habits->shows_thought_beside_text = shows(
        probe,
        INPUT(FULL_TOOL, ANSWER("\"content\": \"Text.\", \"reasoning_content\": \"Thought.\", "
                                "\"tool_calls\": [" CALL(SHORT_ID, "probe-first") "]") RESULT(SHORT_ID)),
        "probe-first");
    habits->calls = find_form(probe);
}

static void try_tools(struct probe *probe, struct chat_habits *habits) {
    habits->shows_tools = shows(probe, INPUT(FULL_TOOL, ""), "probe_tool");
    habits->needs_full_tools =
        habits->shows_tools && !shows(probe, INPUT(TOOL("probe_tool", ""), ""), "probe_tool");
    habits->shows_calls =
        shows(probe, INPUT(FULL_TOOL, ANSWER(CALLS(CALL(SHORT_ID, "probe-first"))) RESULT(SHORT_ID)),
              "probe-first");
    if (habits->shows_calls) {
        try_calls(probe, habits);
    } else {
        habits->shows_results =
            shows(probe, INPUT(FULL_TOOL, ANSWER("\"content\": \"Text.\"") RESULT(SHORT_ID)), "probe-result");
        /* A model that was taught no form is told of the most common one. */
        if (!habits->calls && !habits->shows_tools) habits->calls = call_form_named("qwen", NULL);
    }
}

bool chat_habits_find(const struct chat_template *template, const char *source, struct chat_habits *habits,
                      ud_error *error) {
    struct probe probe = {.template = template};
    /* A template that cannot be tried, such as one that needs variables of its own, is trusted. */
    *habits = (struct chat_habits){.thoughts = thought_form_signed(source),
                                   .calls = call_form_signed(source),
                                   .shows_tools = true,
                                   .shows_calls = true,
                                   .shows_results = true,
                                   .shows_several_calls = true,
                                   .shows_thought_beside_text = true};
    if (shows(&probe, INPUT(FULL_TOOL, ""), "probe-question") ||
        shows(&probe, "{\"messages\": [" QUESTION "]}", "probe-question"))
        try_tools(&probe, habits);
    buffer_free(&probe.prompt);
    return !probe.failed || FAIL_MEMORY(error, "a chat template");
}

const struct thought_form *chat_habits_thoughts(const struct chat_habits *habits, const char *flag) {
    return strcmp(flag, "auto") == 0 ? habits->thoughts : thought_form_named(flag);
}

const struct call_form *chat_habits_calls(const struct chat_habits *habits, const char *flag) {
    return strcmp(flag, "auto") == 0 ? habits->calls : call_form_named(flag, habits->calls);
}
