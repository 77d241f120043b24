/* Strings. Lengths and patterns speak of decoded characters, so every expression here is made of sets of
 * characters, each in all of its spellings. Intersections and differences then mean what they would decoded.
 */
#include "base/utf8.h"
#include "sample/grammar/schema/compiler.h"
#include "sample/grammar/schema/formats.h"

enum { LAST_CHARACTER = 0x10FFFF, FIRST_PAIRED = 0x10000, HIGH_SURROGATE = 0xD800, LOW_SURROGATE = 0xDC00 };

static const struct code_range ANY_CHARACTER[] = {{0, HIGH_SURROGATE - 1}, {0xE000, LAST_CHARACTER}};

/* ---- Spelling ---- */

static grammar_expr hex_digit(struct grammar_builder *b, int32_t first, int32_t last) {
    struct code_range ranges[3];
    size_t count = 0;
    if (first <= 9) ranges[count++] = (struct code_range){'0' + first, '0' + MIN(last, 9)};
    if (last > 9) {
        ranges[count++] = (struct code_range){'a' + MAX(first, 10) - 10, 'a' + last - 10};
        ranges[count++] = (struct code_range){'A' + MAX(first, 10) - 10, 'A' + last - 10};
    }
    return grammar_class(b, ranges, count, false);
}

/* The numbers from `first` to `last`, in `width` digits. */
static grammar_expr hex_range(struct grammar_builder *b, int32_t first, int32_t last, int width) {
    if (width == 1) return hex_digit(b, first, last);
    int32_t unit = 1 << 4 * (width - 1), top = first / unit, end = (last + 1) / unit;
    if (first % unit == 0 && end > top) {
        grammar_expr whole =
            GRAMMAR_SEQUENCE(b, hex_digit(b, top, end - 1), hex_range(b, 0, unit - 1, width - 1));
        return end * unit > last ? whole : GRAMMAR_CHOICE(b, whole, hex_range(b, end * unit, last, width));
    }
    int32_t stop = MIN(last, top * unit + unit - 1);
    grammar_expr part =
        GRAMMAR_SEQUENCE(b, hex_digit(b, top, top), hex_range(b, first % unit, stop % unit, width - 1));
    return stop == last ? part : GRAMMAR_CHOICE(b, part, hex_range(b, stop + 1, last, width));
}

static grammar_expr unit_escapes(struct grammar_builder *b, int32_t first, int32_t last) {
    return GRAMMAR_SEQUENCE(b, grammar_string(b, "\\u"), hex_range(b, first, last, 4));
}

/* `first` and `last` count from FIRST_PAIRED. */
static grammar_expr pair_escapes(struct grammar_builder *b, int32_t first, int32_t last) {
    const int32_t unit = 1024;
    int32_t stop = first % unit == 0 && last + 1 - first >= unit ? (last + 1) / unit * unit - 1
                                                                 : MIN(last, first | (unit - 1));
    grammar_expr part =
        GRAMMAR_SEQUENCE(b, unit_escapes(b, HIGH_SURROGATE + first / unit, HIGH_SURROGATE + stop / unit),
                         unit_escapes(b, LOW_SURROGATE + first % unit, LOW_SURROGATE + stop % unit));
    return stop == last ? part : GRAMMAR_CHOICE(b, part, pair_escapes(b, stop + 1, last));
}

