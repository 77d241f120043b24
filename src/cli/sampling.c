#include "cli/sampling.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "sample/grammar/grammar.h"

#define OPTION(field) FLAG_FIELD(struct sampling_options, field)

static const char group[] = "Reply";

/* clang-format off */
static const struct flag flags[] = {
    {"max-new-tokens", group, FLAG_INTEGER, OPTION(max_new_tokens), .aliases = "max-tokens", .min = -1,
     .max = INT32_MAX, .help = "Most tokens to generate, or -1 for no limit. If left out, 128 for a plain prompt "
                               "and no limit in chat."},
    {"temperature", group, FLAG_REAL, OPTION(temperature), .min = 0, .max = 1000,
     .help = "Divides the logits. With 0, the likeliest token is always taken."},
    {"top-p", group, FLAG_REAL, OPTION(top_p), .min = 0, .above_min = true, .max = 1,
     .help = "Keep the likeliest tokens up to this total probability."},
    {"top-k", group, FLAG_INTEGER, OPTION(top_k), .min = -1, .max = INT32_MAX,
     .help = "Keep this many of the likeliest tokens, or all with -1 or 0."},
    {"min-p", group, FLAG_REAL, OPTION(min_p), .min = 0, .max = 1,
     .help = "Drop tokens below this share of the top probability."},
    {"repetition-penalty", group, FLAG_REAL, OPTION(repetition_penalty), .min = 0, .above_min = true, .max = 2,
     .help = "Above 1, discourages tokens that have appeared."},
    {"frequency-penalty", group, FLAG_REAL, OPTION(frequency_penalty), .min = -2, .max = 2,
     .help = "Taken from a token's logit for each time it has appeared."},
    {"presence-penalty", group, FLAG_REAL, OPTION(presence_penalty), .min = -2, .max = 2,
     .help = "Taken from a token's logit once it has appeared."},
    {"seed", group, FLAG_INTEGER, OPTION(seed), .aliases = "sampling-seed",
     .help = "Makes sampling repeatable."},
    {"stop", group, FLAG_REPEATED, OPTION(stop), .help = "End before this text. May be repeated."},
    {"ignore-eos", group, FLAG_SWITCH, OPTION(ignore_eos), .help = "Go on past the model's end token."},
    {"json-schema", group, FLAG_TEXT, OPTION(json_schema), .value_name = "JSON",
     .help = "Reply with JSON that fits this schema."},
    {"json-schema-file", group, FLAG_TEXT, OPTION(json_schema_file), .value_name = "FILE",
     .help = "The same, with the schema in a file."},
    {"regex", group, FLAG_TEXT, OPTION(regex), .value_name = "REGEX", .help = "Reply with a match of this pattern."},
    {"ebnf", group, FLAG_TEXT, OPTION(ebnf), .help = "Reply with a sentence of this grammar."},
    {"ebnf-file", group, FLAG_TEXT, OPTION(ebnf_file), .value_name = "FILE",
     .help = "The same, with the grammar in a file."},
    {"structural-tag", group, FLAG_TEXT, OPTION(structural_tag), .value_name = "JSON",
     .help = "Reply with text whose tagged parts are constrained."},
};
/* clang-format on */

struct flag_set sampling_flags(struct sampling_options *options) {
    return (struct flag_set){flags, COUNT_OF(flags), options, options->given};
}

static bool given(const struct sampling_options *options, const char *name) {
    return json_object_get(options->given, name);
}

static bool check_one_constraint(const struct sampling_options *options, ud_error *error) {
    static const char *const names[] = {"json-schema", "json-schema-file", "regex",
                                        "ebnf",        "ebnf-file",        "structural-tag"};
    const char *first = NULL;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (!given(options, names[i])) continue;
        if (first)
            return FAIL(error, UD_ERR_INVALID, "--%s and --%s are both given; keep one", first, names[i]);
        first = names[i];
    }
    return true;
}

static bool read_source(const char *path, char **source, ud_error *error) {
    struct buffer text = {0};
    if (!path) return true;
    if (!file_read_text(path, MAX_GRAMMAR_SOURCE_BYTES, &text, error)) return false;
    const size_t length = text.length;
    if (!(*source = buffer_release(&text))) return FAIL_MEMORY(error, path);
    return (length > 0 && strlen(*source) == length) ||
           FAIL(error, UD_ERR_INVALID, "%s must hold text, and no NUL", path);
}

bool sampling_prepare(struct sampling_options *options, ud_error *error) {
    return check_one_constraint(options, error) &&
           read_source(options->json_schema_file, &options->json_schema, error) &&
           read_source(options->ebnf_file, &options->ebnf, error);
}

static ud_text text_of(const char *string) {
    return (ud_text){string, string ? strlen(string) : 0};
}

ud_generation *sampling_generate(ud_engine *engine, ud_request request,
                                 const struct sampling_options *options, ud_error *error) {
    if (given(options, "max-new-tokens")) request.max_new_tokens = options->max_new_tokens;
    if (given(options, "temperature")) request.temperature = options->temperature;
    if (given(options, "top-p")) request.top_p = options->top_p;
    if (given(options, "top-k")) request.top_k = options->top_k ? options->top_k : -1;
    if (given(options, "min-p")) request.min_p = options->min_p;
    if (given(options, "repetition-penalty")) request.repetition_penalty = options->repetition_penalty;
    if (given(options, "frequency-penalty")) request.frequency_penalty = options->frequency_penalty;
    if (given(options, "presence-penalty")) request.presence_penalty = options->presence_penalty;
    request.has_sampling_seed = given(options, "seed");
    request.sampling_seed = options->seed;
    request.ignore_eos = options->ignore_eos;
    request.json_schema = text_of(options->json_schema);
    request.regex = text_of(options->regex);
    request.ebnf = text_of(options->ebnf);
    request.structural_tag = text_of(options->structural_tag);

    request.stop_count = json_array_size(options->stop);
    ud_text *stop = calloc(request.stop_count + 1, sizeof *stop);
    if (!stop) {
        error_set(error, UD_ERR_MEMORY, "out of memory for the stop strings");
        return NULL;
    }
    for (size_t i = 0; i < request.stop_count; i++) {
        const json_t *text = json_array_get(options->stop, i);
        stop[i] = (ud_text){json_string_value(text), json_string_length(text)};
    }
    request.stop = stop;
    ud_generation *generation = ud_generate(engine, &request, error);
    free(stop);
    return generation;
}
