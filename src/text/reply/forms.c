#include "text/reply/forms.h"

#include <stdlib.h>
#include <string.h>

#define NAME MARK_NAME
#define ANY MARK_ANY
#define GAP MARK_GAP

#define OBJECT_HEAD(key) "\"name\": \"" NAME "\", \"" key "\": "
#define LIST GAP "[" GAP "{"

#define DEEPSEEK_OPEN "<｜tool▁calls▁begin｜>" GAP
#define DEEPSEEK_BEGIN "<｜tool▁call▁begin｜>"
#define DEEPSEEK_SEPARATOR "<｜tool▁sep｜>"
#define DEEPSEEK_END "<｜tool▁call▁end｜>"
#define DEEPSEEK_CLOSE "<｜tool▁calls▁end｜>"

/* A sign that holds another's comes first. */
/* clang-format off */
static const struct call_form calls[] = {
    {"qwen3_coder", "<parameter=", .body = BODY_TAGS,
     .opens = {"<tool_call>\n<function=", "<function="}, .heads = {NAME ">\n"},
     .end = "\n</tool_call>", .next = "\n<tool_call>\n<function=", .close = ""},

    /* Granite 3.1 spells the second opening, whatever its template asks for. */
    {"granite", "<|tool_call|>", .body = BODY_OBJECT,
     .opens = {"<|tool_call|>" LIST, "<tool_call>" LIST}, .heads = {OBJECT_HEAD("arguments")},
     .end = "", .next = ", {", .close = "]"},

    {"qwen", "<tool_call>", .body = BODY_OBJECT,
     .opens = {"<tool_call>\n{"}, .heads = {OBJECT_HEAD("arguments")},
     .end = "\n</tool_call>", .next = "\n<tool_call>\n{", .close = ""},

    {"llama3", "<|python_tag|>", .body = BODY_OBJECT,
     .opens = {"{", "<|python_tag|>" GAP "{"}, .heads = {OBJECT_HEAD("parameters")},
     .end = "", .next = "; {", .close = "", .is_bare = true, .is_single = true},

    {"mistral", NULL, .body = BODY_OBJECT,
     .opens = {"[TOOL_CALLS]" LIST}, .heads = {OBJECT_HEAD("arguments")},
     .end = "", .next = ", {", .close = "]"},
    {"mistral", "[ARGS]", .body = BODY_JSON,
     .opens = {"[TOOL_CALLS]"}, .heads = {NAME GAP "[ARGS]", NAME "[CALL_ID]" ANY "[ARGS]"},
     .end = "", .next = "[TOOL_CALLS]", .close = ""},

    {"deepseekv3", "```json", .body = BODY_JSON,
     .opens = {DEEPSEEK_OPEN DEEPSEEK_BEGIN "function" DEEPSEEK_SEPARATOR}, .heads = {NAME "\n```json\n"},
     .end = "\n```" GAP DEEPSEEK_END, .next = "\n" DEEPSEEK_BEGIN "function" DEEPSEEK_SEPARATOR,
     .close = DEEPSEEK_CLOSE},

    {"deepseekv31", DEEPSEEK_SEPARATOR, .body = BODY_JSON,
     .opens = {DEEPSEEK_OPEN DEEPSEEK_BEGIN}, .heads = {NAME DEEPSEEK_SEPARATOR},
     .end = DEEPSEEK_END, .next = DEEPSEEK_BEGIN, .close = DEEPSEEK_CLOSE},

    /* The recipient may stand before or after the channel. <|call|> is an end token, so it seldom shows. */
    {"gpt-oss", "<|channel|>", .body = BODY_JSON, .lead = "<|channel|>commentary ",
     .opens = {"to=functions."}, .heads = {NAME " <|constrain|>json<|message|>", NAME ANY "<|message|>"},
     .end = "", .next = "<|call|>" GAP "<|start|>assistant<|channel|>commentary to=functions.",
     .close = "", .is_single = true},
};

