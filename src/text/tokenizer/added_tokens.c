#include "text/tokenizer/added_tokens.h"

#include <string.h>

#include "text/tokenizer/component.h"
#include "text/tokenizer/source.h"
#include "text/tokenizer/unicode.h"

/* Searching costs up to this much for each byte of the text. */
enum { MAX_ADDED_TOKEN_BYTES = 4096 };

/* ---- Reading ---- */

struct reader {
    struct added_tokens *added;
    const struct vocabulary *model;
    struct vocabulary indexes; /* of each content among the tokens */
    int32_t next_id;
};

/* The reference ignores "id": it takes the model's id for the same text, or else the next free one. */
static bool read_token(struct reader *reader, const json_t *json, ud_error *error) {
    struct added_token token = {0};
    bool special = false;
    if (!field_text(json, "content", &token.text, error) || !field_flag(json, "special", &special, error) ||
        !field_flag(json, "lstrip", &token.lstrip, error) ||
        !field_flag(json, "rstrip", &token.rstrip, error) ||
        !field_flag(json, "single_word", &token.single_word, error) ||
        !field_flag(json, "normalized", &token.normalized, error))
        return false;
    if (token.text.length > MAX_ADDED_TOKEN_BYTES)
        return FAIL(error, UD_ERR_UNSUPPORTED, "its %zu bytes are over the limit of %d", token.text.length,
                    MAX_ADDED_TOKEN_BYTES);
    if (token.text.length == 0) return true;

    struct added_tokens *added = reader->added;
    int32_t index = vocabulary_find(&reader->indexes, token.text);
    token.id = index >= 0 ? added->tokens[index].id : vocabulary_find(reader->model, token.text);
    if (token.id < 0) token.id = reader->next_id++;
    if (token.id >= MAX_TOKEN_IDS)
        return FAIL(error, UD_ERR_UNSUPPORTED, "there are more tokens than the limit of %d", MAX_TOKEN_IDS);
    if (index < 0) index = (int32_t)added->count++;
    added->tokens[index] = token;
    return (vocabulary_set(&reader->indexes, token.text, index) &&
            vocabulary_set(&added->contents, token.text, token.id) &&
            (!special || vocabulary_set(&added->specials, token.text, token.id))) ||
           FAIL_MEMORY(error, "the added tokens");
}

/* Moves the tokens' texts out of the JSON. */
static bool store_texts(struct added_tokens *added, const struct pipeline *normalizer, ud_error *error) {
    struct buffer *bytes = &added->texts.bytes;
    struct flow flow = {
        .pipeline = normalizer, .sink = flow_append_to_buffer, .context = bytes, .error = error};
    bool ok = true;
    for (size_t i = 0; ok && i < added->count; i++) {
        struct piece piece = {.text = added->tokens[i].text};
        ok = (added->tokens[i].normalized ? flow_run(&flow, piece) : flow_append_to_buffer(bytes, piece)) &&
             (text_list_close(&added->texts) || FAIL_MEMORY(error, "the added tokens"));
    }
    flow_free(&flow);
    for (size_t i = 0; ok && i < added->count; i++) added->tokens[i].text = text_list_get(&added->texts, i);
    return ok;
}

static int compare_tokens(const void *left, const void *right) {
    const struct added_token *a = left, *b = right;
    if (a->normalized != b->normalized) return a->normalized - b->normalized;
    int order = memcmp(a->text.data, b->text.data, MIN(a->text.length, b->text.length));
    if (order) return order;
    return a->text.length != b->text.length ? (a->text.length < b->text.length ? -1 : 1) : a->id - b->id;
}

/* The byte at `index`, or -1 past the end: the order in which texts are sorted. */
static int byte_at(ud_text text, size_t index) {
    return index < text.length ? (uint8_t)text.data[index] : -1;
}

