/* Answers each line of JSON on stdin with one on stdout. A line's "do" picks a command below; "load" comes
 * first. A failure is answered with {"error", "status"}. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/gguf/gguf.h"
#include "text/text_stream.h"

struct driver {
    struct tokenizer *tokenizer;
    ud_error error;
};

static ud_text text_of(const json_t *string) {
    return (ud_text){json_string_value(string), json_string_length(string)};
}

static bool flag_of(const json_t *request, const char *key) {
    return json_is_true(json_object_get(request, key));
}

static void *allocate(size_t count, size_t size) {
    void *items = calloc(count + 1, size);
    if (!items) abort();
    return items;
}

static struct token_list ids_of(const json_t *request, const char *key) {
    const json_t *list = json_object_get(request, key);
    struct token_list tokens = {.count = json_array_size(list)};
    tokens.ids = allocate(tokens.count, sizeof *tokens.ids);
    for (size_t i = 0; i < tokens.count; i++)
        tokens.ids[i] = (int32_t)json_integer_value(json_array_get(list, i));
    return tokens;
}

static ud_text *texts_of(const json_t *list) {
    ud_text *texts = allocate(json_array_size(list), sizeof *texts);
    for (size_t i = 0; i < json_array_size(list); i++) texts[i] = text_of(json_array_get(list, i));
    return texts;
}

/* Empties the buffer. Text that is not UTF-8 becomes null. */
static json_t *take_text(struct buffer *text) {
    json_t *string = json_stringn(buffer_string(text), text->length);
    buffer_free(text);
    return string ? string : json_null();
}

static struct tokenizer *load_embedded(const char *path, ud_error *error) {
    struct gguf *gguf = gguf_open(path, error);
    struct tokenizer *tokenizer = gguf ? gguf_load_tokenizer(gguf, error) : NULL;
    gguf_close(gguf);
    return tokenizer;
}

static json_t *load(struct driver *driver, const json_t *request) {
    tokenizer_free(driver->tokenizer);
    const char *folder = text_of(json_object_get(request, "folder")).data;
    driver->tokenizer = folder
                            ? tokenizer_load(folder, &driver->error)
                            : load_embedded(text_of(json_object_get(request, "gguf")).data, &driver->error);
    if (!driver->tokenizer) return NULL;
    return json_pack("{sisi}", "size", tokenizer_vocab_size(driver->tokenizer), "eos",
                     tokenizer_eos_id(driver->tokenizer));
}

static json_t *encode(struct driver *driver, const json_t *request) {
    ud_text text = text_of(json_object_get(request, "text"));
    struct token_list tokens = {0};
    bool ok = tokenizer_encode(driver->tokenizer, text.data, text.length, flag_of(request, "special"),
                               &tokens, &driver->error);
    json_t *ids = ok ? json_array() : NULL;
    for (size_t i = 0; i < tokens.count; i++) json_array_append_new(ids, json_integer(tokens.ids[i]));
    free(tokens.ids);
    return ids;
}

static json_t *decode(struct driver *driver, const json_t *request) {
    struct token_list tokens = ids_of(request, "ids");
    struct buffer text = {0};
    tokenizer_decode(driver->tokenizer, tokens.ids, tokens.count, flag_of(request, "skip"), &text);
    free(tokens.ids);
    return take_text(&text);
}

/* Gives {"pieces": one for each token taken and one for the end, "matched"}. */
static json_t *run_stream(struct text_stream *stream, struct token_list tokens, ud_error *error) {
    json_t *pieces = json_array();
    struct buffer text = {0};
    enum text_status status = TEXT_MORE;
    for (size_t i = 0; i < tokens.count && status == TEXT_MORE; i++) {
        status = text_stream_push(stream, tokens.ids[i], &text, error);
        json_array_append_new(pieces, take_text(&text));
    }
    if (status == TEXT_FAILED) {
        json_decref(pieces);
        return NULL;
    }
    if (status == TEXT_MORE) text_stream_finish(stream, &text);
    json_array_append_new(pieces, take_text(&text));
    ud_text matched = text_stream_matched(stream);
    return json_pack("{soso}", "pieces", pieces, "matched",
                     status == TEXT_STOPPED ? json_stringn(matched.data, matched.length) : json_null());
}

static json_t *stream(struct driver *driver, const json_t *request) {
    const json_t *stop = json_object_get(request, "stop"),
                 *stop_regex = json_object_get(request, "stop_regex");
    ud_text *strings = texts_of(stop), *patterns = texts_of(stop_regex);
    struct stop_set *stops =
        stop_set_new(strings, json_array_size(stop), patterns, json_array_size(stop_regex), &driver->error);
    free(strings);
    free(patterns);
    if (!stops) return NULL;

    struct token_list prompt = ids_of(request, "prompt"), tokens = ids_of(request, "ids");
    struct text_stream *text_stream = text_stream_new(&(struct text_stream_options){
        .tokenizer = driver->tokenizer,
        .stops = stops,
        .skip_special_tokens = flag_of(request, "skip"),
        .keep_stop = flag_of(request, "keep"),
        .prompt = prompt.ids,
        .prompt_length = prompt.count,
    });
    if (!text_stream) abort();
    json_t *reply = run_stream(text_stream, tokens, &driver->error);
    text_stream_free(text_stream);
    stop_set_free(stops);
    free(prompt.ids);
    free(tokens.ids);
    return reply;
}

static json_t *answer(struct driver *driver, const json_t *request) {
    static const struct {
        const char *name;
        json_t *(*run)(struct driver *driver, const json_t *request);
    } commands[] = {{"load", load}, {"encode", encode}, {"decode", decode}, {"stream", stream}};
    const char *name = json_string_value(json_object_get(request, "do"));
    json_t *reply = NULL;
    error_set(&driver->error, UD_ERR_INTERNAL, "no such command, or no tokenizer is loaded");
    for (size_t i = 0; name && i < COUNT_OF(commands); i++)
        if (strcmp(name, commands[i].name) == 0 && (driver->tokenizer || commands[i].run == load))
            reply = commands[i].run(driver, request);
    return reply ? reply
                 : json_pack("{sssi}", "error", driver->error.message, "status", driver->error.status);
}

int main(void) {
    struct driver driver = {0};
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        json_t *request = json_loads(line, JSON_ALLOW_NUL, NULL), *reply = answer(&driver, request);
        json_dumpf(reply, stdout, JSON_COMPACT | JSON_ENCODE_ANY);
        putchar('\n');
        fflush(stdout);
        json_decref(request);
        json_decref(reply);
    }
    free(line);
    tokenizer_free(driver.tokenizer);
    return 0;
}
