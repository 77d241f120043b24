#include "server/batch.h"

#include "server/bounds.h"
#include "server/fields.h"

static bool is_of_kind(const json_t *item, enum batch_kind kind) {
    return (json_is_string(item) && (kind & BATCH_TEXT)) || (json_is_array(item) && (kind & BATCH_IDS));
}

bool batch_open(struct batch *batch, const json_t *body, const char *name, enum batch_kind kind,
                ud_error *error) {
    static const char *const shapes[] = {
        [BATCH_TEXT] = "a string or a list of strings",
        [BATCH_IDS] = "a list of token ids or a list of such lists",
        [BATCH_TEXT_OR_IDS] = "a string, a list of token ids, or a list of either",
    };
    json_t *value = field_get(body, name);
    bool is_list = is_of_kind(json_array_get(value, 0), kind);
    *batch = (struct batch){name, value, is_list ? json_array_size(value) : 1, is_list};
    if (batch->count > MAX_BATCH_PROMPTS)
        return FAIL(error, UD_ERR_INVALID, "%s is a batch of %zu, and the limit is %d; split it", name,
                    batch->count, MAX_BATCH_PROMPTS);
    for (size_t i = 0; i < batch->count; i++) {
        json_t *item = batch_item(batch, i);
        if (is_of_kind(item, kind)) continue;
        if (!json_is_array(value)) return FAIL_FIELD(name, shapes[kind], item, error);
        return FAIL(error, UD_ERR_INVALID, "%s must be %s, but %s[%zu] %s", name, shapes[kind], name, i,
                    json_array_size(value) ? "is neither" : "is missing");
    }
    return true;
}

json_t *batch_item(const struct batch *batch, size_t index) {
    return batch->is_list ? json_array_get(batch->value, index) : batch->value;
}

bool batch_tokens(const struct batch *batch, size_t index, const ud_engine *engine, bool add_special_tokens,
                  struct token_list *tokens, ud_error *error) {
    const json_t *item = batch_item(batch, index);
    if (json_is_string(item)) {
        const struct tokenizer *tokenizer = engine_tokenizer(engine, error);
        return (tokenizer && tokenizer_encode(tokenizer, json_string_value(item), json_string_length(item),
                                              add_special_tokens, tokens, error)) ||
               FAIL_IN(error, "%s", batch->name);
    }
    size_t count = json_array_size(item);
    if (!ARRAY_RESERVE(tokens->ids, tokens->capacity, tokens->count + count + 1))
        return FAIL_MEMORY(error, batch->name);
    if (!field_read_ids(batch->name, item, tokens->ids + tokens->count, error)) return false;
    tokens->count += count;
    return true;
}

bool batch_pick(const struct batch *batch, size_t index, const char *name, json_t **value, bool is_list,
                ud_error *error) {
    if (!is_list) return true;
    if (json_array_size(*value) != batch->count)
        return FAIL(error, UD_ERR_INVALID, "%s has %zu items, but needs one for each prompt, and %s has %zu",
                    name, json_array_size(*value), batch->name, batch->count);
    *value = json_array_get(*value, index);
    if (json_is_null(*value)) *value = NULL;
    return true;
}
