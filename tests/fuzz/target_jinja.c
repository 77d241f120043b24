/* A template with its variables, or the files in which a model keeps its chat template. */
#include "base/utf8.h"
#include "fuzz/fuzz.h"
#include "text/chat_template.h"
#include "text/jinja/jinja.h"

/* The real ones allow seconds of work. These are met by the same code. */
static const struct jinja_limits limits = {.steps = 50000, .memory_bytes = 4 << 20, .text_bytes = 256 << 10};

/* Rendering changes neither the template nor the variables, so a second time gives the same. */
static bool check_rendering(ud_text source, const json_t *variables, ud_error *error) {
    struct jinja_template *template = jinja_compile(source.data, source.length, error);
    if (!checked(template, error)) return false;
    json_t *untouched = json_deep_copy(variables);
    struct buffer first = {0}, second = {0};
    const bool ok = checked(jinja_render(template, variables, limits, &first, error), error);
    CHECK(json_equal(variables, untouched));
    CHECK(ok ? utf8_is_valid(buffer_string(&first), first.length) : first.length == 0);
    if (ok && !memmem(source.data, source.length, "strftime_now", strlen("strftime_now")))
        CHECK(jinja_render(template, variables, limits, &second, error) && buffers_equal(&first, &second));
    buffer_free(&first);
    buffer_free(&second);
    json_decref(untouched);
    jinja_free(template);
    return ok;
}

static bool check_files(const struct input *input, json_t *variables, ud_error *error) {
    scratch_write_parts(input, (const char *const[]){"tokenizer_config.json", "special_tokens_map.json",
                                                     "chat_template.json", "chat_template.jinja", NULL});
    struct chat_template *template = chat_template_load(scratch_folder(), NULL, error);
    const struct chat_input chat = {.messages = json_object_get(variables, "messages"),
                                    .continue_final_message =
                                        json_is_true(json_object_get(variables, "continue_final_message"))};
    struct buffer prompt = {0};
    const bool ok = checked(template, error) && json_is_array(chat.messages) &&
                    checked(chat_template_render(template, &chat, &prompt, error), error);
    CHECK(!ok || utf8_is_valid(buffer_string(&prompt), prompt.length));
    buffer_free(&prompt);
    chat_template_free(template);
    return ok;
}

bool fuzz_jinja(const struct input *input, ud_error *error) {
    const ud_text source = input_part(input, "template");
    json_t *variables = input_json(input, "variables");
    const bool ok = json_is_object(variables) && (source.data ? check_rendering(source, variables, error)
                                                              : check_files(input, variables, error));
    json_decref(variables);
    return ok;
}
