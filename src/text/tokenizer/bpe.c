#include "text/tokenizer/bpe.h"

#include <stdio.h>
#include <string.h>

#include "base/utf8.h"
#include "text/tokenizer/component.h"

/* The slot that holds a pair's rank, or the empty one where it belongs. */
static uint32_t *find_rank(const struct bpe *bpe, int32_t left, int32_t right) {
    uint64_t hash = ((uint64_t)left * MAX_TOKEN_IDS + (uint64_t)right) * 0x9E3779B97F4A7C15u;
    for (size_t at = hash >> 36;; at++) {
        uint32_t *rank = &bpe->ranks[at & bpe->mask];
        if (*rank == 0 || (bpe->merges[*rank].left == left && bpe->merges[*rank].right == right)) return rank;
    }
}

/* ---- Building ---- */

static bool check_model(const json_t *model, ud_error *error) {
    if (!json_is_object(model)) return FAIL(error, UD_ERR_CORRUPT, "it must be an object");
    ud_text text = LITERAL_TEXT("BPE"); /* the oldest files name no type */
    if (field_is_set(model, "type") && !field_text(model, "type", &text, error)) return false;
    if (strcmp(text.data, "BPE") != 0)
        return FAIL(error, UD_ERR_UNSUPPORTED, "type \"%.*s\" is not supported (only BPE)", QUOTED(text));
    if (!json_is_object(json_object_get(model, "vocab")) || !json_is_array(json_object_get(model, "merges")))
        return FAIL(error, UD_ERR_CORRUPT, "BPE needs a \"vocab\" object and a \"merges\" list");

    static const char *const unused[] = {"dropout", "continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(unused); i++) {
        const json_t *value = json_object_get(model, unused[i]);
        if (json_number_value(value) != 0 || json_string_length(value) > 0)
            return FAIL(error, UD_ERR_UNSUPPORTED, "\"%s\" is not supported", unused[i]);
    }
    return true;
}

static bool require_token(const struct bpe *bpe, ud_text text, int32_t *id, ud_error *error) {
    *id = vocabulary_find(&bpe->vocabulary, text);
    return *id >= 0 || FAIL(error, UD_ERR_CORRUPT, "\"%.*s\" is not in the vocabulary", QUOTED(text));
}

static bool add_merge(struct bpe *bpe, const struct source_merge *source, uint32_t rank,
                      struct buffer *joined, ud_error *error) {
    buffer_truncate(joined, 0);
    buffer_append(joined, source->left.data, source->left.length);
    buffer_append(joined, source->right.data, source->right.length);
    if (joined->failed) return FAIL_MEMORY(error, "the merges");
    struct bpe_merge *merge = &bpe->merges[rank];
    if (!require_token(bpe, source->left, &merge->left, error) ||
        !require_token(bpe, source->right, &merge->right, error) ||
        !require_token(bpe, (ud_text){joined->data, joined->length}, &merge->result, error))
        return FAIL_IN(error, "merge %u", rank);
    *find_rank(bpe, merge->left, merge->right) = rank;
    return true;
}

static bool build_tables(struct bpe *bpe, const struct tokenizer_source *source, ud_error *error) {
    if (source->token_count == 0) return FAIL(error, UD_ERR_CORRUPT, "the vocabulary is empty");
    bpe->mask = table_mask(source->merge_count);
    bpe->ranks = calloc(bpe->mask + 1, sizeof *bpe->ranks);
    bpe->merges = calloc(source->merge_count + 1, sizeof *bpe->merges);
    bool ok = bpe->ranks && bpe->merges && vocabulary_init(&bpe->vocabulary, source->token_count);
    for (size_t i = 0; ok && i < source->token_count; i++)
        ok = vocabulary_set(&bpe->vocabulary, source->tokens[i].text, source->tokens[i].id);
    if (!ok) return FAIL_MEMORY(error, "the vocabulary");

    struct buffer joined = {0};
    for (uint32_t i = 0; ok && i < source->merge_count; i++)
        ok = add_merge(bpe, &source->merges[i], i + 1, &joined, error);
    buffer_free(&joined);
    return ok;
}

static bool read_options(struct bpe *bpe, const json_t *model, ud_error *error) {
    bool byte_fallback = false;
    if (!field_flag(model, "byte_fallback", &byte_fallback, error) ||
        !field_flag(model, "fuse_unk", &bpe->fuse_unknown, error) ||
        !field_flag(model, "ignore_merges", &bpe->ignore_merges, error))
        return false;

    char text[8];
    for (int32_t code = 0; code < BYTE_ALPHABET_END; code++)
        bpe->character_ids[code] =
            vocabulary_find(&bpe->vocabulary, (ud_text){text, utf8_encode(code, text)});
    for (unsigned byte = 0; byte < COUNT_OF(bpe->fallback_ids); byte++) {
        size_t length = (size_t)snprintf(text, sizeof text, "<0x%02X>", byte);
        bpe->fallback_ids[byte] =
            byte_fallback ? vocabulary_find(&bpe->vocabulary, (ud_text){text, length}) : -1;
    }

    ud_text unknown;
    bpe->unknown_id = -1;
    if (!field_is_set(model, "unk_token")) return true;
    if (!field_text(model, "unk_token", &unknown, error)) return false;
    bpe->unknown_id = vocabulary_find(&bpe->vocabulary, unknown);
    bpe->lacks_unknown = bpe->unknown_id < 0;
    return true;
}

