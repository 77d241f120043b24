#include "sample/grammar/vocabulary.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "text/tokenizer/decoder.h"

/* clang-format off */
#define ANY {0x80, 0xBF}
/* Each alphabet is a run of these. The gaps beyond ASCII leave out spaces and line ends, which \S and a
 * dot do not match, and rare characters. */
static const struct character_form forms[] = {
    {1, {{'a', 'z'}}},
    {1, {{'A', 'Z'}}},
    {1, {{' ', '!'}}}, {1, {{'#', '@'}}}, {1, {{'[', '['}}}, {1, {{']', '`'}}}, {1, {{'{', '~'}}},
    {2, {{0xC2, 0xC2}, {0xA1, 0xBF}}},
    {2, {{0xC3, 0xDF}, ANY}},
    {3, {{0xE0, 0xE0}, {0xA0, 0xBF}, ANY}},
    {3, {{0xE1, 0xE1}, {0x80, 0x99}, ANY}},
    {3, {{0xE1, 0xE1}, {0x9B, 0xBF}, ANY}},
    {3, {{0xE2, 0xE2}, {0x82, 0xBF}, ANY}},
    {3, {{0xE3, 0xE3}, {0x80, 0x80}, {0x81, 0xBF}}},
    {3, {{0xE3, 0xE3}, {0x81, 0xBF}, ANY}},
    {3, {{0xE4, 0xEC}, ANY, ANY}},
    {3, {{0xED, 0xED}, {0x80, 0x9F}, ANY}},
    {3, {{0xEF, 0xEF}, {0xBC, 0xBF}, ANY}},
    {4, {{0xF0, 0xF0}, {0x90, 0xBF}, ANY, ANY}},
};
/* clang-format on */

enum { LOWER_CASE = 1, LETTERS = 2, ASCII = 7 };

const struct alphabet slice_alphabets[SLICE_COUNT] = {
    {false, LOWER_CASE, forms}, {true, LOWER_CASE, forms}, {false, LETTERS, forms},
    {true, LETTERS, forms},     {false, ASCII, forms},     {false, COUNT_OF(forms), forms},
};

struct entry {
    ud_text bytes;
    int32_t token;
    uint8_t slice, length; /* in characters */
};

static bool starts_with_form(ud_text text, size_t at, const struct character_form *form) {
    if (text.length - at < form->length) return false;
    for (size_t i = 0; i < form->length; i++) {
        uint8_t byte = (uint8_t)text.data[at + i];
        if (byte < form->ranges[i][0] || byte > form->ranges[i][1]) return false;
    }
    return true;
}

/* In characters, or 0 if the alphabet cannot spell it. */
static size_t spelt_length(const struct alphabet *alphabet, ud_text text) {
    size_t length = alphabet->after_space;
    if (alphabet->after_space && (text.length < 2 || text.data[0] != ' ')) return 0;
    for (size_t at = length; at < text.length; length++) {
        size_t i = 0;
        while (i < alphabet->count && !starts_with_form(text, at, &alphabet->forms[i])) i++;
        if (i == alphabet->count) return 0;
        at += alphabet->forms[i].length;
    }
    return length;
}

/* Parts of characters count as whole ones. */
static bool is_long(ud_text bytes) {
    size_t length = 1;
    for (size_t i = 1; i < bytes.length; i++) length += (bytes.data[i] & 0xC0) != 0x80;
    return length > SHORT_LENGTH;
}

static bool may_pass_item(ud_text bytes) {
    for (size_t i = 1; i < bytes.length; i++)
        if (bytes.data[i] == ',' && (bytes.data[i - 1] == '"' || isalnum((uint8_t)bytes.data[i - 1])))
            return true;
    return false;
}

static struct entry classify(int32_t token, ud_text bytes) {
    if (is_long(bytes)) return (struct entry){bytes, token, TRIE_LONG, UINT8_MAX};
    for (int slice = 0; slice < SLICE_COUNT; slice++) {
        size_t length = spelt_length(&slice_alphabets[slice], bytes);
        if (length > 0) return (struct entry){bytes, token, slice, length};
    }
    return (struct entry){bytes, token, TRIE_OTHERS, UINT8_MAX};
}

/* ---- Tries ---- */

