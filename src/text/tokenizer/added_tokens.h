/* Tokens that are found in the text as they stand, before the model sees it. */
#pragma once

#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/vocabulary.h"

struct added_token {
    ud_text text; /* normalized, if the token is */
    int32_t id;
    bool lstrip, rstrip, single_word, normalized;
};

/* Tokens in the order of their texts. Those that start with byte b are starts[b] to starts[b + 1]. */
struct added_set {
    const struct added_token *tokens;
    uint32_t starts[257];
};

struct added_tokens {
    struct vocabulary contents; /* as the description spells them */
    struct vocabulary specials; /* those of them that are special */
    struct text_list texts;
    struct added_token *tokens;
    size_t count;
    struct added_set raw, normalized; /* sought before the normalizer runs, and after */
};

/* Starts from {0}. Free it whether or not this succeeds. */
bool added_tokens_read(struct added_tokens *added, const json_t *description, const struct vocabulary *model,
                       const struct pipeline *normalizer, ud_error *error);
void added_tokens_free(struct added_tokens *added);

/* Cuts a piece at the set's tokens, longest first from the left. In the text's order, each token goes to
 * `on_token` and what lies between them into `flow`, whose context both share. */
bool added_set_split(const struct added_set *set, struct piece piece,
                     bool (*on_token)(void *context, int32_t id), struct flow *flow);
