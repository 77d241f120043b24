/* The tokens' bytes, arranged so that a mask looks at few of them.
 *
 * Most tokens are plain: a few whole characters that need no escape in a JSON string. Those are divided into
 * slices by the characters that they use. Where a state admits any text of a slice's characters, the slice is
 * taken whole, as a mask made beforehand. Otherwise its trie is walked. The other tokens' tries always are.
 *
 * To a grammar a special token is its text between two bytes that UTF-8 never uses, so no class of
 * characters admits one. */
#pragma once

#include "sample/grammar/byte_set.h"
#include "sample/grammar/grammar.h"

enum { SPECIAL_OPEN = 0xFF, SPECIAL_CLOSE = 0xFE };

/* A token with more characters is long, and not plain. */
enum { SHORT_LENGTH = 32 };

/* The tries of the slices come first. */
enum { SLICE_COUNT = 6, TRIE_OTHERS = SLICE_COUNT, TRIE_LONG, TRIE_COUNT };

/* Characters whose UTF-8 has its bytes in these ranges. */
struct character_form {
    uint8_t length, ranges[4][2];
};

struct alphabet {
    bool after_space; /* a space comes before the characters */
    size_t count;
    const struct character_form *forms;
};

/* A plain token is in the first slice that can spell it. The last one can spell them all. */
extern const struct alphabet slice_alphabets[SLICE_COUNT];

/* Nodes lie in the order of a depth-first walk. Tokens with the same bytes have a node each. */
struct trie_node {
    uint32_t end;   /* of its subtree */
    int32_t token;  /* or -1 */
    uint16_t depth; /* the bytes before this one */
    uint8_t byte;
    uint8_t longest; /* characters in the subtree's longest token; UINT8_MAX if they are not plain */
};

struct trie {
    struct trie_node *nodes;
    uint32_t count;
};

struct grammar_vocabulary {
    const struct tokenizer *tokenizer;
    int32_t size;
    size_t mask_words;

    struct buffer bytes;
    uint32_t *offsets;      /* [size + 1] */
    size_t longest;         /* token, in bytes */
    struct byte_set in_use; /* the bytes that some token has */
    struct token_list specials;
    struct byte_set special_starts; /* the first bytes of their texts */

    struct trie tries[TRIE_COUNT];
    struct token_list long_tokens;
    struct token_list past_items; /* those with a comma after what could end a scalar of JSON */
    uint32_t *slice_masks;        /* [SLICE_COUNT][mask_words] */
    uint32_t *length_masks;       /* [SHORT_LENGTH + 1][mask_words]: the plain tokens up to each length */

    bool opening_differs;             /* some token loses a space at the start of a text */
    struct trie openings;             /* all tokens, as they are there */
    struct token_list blank_openings; /* but for those that have no text there */
};

/* As grammars see it. It is empty for a token that is never allowed. */
static inline ud_text vocabulary_bytes(const struct grammar_vocabulary *vocabulary, int32_t token) {
    const uint32_t *offset = vocabulary->offsets + token;
    return (ud_text){vocabulary->bytes.data + offset[0], offset[1] - offset[0]};
}

/* The same at the start of a text, where an empty one may be allowed. False if the token is not. */
bool vocabulary_opening(const struct grammar_vocabulary *vocabulary, int32_t token, ud_text *bytes);

static inline void mask_remove(uint32_t *mask, int32_t token) {
    mask[token / 32] &= ~(1u << token % 32);
}

static inline void mask_add(uint32_t *mask, int32_t token) {
    mask[token / 32] |= 1u << token % 32;
}
