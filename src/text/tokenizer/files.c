/* Loads a tokenizer from a model's folder. */
#include <stdlib.h>

#include "base/file.h"
#include "base/json_file.h"
#include "text/tokenizer/source.h"

enum { MAX_FILE_BYTES = 256 << 20 };

static bool read_eos_token(const char *path, struct buffer *eos, ud_error *error) {
    json_t *config = json_file_load(path, error);
    if (!config) return false;
    const json_t *token = json_object_get(config, "eos_token");
    const json_t *content = json_is_object(token) ? json_object_get(token, "content") : token;
    bool ok =
        json_is_string(content) || !token || json_is_null(token) ||
        FAIL(error, UD_ERR_CORRUPT, "%s: eos_token must be a string, or an object with a \"content\"", path);
    buffer_append(eos, json_string_value(content), json_string_length(content));
    json_decref(config);
    return ok && (!eos->failed || FAIL_MEMORY(error, path));
}

static bool find_eos_token(const char *folder, struct buffer *eos, ud_error *error) {
    static const char *const names[] = {"tokenizer_config.json", "special_tokens_map.json"};
    bool ok = true;
    for (size_t i = 0; ok && eos->length == 0 && i < COUNT_OF(names); i++) {
        char *path = path_join(folder, names[i]);
        bool found;
        ok = path ? path_find(path, &found, error) && (!found || read_eos_token(path, eos, error))
                  : FAIL_MEMORY(error, names[i]);
        free(path);
    }
    return ok;
}

static struct tokenizer *read_tokenizer(const char *path, ud_text eos, ud_error *error) {
    struct buffer json = {0};
    if (!file_read_text(path, MAX_FILE_BYTES, &json, error)) return NULL;
    struct tokenizer_source source = {.eos_token = eos};
    struct tokenizer *tokenizer =
        tokenizer_source_parse(&source, &json, error) ? tokenizer_build(&source, error) : NULL;
    tokenizer_source_free(&source);
    buffer_free(&json);

    if (!tokenizer) {
        ud_error cause = *error;
        error_set(error, cause.status, "%s: %s%s", path, cause.message,
                  cause.status == UD_ERR_CORRUPT ? "; correct the file or download it again" : "");
    }
    return tokenizer;
}

struct tokenizer *tokenizer_load(const char *folder, ud_error *error) {
    struct tokenizer *tokenizer = NULL;
    struct buffer eos = {0};
    char *path = path_join(folder, "tokenizer.json");
    if (!path)
        error_set(error, UD_ERR_MEMORY, "out of memory for the tokenizer");
    else if (path_examine(path, error) == PATH_ABSENT)
        error_set(error, UD_ERR_NOT_FOUND,
                  "%s is missing; transformers writes it with AutoTokenizer's save_pretrained()", path);
    else if (find_eos_token(folder, &eos, error))
        tokenizer = read_tokenizer(path, (ud_text){eos.data, eos.length}, error);
    buffer_free(&eos);
    free(path);
    return tokenizer;
}
