/* The parser of thoughts and tool calls: a reply gives the same parts wherever it is cut. */
#include "base/random.h"
#include "base/utf8.h"
#include "fuzz/fuzz.h"
#include "text/reply/parser.h"

/* Pushes pieces of 1 to `longest` bytes, or with 0 the whole. */
static struct reply_parser *parse(const struct reply_syntax *syntax, ud_text text, size_t longest,
                                  uint64_t seed) {
    struct reply_parser *parser = reply_parser_new(syntax);
    CHECK(parser);
    size_t at = 0;
    while (longest && at < text.length) {
        const size_t length = MIN(1 + random_at(seed, at) % longest, text.length - at);
        CHECK(reply_parser_push(parser, (ud_text){text.data + at, length}, false));
        at += length;
    }
    CHECK(reply_parser_push(parser, (ud_text){text.data + at, text.length - at}, true));
    return parser;
}

static void check_same(const struct reply_parts *whole, const struct reply_parts *cut) {
    CHECK(buffers_equal(&whole->thought, &cut->thought) && buffers_equal(&whole->text, &cut->text));
    CHECK(whole->call_count == cut->call_count);
    for (size_t i = 0; i < whole->call_count; i++)
        CHECK(buffers_equal(&whole->calls[i].name, &cut->calls[i].name) &&
              buffers_equal(&whole->calls[i].arguments, &cut->calls[i].arguments));
}

static bool is_text(const struct buffer *buffer) {
    return utf8_is_valid(buffer_string(buffer), buffer->length);
}

static void check_parts(const struct reply_syntax *syntax, ud_text text, const struct reply_parts *parts) {
    CHECK(is_text(&parts->thought) && is_text(&parts->text));
    CHECK(parts->thought.length + parts->text.length <= text.length);
    CHECK(syntax->thoughts || syntax->calls || parts->text.length == text.length);
    for (size_t i = 0; i < parts->call_count; i++) {
        const struct reply_call *call = &parts->calls[i];
        CHECK(tool_set_find(syntax->tools, (ud_text){call->name.data, call->name.length}));
        CHECK(is_text(&call->arguments));
    }
}

bool fuzz_reply(const struct input *input, ud_error *error) {
    const ud_text text = input_part(input, "text");
    if (!text.data || !utf8_is_valid(text.data, text.length)) return false;
    json_t *options = input_json(input, "syntax"),
           *tools = tool_set_new(json_object_get(options, "tools"), error);
    const struct reply_syntax syntax = {
        .thoughts = thought_form_named(text_of_json(json_object_get(options, "thoughts")).data),
        .start = (uint64_t)json_integer_value(json_object_get(options, "start")) % (REPLY_ANSWERS + 1),
        .keeps_thoughts = json_is_true(json_object_get(options, "keeps_thoughts")),
        .calls = call_form_named(text_of_json(json_object_get(options, "calls")).data, NULL),
        .tools = tools};
    json_decref(options);
    if (!checked(tools, error)) return false;

    struct reply_parser *whole = parse(&syntax, text, 0, 0);
    check_parts(&syntax, text, reply_parser_parts(whole));
    for (size_t longest = 1; longest <= 64; longest *= 8) {
        struct reply_parser *cut = parse(&syntax, text, longest, input->hash);
        check_same(reply_parser_parts(whole), reply_parser_parts(cut));
        reply_parser_free(cut);
    }
    reply_parser_free(whole);
    json_decref(tools);
    return true;
}
