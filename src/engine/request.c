#include "engine/request.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/engine.h"
#include "engine/sized_struct.h"
#include "text/phrase.h"

/* A caller's `size` covers any padding at the end of its struct, so a new field must begin past that. */
bool request_read(ud_request *fields, const ud_request *given, ud_error *error) {
    static const struct sized_struct kind = {
        "ud_request", "UD_REQUEST_INIT", offsetof(ud_request, context) + sizeof(void *), sizeof(ud_request)};
    *fields = (ud_request)UD_REQUEST_INIT;
    return sized_struct_read(&kind, fields, given, error);
}

static bool check_ranges(const ud_request *given, int vocab_size, ud_error *error) {
    const struct {
        const char *name;
        double value, min, max;
        bool above_min;
    } ranges[] = {
        {"n", given->n, 1, MAX_SAMPLES, false},
        {"max_new_tokens", given->max_new_tokens == -1 ? 0 : given->max_new_tokens, 0, INT32_MAX, false},
        {"min_new_tokens", given->min_new_tokens, 0,
         given->max_new_tokens < 0 ? INT32_MAX : given->max_new_tokens, false},
        {"temperature", given->temperature, 0, FLT_MAX, false},
        {"top_p", given->top_p, 0, 1, true},
        {"min_p", given->min_p, 0, 1, false},
        {"frequency_penalty", given->frequency_penalty, -2, 2, false},
        {"presence_penalty", given->presence_penalty, -2, 2, false},
        {"repetition_penalty", given->repetition_penalty, 0, 2, true},
        {"top_logprobs_num", given->top_logprobs_num, 0, MIN(MAX_TOP_LOGPROBS, vocab_size), false},
        {"logprob_start_len", given->logprob_start_len, -1, (double)given->prompt_length, false},
        {"stream_interval", given->stream_interval, 0, INT32_MAX, false},
        {"no_repeat_ngram_size", given->no_repeat_ngram_size, -1, MAX_NO_REPEAT_NGRAM, false},
        {"no_repeat_window_size", given->no_repeat_window_size, -1, INT32_MAX, false},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        double value = ranges[i].value;
        if ((ranges[i].above_min ? value > ranges[i].min : value >= ranges[i].min) && value <= ranges[i].max)
            continue;
        return FAIL(error, UD_ERR_INVALID, "%s is %.7g, but must be %s %.10g and at most %.10g",
                    ranges[i].name, value, ranges[i].above_min ? "above" : "at least", ranges[i].min,
                    ranges[i].max);
    }
    if (given->top_k < 1 && given->top_k != -1)
        return FAIL(error, UD_ERR_INVALID, "top_k is %d, but must be -1 (off) or at least 1", given->top_k);
    if (given->token_ids_logprob_count > MAX_LISTED_TOKENS)
        return FAIL(error, UD_ERR_INVALID, "token_ids_logprob has %zu ids, but may have at most %d",
                    given->token_ids_logprob_count, MAX_LISTED_TOKENS);
    if (given->no_repeat_whitelist_count > MAX_WHITELIST)
        return FAIL(error, UD_ERR_INVALID, "no_repeat_whitelist has %zu ids, but may have at most %d",
                    given->no_repeat_whitelist_count, MAX_WHITELIST);
    return true;
}

bool tokens_check(const char *field, const int32_t *tokens, size_t count, int vocab_size, ud_error *error) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocab_size)
            return FAIL(error, UD_ERR_INVALID, "%s holds token id %d, but the vocabulary runs from 0 to %d",
                        field, tokens[i], vocab_size - 1);
    return true;
}

static bool check_tokens(const ud_request *given, int vocab_size, ud_error *error) {
    if (!given->prompt || given->prompt_length == 0)
        return FAIL(error, UD_ERR_INVALID, "prompt is empty, but must have at least one token");
    if (given->logit_bias_count > (size_t)vocab_size)
        return FAIL(error, UD_ERR_INVALID,
                    "logit_bias has %zu entries, but the vocabulary has only %d tokens",
                    given->logit_bias_count, vocab_size);
    for (size_t i = 0; i < given->logit_bias_count; i++) {
        const ud_logit_bias *bias = &given->logit_bias[i];
        if (!tokens_check("logit_bias", &bias->token, 1, vocab_size, error)) return false;
        if (!isfinite(bias->bias))
            return FAIL(error, UD_ERR_INVALID, "logit_bias of token %d must be a finite 32-bit float",
                        bias->token);
    }
    return tokens_check("prompt", given->prompt, given->prompt_length, vocab_size, error) &&
           tokens_check("stop_token_ids", given->stop_token_ids, given->stop_token_count, vocab_size,
                        error) &&
           tokens_check("token_ids_logprob", given->token_ids_logprob, given->token_ids_logprob_count,
                        vocab_size, error);
}

