/* Compiles requests' constraints, and keeps the latest. Any number of threads may call at once. A grammar is
 * compiled by the first thread that asks for it, with no lock held, and others that ask meanwhile wait for
 * that one. Refusals are kept too. */
#pragma once

#include "engine/statistics.h"
#include "sample/grammar/grammar.h"
#include "settings/settings.h"

enum {
    MAX_CACHED_GRAMMARS = 1024,
    MAX_CACHED_GRAMMAR_BYTES = 128 << 20,

    /* Large sources take turns among themselves, so that a flood of them holds up no ordinary one. */
    LARGE_GRAMMAR_BYTES = 32 << 10,
    MAX_SMALL_COMPILES = 4,
    MAX_LARGE_COMPILES = 2,
};

struct grammars;

/* The settings and the tokenizer, which may be NULL, must outlive the result. */
struct grammars *grammars_new(const struct grammar_settings *settings, const struct tokenizer *tokenizer,
                              int vocab_size, ud_error *error);
void grammars_free(struct grammars *grammars);

/* A reference to the grammar of a request that has a constraint. Errors begin with its field. */
struct grammar *grammars_get(struct grammars *grammars, const ud_request *request, ud_error *error);

/* Whether that would compile, or wait for another thread to. */
bool grammars_would_compile(struct grammars *grammars, const ud_request *request);

/* Forgets all but those that are being compiled. */
void grammars_flush(struct grammars *grammars);

struct grammar_totals grammars_totals(struct grammars *grammars);