static int compare_entries(const void *left, const void *right) {
    const struct entry *a = left, *b = right;
    if (a->slice != b->slice) return a->slice - b->slice;
    int order = memcmp(a->bytes.data, b->bytes.data, MIN(a->bytes.length, b->bytes.length));
    return order ? order : (a->bytes.length > b->bytes.length) - (a->bytes.length < b->bytes.length);
}

/* How many nodes an entry has in common with the one before it. Its last is always its own. */
static size_t shared_nodes(const struct entry *entries, size_t index) {
    if (index == 0) return 0;
    ud_text a = entries[index - 1].bytes, b = entries[index].bytes;
    size_t shared = 0;
    while (shared < a.length && shared + 1 < b.length && a.data[shared] == b.data[shared]) shared++;
    return shared;
}

/* The entries are sorted, and none is empty. `path` has room for the longest. */
static bool build_trie(struct trie *trie, const struct entry *entries, size_t count, uint32_t *path) {
    size_t node_count = 1;
    for (size_t i = 0; i < count; i++) node_count += entries[i].bytes.length - shared_nodes(entries, i);
    if (!(trie->nodes = calloc(node_count, sizeof *trie->nodes))) return false;
    for (size_t i = 0; i < count; i++) {
        ud_text bytes = entries[i].bytes;
        for (size_t depth = shared_nodes(entries, i); depth < bytes.length; depth++) {
            path[depth] = trie->count++;
            trie->nodes[path[depth]] =
                (struct trie_node){.token = depth + 1 == bytes.length ? entries[i].token : -1,
                                   .depth = (uint16_t)depth,
                                   .byte = (uint8_t)bytes.data[depth]};
        }
        for (size_t depth = 0; depth < bytes.length; depth++) {
            struct trie_node *node = &trie->nodes[path[depth]];
            node->end = trie->count;
            node->longest = MAX(node->longest, entries[i].length);
        }
    }
    return true;
}

static bool build_slices(struct grammar_vocabulary *vocabulary, struct entry *entries, uint32_t *path) {
    size_t count = 0, words = vocabulary->mask_words;
    for (int32_t token = 0; token < vocabulary->size; token++) {
        ud_text bytes = vocabulary_bytes(vocabulary, token);
        if (bytes.length == 0) continue;
        struct entry entry = entries[count++] = classify(token, bytes);
        if (entry.slice == TRIE_LONG && !token_list_append(&vocabulary->long_tokens, token)) return false;
        if (may_pass_item(bytes) && !token_list_append(&vocabulary->past_items, token)) return false;
        if (entry.slice >= SLICE_COUNT) continue;
        mask_add(vocabulary->slice_masks + entry.slice * words, token);
        mask_add(vocabulary->length_masks + entry.length * words, token);
    }
    for (size_t i = words; i < (SHORT_LENGTH + 1) * words; i++)
        vocabulary->length_masks[i] |= vocabulary->length_masks[i - words];

    qsort(entries, count, sizeof *entries, compare_entries);
    for (size_t slice = 0, start = 0, end = 0; slice < TRIE_COUNT; slice++, start = end) {
        while (end < count && entries[end].slice == slice) end++;
        if (!build_trie(&vocabulary->tries[slice], entries + start, end - start, path)) return false;
    }
    return true;
}

/* ---- The start of a text ---- */

bool vocabulary_opening(const struct grammar_vocabulary *vocabulary, int32_t token, ud_text *bytes) {
    *bytes = vocabulary_bytes(vocabulary, token);
    if (bytes->length == 0 || (uint8_t)bytes->data[0] == SPECIAL_OPEN) return bytes->length > 0;
    const struct decoder *decoder = tokenizer_decoder(vocabulary->tokenizer);
    if (decoder->first_bytes.count > 0) *bytes = text_list_get(&decoder->first_bytes, (size_t)token);
    size_t left = decoder->strip_count, size = decoder->strip.length;
    for (; left > 0 && bytes->length >= size && memcmp(bytes->data, decoder->strip.data, size) == 0; left--)
        *bytes = (ud_text){bytes->data + size, bytes->length - size};
    /* After an empty one, the decoder might strip the next token too. */
    return bytes->length <= vocabulary->longest && (bytes->length > 0 || left == 0);
}

