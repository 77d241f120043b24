/* The flags with which `generate` and `chat` shape a request. */
#pragma once

#include "settings/flag.h"

struct sampling_options {
    int64_t max_new_tokens, top_k, seed;
    double temperature, top_p, min_p;
    double repetition_penalty, frequency_penalty, presence_penalty;
    bool ignore_eos;
    json_t *stop;
    char *json_schema, *json_schema_file, *regex, *ebnf, *ebnf_file, *structural_tag;
    json_t *given; /* the flags that were set; the others leave the request as it is */
};

struct flag_set sampling_flags(struct sampling_options *options);

/* Once, before the model is loaded: checks that the flags agree, and reads the files that they name. */
bool sampling_prepare(struct sampling_options *options, ud_error *error);

/* Submits the request, changed as the flags say. */
ud_generation *sampling_generate(ud_engine *engine, ud_request request,
                                 const struct sampling_options *options, ud_error *error);