/* Beyond the context is the caller's mistake. Beyond the pool is the server's limit, and only ends a reply
 * early. */
static bool fit_lengths(ud_request *fields, const struct request_rules *rules, ud_error *error) {
    const size_t context = rules->context_length, limit = MIN(rules->context_length, rules->pool_tokens);
    if (fields->prompt_length >= limit && !rules->auto_truncate)
        return FAIL(error, UD_ERR_INVALID,
                    "prompt has %zu tokens, but must be shorter than the %s of %zu tokens",
                    fields->prompt_length,
                    limit == context ? "context length" : "KV pool (--max-total-tokens)", limit);
    fields->prompt_length = MIN(fields->prompt_length, limit - 1);
    fields->logprob_start_len = MIN(fields->logprob_start_len, (int32_t)fields->prompt_length);

    if (fields->max_new_tokens > 0 && fields->prompt_length + fields->max_new_tokens > context &&
        !rules->auto_truncate)
        return FAIL(error, UD_ERR_INVALID,
                    "max_new_tokens is %d and the prompt has %zu tokens, which together exceed the context "
                    "length of %zu tokens",
                    fields->max_new_tokens, fields->prompt_length, context);
    int32_t room = (int32_t)(limit - fields->prompt_length);
    fields->max_new_tokens = fields->max_new_tokens < 0 ? room : MIN(fields->max_new_tokens, room);
    return true;
}

/* With room for `spare` more items. */
static void *copy_of(const void *items, size_t count, size_t spare, size_t item_size, ud_error *error) {
    void *copy = allocate_zeroed(count + spare, item_size, "the request", error);
    if (copy && count) memcpy(copy, items, count * item_size);
    return copy;
}