bool bpe_build(struct bpe *bpe, const struct tokenizer_source *source, ud_error *error) {
    const json_t *model = json_object_get(source->description, "model");
    return (check_model(model, error) && build_tables(bpe, source, error) &&
            read_options(bpe, model, error)) ||
           FAIL_IN(error, "model");
}

void bpe_free(struct bpe *bpe) {
    vocabulary_free(&bpe->vocabulary);
    free(bpe->merges);
    free(bpe->ranks);
}

/* ---- Encoding ---- */

/* A longer word is merged a window at a time, and the last part of each window again in the next. */
enum { FIRST_WINDOW_BYTES = 4096, WINDOW_GROWTH = 4, OVERLAP_DIVISOR = 16 };

/* A window is a linked list of these. The heap holds rank << 32 | index for each pair that could merge; an
 * entry is stale once that symbol's rank has changed. */
struct bpe_symbol {
    int32_t id, unmerged_id;
    uint32_t rank; /* of the merge with the next symbol, or 0 */
    int32_t previous, next;
};

static void heap_push(struct bpe_scratch *scratch, uint64_t entry) {
    size_t at = scratch->heap_count++;
    for (; at > 0 && entry < scratch->heap[(at - 1) / 2]; at = (at - 1) / 2)
        scratch->heap[at] = scratch->heap[(at - 1) / 2];
    scratch->heap[at] = entry;
}

