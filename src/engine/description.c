#include "engine/description.h"

#include <stdlib.h>
#include <string.h>

#include "base/json_build.h"
#include "base/json_text.h"
#include "base/utf8.h"
#include "engine/internal.h"

json_t *with_members(json_t *object, const struct member *members, size_t count) {
    bool ok = true;
    for (size_t i = 0; i < count; i++)
        ok &= json_object_set_new(object, members[i].key, members[i].value) == 0;
    if (ok) return object;
    json_decref(object);
    return NULL;
}

static json_t *string_or_null(const char *text) {
    return text ? json_string(text) : json_null();
}

/* A path need not be UTF-8, but JSON must. */
static json_t *printable(const char *text) {
    char *copy = strdup(text);
    if (copy) utf8_make_printable(copy);
    json_t *value = json_string(copy);
    free(copy);
    return value;
}

static json_t *name_or_model(const ud_engine *engine, const char *name) {
    return printable(name ? name : engine->settings.model_path);
}

json_t *describe_model(const ud_engine *engine) {
    const struct engine_info *info = &engine->info;
    const struct member members[] = {
        {"model_path", printable(engine->settings.model_path)},
        {"served_model_name", name_or_model(engine, engine->settings.served_model_name)},
        {"tokenizer_path", name_or_model(engine, engine->settings.tokenizer_path)},
        {"is_generation", json_true()},
        {"preferred_sampling_params", json_null()},
        {"weight_version", json_string("default")},
        {"has_image_understanding", json_boolean(media_is_taken(engine))},
        {"has_audio_understanding", json_false()},
        {"model_type", string_or_null(info->model_type)},
        {"architectures", json_pack(info->architecture ? "[s]" : "[]", info->architecture)},
    };
    return with_members(json_object(), members, COUNT_OF(members));
}

json_t *describe_each_dp_rank(ud_engine *engine, load_describer *describe) {
    json_t *list = json_array();
    for (int dp_rank = 0; list && dp_rank < engine_info(engine)->dp_ranks; dp_rank++) {
        const struct engine_load load = engine_load_of(engine, dp_rank);
        if (json_array_append_new(list, describe(engine_info(engine), dp_rank, &load)) == 0) continue;
        json_decref(list);
        list = NULL;
    }
    return list;
}

static json_t *rank_weights(const struct engine_info *info) {
    json_t *list = json_array();
    for (int rank = 0; rank < info->ranks; rank++)
        list = json_appended(list, json_integer((json_int_t)info->rank_weight_bytes[rank]));
    return list;
}

static json_t *internal_state(const struct engine_info *info, int dp_rank, const struct engine_load *load) {
    const double accept_length = totals_tokens_per_round(&load->totals);
    (void)info, (void)dp_rank;
    return json_pack(accept_length ? "{sfsf}" : "{sf}", "last_gen_throughput", load->tokens_per_second,
                     "avg_spec_accept_length", accept_length);
}

json_t *describe_server(ud_engine *engine) {
    const struct engine_info *info = &engine->info;
    const struct member members[] = {
        {"served_model_name", name_or_model(engine, engine->settings.served_model_name)},
        {"tokenizer_path", name_or_model(engine, engine->settings.tokenizer_path)},
        {"device", string_or_null(info->device)},
        {"device_details", string_or_null(info->device_details)},
        {"dtype", string_or_null(info->dtype)},
        {"kv_cache_dtype", string_or_null(info->kv_cache_dtype)},
        {"context_length", json_integer(info->context_length)},
        {"threads", json_integer(info->threads)},
        {"page_size", json_integer(info->page_size)},
        {"max_running_requests", json_integer(info->max_running_requests)},
        {"chunked_prefill_size", json_integer(info->chunked_prefill_size)},
        {"schedule_policy", json_string(settings_schedule_policy(&engine->settings))},
        {"random_seed", json_integer(info->random_seed)},
        {"max_total_num_tokens", json_integer(info->max_total_tokens)},
        {"max_req_input_len", json_integer(info->max_prompt_tokens)},
        {"rank_weight_bytes", rank_weights(info)},
        {"version", json_string(ud_version())},
        {"status", json_string("ready")},
        {"internal_states", describe_each_dp_rank(engine, internal_state)},
    };
    return with_members(settings_to_json(&engine->settings), members, COUNT_OF(members));
}

static json_t *full_load(const struct engine_info *info, int dp_rank, const struct engine_load *load) {
    const struct member rank[] = {
        {"dp_rank", json_integer(dp_rank)},
        {"num_running_reqs", json_integer(load->running)},
        {"num_waiting_reqs", json_integer(load->waiting)},
        {"num_used_tokens", json_integer(load->used_tokens)},
        {"num_total_tokens", json_integer(load->used_tokens + load->waiting_tokens)},
        {"max_total_num_tokens", json_integer(info->max_total_tokens)},
        {"max_running_requests", json_integer(info->max_running_requests)},
        {"token_usage", json_real((double)load->used_tokens / (double)info->max_total_tokens)},
        {"gen_throughput", json_real(load->tokens_per_second)},
        {"cache_hit_rate", json_real(totals_cache_hit_rate(&load->totals))},
    };
    return with_members(json_object(), rank, COUNT_OF(rank));
}

json_t *describe_loads(ud_engine *engine) {
    return describe_each_dp_rank(engine, full_load);
}

char *ud_engine_describe(ud_engine *engine, ud_error *error) {
    const struct member members[] = {{"server_info", describe_server(engine)},
                                     {"model_info", describe_model(engine)},
                                     {"loads", describe_loads(engine)},
                                     {"reasoning_end", json_string(engine_reasoning_end(engine))}};
    json_t *all = with_members(json_object(), members, COUNT_OF(members));
    char *text = json_print(all, JSON_COMPACT | JSON_REAL_PRECISION(15));
    json_decref(all);
    if (!text) error_set_memory(error, "the engine's description");
    return text;
}
