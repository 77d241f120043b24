#include "text/tokenizer/unicode.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/utf8.h"

const struct unicode_range unicode_recent[] = {
    {0x897, 0x897, "Mn"},     {0xCF3, 0xCF3, "Mc"},     {0xECE, 0xECE, "Mn"},     {0x1B4E, 0x1B4F, "Po"},
    {0x1B7F, 0x1B7F, "Po"},   {0x1C89, 0x1C89, "Lu"},   {0x1C8A, 0x1C8A, "Ll"},   {0x2427, 0x2429, "So"},
    {0x2FFC, 0x2FFF, "So"},   {0x31E4, 0x31E5, "So"},   {0x31EF, 0x31EF, "So"},   {0xA7CB, 0xA7CC, "Lu"},
    {0xA7CD, 0xA7CD, "Ll"},   {0xA7DA, 0xA7DA, "Lu"},   {0xA7DB, 0xA7DB, "Ll"},   {0xA7DC, 0xA7DC, "Lu"},
    {0x105C0, 0x105F3, "Lo"}, {0x10D40, 0x10D49, "Nd"}, {0x10D4A, 0x10D4D, "Lo"}, {0x10D4E, 0x10D4E, "Lm"},
    {0x10D4F, 0x10D4F, "Lo"}, {0x10D50, 0x10D65, "Lu"}, {0x10D69, 0x10D6D, "Mn"}, {0x10D6E, 0x10D6E, "Pd"},
    {0x10D6F, 0x10D6F, "Lm"}, {0x10D70, 0x10D85, "Ll"}, {0x10D8E, 0x10D8F, "Sm"}, {0x10EC2, 0x10EC4, "Lo"},
    {0x10EFC, 0x10EFF, "Mn"}, {0x1123F, 0x11240, "Lo"}, {0x11241, 0x11241, "Mn"}, {0x11380, 0x11389, "Lo"},
    {0x1138B, 0x1138B, "Lo"}, {0x1138E, 0x1138E, "Lo"}, {0x11390, 0x113B5, "Lo"}, {0x113B7, 0x113B7, "Lo"},
    {0x113B8, 0x113BA, "Mc"}, {0x113BB, 0x113C0, "Mn"}, {0x113C2, 0x113C2, "Mc"}, {0x113C5, 0x113C5, "Mc"},
    {0x113C7, 0x113CA, "Mc"}, {0x113CC, 0x113CD, "Mc"}, {0x113CE, 0x113CE, "Mn"}, {0x113CF, 0x113CF, "Mc"},
    {0x113D0, 0x113D0, "Mn"}, {0x113D1, 0x113D1, "Lo"}, {0x113D2, 0x113D2, "Mn"}, {0x113D3, 0x113D3, "Lo"},
    {0x113D4, 0x113D5, "Po"}, {0x113D7, 0x113D8, "Po"}, {0x113E1, 0x113E2, "Mn"}, {0x116D0, 0x116E3, "Nd"},
    {0x11B00, 0x11B09, "Po"}, {0x11BC0, 0x11BE0, "Lo"}, {0x11BE1, 0x11BE1, "Po"}, {0x11BF0, 0x11BF9, "Nd"},
    {0x11F00, 0x11F01, "Mn"}, {0x11F02, 0x11F02, "Lo"}, {0x11F03, 0x11F03, "Mc"}, {0x11F04, 0x11F10, "Lo"},
    {0x11F12, 0x11F33, "Lo"}, {0x11F34, 0x11F35, "Mc"}, {0x11F36, 0x11F3A, "Mn"}, {0x11F3E, 0x11F3F, "Mc"},
    {0x11F40, 0x11F40, "Mn"}, {0x11F41, 0x11F41, "Mc"}, {0x11F42, 0x11F42, "Mn"}, {0x11F43, 0x11F4F, "Po"},
    {0x11F50, 0x11F59, "Nd"}, {0x11F5A, 0x11F5A, "Mn"}, {0x1342F, 0x1342F, "Lo"}, {0x13439, 0x1343F, "Cf"},
    {0x13440, 0x13440, "Mn"}, {0x13441, 0x13446, "Lo"}, {0x13447, 0x13455, "Mn"}, {0x13460, 0x143FA, "Lo"},
    {0x16100, 0x1611D, "Lo"}, {0x1611E, 0x16129, "Mn"}, {0x1612A, 0x1612C, "Mc"}, {0x1612D, 0x1612F, "Mn"},
    {0x16130, 0x16139, "Nd"}, {0x16D40, 0x16D42, "Lm"}, {0x16D43, 0x16D6A, "Lo"}, {0x16D6B, 0x16D6C, "Lm"},
    {0x16D6D, 0x16D6F, "Po"}, {0x16D70, 0x16D79, "Nd"}, {0x18CFF, 0x18CFF, "Lo"}, {0x1B132, 0x1B132, "Lo"},
    {0x1B155, 0x1B155, "Lo"}, {0x1CC00, 0x1CCEF, "So"}, {0x1CCF0, 0x1CCF9, "Nd"}, {0x1CD00, 0x1CEB3, "So"},
    {0x1D2C0, 0x1D2D3, "No"}, {0x1DF25, 0x1DF2A, "Ll"}, {0x1E030, 0x1E06D, "Lm"}, {0x1E08F, 0x1E08F, "Mn"},
    {0x1E4D0, 0x1E4EA, "Lo"}, {0x1E4EB, 0x1E4EB, "Lm"}, {0x1E4EC, 0x1E4EF, "Mn"}, {0x1E4F0, 0x1E4F9, "Nd"},
    {0x1E5D0, 0x1E5ED, "Lo"}, {0x1E5EE, 0x1E5EF, "Mn"}, {0x1E5F0, 0x1E5F0, "Lo"}, {0x1E5F1, 0x1E5FA, "Nd"},
    {0x1E5FF, 0x1E5FF, "Po"}, {0x1F6DC, 0x1F6DC, "So"}, {0x1F774, 0x1F776, "So"}, {0x1F77B, 0x1F77F, "So"},
    {0x1F7D9, 0x1F7D9, "So"}, {0x1F8B2, 0x1F8BB, "So"}, {0x1F8C0, 0x1F8C1, "So"}, {0x1FA75, 0x1FA77, "So"},
    {0x1FA87, 0x1FA89, "So"}, {0x1FA8F, 0x1FA8F, "So"}, {0x1FAAD, 0x1FAAF, "So"}, {0x1FABB, 0x1FABF, "So"},
    {0x1FAC6, 0x1FAC6, "So"}, {0x1FACE, 0x1FACF, "So"}, {0x1FADA, 0x1FADC, "So"}, {0x1FADF, 0x1FADF, "So"},
    {0x1FAE8, 0x1FAE9, "So"}, {0x1FAF7, 0x1FAF8, "So"}, {0x1FBCB, 0x1FBEF, "So"}, {0x2B739, 0x2B739, "Lo"},
    {0x2EBF0, 0x2EE5D, "Lo"}, {0x31350, 0x323AF, "Lo"},
};
const size_t unicode_recent_count = COUNT_OF(unicode_recent);

