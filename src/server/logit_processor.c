#include "server/logit_processor.h"

#include <string.h>
#include <strings.h>

#include "base/json_text.h"
#include "server/shared_fields.h"

#define MODULE "sglang.srt.sampling.custom_logit_processor"
#define CLASS "DeepseekOCRNoRepeatNGramLogitProcessor"

enum { MAX_PROCESSOR_BYTES = 1024 };

static const struct field param_fields[] = {
    REQUEST_FIELD("ngram_size", FIELD_COUNT, no_repeat_ngram_size),
    REQUEST_FIELD("window_size", FIELD_COUNT, no_repeat_window_size),
    REQUEST_PAIR("whitelist_token_ids", FIELD_TOKENS, no_repeat_whitelist, no_repeat_whitelist_count),
    {0},
};

static void append_name(struct buffer *hex, const char *name) {
    buffer_printf(hex, "8c%02zx", strlen(name));
    for (; *name; name++) buffer_printf(hex, "%02x", *name);
    buffer_append_string(hex, "94");
}

/* A class is pickled as the protocol, the frame's length, two names, and the opcodes that look them up. */
static bool names_the_class(const json_t *callable, int protocol) {
    struct buffer hex = {0};
    buffer_printf(&hex, "80%02x95%02zx00000000000000", protocol, strlen(MODULE CLASS) + 9);
    append_name(&hex, MODULE);
    append_name(&hex, CLASS);
    buffer_append_string(&hex, "93942e");
    const bool same = !hex.failed && json_string_length(callable) == hex.length &&
                      strcasecmp(json_string_value(callable), hex.data) == 0;
    buffer_free(&hex);
    return same;
}

static bool check_built_in(const json_t *processor, ud_error *error) {
    json_error_t problem = {0};
    const size_t length = json_string_length(processor);
    json_t *root =
        length <= MAX_PROCESSOR_BYTES ? json_parse(json_string_value(processor), length, 0, &problem) : NULL;
    if (!root && json_lacked_memory(&problem)) return FAIL_MEMORY(error, "custom_logit_processor");
    const json_t *callable = json_object_get(root, "callable");
    const bool known = names_the_class(callable, 4) || names_the_class(callable, 5);
    json_decref(root);
    return known ||
           FAIL(error, UD_ERR_UNSUPPORTED,
                "custom_logit_processor must be SGLang's " CLASS ", since Updraft runs no client's code");
}

bool logit_processor_read(const struct settings *settings, const json_t *processor, const json_t *params,
                          ud_request *request, struct field_store *store, ud_error *error) {
    static const int32_t none[1];
    if (field_is_empty(processor)) return true;
    if (!json_is_string(processor)) return FAIL_FIELD("custom_logit_processor", "a string", processor, error);
    if (!settings->enable_custom_logit_processor)
        return FAIL(error, UD_ERR_INVALID,
                    "custom_logit_processor needs a server started with --enable-custom-logit-processor; "
                    "no_repeat_ngram_size does not");
    if (!check_built_in(processor, error)) return false;
    if (params && !json_is_object(params)) return FAIL_FIELD("custom_params", "an object", params, error);

    /* As in SGLang, nothing has a default, and sizes that can ban nothing are no error. */
    request->no_repeat_ngram_size = request->no_repeat_window_size = 0;
    request->no_repeat_whitelist = none;
    request->no_repeat_whitelist_count = 0;
    if (!fields_read(param_fields, params, request, store, error)) return FAIL_IN(error, "custom_params");
    if (request->no_repeat_window_size < request->no_repeat_ngram_size) request->no_repeat_ngram_size = 0;
    return true;
}