/* Printable ASCII has no \u form, so that a pattern's fixed text stays forced. */
static grammar_expr spell_range(struct grammar_builder *b, struct code_range range) {
    static const struct code_range plain[] = {
        {' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, LAST_CHARACTER}};
    static const struct code_range escaped[] = {{0, ' ' - 1}, {0x7F, FIRST_PAIRED - 1}};
    static const char characters[] = "\"\\/\b\f\n\r\t", letters[] = "\"\\/bfnrt";
    grammar_expr options[COUNT_OF(plain) + COUNT_OF(escaped) + sizeof characters];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(plain); i++) {
        int32_t first = MAX(range.first, plain[i].first), last = MIN(range.last, plain[i].last);
        if (first <= last) options[count++] = grammar_range(b, first, last);
    }
    for (size_t i = 0; i < COUNT_OF(escaped); i++) {
        int32_t first = MAX(range.first, escaped[i].first), last = MIN(range.last, escaped[i].last);
        if (first <= last) options[count++] = unit_escapes(b, first, last);
    }
    for (size_t i = 0; characters[i]; i++)
        if (range.first <= characters[i] && characters[i] <= range.last)
            options[count++] = grammar_text(b, (ud_text){(const char[]){'\\', letters[i]}, 2});
    if (range.last >= FIRST_PAIRED)
        options[count++] = pair_escapes(b, MAX(range.first - FIRST_PAIRED, 0), range.last - FIRST_PAIRED);
    return grammar_choice(b, options, count);
}

static grammar_expr spell_escaped(struct grammar_builder *b, const struct code_range *ranges, size_t count) {
    if (count <= 1) return count ? spell_range(b, *ranges) : GRAMMAR_NOTHING;
    return GRAMMAR_CHOICE(b, spell_escaped(b, ranges, count / 2),
                          spell_escaped(b, ranges + count / 2, count - count / 2));
}

static grammar_expr in_quotes(struct grammar_builder *b, grammar_expr content, bool bare) {
    return bare ? content : GRAMMAR_SEQUENCE(b, grammar_string(b, "\""), content, grammar_string(b, "\""));
}

static grammar_expr any_characters(struct schema_compiler *compiler, uint32_t min, uint32_t max, bool bare) {
    struct grammar_builder *b = compiler->builder;
    if (!bare && compiler->escaped_character == GRAMMAR_NOTHING)
        compiler->escaped_character = spell_escaped(b, ANY_CHARACTER, COUNT_OF(ANY_CHARACTER));
    return grammar_repeat(b, bare ? grammar_range(b, 0, LAST_CHARACTER) : compiler->escaped_character, min,
                          max);
}

/* ---- Literals ---- */

void schema_string_text(ud_text string, struct buffer *text) {
    static const char characters[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    buffer_append_byte(text, '"');
    for (size_t i = 0; i < string.length; i++) {
        const char *known = memchr(characters, string.data[i], sizeof characters - 1);
        if (known)
            buffer_printf(text, "\\%c", letters[known - characters]);
        else if ((unsigned char)string.data[i] < ' ')
            buffer_printf(text, "\\u%04x", (unsigned)string.data[i]);
        else
            buffer_append_byte(text, string.data[i]);
    }
    buffer_append_byte(text, '"');
}

grammar_expr schema_string_literal(struct schema_compiler *compiler, ud_text string, bool bare) {
    if (bare) return grammar_text(compiler->builder, string);
    struct buffer text = {0};
    schema_string_text(string, &text);
    if (text.failed) schema_out_of_memory(compiler);
    grammar_expr literal = grammar_text(compiler->builder, (ud_text){text.data, text.length});
    buffer_free(&text);
    return literal;
}

static grammar_expr spellings(struct schema_compiler *compiler, ud_text string, bool bare) {
    if (bare) return grammar_text(compiler->builder, string);
    struct expr_list characters = {0};
    for (size_t at = 0; at < string.length && !grammar_failed(compiler->builder);) {
        int32_t code;
        at += utf8_decode(string.data + at, string.length - at, &code);
        expr_list_push(compiler, &characters,
                       spell_range(compiler->builder, (struct code_range){code, code}));
    }
    grammar_expr all = grammar_sequence(compiler->builder, characters.exprs, characters.count);
    free(characters.exprs);
    return all;
}

grammar_expr schema_string_spellings(struct schema_compiler *compiler, ud_text string, bool bare) {
    return in_quotes(compiler->builder, spellings(compiler, string, bare), bare);
}

/* ---- Patterns and formats ---- */

/* Zod repeats a long pattern for each field, so they are remembered. */
static grammar_expr compile_regex(struct schema_compiler *compiler, ud_text regex, bool search, bool bare) {
    struct buffer key = {0};
    buffer_append(&key, (const char[]){(char)search, (char)bare}, 2);
    buffer_append(&key, regex.data, regex.length);
    grammar_spend(compiler->builder, 2 + regex.length / 32);
    const json_t *known = key.failed ? NULL : json_object_getn(compiler->regexes, key.data, key.length);
    const struct regex_options options = {.search = search, .spell = bare ? NULL : spell_escaped};
    grammar_expr expr =
        known ? (grammar_expr)json_integer_value(known) : grammar_regex(compiler->builder, regex, options);
    if (!known && (key.failed ||
                   json_object_setn_new_nocheck(compiler->regexes, key.data, key.length, json_integer(expr))))
        schema_out_of_memory(compiler);
    buffer_free(&key);
    return expr;
}

static grammar_expr pattern_content(struct schema_compiler *compiler, const struct schema_node *node,
                                    const char *keyword, ud_text pattern, bool bare) {
    if (grammar_failed(compiler->builder)) return GRAMMAR_NOTHING;
    grammar_expr content = compile_regex(compiler, pattern, true, bare);
    if (grammar_failed(compiler->builder)) schema_blame(compiler->builder, node->place, "keyword", keyword);
    return content;
}

grammar_expr schema_pattern(struct schema_compiler *compiler, const struct schema_node *node,
                            const char *keyword, ud_text pattern, bool bare) {
    return in_quotes(compiler->builder, pattern_content(compiler, node, keyword, pattern, bare), bare);
}

/* An intersection is slower to match, so none is made with `any`. */
static grammar_expr narrow(struct grammar_builder *b, grammar_expr any, grammar_expr content,
                           grammar_expr other) {
    return content == any ? other : other == any ? content : grammar_both(b, content, other);
}

/* What a node's pattern and format leave of `any`. Zod names a format beside a pattern that defines it. So
 * the pattern stands alone if we do not know the format, or if the two disagree, as over a time with no zone.
 */
static grammar_expr described_content(struct schema_compiler *compiler, const struct schema_node *node,
                                      grammar_expr any, bool patterned, bool bare) {
    struct grammar_builder *b = compiler->builder;
    grammar_expr content =
        node->pattern ? pattern_content(compiler, node, "pattern", schema_text(node->pattern), bare) : any;
    if (!node->format) return content;
    const struct string_format *format = string_format_find(json_string_value(node->format));
    if (!format && !patterned)
        schema_reject(b, UD_ERR_UNSUPPORTED, node->place, "format", json_string_value(node->format),
                      "cannot be enforced; give a pattern beside it, or remove it");
    if (!format || !format->regex) return content;

    grammar_expr formed = compile_regex(compiler, schema_c_text(format->regex), false, bare);
    if (format->max_length)
        formed = grammar_both(b, formed, any_characters(compiler, 0, format->max_length, bare));
    formed = narrow(b, any, content, formed);
    return formed == GRAMMAR_NOTHING ? content : formed;
}

static grammar_expr excluded_content(struct schema_compiler *compiler, const struct conjunction *all,
                                     grammar_expr any, bool bare) {
    struct expr_list excluded = {0};
    const char *key;
    json_t *value;
    for (size_t i = 0; i < all->count; i++) {
        json_object_foreach(all->nodes[i]->excluded, key, value) {
            if (json_is_string(value))
                expr_list_push(compiler, &excluded, spellings(compiler, schema_text(value), bare));
        }
    }
    if (compiler->style) {
        grammar_expr terminator = grammar_string(compiler->builder, compiler->style->terminator);
        expr_list_push(compiler, &excluded, GRAMMAR_SEQUENCE(compiler->builder, any, terminator, any));
    }
    return expr_list_choice(compiler, &excluded);
}

grammar_expr schema_strings(struct schema_compiler *compiler, const struct conjunction *all,
                            const struct schema_limits *limits, bool bare) {
    struct grammar_builder *b = compiler->builder;
    grammar_expr any = any_characters(compiler, 0, GRAMMAR_UNBOUNDED, bare), content = any;
    bool patterned = false;
    for (size_t i = 0; i < all->count; i++) patterned |= all->nodes[i]->pattern != NULL;
    for (size_t i = 0; i < all->count; i++)
        content = narrow(b, any, content, described_content(compiler, all->nodes[i], any, patterned, bare));
    content = narrow(b, any, content, any_characters(compiler, limits->length.min, limits->length.max, bare));
    grammar_expr excluded = excluded_content(compiler, all, any, bare);
    return in_quotes(b, excluded == GRAMMAR_NOTHING ? content : grammar_except(b, content, excluded), bare);
}
