/* Which tokens keep an output inside a grammar.
 *
 *     vocabulary   the tokens' bytes, arranged for masks     one for a model       never changes
 *     grammar      compiled against a vocabulary             shared and counted    never changes
 *     matcher      the automaton, built as it is explored    one for a sequence    one thread at a time
 *     state        a place in that automaton                 a plain number
 *
 * A state stands for the text so far. Advancing gives a new state and leaves the old one good, so a draft
 * tree keeps one for each node, and there is nothing to roll back. */
#pragma once

#include "sample/grammar/builder.h"
#include "text/tokenizer.h"

struct grammar_vocabulary;
struct grammar;
struct grammar_matcher;

/* Masks cover `vocab_size` tokens, which is the model's count. The tokenizer must outlive the result, and the
 * result its grammars. It takes a fraction of a second. */
struct grammar_vocabulary *grammar_vocabulary_new(const struct tokenizer *tokenizer, int32_t vocab_size,
                                                  ud_error *error);
void grammar_vocabulary_free(struct grammar_vocabulary *vocabulary);

/* ---- Compiling ---- */

enum { MAX_GRAMMAR_SOURCE_BYTES = 8 << 20 };

/* A grammar that is malformed, matches nothing or is past a limit is a UD_ERR_INVALID, and one that uses
 * what cannot be enforced a UD_ERR_UNSUPPORTED. The message does not name the request's field. The context is
 * the front end's, and may be NULL. */
struct grammar *grammar_compile(const struct grammar_vocabulary *vocabulary, grammar_front_end *front_end,
                                ud_text source, const void *context, ud_error *error);

/* Any thread may call these. Releasing NULL does nothing. */
struct grammar *grammar_retain(struct grammar *grammar);
void grammar_release(struct grammar *grammar);

size_t grammar_bytes(const struct grammar *grammar);

/* ---- Matching ---- */

typedef uint32_t grammar_state;

enum {
    GRAMMAR_REJECTED, /* after a token that was not allowed; it allows nothing */
    GRAMMAR_ENDED,    /* after an end token; it allows only end tokens */
};

struct grammar_matcher_options {
    /* Allowed where the grammar may end, and nowhere else, but for a special one that is the grammar's own
     * last marker. They are copied. */
    const int32_t *end_tokens;
    size_t end_token_count;

    /* The output is decoded with no tokens before it, so that some tokenizers drop its leading space. */
    bool starts_text;
};

/* Retains the grammar, and takes microseconds. `*start` is the state before any token. */
struct grammar_matcher *grammar_matcher_new(struct grammar *grammar, struct grammar_matcher_options options,
                                            grammar_state *start, ud_error *error);
void grammar_matcher_free(struct grammar_matcher *matcher);

/* The calls that take an error fail when memory runs out or they are past the limit on work. The matcher is
 * then of no further use, and other matchers are unharmed. */

/* `*next` is GRAMMAR_REJECTED if the token is not allowed. This is far cheaper than a mask. */
bool grammar_advance(struct grammar_matcher *matcher, grammar_state state, int32_t token, grammar_state *next,
                     ud_error *error);

static inline size_t grammar_mask_words(int32_t vocab_size) {
    return DIV_UP((size_t)vocab_size, 32);
}

/* Writes grammar_mask_words words. Bit `token % 32` of word `token / 32` is set if the token is allowed. */
bool grammar_mask(struct grammar_matcher *matcher, grammar_state state, uint32_t *mask, ud_error *error);

/* Whether the text so far is a whole match, and whether besides nothing can be added to it. */
bool grammar_may_end(const struct grammar_matcher *matcher, grammar_state state);
bool grammar_must_end(struct grammar_matcher *matcher, grammar_state state);

/* Appends the bytes that every continuation starts with, up to `max_bytes`. They may start and end inside a
 * character. A special token appears as its text. */
bool grammar_forced_text(struct grammar_matcher *matcher, grammar_state state, size_t max_bytes,
                         struct buffer *text, ud_error *error);

/* Appends up to `max_count` tokens that spell that text as the tokenizer would. Each is allowed after those
 * before it, but the model may spell the text in another way, so they are only a draft. */
bool grammar_forced_tokens(struct grammar_matcher *matcher, grammar_state state, size_t max_count,
                           struct token_list *tokens, ud_error *error);

/* Gives up every state but this one, whose number may change. Call it for each token of the output: that
 * bounds the matcher's memory, and earns it more work. */
bool grammar_keep_only(struct grammar_matcher *matcher, grammar_state *state, ud_error *error);
