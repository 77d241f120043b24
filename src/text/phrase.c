#include "text/phrase.h"

#include <string.h>

static size_t matched_after(ud_text text, size_t matched, char byte) {
    for (size_t kept = matched + 1; kept-- > 0;)
        if (text.data[kept] == byte && memcmp(text.data, text.data + matched - kept, kept) == 0)
            return kept + 1;
    return 0;
}

size_t phrase_read(struct phrase *phrase, int32_t token) {
    if (token >= tokenizer_vocab_size(phrase->tokenizer)) return 0;
    const ud_text bytes = tokenizer_token_bytes(phrase->tokenizer, token);
    size_t used = 0;
    while (used < bytes.length && !phrase_is_found(phrase))
        phrase->matched = matched_after(phrase->text, phrase->matched, bytes.data[used++]);
    return bytes.length - used;
}