static bool build_openings(struct grammar_vocabulary *vocabulary, struct entry *entries, uint32_t *path) {
    const struct decoder *decoder = tokenizer_decoder(vocabulary->tokenizer);
    vocabulary->opening_differs = decoder->first_bytes.count > 0 || decoder->strip_count > 0;
    if (!vocabulary->opening_differs) return true;
    size_t count = 0;
    for (int32_t token = 0; token < vocabulary->size; token++) {
        ud_text bytes;
        if (!vocabulary_opening(vocabulary, token, &bytes)) continue;
        if (bytes.length > 0)
            entries[count++] = (struct entry){bytes, token, TRIE_OTHERS, UINT8_MAX};
        else if (!token_list_append(&vocabulary->blank_openings, token))
            return false;
    }
    qsort(entries, count, sizeof *entries, compare_entries);
    return build_trie(&vocabulary->openings, entries, count, path);
}

/* ---- The whole ---- */

static bool is_usable(ud_text text) {
    return text.length > 0 && text.length < UINT16_MAX - 2 && !memchr(text.data, SPECIAL_OPEN, text.length) &&
           !memchr(text.data, SPECIAL_CLOSE, text.length);
}

static bool read_tokens(struct grammar_vocabulary *vocabulary) {
    struct buffer *bytes = &vocabulary->bytes;
    buffer_reserve(bytes, 0);
    for (int32_t token = 0; token < vocabulary->size; token++) {
        ud_text text = tokenizer_token_bytes(vocabulary->tokenizer, token);
        if (is_usable(text)) {
            bool is_special = tokenizer_is_special(vocabulary->tokenizer, token);
            if (is_special && !token_list_append(&vocabulary->specials, token)) return false;
            if (is_special)
                byte_set_add(&vocabulary->special_starts, (uint8_t)text.data[0], (uint8_t)text.data[0]);
            if (is_special) buffer_append_byte(bytes, (char)SPECIAL_OPEN);
            buffer_append(bytes, text.data, text.length);
            if (is_special) buffer_append_byte(bytes, (char)SPECIAL_CLOSE);
        }
        vocabulary->longest = MAX(vocabulary->longest, bytes->length - vocabulary->offsets[token]);
        vocabulary->offsets[token + 1] = (uint32_t)bytes->length;
    }
    for (size_t i = 0; i < bytes->length; i++)
        byte_set_add(&vocabulary->in_use, (uint8_t)bytes->data[i], (uint8_t)bytes->data[i]);
    return !bytes->failed && bytes->length <= UINT32_MAX;
}

static bool build(struct grammar_vocabulary *vocabulary) {
    size_t size = (size_t)vocabulary->size, words = vocabulary->mask_words;
    vocabulary->offsets = calloc(size + 1, sizeof(uint32_t));
    vocabulary->slice_masks = calloc(SLICE_COUNT * words + 1, sizeof(uint32_t));
    vocabulary->length_masks = calloc((SHORT_LENGTH + 1) * words + 1, sizeof(uint32_t));
    if (!vocabulary->offsets || !vocabulary->slice_masks || !vocabulary->length_masks ||
        !read_tokens(vocabulary))
        return false;
    struct entry *entries = calloc(size + 1, sizeof *entries);
    uint32_t *path = calloc(vocabulary->longest + 1, sizeof *path);
    bool ok = entries && path && build_slices(vocabulary, entries, path) &&
              build_openings(vocabulary, entries, path);
    free(entries);
    free(path);
    return ok;
}

struct grammar_vocabulary *grammar_vocabulary_new(const struct tokenizer *tokenizer, int32_t vocab_size,
                                                  ud_error *error) {
    struct grammar_vocabulary *vocabulary = calloc(1, sizeof *vocabulary);
    if (vocabulary) {
        vocabulary->tokenizer = tokenizer;
        vocabulary->size = vocab_size;
        vocabulary->mask_words = grammar_mask_words(vocab_size);
        if (build(vocabulary)) return vocabulary;
    }
    grammar_vocabulary_free(vocabulary);
    error_set_memory(error, "the vocabulary of grammars");
    return NULL;
}

void grammar_vocabulary_free(struct grammar_vocabulary *vocabulary) {
    if (!vocabulary) return;
    for (int i = 0; i < TRIE_COUNT; i++) free(vocabulary->tries[i].nodes);
    free(vocabulary->long_tokens.ids);
    free(vocabulary->past_items.ids);
    free(vocabulary->openings.nodes);
    free(vocabulary->blank_openings.ids);
    free(vocabulary->slice_masks);
    free(vocabulary->length_masks);
    free(vocabulary->specials.ids);
    free(vocabulary->offsets);
    buffer_free(&vocabulary->bytes);
    free(vocabulary);
}
