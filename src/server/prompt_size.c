#include "server/prompt_size.h"

#include "server/bounds.h"
#include "server/fields.h"

static bool check(const struct service *service, const char *name, size_t bytes, ud_error *error) {
    const int context = engine_info(service->engine)->context_length;
    const size_t most = PROMPT_SLACK_BYTES + (size_t)context * MAX_BYTES_PER_TOKEN;
    return bytes <= most || service->settings->allow_auto_truncate ||
           FAIL(error, UD_ERR_INVALID,
                "%s comes to %zu bytes, but at most %zu are read for the context length of %d tokens", name,
                bytes, most, context);
}

bool prompt_size_check_text(const struct service *service, const char *name, const json_t *text,
                            ud_error *error) {
    return check(service, name, json_string_length(text), error);
}

bool prompt_size_check_chat(const struct service *service, const json_t *messages, ud_error *error) {
    size_t bytes = json_array_size(messages) * MAX_BYTES_PER_TOKEN;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *content = field_get(json_array_get(messages, i), "content");
        bytes += json_string_length(content);
        for (size_t j = 0; j < json_array_size(content); j++)
            bytes += json_string_length(field_get(json_array_get(content, j), "text"));
    }
    return check(service, "messages", bytes, error);
}