static const struct thought_form thoughts[] = {
    {"gpt-oss", "<|channel|>analysis", "<|channel|>analysis<|message|>", "<|end|>",
     .wrappers = {"<|start|>assistant", "<|channel|>final", "<|channel|>commentary", "<|channel|>analysis",
                  "<|constrain|>json", "<|message|>", "<|end|>", "<|call|>", "<|return|>"},
     .next_message = "<|start|>assistant", .answer = "<|channel|>final<|message|>"},
    {"granite", "<response></response>", "<think>", "</think>", .wrappers = {"<response>", "</response>"}},
    {"granite3.2", "Here is my thought process:", .open = "Here is my thought process:",
     .close = "Here is my response:"},
    {"mistral", "[THINK]", .open = "[THINK]", .close = "[/THINK]"},
    {"kimi", "◁think▷", .open = "◁think▷", .close = "◁/think▷"},
    {"qwen3", "</think>", .open = "<think>", .close = "</think>"},
    {"qwen3", "<think>", .open = "<think>", .close = "</think>"},
    {"deepseek-r1", NULL, "<think>", "</think>", .starts_open = true},
};
/* clang-format on */

const struct call_form *call_forms(size_t *count) {
    *count = COUNT_OF(calls);
    return calls;
}

const struct call_form *call_form_named(const char *parser, const struct call_form *detected) {
    if (detected && strcmp(detected->parser, parser) == 0) return detected;
    for (const struct call_form *form = calls; form < calls + COUNT_OF(calls); form++)
        if (strcmp(form->parser, parser) == 0) return form;
    return NULL;
}

const struct call_form *call_form_family(const struct call_form *form, size_t *count) {
    const struct call_form *first = call_form_named(form->parser, NULL), *end = first;
    while (end < calls + COUNT_OF(calls) && strcmp(end->parser, form->parser) == 0) end++;
    *count = (size_t)(end - first);
    return first;
}

/* A sign alone may be there by chance, so one of the form's openings must be there too. */
const struct call_form *call_form_signed(const char *source) {
    for (const struct call_form *form = calls; form < calls + COUNT_OF(calls); form++) {
        bool opens = false;
        for (const char *const *open = form->opens + form->is_bare; *open; open++)
            opens |= memmem(source, strlen(source), *open, marker_head(*open).length) != NULL;
        if (opens && form->sign && strstr(source, form->sign)) return form;
    }
    return NULL;
}

const struct thought_form *thought_form_named(const char *parser) {
    for (const struct thought_form *form = thoughts; form < thoughts + COUNT_OF(thoughts); form++)
        if (strcmp(form->parser, parser) == 0) return form;
    return NULL;
}

const struct thought_form *thought_form_signed(const char *source) {
    for (const struct thought_form *form = thoughts; form < thoughts + COUNT_OF(thoughts); form++)
        if (form->sign && strstr(source, form->sign)) return form;
    return NULL;
}

static bool holds_special_token(const char *marker, const struct tokenizer *tokenizer) {
    struct token_list tokens = {0};
    ud_error error;
    /* In doubt, showing special tokens is the choice that loses nothing. */
    bool found = !tokenizer_encode(tokenizer, marker, strlen(marker), false, &tokens, &error);
    for (size_t i = 0; i < tokens.count; i++) found |= tokenizer_is_special(tokenizer, tokens.ids[i]);
    free(tokens.ids);
    return found;
}

bool forms_use_special_tokens(const struct thought_form *thought, const struct call_form *call,
                              const struct tokenizer *tokenizer) {
    bool found = thought && holds_special_token(thought->close, tokenizer);
    for (size_t i = 0; call && i < MAX_SPELLINGS; i++)
        found = found || (call->opens[i] && holds_special_token(call->opens[i], tokenizer)) ||
                (call->heads[i] && holds_special_token(call->heads[i], tokenizer));
    return found;
}
