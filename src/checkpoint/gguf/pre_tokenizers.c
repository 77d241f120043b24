#include "checkpoint/gguf/pre_tokenizers.h"

#include <stdio.h>
#include <string.h>

/* The patterns are those of the models' own tokenizer.json, which llama.cpp only approximates. */
#define SUFFIX "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER(within) "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}" within "]"
#define LOWER(within) "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}" within "]"
#define PLAIN_WORD SUFFIX "|" LEAD "\\p{L}+"
#define CASED_WORD(within, suffix)                                                                           \
    LEAD UPPER(within) "*" LOWER(within) "+" suffix "|" LEAD UPPER(within) "+" LOWER(within) "*" suffix
#define ONE_DIGIT "\\p{N}"
#define THREE_DIGITS "\\p{N}{1,3}"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define WORDS(word, digits, after_marks)                                                                     \
    word "|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n" after_marks "]*|" SPACES

#define DEEPSEEK_SCRIPTS "[\\u4E00-\\u9FA5\\u0800-\\u4E00\\uAC00-\\uD7FF]+"
#define DEEPSEEK_LETTERS                                                                                     \
    "A-Za-z\\u00B5\\u00C0-\\u00D6\\u00D8-\\u00F6\\u00F8-\\u01BA\\u01BC-\\u01BF\\u01C4-\\u0293"               \
    "\\u0295-\\u02AF\\u0370-\\u0373\\u0376\\u0377\\u037B-\\u037D\\u037F\\u0386\\u0388-\\u038A\\u038C"        \
    "\\u038E-\\u03A1\\u03A3-\\u03F5\\u03F7-\\u0481\\u048A-\\u052F\\u0531-\\u0556\\u10A0-\\u10C5"             \
    "\\u13A0-\\u13F5\\u13F8-\\u13FD\\u1C90-\\u1CBA\\u1CBD-\\u1CBF\\u1D00-\\u1D2B\\u1D6B-\\u1D77"             \
    "\\u1D79-\\u1D9A\\u1E00-\\u1F15\\u1F18-\\u1F1D\\u1F20-\\u1F45\\u1F48-\\u1F4D\\u1F50-\\u1F57\\u1F59"      \
    "\\u1F5B\\u1F5D\\u1F5F-\\u1F7D\\u1F80-\\u1FB4\\u1FB6-\\u1FBC\\u1FBE\\u1FC2-\\u1FC4\\u1FC6-\\u1FCC"       \
    "\\u1FD0-\\u1FD3\\u1FD6-\\u1FDB\\u1FE0-\\u1FEC\\u1FF2-\\u1FF4\\u1FF6-\\u1FFC\\u2102\\u2107"              \
    "\\u210A-\\u2113\\u2115\\u2119-\\u211D\\u2124\\u2126\\u2128\\u212A-\\u212D\\u212F-\\u2134\\u2139"        \
    "\\u213C-\\u213F\\u2145-\\u2149\\u214E\\u2183\\u2184\\u2C00-\\u2C7B\\u2C7E-\\u2CE4\\u2CEB-\\u2CEE"       \
    "\\u2CF2\\u2CF3\\uA640-\\uA66D\\uA680-\\uA69B\\uA722-\\uA76F\\uA771-\\uA787\\uA78B-\\uA78E"              \
    "\\uAB70-\\uABBF\\uFB00-\\uFB06\\uFB13-\\uFB17\\uFF21-\\uFF3A\\uFF41-\\uFF5A\\x{10400}-\\x{1044F}"       \
    "\\x{104B0}-\\x{104D3}\\x{104D8}-\\x{104FB}\\x{10C80}-\\x{10CB2}\\x{10CC0}-\\x{10CF2}"                   \
    "\\x{118A0}-\\x{118DF}\\x{1E900}-\\x{1E943}"

/* clang-format off */
static const struct named_pre_tokenizer pre_tokenizers[] = {
    {" gpt-2 phi-2 gigachat mellum ",      PRE_GPT2_WORDS, {NULL}},
    {" smollm starcoder refact ",          PRE_DIGITS | PRE_GPT2_WORDS, {NULL}},
    {" llama3 llama-v3 llama-bpe ",        PRE_WHOLE_WORDS | PRE_STARTS_TEXT, {WORDS(PLAIN_WORD, THREE_DIGITS, "")}},
    {" glm4 ",                             PRE_WHOLE_WORDS, {WORDS(PLAIN_WORD, THREE_DIGITS, "")}},
    {" dbrx smaug-bpe ",                   0, {WORDS(PLAIN_WORD, THREE_DIGITS, "")}},
    {" qwen2 deepseek-r1-qwen ",           PRE_COMPOSES, {WORDS(PLAIN_WORD, ONE_DIGIT, "")}},
    {" tekken pixtral ",                   PRE_WHOLE_WORDS | PRE_STARTS_TEXT, {WORDS(CASED_WORD("", ""), ONE_DIGIT, "/")}},
    {" gpt-4o ",                           PRE_WHOLE_WORDS, {WORDS(CASED_WORD("", SUFFIX "?"), THREE_DIGITS, "/")}},
    {" kimi-k2 ", 0, {WORDS("[\\p{Han}]+|" CASED_WORD("&&[^\\p{Han}]", SUFFIX "?"), THREE_DIGITS, "")}},
    {" deepseek-llm ", PRE_DIGITS,
     {"[\\r\\n]", "\\s?[" DEEPSEEK_LETTERS "]+",
      "\\s?[!-/:-~\\uFF01-\\uFF0F\\uFF1A-\\uFF5E\\u2018-\\u201F\\u3000-\\u3002]+", "\\s+$", DEEPSEEK_SCRIPTS}},
    {" deepseek-coder ", PRE_DIGITS, {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_SCRIPTS}},
    {" deepseek-v3 ", 0,
     {THREE_DIGITS, "[\\u4E00-\\u9FA5\\u3040-\\u30FF]+",
      "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES}},
};
/* clang-format on */

/* The converter picks a name by the ids of a test text, which do not show that Granite 3 lacks Refact's cut
 * around digits. */
static bool is_misnamed(const json_t *metadata, const char *name) {
    const char *architecture = json_string_value(json_object_get(metadata, "general.architecture"));
    return strcmp(name, "refact") == 0 && architecture && strstr(architecture, "granite");
}

const struct named_pre_tokenizer *pre_tokenizer_named(const json_t *metadata) {
    const json_t *name = json_object_get(metadata, "tokenizer.ggml.pre");
    const char *text = json_string_value(name);
    char word[64];
    if (!text || strcspn(text, " ") != json_string_length(name) ||
        snprintf(word, sizeof word, " %s ", is_misnamed(metadata, text) ? "gpt-2" : text) >= (int)sizeof word)
        return NULL;
    for (size_t i = 0; i < COUNT_OF(pre_tokenizers); i++)
        if (strstr(pre_tokenizers[i].names, word)) return &pre_tokenizers[i];
    return NULL;
}