static int compare_tokens(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static bool collect_stop_tokens(struct request *request, const struct request_rules *rules, ud_error *error) {
    ud_request *fields = &request->fields;
    size_t given = fields->stop_token_count, kept = 0;
    int32_t *tokens = copy_of(fields->stop_token_ids, given, rules->end_token_count, sizeof *tokens, error);
    if (!tokens) return false;
    memcpy(tokens + given, rules->end_tokens, rules->end_token_count * sizeof *tokens);
    qsort(tokens, given + rules->end_token_count, sizeof *tokens, compare_tokens);
    for (size_t i = 0; i < given + rules->end_token_count; i++)
        if (kept == 0 || tokens[i] != tokens[kept - 1]) tokens[kept++] = tokens[i];
    fields->stop_token_ids = request->stop_tokens = tokens;
    fields->stop_token_count = kept;
    return true;
}

static bool take_prompt(struct request *request, const struct request_rules *rules, ud_error *error) {
    ud_request *fields = &request->fields;
    struct token_list *tokens = &request->prompt.tokens;
    if (!fields->media) {
        tokens->count = tokens->capacity = fields->prompt_length;
        if (!(tokens->ids = copy_of(fields->prompt, tokens->count, 0, sizeof(int32_t), error))) return false;
    } else if (!media_belongs_to(fields->media, rules->defaults)) {
        return FAIL(error, UD_ERR_INVALID, "media was made for another engine");
    } else if (!media_expand(fields->media, fields->prompt, fields->prompt_length, &request->prompt, error)) {
        return false;
    }
    fields->media = NULL;
    fields->prompt = tokens->ids;
    fields->prompt_length = tokens->count;
    return true;
}

static bool check_pictures_whole(const struct request *request, ud_error *error) {
    const struct expanded_prompt *prompt = &request->prompt;
    const struct placed_picture *last =
        prompt->picture_count ? &prompt->pictures[prompt->picture_count - 1] : NULL;
    return !last || (size_t)last->start + last->length <= request->fields.prompt_length ||
           FAIL(error, UD_ERR_INVALID, "prompt has %zu tokens, and cutting it to %zu would cut an image",
                prompt->tokens.count, request->fields.prompt_length);
}

/* The cells of a table may well be alike. */
static bool whitelist_cells(struct request *request, const struct tokenizer *tokenizer, int vocab_size,
                            ud_error *error) {
    static const char *const tags[] = {"<td>", "</td>"};
    request->fields.no_repeat_whitelist_count = 0;
    if (!(request->whitelist = copy_of(NULL, 0, COUNT_OF(tags), sizeof(int32_t), error))) return false;
    for (size_t i = 0; tokenizer && i < COUNT_OF(tags); i++) {
        const int32_t token = tokenizer_single_token(tokenizer, tags[i]);
        if (token >= 0 && token < vocab_size)
            request->whitelist[request->fields.no_repeat_whitelist_count++] = token;
    }
    return true;
}

static bool settle_no_repeat(struct request *request, const struct request_rules *rules,
                             const struct tokenizer *tokenizer, ud_error *error) {
    static const struct request_defaults off = {0};
    const struct request_defaults *defaults = rules->defaults ? rules->defaults : &off;
    ud_request *fields = &request->fields;
    if (fields->no_repeat_ngram_size < 0) fields->no_repeat_ngram_size = defaults->ngram_size;
    if (fields->no_repeat_window_size < 0) fields->no_repeat_window_size = defaults->window_size;
    if (fields->no_repeat_ngram_size == 0) return true;
    if (fields->no_repeat_window_size < fields->no_repeat_ngram_size)
        return FAIL(error, UD_ERR_INVALID,
                    "no_repeat_window_size is %d, but must be at least no_repeat_ngram_size, %d",
                    fields->no_repeat_window_size, fields->no_repeat_ngram_size);

    if (!fields->no_repeat_whitelist && defaults->whitelist_count < 0)
        return whitelist_cells(request, tokenizer, rules->vocab_size, error);
    if (!fields->no_repeat_whitelist) {
        fields->no_repeat_whitelist = defaults->whitelist;
        fields->no_repeat_whitelist_count = defaults->whitelist_count;
    }
    const size_t count = fields->no_repeat_whitelist_count;
    return tokens_check("no_repeat_whitelist", fields->no_repeat_whitelist, count, rules->vocab_size,
                        error) &&
           (request->whitelist = copy_of(fields->no_repeat_whitelist, count, 0, sizeof(int32_t), error));
}

/* A grammar has nothing to say after an end token, so ignore_eos can only put that token off. */
static bool settle_constraint(struct request *request, ud_error *error) {
    ud_request *fields = &request->fields;
    const char *name = request_constraint_name(fields);
    if (name && fields->ignore_eos) {
        fields->ignore_eos = false;
        fields->min_new_tokens = INT32_MAX;
    }
    fields->json_schema.data = fields->regex.data = fields->ebnf.data = fields->structural_tag.data = NULL;
    return !name || fields->stop_token_count > 0 ||
           FAIL(error, UD_ERR_INVALID,
                "%s needs a token to end with, and this model names none; give stop_token_ids", name);
}

static bool take_reasoning_end(struct request *request, const struct tokenizer *tokenizer, ud_error *error) {
    ud_text *text = &request->fields.reasoning_end;
    if (text->length == 0) return true;
    if (!tokenizer)
        return FAIL(error, UD_ERR_INVALID,
                    "reasoning_end needs a tokenizer, and this model has none; see --tokenizer-path");
    if (text->length > MAX_PHRASE_BYTES)
        return FAIL(error, UD_ERR_INVALID, "reasoning_end has %zu bytes, but may have at most %d",
                    text->length, MAX_PHRASE_BYTES);
    text->data = request->reasoning_end = copy_of(text->data, text->length, 0, 1, error);
    return text->data != NULL;
}

bool request_init(struct request *request, const ud_request *given, const struct request_rules *rules,
                  const struct tokenizer *tokenizer, ud_error *error) {
    *request = (struct request){.fields = *given};
    ud_request *fields = &request->fields;
    if (!check_tokens(given, rules->vocab_size, error) || !take_prompt(request, rules, error) ||
        !check_ranges(fields, rules->vocab_size, error) || !fit_lengths(fields, rules, error) ||
        !check_pictures_whole(request, error) || !collect_stop_tokens(request, rules, error) ||
        !settle_no_repeat(request, rules, tokenizer, error) || !settle_constraint(request, error) ||
        !take_reasoning_end(request, tokenizer, error))
        return false;

    if (fields->stream_interval == 0) fields->stream_interval = rules->stream_interval;
    if (!fields->return_logprob) {
        fields->top_logprobs_num = 0;
        fields->token_ids_logprob_count = 0;
    }
    fields->stop = fields->stop_regex = NULL;
    fields->cache_salt = (ud_text){0};
    fields->no_repeat_whitelist = request->whitelist;
    fields->logit_bias = request->biases =
        copy_of(given->logit_bias, fields->logit_bias_count, 0, sizeof(ud_logit_bias), error);
    fields->token_ids_logprob = request->listed_tokens =
        copy_of(given->token_ids_logprob, fields->token_ids_logprob_count, 0, sizeof(int32_t), error);
    return request->biases && request->listed_tokens;
}

void request_free(struct request *request) {
    expanded_prompt_free(&request->prompt);
    free(request->stop_tokens);
    free(request->listed_tokens);
    free(request->whitelist);
    free(request->biases);
    free(request->reasoning_end);
}

bool request_ends_at(const struct request *request, int32_t token) {
    return !request->fields.ignore_eos &&
           bsearch(&token, request->stop_tokens, request->fields.stop_token_count, sizeof token,
                   compare_tokens);
}
