#include "engine/grammars.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "engine/engine.h"
#include "sample/grammar/schema/schema.h"

static const struct language {
    const char *field;
    size_t offset;
    grammar_front_end *front_end;
} languages[] = {
    {"json_schema", offsetof(ud_request, json_schema), grammar_from_json_schema},
    {"regex", offsetof(ud_request, regex), grammar_from_regex},
    {"ebnf", offsetof(ud_request, ebnf), grammar_from_ebnf},
    {"structural_tag", offsetof(ud_request, structural_tag), grammar_from_structural_tag},
};

static ud_text source_in(const ud_request *request, const struct language *language) {
    return *(const ud_text *)((const char *)request + language->offset);
}

/* The first from `language` on whose field is set, or NULL. */
static const struct language *find_language(const ud_request *request, const struct language *language) {
    for (; language < languages + COUNT_OF(languages); language++)
        if (source_in(request, language).length) return language;
    return NULL;
}

const char *request_constraint_name(const ud_request *request) {
    const struct language *language = find_language(request, languages);
    return language ? language->field : NULL;
}

struct entry {
    TAILQ_ENTRY(entry) link;
    int askers; /* it stays until they have had their answer */
    bool done;
    struct grammar *grammar; /* once done: this, or the error */
    ud_error error;
    const struct language *language;
    size_t length;
    char source[];
};

TAILQ_HEAD(entry_list, entry);

struct grammars {
    const struct grammar_settings *settings;
    const struct tokenizer *tokenizer;
    int vocab_size;

    pthread_mutex_t vocabulary_mutex;
    struct grammar_vocabulary *vocabulary; /* made for the first grammar, since many engines never see one */

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t compiled;
    struct entry_list entries; /* the latest first */
    size_t count, bytes;       /* of those that are done */
    int compiling[2];          /* by whether they are large */
    struct grammar_totals totals;
};

/* ---- Compiling ---- */

static const struct grammar_vocabulary *vocabulary_of(struct grammars *grammars, ud_error *error) {
    pthread_mutex_lock(&grammars->vocabulary_mutex);
    if (!grammars->vocabulary)
        grammars->vocabulary = grammar_vocabulary_new(grammars->tokenizer, grammars->vocab_size, error);
    const struct grammar_vocabulary *vocabulary = grammars->vocabulary;
    pthread_mutex_unlock(&grammars->vocabulary_mutex);
    return vocabulary;
}

static struct grammar *compile(struct grammars *grammars, const struct language *language, ud_text source,
                               ud_error *error) {
    const struct grammar_settings *settings = grammars->settings;
    const struct grammar_vocabulary *vocabulary = vocabulary_of(grammars, error);
    const struct schema_options options = {settings->whitespace_pattern, settings->disable_any_whitespace,
                                           (int)settings->max_whitespace};
    return vocabulary ? grammar_compile(vocabulary, language->front_end, source, &options, error) : NULL;
}

/* A bad pattern would fail every schema, and look like the client's fault. */
static bool check_whitespace_pattern(struct grammars *grammars, ud_error *error) {
    if (!grammars->settings->whitespace_pattern || !grammars->tokenizer) return true;
    struct grammar *grammar = compile(grammars, &languages[0], (ud_text){"{}", 2}, error);
    const bool compiled = grammar != NULL;
    grammar_release(grammar);
    return compiled || FAIL_IN(error, "--constrained-json-whitespace-pattern");
}

/* ---- The cache ---- */

struct grammars *grammars_new(const struct grammar_settings *settings, const struct tokenizer *tokenizer,
                              int vocab_size, ud_error *error) {
    struct grammars *grammars = allocate_zeroed(1, sizeof *grammars, "the engine", error);
    if (!grammars) return NULL;
    *grammars = (struct grammars){.settings = settings, .tokenizer = tokenizer, .vocab_size = vocab_size};
    pthread_mutex_init(&grammars->vocabulary_mutex, NULL);
    pthread_mutex_init(&grammars->mutex, NULL);
    pthread_cond_init(&grammars->compiled, NULL);
    TAILQ_INIT(&grammars->entries);
    if (check_whitespace_pattern(grammars, error)) return grammars;
    grammars_free(grammars);
    return NULL;
}

void grammars_free(struct grammars *grammars) {
    if (!grammars) return;
    grammars_flush(grammars);
    grammar_vocabulary_free(grammars->vocabulary);
    pthread_mutex_destroy(&grammars->vocabulary_mutex);
    pthread_mutex_destroy(&grammars->mutex);
    pthread_cond_destroy(&grammars->compiled);
    free(grammars);
}

static size_t entry_bytes(const struct entry *entry) {
    return sizeof *entry + entry->length + (entry->grammar ? grammar_bytes(entry->grammar) : 0);
}

static void forget(struct grammars *grammars, struct entry *entry) {
    TAILQ_REMOVE(&grammars->entries, entry, link);
    grammars->count--;
    grammars->bytes -= entry_bytes(entry);
    grammar_release(entry->grammar);
    free(entry);
}

static void trim(struct grammars *grammars, size_t count, size_t bytes) {
    for (struct entry *entry = TAILQ_LAST(&grammars->entries, entry_list), *later;
         entry && (grammars->count > count || grammars->bytes > bytes); entry = later) {
        later = TAILQ_PREV(entry, entry_list, link);
        if (entry->askers == 0) forget(grammars, entry);
    }
}

