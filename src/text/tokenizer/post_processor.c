#include "text/tokenizer/post_processor.h"

#include <stdlib.h>

#include "text/tokenizer/component.h"

struct reader {
    struct post_processor *processor;
    int32_t vocab_size;
    bool has_text; /* whether a template has said where the text goes */
};

static bool add_special_token(struct reader *reader, const json_t *template, const json_t *item,
                              ud_error *error) {
    ud_text name;
    if (!field_text(json_object_get(item, "SpecialToken"), "id", &name, error))
        return FAIL_IN(error, "single");
    const json_t *ids =
        json_object_get(json_object_get(json_object_get(template, "special_tokens"), name.data), "ids");
    if (!json_is_array(ids))
        return FAIL(error, UD_ERR_CORRUPT, "\"special_tokens\" gives no ids for \"%.*s\"", QUOTED(name));

    struct token_list *list = reader->has_text ? &reader->processor->after : &reader->processor->before;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        if (!json_is_integer(id) || json_integer_value(id) < 0 ||
            json_integer_value(id) >= reader->vocab_size)
            return FAIL(error, UD_ERR_CORRUPT, "the ids of \"%.*s\" must be integers from 0 to %d",
                        QUOTED(name), reader->vocab_size - 1);
        if (!token_list_append(list, (int32_t)json_integer_value(id)))
            return FAIL_MEMORY(error, "the template");
    }
    return true;
}

static bool add_template(void *target, const json_t *json, ud_error *error) {
    struct reader *reader = target;
    if (reader->has_text) return FAIL(error, UD_ERR_UNSUPPORTED, "a second template is not supported");
    const json_t *items = json_object_get(json, "single");
    size_t texts = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (field_is_set(item, "Sequence")) {
            reader->has_text = true;
            texts++;
        } else if (!add_special_token(reader, json, item, error)) {
            return false;
        }
    }
    return texts == 1 || FAIL(error, UD_ERR_CORRUPT, "\"single\" must be a list that holds the text once");
}

bool post_processor_read(struct post_processor *processor, const json_t *description, int32_t vocab_size,
                         ud_error *error) {
    /* ByteLevel only adjusts offsets. */
    static const struct component_type types[] = {{"ByteLevel", NULL}, {"TemplateProcessing", add_template}};
    static const struct component_family family = {"post_processor", "processors", types, COUNT_OF(types)};
    struct reader reader = {.processor = processor, .vocab_size = vocab_size};
    return components_add(&family, description, &reader, error);
}

void post_processor_free(struct post_processor *processor) {
    free(processor->before.ids);
    free(processor->after.ids);
}
