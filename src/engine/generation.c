#include "engine/generation.h"

#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "engine/engine.h"
#include "engine/vision/features.h"
#include "text/tokenizer/decoder.h"

/* A salt keeps tenants apart, so nobody must be able to find another that gives the same scope. */
static bool set_scope(struct cache_scope *scope, ud_text salt, ud_error *error) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    if (salt.length == 0) return true;
    if (!SHA256((const unsigned char *)salt.data, salt.length, digest))
        return FAIL_MEMORY(error, "cache_salt");
    memcpy(scope->digest, digest, sizeof scope->digest);
    return true;
}

/* Placeholders all look alike, so the cache knows a picture's rows by words of its digest instead. They are
 * negative, which no token is. */
static bool set_keys(ud_generation *generation, ud_error *error) {
    const struct expanded_prompt *prompt = &generation->request.prompt;
    if (prompt->picture_count == 0) return true;
    const struct placed_picture *last = &prompt->pictures[prompt->picture_count - 1];
    generation->key_count = last->start + last->length;
    int64_t *keys = generation->keys =
        allocate_zeroed(generation->key_count, sizeof *keys, "the request", error);
    if (!keys) return false;
    for (int i = 0; i < generation->key_count; i++) keys[i] = prompt->tokens.ids[i];
    for (const struct placed_picture *placed = prompt->pictures; placed <= last; placed++) {
        int64_t words[sizeof placed->digest / sizeof(int64_t)];
        memcpy(words, placed->digest, sizeof words);
        for (int i = 0; i < placed->length; i++)
            keys[placed->start + i] = words[i % COUNT_OF(words)] | INT64_MIN;
    }
    return true;
}

static bool reserve_drafts(struct sequence *sequence, struct draft_shape shape, ud_error *error) {
    return (sequence->draft.tree.nodes =
                allocate_zeroed(shape.nodes, sizeof(struct draft_node), "the request", error)) &&
           (sequence->speculation.histogram = sequence->accepted_counts =
                allocate_zeroed(shape.nodes, sizeof(size_t), "the request", error));
}

static bool sequence_init(ud_generation *generation, int sample, const struct generation_setup *setup,
                          ud_error *error) {
    const ud_request *request = &generation->request.fields;
    const int prompt_length = (int)request->prompt_length;
    const struct draft_shape shape = setup->shape.algorithm == DRAFT_NONE && generation->drafts_forced_text
                                         ? draft_chain(MAX_FORCED_DEPTH)
                                         : setup->shape;
    struct sequence *sequence = &generation->sequences[sample];
    sequence->generation = generation;
    sequence->sample = sample;
    sequence->known = sequence->length = sequence->drawn = prompt_length;
    sequence->next_output = prompt_length - 1;
    sequence->reasoning_end = (struct phrase){.tokenizer = setup->tokenizer, .text = request->reasoning_end};
    if (sample == 0 && request_scores_prompt(request))
        sequence->next_output = MIN(request->logprob_start_len, prompt_length - 1);

    /* Not zeroed: a reply may be allowed a whole context, and seldom touches much of it. */
    size_t max_length = sequence_max_length(sequence);
    sequence->tokens = malloc(max_length * sizeof *sequence->tokens);
    sequence->table.pages =
        malloc(DIV_UP(max_length + draft_room(shape), setup->page_size) * sizeof *sequence->table.pages);
    if (setup->tokenizer)
        sequence->text = text_stream_new(&(struct text_stream_options){
            .tokenizer = setup->tokenizer,
            .stops = generation->stops,
            .skip_special_tokens = request->skip_special_tokens,
            .keep_stop = request->no_stop_trim,
            .prompt = request->prompt,
            .prompt_length = request->prompt_length,
        });
    if (!sequence->tokens || !sequence->table.pages || (setup->tokenizer && !sequence->text))
        return FAIL_MEMORY(error, "the request");
    memcpy(sequence->tokens, request->prompt, prompt_length * sizeof *sequence->tokens);
    return (shape.algorithm == DRAFT_NONE && !generation->drafts_forced_text) ||
           reserve_drafts(sequence, shape, error);
}

static bool starts_text(const ud_request *request, const struct tokenizer *tokenizer) {
    const struct decoding decoding = decoding_begin(
        tokenizer_decoder(tokenizer), request->skip_special_tokens, request->prompt, request->prompt_length);
    return !decoding.has_started && request->reasoning_end.length == 0;
}

static bool constrain_samples(ud_generation *generation, const ud_request *given,
                              const struct generation_setup *setup, ud_error *error) {
    const ud_request *request = &generation->request.fields;
    struct grammar *grammar = grammars_get(setup->grammars, given, error);
    if (!grammar) return false;
    const struct grammar_matcher_options options = {request->stop_token_ids, request->stop_token_count,
                                                    starts_text(request, setup->tokenizer)};
    bool made = true;
    for (struct sequence *sequence = generation->sequences;
         made && sequence < generation->sequences + given->n; sequence++)
        made = (sequence->constraint = constraint_new(grammar, options, sequence->reasoning_end, error));
    grammar_release(grammar);
    return made;
}

static bool generation_init(ud_generation *generation, const ud_request *given,
                            const struct generation_setup *setup, ud_error *error) {
    if (given->stop_count || given->stop_regex_count) {
        if (!setup->tokenizer)
            return FAIL(error, UD_ERR_INVALID,
                        "%s needs a tokenizer, and this model has none; see --tokenizer-path",
                        given->stop_count ? "stop" : "stop_regex");
        generation->stops =
            stop_set_new(given->stop, given->stop_count, given->stop_regex, given->stop_regex_count, error);
        if (!generation->stops) return false;
    }
    const bool constrained = request_constraint_name(given);
    generation->drafts_forced_text = constrained && setup->drafts_forced_text;
    for (int sample = 0; sample < given->n; sample++)
        if (!sequence_init(generation, sample, setup, error)) return false;
    if (constrained && !constrain_samples(generation, given, setup, error)) return false;
    return set_scope(&generation->scope, given->cache_salt, error) && set_keys(generation, error) &&
           (generation->mailbox = mailbox_new(&generation->request.fields, error));
}

ud_generation *generation_new(const ud_request *given, const struct generation_setup *setup,
                              ud_error *error) {
    struct request request;
    ud_generation *generation = NULL;
    if (request_init(&request, given, setup->rules, setup->tokenizer, error))
        generation =
            allocate_zeroed(1, sizeof *generation + given->n * sizeof(struct sequence), "the request", error);
    if (!generation) {
        request_free(&request);
        return NULL;
    }
    generation->request = request;
    generation->arrival_time = clock_seconds();
    generation->open_sequences = given->n;
    atomic_init(&generation->references, 1);
    if (generation_init(generation, given, setup, error)) return generation;
    generation_release(generation);
    return NULL;
}

void generation_release(ud_generation *generation) {
    if (atomic_fetch_sub(&generation->references, 1) > 1) return;
    for (int i = 0; i < generation->request.fields.n; i++) {
        text_stream_free(generation->sequences[i].text);
        constraint_free(generation->sequences[i].constraint);
        free(generation->sequences[i].table.pages);
        free(generation->sequences[i].tokens);
        free(generation->sequences[i].draft.tree.nodes);
        free(generation->sequences[i].accepted_counts);
    }
    free(generation->keys);
    mailbox_free(generation->mailbox);
    stop_set_free(generation->stops);
    features_release_all(generation->features, generation->request.prompt.picture_count);
    request_free(&generation->request);
    free(generation);
}