int unicode_compare_range(const void *code, const void *range) {
    int32_t value = *(const int32_t *)code;
    const struct unicode_range *bounds = range;
    return value < bounds->first ? -1 : value > bounds->last;
}

static const struct unicode_range *find_recent(int32_t code) {
    if (code < unicode_recent[0].first) return NULL;
    return bsearch(&code, unicode_recent, COUNT_OF(unicode_recent), sizeof *unicode_recent,
                   unicode_compare_range);
}

bool unicode_has_recent(ud_text text) {
    for (size_t at = 0; at < text.length; at++) {
        if ((uint8_t)text.data[at] < 0xE0) continue; /* all of them take three bytes or four */
        int32_t code;
        utf8_decode(text.data + at, text.length - at, &code);
        if (find_recent(code)) return true;
    }
    return false;
}

static const char *category_of(int32_t code) {
    const struct unicode_range *recent = find_recent(code);
    return recent ? recent->category : utf8proc_category_string(code);
}

static bool is_space(int32_t code) {
    return (code >= '\t' && code <= '\r') || code == 0x85 || category_of(code)[0] == 'Z';
}

static bool is_word(int32_t code) {
    /* The two joiners, and letters in circles and squares. */
    static const struct unicode_range others[] = {
        {0x200C, 0x200D, "Cf"},   {0x24B6, 0x24E9, "So"},   {0x1F130, 0x1F149, "So"},
        {0x1F150, 0x1F169, "So"}, {0x1F170, 0x1F189, "So"},
    };
    return strstr("Lu Ll Lt Lm Lo Mn Mc Me Nd Nl Pc", category_of(code)) ||
           bsearch(&code, others, COUNT_OF(others), sizeof *others, unicode_compare_range);
}