void grammars_flush(struct grammars *grammars) {
    pthread_mutex_lock(&grammars->mutex);
    trim(grammars, 0, 0);
    pthread_mutex_unlock(&grammars->mutex);
}

static struct entry *find(const struct grammars *grammars, const struct language *language, ud_text source) {
    struct entry *entry;
    TAILQ_FOREACH(entry, &grammars->entries, link) {
        if (entry->language == language && entry->length == source.length &&
            memcmp(entry->source, source.data, source.length) == 0)
            break;
    }
    return entry;
}

/* Call with the lock held, which is given up meanwhile. */
static void fill(struct grammars *grammars, struct entry *entry) {
    const bool is_large = entry->length > LARGE_GRAMMAR_BYTES;
    while (grammars->compiling[is_large] == (is_large ? MAX_LARGE_COMPILES : MAX_SMALL_COMPILES))
        pthread_cond_wait(&grammars->compiled, &grammars->mutex);
    grammars->compiling[is_large]++;
    pthread_mutex_unlock(&grammars->mutex);
    const double start = clock_seconds();
    entry->grammar =
        compile(grammars, entry->language, (ud_text){entry->source, entry->length}, &entry->error);
    pthread_mutex_lock(&grammars->mutex);
    latency_record(&grammars->totals.compile_latency, clock_seconds() - start);
    grammars->compiling[is_large]--;
    grammars->count++;
    grammars->bytes += entry_bytes(entry);
    entry->done = true;
    pthread_cond_broadcast(&grammars->compiled);
}

/* Call with the lock held. Returns an entry that is done and counts this thread among its askers. */
static struct entry *ask(struct grammars *grammars, const struct language *language, ud_text source) {
    struct entry *entry = find(grammars, language, source);
    const bool is_new = !entry;
    if (is_new) {
        if (!(entry = malloc(sizeof *entry + source.length))) return NULL;
        *entry = (struct entry){.language = language, .length = source.length};
        memcpy(entry->source, source.data, source.length);
    } else {
        TAILQ_REMOVE(&grammars->entries, entry, link);
    }
    TAILQ_INSERT_HEAD(&grammars->entries, entry, link);
    entry->askers++;
    grammars->totals.requests++;
    grammars->totals.cache_hits += !is_new;
    grammars->totals.waiting++;
    if (is_new) fill(grammars, entry);
    while (!entry->done) pthread_cond_wait(&grammars->compiled, &grammars->mutex);
    grammars->totals.waiting--;
    return entry;
}

/* Call with the lock held. Memory that ran out may be there next time, so that refusal is not kept. */
static struct grammar *answer(struct grammars *grammars, struct entry *entry, ud_error *error) {
    struct grammar *grammar = entry->grammar ? grammar_retain(entry->grammar) : NULL;
    if (!grammar) *error = entry->error;
    grammars->totals.refusals += !grammar;
    if (--entry->askers == 0 && !grammar && error->status == UD_ERR_MEMORY) forget(grammars, entry);
    trim(grammars, MAX_CACHED_GRAMMARS, MAX_CACHED_GRAMMAR_BYTES);
    return grammar;
}

/* What can be refused at a glance never waits behind a grammar that is compiling. */
static bool check(const struct grammars *grammars, const ud_request *request, const struct language *language,
                  ud_error *error) {
    const struct language *second = find_language(request, language + 1);
    const char *field = language->field, *backend = grammars->settings->backend;
    const size_t length = source_in(request, language).length;
    if (second)
        return FAIL(error, UD_ERR_INVALID, "%s and %s are both given; keep one constraint", field,
                    second->field);
    if (backend && strcmp(backend, "none") == 0)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "%s asks for structured output, which --grammar-backend none turns off", field);
    if (!grammars->tokenizer)
        return FAIL(error, UD_ERR_INVALID,
                    "%s needs a tokenizer, and this model has none; see --tokenizer-path", field);
    return length <= MAX_GRAMMAR_SOURCE_BYTES ||
           FAIL(error, UD_ERR_INVALID, "%s has %zu bytes, but may have at most %d", field, length,
                MAX_GRAMMAR_SOURCE_BYTES);
}

struct grammar *grammars_get(struct grammars *grammars, const ud_request *request, ud_error *error) {
    const struct language *language = find_language(request, languages);
    if (!check(grammars, request, language, error)) return NULL;
    pthread_mutex_lock(&grammars->mutex);
    struct entry *entry = ask(grammars, language, source_in(request, language));
    if (!entry) error_set_memory(error, "the grammar");
    struct grammar *grammar = entry ? answer(grammars, entry, error) : NULL;
    pthread_mutex_unlock(&grammars->mutex);
    if (!grammar) error_prefix(error, "%s", language->field);
    return grammar;
}

bool grammars_would_compile(struct grammars *grammars, const ud_request *request) {
    const struct language *language = find_language(request, languages);
    ud_error ignored;
    if (!language || !check(grammars, request, language, &ignored)) return false;
    pthread_mutex_lock(&grammars->mutex);
    const struct entry *entry = find(grammars, language, source_in(request, language));
    const bool ready = entry && entry->done;
    pthread_mutex_unlock(&grammars->mutex);
    return !ready;
}

struct grammar_totals grammars_totals(struct grammars *grammars) {
    pthread_mutex_lock(&grammars->mutex);
    const struct grammar_totals totals = grammars->totals;
    pthread_mutex_unlock(&grammars->mutex);
    return totals;
}
