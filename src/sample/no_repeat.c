#include "sample/no_repeat.h"

#include <math.h>

#include "settings/bounds.h"

static int32_t token_at(const struct sample_position *position, int index) {
    const int prompt_length = (int)position->request->prompt_length;
    return index < prompt_length ? position->request->prompt[index]
                                 : position->generated[index - prompt_length];
}

/* A Knuth-Morris-Pratt search for the latest tokens. */
struct search {
    int length;
    int32_t tokens[MAX_NO_REPEAT_NGRAM];
    int fallbacks[MAX_NO_REPEAT_NGRAM]; /* by tokens matched: how many still match from a later start */
};

static int advance(const struct search *search, int matched, int32_t token) {
    while (matched > 0 && (matched == search->length || search->tokens[matched] != token))
        matched = search->fallbacks[matched];
    return matched + (matched < search->length && search->tokens[matched] == token);
}

static void ban_repeats(const struct sample_position *position, float *logits) {
    const ud_request *request = position->request;
    const int end = (int)request->prompt_length + position->generated_count;
    if (end < request->no_repeat_ngram_size) return;

    struct search search;
    search.length = request->no_repeat_ngram_size - 1;
    for (int i = 0; i < search.length; i++) {
        search.tokens[i] = token_at(position, end - search.length + i);
        search.fallbacks[i + 1] = i ? advance(&search, search.fallbacks[i], search.tokens[i]) : 0;
    }
    for (int i = MAX(end - request->no_repeat_window_size, 0), matched = 0; i < end; i++) {
        const int32_t token = token_at(position, i);
        if (matched == search.length) logits[token] = -INFINITY;
        matched = advance(&search, matched, token);
    }
}

void no_repeat_apply(const struct sample_position *position, float *logits, float *scratch) {
    const int32_t *whitelist = position->request->no_repeat_whitelist;
    const size_t count = position->request->no_repeat_whitelist_count;
    for (size_t i = 0; i < count; i++) scratch[whitelist[i]] = logits[whitelist[i]];
    ban_repeats(position, logits);
    for (size_t i = 0; i < count; i++) logits[whitelist[i]] = scratch[whitelist[i]];
}