/* Decodes the character that ends at `end`, and returns where it starts. */
static size_t decode_before(const char *text, size_t end, int32_t *code) {
    size_t start = end - 1;
    while (((uint8_t)text[start] & 0xC0) == 0x80) start--;
    utf8_decode(text + start, end - start, code);
    return start;
}

size_t unicode_leading_space(ud_text text) {
    size_t at = 0;
    while (at < text.length) {
        int32_t code;
        size_t size = utf8_decode(text.data + at, text.length - at, &code);
        if (!is_space(code)) break;
        at += size;
    }
    return at;
}

size_t unicode_trailing_space(ud_text text) {
    size_t end = text.length;
    while (end > 0) {
        int32_t code;
        size_t start = decode_before(text.data, end, &code);
        if (!is_space(code)) break;
        end = start;
    }
    return text.length - end;
}

bool unicode_starts_with_word(ud_text text) {
    int32_t code = ' ';
    if (text.length > 0) utf8_decode(text.data, text.length, &code);
    return is_word(code);
}

bool unicode_ends_with_word(ud_text text) {
    int32_t code = ' ';
    if (text.length > 0) decode_before(text.data, text.length, &code);
    return is_word(code);
}

void unicode_append(struct buffer *out, int32_t code) {
    char bytes[4];
    buffer_append(out, bytes, utf8_encode(code, bytes));
}

static int32_t to_lower(int32_t code) {
    /* Capitals since Unicode 15. */
    static const struct {
        int32_t first, last, lower;
    } recent[] = {
        {0x1C89, 0x1C89, 0x1C8A},    {0xA7CB, 0xA7CB, 0x264},  {0xA7CC, 0xA7CC, 0xA7CD},
        {0xA7CE, 0xA7CE, 0xA7CF},    {0xA7D2, 0xA7D2, 0xA7D3}, {0xA7D4, 0xA7D4, 0xA7D5},
        {0xA7DA, 0xA7DA, 0xA7DB},    {0xA7DC, 0xA7DC, 0x19B},  {0x10D50, 0x10D65, 0x10D70},
        {0x16EA0, 0x16EB8, 0x16EBB},
    };
    for (size_t i = 0; i < COUNT_OF(recent) && code >= recent[i].first; i++)
        if (code <= recent[i].last) return recent[i].lower + (code - recent[i].first);
    return utf8proc_tolower(code);
}

void unicode_lowercase(ud_text text, struct buffer *out) {
    enum { CAPITAL_I_WITH_DOT = 0x130, COMBINING_DOT = 0x307 };
    for (size_t at = 0; at < text.length;) {
        int32_t code;
        at += utf8_decode(text.data + at, text.length - at, &code);
        unicode_append(out, to_lower(code));
        if (code == CAPITAL_I_WITH_DOT) unicode_append(out, COMBINING_DOT);
    }
}