static uint64_t heap_pop(struct bpe_scratch *scratch) {
    uint64_t *heap = scratch->heap, least = heap[0], last = heap[--scratch->heap_count];
    size_t at = 0;
    for (size_t child = 1; child < scratch->heap_count; at = child, child = 2 * at + 1) {
        child += heap[child + 1] < heap[child]; /* one past the end is `last`, which ends the walk */
        if (last <= heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return least;
}

static void add_symbol(struct bpe_scratch *scratch, int32_t id) {
    int32_t index = (int32_t)scratch->symbol_count++;
    scratch->symbols[index] =
        (struct bpe_symbol){.id = id, .unmerged_id = id, .previous = index - 1, .next = index + 1};
}

static bool add_fallback(const struct bpe *bpe, ud_text character, struct bpe_scratch *scratch) {
    for (size_t i = 0; i < character.length; i++)
        if (bpe->fallback_ids[(uint8_t)character.data[i]] < 0) return false;
    for (size_t i = 0; i < character.length; i++)
        add_symbol(scratch, bpe->fallback_ids[(uint8_t)character.data[i]]);
    return true;
}

/* Each merge takes one entry off the heap and adds two. */
static bool make_room(struct bpe_scratch *scratch, size_t symbols) {
    if (symbols >= INT32_MAX) return false;
    if (symbols <= scratch->symbol_capacity && 2 * symbols <= scratch->heap_capacity) return true;
    return ARRAY_RESERVE(scratch->symbols, scratch->symbol_capacity, symbols) &&
           ARRAY_RESERVE(scratch->heap, scratch->heap_capacity, 2 * symbols);
}

struct unread {
    ud_text word;
    size_t at;
    bool owes_unknown; /* as in the reference, fallback bytes overtake it */
};

/* Adds the characters that begin in the next `window` bytes. */
static bool add_characters(const struct bpe *bpe, struct unread *unread, size_t window,
                           struct bpe_scratch *scratch, ud_error *error) {
    enum { SPARE = 4 }; /* the rest of the last character, and an unknown one that is owed */
    const ud_text word = unread->word;
    size_t at = unread->at, end = MIN(at + window, word.length);
    bool owes_unknown = unread->owes_unknown;

    if (!make_room(scratch, scratch->symbol_count + end - at + SPARE)) /* at most a symbol a byte */
        return FAIL_MEMORY(error, "tokenizing");
    while (at < end) {
        int32_t code;
        ud_text character = {word.data + at, utf8_decode(word.data + at, word.length - at, &code)};
        at += character.length;
        int32_t id = code < BYTE_ALPHABET_END ? bpe->character_ids[code]
                                              : vocabulary_find(&bpe->vocabulary, character);
        if (id < 0 && add_fallback(bpe, character, scratch)) continue;
        if (id < 0 && bpe->lacks_unknown)
            return FAIL(error, UD_ERR_INVALID,
                        "the tokenizer has no token for \"%.*s\", and its unk_token is not in its vocabulary",
                        QUOTED(character));
        if (owes_unknown && (id >= 0 || !bpe->fuse_unknown)) add_symbol(scratch, bpe->unknown_id);
        owes_unknown = id < 0 && bpe->unknown_id >= 0;
        if (id >= 0) add_symbol(scratch, id);
    }
    if (owes_unknown && at == word.length) add_symbol(scratch, bpe->unknown_id);
    *unread = (struct unread){word, at, owes_unknown};
    return true;
}

static void rank_pair(const struct bpe *bpe, struct bpe_scratch *scratch, int32_t index) {
    struct bpe_symbol *symbol = &scratch->symbols[index];
    bool is_last = (size_t)symbol->next == scratch->symbol_count;
    symbol->rank = is_last ? 0 : *find_rank(bpe, symbol->id, scratch->symbols[symbol->next].id);
    if (symbol->rank) heap_push(scratch, (uint64_t)symbol->rank << 32 | (uint32_t)index);
}

static void merge_symbols(const struct bpe *bpe, struct bpe_scratch *scratch) {
    for (size_t i = 0; i < scratch->symbol_count; i++) rank_pair(bpe, scratch, (int32_t)i);
    while (scratch->heap_count > 0) {
        uint64_t entry = heap_pop(scratch);
        int32_t index = (int32_t)(entry & UINT32_MAX);
        struct bpe_symbol *symbol = &scratch->symbols[index];
        if (symbol->rank != entry >> 32) continue;

        struct bpe_symbol *absorbed = &scratch->symbols[symbol->next];
        absorbed->rank = 0;
        symbol->id = bpe->merges[symbol->rank].result;
        symbol->next = absorbed->next;
        if ((size_t)symbol->next < scratch->symbol_count) scratch->symbols[symbol->next].previous = index;
        if (symbol->previous >= 0) rank_pair(bpe, scratch, symbol->previous);
        rank_pair(bpe, scratch, index);
    }
}

enum merge_outcome { MERGE_DONE, MERGE_FAILED, MERGE_NEEDS_WIDER_WINDOW };

/* A run of tokens is what merging gives if each two neighbours are what merging their own text gives: the
 * first merge across any border would happen there too. So windows may be joined wherever one starts with a
 * token that the one before also has in that place. */
static enum merge_outcome merge_word(const struct bpe *bpe, ud_text word, size_t window,
                                     struct bpe_scratch *scratch, struct token_list *tokens,
                                     ud_error *error) {
    struct unread unread = {.word = word};
    scratch->symbol_count = 0;
    for (size_t shared_length = 0;;) {
        if (!add_characters(bpe, &unread, window, scratch, error)) return MERGE_FAILED;
        merge_symbols(bpe, scratch);
        const struct bpe_symbol *symbols = scratch->symbols;
        if (shared_length && (size_t)symbols[0].next != shared_length) return MERGE_NEEDS_WIDER_WINDOW;

        /* The next window starts with the last token that ends before the overlap, if there is one. */
        const size_t count = scratch->symbol_count, overlap = window / OVERLAP_DIVISOR;
        const bool is_last = unread.at == word.length;
        size_t end = is_last ? count : 0;
        for (size_t i = end; i < count && (size_t)symbols[i].next + overlap <= count;
             i = (size_t)symbols[i].next) {
            end = i;
            shared_length = (size_t)symbols[i].next - i;
        }
        if (count - end > window) return MERGE_NEEDS_WIDER_WINDOW;
        for (size_t i = 0; i < end; i = (size_t)symbols[i].next)
            if (!token_list_append(tokens, symbols[i].id)) {
                error_set_memory(error, "tokenizing");
                return MERGE_FAILED;
            }
        if (is_last) return MERGE_DONE;
        scratch->symbol_count = 0;
        for (size_t i = end; i < count; i++) add_symbol(scratch, symbols[i].unmerged_id);
    }
}

bool bpe_encode(const struct bpe *bpe, ud_text word, struct bpe_scratch *scratch, struct token_list *tokens,
                ud_error *error) {
    int32_t whole = bpe->ignore_merges ? vocabulary_find(&bpe->vocabulary, word) : -1;
    if (whole >= 0) return token_list_append(tokens, whole) || FAIL_MEMORY(error, "tokenizing");

    const size_t count = tokens->count;
    enum merge_outcome outcome = MERGE_NEEDS_WIDER_WINDOW;
    for (size_t window = FIRST_WINDOW_BYTES; outcome == MERGE_NEEDS_WIDER_WINDOW; window *= WINDOW_GROWTH) {
        tokens->count = count;
        outcome = merge_word(bpe, word, window, scratch, tokens, error);
    }
    return outcome == MERGE_DONE;
}

void bpe_scratch_free(struct bpe_scratch *scratch) {
    free(scratch->symbols);
    free(scratch->heap);
}
