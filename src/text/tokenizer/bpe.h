/* Byte-pair encoding: a word starts as one token a character, and the neighbours with the earliest merge are
 * joined, leftmost first, until none has one. */
#pragma once

#include "text/tokenizer/byte_alphabet.h"
#include "text/tokenizer/source.h"
#include "text/tokenizer/vocabulary.h"

struct bpe_merge {
    int32_t left, right, result;
};

struct bpe {
    struct vocabulary vocabulary;
    struct bpe_merge *merges; /* by rank, from 1 */
    uint32_t *ranks;          /* open addressing by pair; 0 is empty */
    size_t mask;

    /* Each is -1 where there is no such token. */
    int32_t character_ids[BYTE_ALPHABET_END]; /* spares most characters a look-up */
    int32_t fallback_ids[256];
    int32_t unknown_id;
    bool lacks_unknown; /* it is named but missing, as in byte-level files that never need it */
    bool fuse_unknown, ignore_merges;
};

/* Starts from {0}. Free it whether or not this succeeds. */
bool bpe_build(struct bpe *bpe, const struct tokenizer_source *source, ud_error *error);
void bpe_free(struct bpe *bpe);

/* One thread's working memory; {0} is a new one. */
struct bpe_scratch {
    struct bpe_symbol *symbols;
    size_t symbol_count, symbol_capacity;
    uint64_t *heap;
    size_t heap_count, heap_capacity;
};

void bpe_scratch_free(struct bpe_scratch *scratch);

/* Appends the tokens of a word, in n log n time at most. The scratch does not grow with a long word. */
bool bpe_encode(const struct bpe *bpe, ud_text word, struct bpe_scratch *scratch, struct token_list *tokens,
                ud_error *error);