/* Of tokens `low` to `high`, which agree before `index`, the first that has `byte` or more there. */
static size_t first_from(const struct added_token *tokens, size_t low, size_t high, size_t index, int byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (byte_at(tokens[middle].text, index) < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void index_set(struct added_set *set, const struct added_token *tokens, size_t count) {
    set->tokens = tokens;
    for (int byte = 0; byte <= 256; byte++)
        set->starts[byte] = (uint32_t)first_from(tokens, 0, count, 0, byte);
}

bool added_tokens_read(struct added_tokens *added, const json_t *description, const struct vocabulary *model,
                       const struct pipeline *normalizer, ud_error *error) {
    const json_t *list = json_object_get(description, "added_tokens");
    if (field_is_set(description, "added_tokens") && !json_is_array(list))
        return FAIL(error, UD_ERR_CORRUPT, "\"added_tokens\" must be a list");
    size_t count = json_array_size(list);
    struct reader reader = {.added = added, .model = model, .next_id = (int32_t)model->texts.count};
    added->tokens = calloc(count + 1, sizeof *added->tokens);
    bool ok = (added->tokens && vocabulary_init(&reader.indexes, count) &&
               vocabulary_init(&added->contents, count) && vocabulary_init(&added->specials, count) &&
               text_list_init(&added->texts, count)) ||
              FAIL_MEMORY(error, "the added tokens");
    for (size_t i = 0; ok && i < count; i++)
        ok = read_token(&reader, json_array_get(list, i), error) || FAIL_IN(error, "added_tokens[%zu]", i);
    vocabulary_free(&reader.indexes);
    if (!ok || !store_texts(added, normalizer, error)) return false;

    qsort(added->tokens, added->count, sizeof *added->tokens, compare_tokens);
    size_t raw_count = 0;
    while (raw_count < added->count && !added->tokens[raw_count].normalized) raw_count++;
    index_set(&added->raw, added->tokens, raw_count);
    index_set(&added->normalized, added->tokens + raw_count, added->count - raw_count);
    return true;
}

void added_tokens_free(struct added_tokens *added) {
    vocabulary_free(&added->contents);
    vocabulary_free(&added->specials);
    text_list_free(&added->texts);
    free(added->tokens);
}

/* ---- Searching ---- */

/* The longest token that the text starts with, or NULL. */
static const struct added_token *longest_prefix(const struct added_set *set, ud_text text) {
    const struct added_token *found = NULL;
    size_t low = set->starts[(uint8_t)text.data[0]], high = set->starts[(uint8_t)text.data[0] + 1];
    for (size_t length = 1; low < high; length++) {
        if (set->tokens[low].text.length == length) found = &set->tokens[low];
        if (length == text.length) break;
        low = first_from(set->tokens, low, high, length, byte_at(text, length));
        high = first_from(set->tokens, low, high, length, byte_at(text, length) + 1);
    }
    return found;
}

bool added_set_split(const struct added_set *set, struct piece piece,
                     bool (*on_token)(void *context, int32_t id), struct flow *flow) {
    size_t length = piece.text.length, done = 0;
    size_t space_end = 0; /* of the last run of space that was stripped, so that none is measured twice */
    for (size_t at = 0; at < length;) {
        const struct added_token *token = longest_prefix(set, piece_slice(piece, at, length).text);
        size_t start = at, end = at + (token ? token->text.length : 1);
        at = end;
        if (!token) continue;
        ud_text after = piece_slice(piece, end, length).text;
        if (token->single_word &&
            (unicode_ends_with_word(piece_slice(piece, 0, start).text) || unicode_starts_with_word(after)))
            continue;

        /* As in the reference, the search goes on inside stripped space. */
        if (token->lstrip)
            start =
                start > done ? start - unicode_trailing_space(piece_slice(piece, done, start).text) : done;
        if (token->rstrip && end >= space_end) space_end = end + unicode_leading_space(after);
        if (token->rstrip) end = space_end;
        if (start > done && !flow_run(flow, piece_slice(piece, done, start))) return false;
        if (start < end && !on_token(flow->context, token->id)) return false;
        done = end;
    }
    return flow_run(flow, piece_slice(piece, done, length));
}
