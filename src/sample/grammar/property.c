/* Unicode's properties, as PCRE2 knows them. It cannot list one's members, so it is shown every character. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"
#include "sample/grammar/code_set.h"
#include "sample/grammar/compile.h"

enum { BLOCK = 0x800 /* as many as there are surrogates */, MAX_NAME = 64, WORK = 300000 };

static int32_t code_at(const char *text, size_t length, size_t at, int32_t past_end) {
    int32_t code = past_end;
    if (at < length) utf8_decode(text + at, length - at, &code);
    return code;
}

static void scan_block(struct grammar_builder *builder, struct code_set *set, const pcre2_code *pattern,
                       pcre2_match_data *match, int32_t first) {
    char text[BLOCK * 4];
    size_t length = 0;
    for (int32_t code = first; code < first + BLOCK; code++) length += utf8_encode(code, text + length);
    const PCRE2_SIZE *run = pcre2_get_ovector_pointer(match);
    for (size_t at = 0; at < length; at = run[1]) {
        int result = pcre2_match(pattern, (PCRE2_SPTR)text, length, at, PCRE2_NO_UTF_CHECK, match, NULL);
        if (result < 0) {
            if (result != PCRE2_ERROR_NOMATCH) terms_fail_memory(&builder->terms);
            return;
        }
        code_set_add(builder, set, code_at(text, length, run[0], 0),
                     code_at(text, length, run[1], first + BLOCK) - 1);
    }
}

/* PCRE2 takes a general category only by its short name, with no prefix. */
static ud_text short_name(ud_text name) {
    static const char *const prefixes[] = {"gc=", "General_Category="};
    static const char *const categories[][2] = {
        {"Letter", "L"},
        {"Cased_Letter", "L&"},
        {"LC", "L&"},
        {"Uppercase_Letter", "Lu"},
        {"Lowercase_Letter", "Ll"},
        {"Titlecase_Letter", "Lt"},
        {"Modifier_Letter", "Lm"},
        {"Other_Letter", "Lo"},
        {"Mark", "M"},
        {"Combining_Mark", "M"},
        {"Nonspacing_Mark", "Mn"},
        {"Spacing_Mark", "Mc"},
        {"Enclosing_Mark", "Me"},
        {"Number", "N"},
        {"Decimal_Number", "Nd"},
        {"digit", "Nd"},
        {"Letter_Number", "Nl"},
        {"Other_Number", "No"},
        {"Punctuation", "P"},
        {"punct", "P"},
        {"Connector_Punctuation", "Pc"},
        {"Dash_Punctuation", "Pd"},
        {"Open_Punctuation", "Ps"},
        {"Close_Punctuation", "Pe"},
        {"Initial_Punctuation", "Pi"},
        {"Final_Punctuation", "Pf"},
        {"Other_Punctuation", "Po"},
        {"Symbol", "S"},
        {"Math_Symbol", "Sm"},
        {"Currency_Symbol", "Sc"},
        {"Modifier_Symbol", "Sk"},
        {"Other_Symbol", "So"},
        {"Separator", "Z"},
        {"Space_Separator", "Zs"},
        {"Line_Separator", "Zl"},
        {"Paragraph_Separator", "Zp"},
        {"Other", "C"},
        {"Control", "Cc"},
        {"cntrl", "Cc"},
        {"Format", "Cf"},
        {"Surrogate", "Cs"},
        {"Private_Use", "Co"},
        {"Unassigned", "Cn"},
    };
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        size_t length = strlen(prefixes[i]);
        if (name.length > length && memcmp(name.data, prefixes[i], length) == 0)
            name = (ud_text){name.data + length, name.length - length};
    }
    for (size_t i = 0; i < COUNT_OF(categories); i++)
        if (name.length == strlen(categories[i][0]) && memcmp(name.data, categories[i][0], name.length) == 0)
            return (ud_text){categories[i][1], strlen(categories[i][1])};
    return name;
}

static bool scan(struct grammar_builder *builder, struct code_set *set, ud_text name) {
    char source[MAX_NAME + 8];
    snprintf(source, sizeof source, "\\p{%.*s}++", (int)MIN(name.length, (size_t)MAX_NAME), name.data);
    int status;
    PCRE2_SIZE offset;
    pcre2_code *pattern =
        pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, PCRE2_UTF, &status, &offset, NULL);
    if (!pattern) return status == PCRE2_ERROR_HEAP_FAILED && terms_fail_memory(&builder->terms);
    pcre2_jit_compile(pattern, PCRE2_JIT_COMPLETE);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    if (!match) terms_fail_memory(&builder->terms);
    for (int32_t first = 0; match && first <= LAST_CODE && !grammar_failed(builder); first += BLOCK)
        if (first != FIRST_SURROGATE) scan_block(builder, set, pattern, match, first);
    pcre2_match_data_free(match);
    pcre2_code_free(pattern);
    return true;
}

bool code_set_add_property(struct grammar_builder *builder, struct code_set *set, ud_text name,
                           bool negated) {
    bool is_new, is_known = true;
    uint32_t id = builder_intern_name(builder, &builder->properties, name, &is_new);
    if (is_new && grammar_spend(builder, WORK)) {
        struct code_set members = {0};
        is_known = scan(builder, &members, short_name(name));
        *pool_notes(&builder->properties, id) =
            terms_intern(&builder->terms, &builder->property_ranges, (const uint32_t *)members.ranges,
                         2 * members.count, &is_new);
        free(members.ranges);
    }
    if (grammar_failed(builder)) return false;
    uint32_t ranges = *pool_notes(&builder->properties, id);
    code_set_join(builder, set, (const struct code_range *)pool_list(&builder->property_ranges, ranges),
                  pool_length(&builder->property_ranges, ranges) / 2, negated);
    return is_known;
}
