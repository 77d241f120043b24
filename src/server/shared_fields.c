#include "server/shared_fields.h"

const struct field shared_sampling_fields[] = {
    REQUEST_FIELD("n", FIELD_INTEGER, n),
    REQUEST_FIELD("temperature", FIELD_FLOAT, temperature),
    REQUEST_FIELD("top_k", FIELD_INTEGER, top_k),
    REQUEST_FIELD("top_p", FIELD_FLOAT, top_p),
    REQUEST_FIELD("min_p", FIELD_FLOAT, min_p),
    REQUEST_FIELD("frequency_penalty", FIELD_FLOAT, frequency_penalty),
    REQUEST_FIELD("presence_penalty", FIELD_FLOAT, presence_penalty),
    REQUEST_FIELD("repetition_penalty", FIELD_FLOAT, repetition_penalty),
    REQUEST_PAIR("logit_bias", FIELD_BIASES, logit_bias, logit_bias_count),
    REQUEST_PAIR("stop", FIELD_TEXTS, stop, stop_count),
    REQUEST_PAIR("stop_regex", FIELD_TEXTS, stop_regex, stop_regex_count),
    REQUEST_PAIR("stop_token_ids", FIELD_TOKENS, stop_token_ids, stop_token_count),
    REQUEST_FIELD("ignore_eos", FIELD_BOOL, ignore_eos),
    REQUEST_FIELD("no_stop_trim", FIELD_BOOL, no_stop_trim),
    REQUEST_FIELD("skip_special_tokens", FIELD_BOOL, skip_special_tokens),
    INERT("spaces_between_special_tokens"),
    REQUEST_FIELD("no_repeat_ngram_size", FIELD_COUNT, no_repeat_ngram_size),
    REQUEST_FIELD("no_repeat_window_size", FIELD_COUNT, no_repeat_window_size),
    REQUEST_PAIR("no_repeat_whitelist_token_ids", FIELD_TOKENS, no_repeat_whitelist,
                 no_repeat_whitelist_count),
    INERT("custom_params"), /* without a custom_logit_processor */
    REQUEST_FIELD("json_schema", FIELD_JSON, json_schema),
    REQUEST_FIELD("regex", FIELD_TEXT, regex),
    REQUEST_FIELD("ebnf", FIELD_TEXT, ebnf),
    REQUEST_FIELD("structural_tag", FIELD_JSON, structural_tag),
    REFUSED("beam_width", "beam search"),
    REFUSED("watermark", "watermarking"),
    {0},
};

const struct field shared_top_fields[] = {
    REQUEST_FIELD("priority", FIELD_INTEGER, priority),
    REQUEST_FIELD("data_parallel_rank", FIELD_INTEGER, routed_dp_rank), /* the older name */
    REQUEST_FIELD("routed_dp_rank", FIELD_INTEGER, routed_dp_rank),
    REFUSED("lora_path", "a LoRA adapter"),
    REFUSED("session_params", "a session"),
    REFUSED("bootstrap_host", "disaggregated prefill"),
    REFUSED("watermark", "watermarking"),
    REFUSED("return_hidden_states", "hidden states"),
    REFUSED("return_routed_experts", "the routed experts"),
    REFUSED("return_sampling_mask", "the sampling mask"),
    REFUSED("return_prompt_token_ids", "the prompt's ids in the reply"),
    REFUSED("return_flat_raw_top_logprobs", "flat logprobs"),
    REFUSED("return_flat_raw_output_top_logprobs", "flat logprobs"),
    {0},
};
