#include "text/tokenizer/pattern.h"

#include <string.h>

#include "base/utf8.h"
#include "text/tokenizer/component.h"
#include "text/tokenizer/dialect.h"
#include "text/tokenizer/unicode.h"

enum {
    MAX_REGEX_BYTES = 16384,
    /* What one match may take: a base, and a share for each byte of the text. */
    BASE_STEPS = 10000000,
    STEPS_PER_BYTE = 64,
    BASE_STACK = 1 << 20,
    STACK_PER_BYTE = 128,
};

bool pattern_set_literal(struct pattern *pattern, ud_text literal, ud_error *error) {
    if (literal.length == 0) return pattern_set_regex(pattern, LITERAL_TEXT(""), error);
    buffer_append(&pattern->literal, literal.data, literal.length);
    return !pattern->literal.failed || FAIL_MEMORY(error, "a pattern");
}

static bool compile(const struct buffer *regex, pcre2_code **code, ud_error *error) {
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    if (!context) return FAIL_MEMORY(error, "a pattern");
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    int status;
    PCRE2_SIZE offset;
    *code = pcre2_compile((PCRE2_SPTR)regex->data, regex->length, PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE,
                          &status, &offset, context);
    pcre2_compile_context_free(context);
    if (!*code && status == PCRE2_ERROR_HEAP_FAILED) return FAIL_MEMORY(error, "a pattern");
    if (!*code) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(status, reason, sizeof reason);
        return FAIL(error, UD_ERR_UNSUPPORTED, "%s", (const char *)reason);
    }
    pcre2_jit_compile(*code, PCRE2_JIT_COMPLETE); /* where this fails, the interpreter runs */
    return true;
}

bool pattern_set_regex(struct pattern *pattern, ud_text regex, ud_error *error) {
    if (regex.length > MAX_REGEX_BYTES)
        return FAIL(error, UD_ERR_UNSUPPORTED, "a pattern of %zu bytes is over the limit of %d", regex.length,
                    MAX_REGEX_BYTES);
    struct buffer plain = {0}, recent = {0};
    bool ok = dialect_translate(regex, false, &plain, error) && compile(&plain, &pattern->code, error) &&
              dialect_translate(regex, true, &recent, error) &&
              (recent.length == plain.length || compile(&recent, &pattern->recent_code, error));
    buffer_free(&plain);
    buffer_free(&recent);
    return ok || FAIL_IN(error, "pattern \"%.*s\"", QUOTED(regex));
}

bool pattern_read(struct pattern *pattern, const json_t *component, ud_error *error) {
    const json_t *json = json_object_get(component, "pattern");
    ud_text text;
    if (field_is_set(json, "String"))
        return field_text(json, "String", &text, error) && pattern_set_literal(pattern, text, error);
    if (field_is_set(json, "Regex"))
        return field_text(json, "Regex", &text, error) && pattern_set_regex(pattern, text, error);
    return FAIL(error, UD_ERR_CORRUPT, "\"pattern\" must be an object with a \"String\" or a \"Regex\"");
}

void pattern_free(struct pattern *pattern) {
    buffer_free(&pattern->literal);
    pcre2_code_free(pattern->code);
    pcre2_code_free(pattern->recent_code);
}

void matcher_free(struct matcher *matcher) {
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
    pcre2_jit_stack_free(matcher->stack);
}

/* Raises the limits to suit a text. A repeated group needs a frame for each turn: those go in mapped memory,
 * touched only as far as it is used, and never on the thread's stack. */
static bool make_room(struct matcher *matcher, size_t text_length) {
    if (!matcher->context && !(matcher->context = pcre2_match_context_create(NULL))) return false;
    uint32_t steps = (uint32_t)MIN(BASE_STEPS + STEPS_PER_BYTE * text_length, UINT32_MAX);
    pcre2_set_match_limit(matcher->context, steps);
    pcre2_set_depth_limit(matcher->context, steps);

    size_t bytes = BASE_STACK + STACK_PER_BYTE * text_length;
    if (bytes <= matcher->stack_bytes) return true;
    pcre2_jit_stack_free(matcher->stack);
    matcher->stack = pcre2_jit_stack_create(BASE_STACK, bytes, NULL);
    matcher->stack_bytes = matcher->stack ? bytes : 0;
    pcre2_jit_stack_assign(matcher->context, NULL, matcher->stack);
    return true;
}

static int run_code(const struct search *search, size_t from, struct matcher *matcher) {
    return pcre2_match(search->code, (PCRE2_SPTR)search->text.data, search->text.length, from,
                       PCRE2_NO_UTF_CHECK, matcher->data, matcher->context);
}

static enum search_result find_regex(struct search *search, size_t from, struct matcher *matcher,
                                     ud_error *error) {
    if (!matcher->data) matcher->data = pcre2_match_data_create(1, NULL);
    int status = matcher->data ? run_code(search, from, matcher) : PCRE2_ERROR_NOMEMORY;
    if (status < PCRE2_ERROR_NOMATCH && matcher->data && make_room(matcher, search->text.length))
        status = run_code(search, from, matcher);
    if (status == PCRE2_ERROR_NOMATCH) return SEARCH_DONE;
    if (status < 0) {
        PCRE2_UCHAR reason[256];
        pcre2_get_error_message(status, reason, sizeof reason);
        error_set(error, status == PCRE2_ERROR_NOMEMORY ? UD_ERR_MEMORY : UD_ERR_INVALID,
                  "a pattern of the tokenizer cannot search this text: %s", (const char *)reason);
        return SEARCH_FAILED;
    }
    const PCRE2_SIZE *offsets = pcre2_get_ovector_pointer(matcher->data);
    search->start = offsets[0];
    search->end = offsets[1];
    return SEARCH_FOUND;
}

static enum search_result find_literal(struct search *search) {
    const struct buffer *literal = &search->pattern->literal;
    const char *rest = search->text.data + search->end;
    size_t left = search->text.length - search->end;
    /* Most are one space. AddressSanitizer's memmem would check all the rest for each of them. */
    const char *found = literal->length == 1 ? memchr(rest, literal->data[0], left)
                                             : memmem(rest, left, literal->data, literal->length);
    if (!found) return SEARCH_DONE;
    search->start = (size_t)(found - search->text.data);
    search->end = search->start + literal->length;
    return SEARCH_FOUND;
}

struct search search_begin(const struct pattern *pattern, ud_text text) {
    bool is_recent = pattern->recent_code && unicode_has_recent(text);
    return (struct search){
        .pattern = pattern, .code = is_recent ? pattern->recent_code : pattern->code, .text = text};
}

enum search_result search_next(struct search *search, struct matcher *matcher, ud_error *error) {
    if (!search->code) return find_literal(search);
    size_t from = search->end, left = search->text.length - from;
    if (left == 0) return SEARCH_DONE;
    enum search_result result = find_regex(search, from, matcher, error);
    /* An empty match does not count where the last match ended. */
    if (result == SEARCH_FOUND && search->has_matched && search->end == from) {
        int32_t code;
        result =
            find_regex(search, from + utf8_decode(search->text.data + from, left, &code), matcher, error);
    }
    search->has_matched = true;
    return result;
}
