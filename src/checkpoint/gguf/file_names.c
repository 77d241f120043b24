#include "checkpoint/gguf/file_names.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "checkpoint/shards.h"

#define EXTENSION ".gguf"
#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define SEPARATORS "-._/"

enum { EXTENSION_BYTES = sizeof EXTENSION - 1, SPLIT_BYTES = sizeof "-00001-of-00002" EXTENSION - 1 };

static bool matches(const char *name, const char *pattern) {
    return fnmatch(pattern, name, FNM_CASEFOLD) == 0;
}

bool gguf_has_extension(const char *name) {
    return matches(name, "*" EXTENSION);
}

bool gguf_is_file(const char *path) {
    if (gguf_has_extension(path)) return true;
    char magic[4] = {0};
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return false;
    const bool found = pread(file, magic, sizeof magic, 0) > 0 && memcmp(magic, "GGUF", sizeof magic) == 0;
    close(file);
    return found;
}

/* ---- Splits ---- */

static bool is_split(const char *name) {
    return matches(name, "*-" FIVE_DIGITS "-of-" FIVE_DIGITS EXTENSION);
}

int gguf_split_count(const char *name) {
    return is_split(name) ? MAX((int)strtol(name + strlen(name) - EXTENSION_BYTES - 5, NULL, 10), 1) : 1;
}

void gguf_name_split(char *name, int number) {
    char *digits = name + strlen(name) - SPLIT_BYTES + 1;
    for (int i = 4; i >= 0; i--, number /= 10) digits[i] = (char)('0' + number % 10);
}

/* Without the number of a split and the extension. */
static size_t stem_length(const char *name) {
    return strlen(name) - (is_split(name) ? SPLIT_BYTES : EXTENSION_BYTES);
}

/* ---- What is there ---- */

static bool add_name(json_t *set, const char *name, ud_error *error) {
    return (name && json_object_set_new_nocheck(set, name, json_true()) == 0) ||
           FAIL_MEMORY(error, "a list of files");
}

/* A file adds nothing, nor does a folder that is not ours to read, such as lost+found. */
static bool add_subfolder(json_t *names, const char *folder, const char *subfolder, ud_error *error) {
    char *path = path_join(folder, subfolder);
    if (!path) return FAIL_MEMORY(error, "a list of files");
    const bool listable = !file_exists(path) && access(path, R_OK | X_OK) == 0;
    json_t *inner = listable ? shards_list_folder(path, error) : NULL, *value;
    bool ok = inner || !listable || file_exists(path);
    const char *name;
    json_object_foreach(inner, name, value) {
        char *joined = path_join(subfolder, name);
        ok = ok && add_name(names, joined, error);
        free(joined);
    }
    json_decref(inner);
    free(path);
    return ok;
}

json_t *gguf_list_folder(const char *folder, ud_error *error) {
    json_t *top = shards_list_folder(folder, error), *names = top ? json_object() : NULL, *value;
    bool ok = top && (names || FAIL_MEMORY(error, "a list of files"));
    const char *name;
    json_object_foreach(top, name, value) {
        if (ok && *name != '.')
            ok = add_name(names, name, error) && add_subfolder(names, folder, name, error);
    }
    json_decref(top);
    if (ok) return names;
    json_decref(names);
    return NULL;
}

static const char *base_name(const char *name) {
    const char *slash = strrchr(name, '/');
    return slash ? slash + 1 : name;
}

/* Beside the models lie image encoders, and the importance matrices that quantizing used. */
static bool is_model(const char *name) {
    const char *base = base_name(name);
    return *base != '.' && gguf_has_extension(base) && !matches(base, "*mmproj*") &&
           (!matches(base, "*imatrix*") || matches(base, "*q[1-8]_*"));
}

bool gguf_any_model(json_t *present) {
    for (void *at = json_object_iter(present); at; at = json_object_iter_next(present, at))
        if (is_model(json_object_iter_key(at))) return true;
    return false;
}

/* One file of each model, in order. */
struct models {
    const char **names;
    size_t count;
    size_t common; /* how much of the start of their base names all share, in whole words */
};

/* A model in one file comes before the same in splits. */
static int compare_models(const void *left, const void *right) {
    const char *a = *(const char *const *)left, *b = *(const char *const *)right;
    const size_t a_length = stem_length(a), b_length = stem_length(b);
    const int order = memcmp(a, b, MIN(a_length, b_length));
    if (order || a_length != b_length) return order ? order : a_length < b_length ? -1 : 1;
    return is_split(a) != is_split(b) ? is_split(a) - is_split(b) : strcmp(a, b);
}

static bool same_stem(const char *a, const char *b) {
    return stem_length(a) == stem_length(b) && memcmp(a, b, stem_length(a)) == 0;
}

static size_t common_words(const struct models *models) {
    const char *first = base_name(models->names[0]);
    size_t common = SIZE_MAX;
    for (size_t i = 0; i < models->count; i++) {
        const char *base = base_name(models->names[i]);
        size_t words = 0;
        for (size_t at = 0, end = stem_length(base); at + 1 < end && base[at] == first[at]; at++)
            if (base[at] == '-' || base[at] == '.') words = at + 1;
        common = MIN(common, words);
    }
    return common;
}

static bool list_models(struct models *models, json_t *present, ud_error *error) {
    const char **names =
        allocate_zeroed(json_object_size(present) + 1, sizeof *names, "a list of files", error);
    if (!names) return false;
    size_t count = 0;
    for (void *at = json_object_iter(present); at; at = json_object_iter_next(present, at))
        if (is_model(json_object_iter_key(at))) names[count++] = json_object_iter_key(at);
    qsort((void *)names, count, sizeof *names, compare_models);
    models->names = names;
    for (size_t i = 0; i < count; i++)
        if (i == 0 || !same_stem(names[i], names[models->count - 1])) names[models->count++] = names[i];
    if (count) models->common = common_words(models);
    return true;
}

/* ---- Choosing ---- */

/* What sets a model's name apart. */
static ud_text label_of(const struct models *models, const char *name) {
    const char *base = base_name(name);
    return (ud_text){base + models->common, stem_length(base) - models->common};
}

static bool text_is(ud_text text, const char *tag) {
    return strlen(tag) == text.length && strncasecmp(text.data, tag, text.length) == 0;
}

enum fit { FIT_NONE, FIT_WORD, FIT_LAST_WORD, FIT_LABEL, FIT_NAME };

/* An underscore does not end a word, or Q4_K would pick Q4_K_S. */
static enum fit fit_of(const struct models *models, const char *name, const char *tag) {
    const size_t stem = stem_length(name), length = strlen(tag);
    if (strcasecmp(name, tag) == 0 || strcasecmp(base_name(name), tag) == 0) return FIT_NAME;
    if (text_is(label_of(models, name), tag)) return FIT_LABEL;
    enum fit fit = FIT_NONE;
    for (size_t at = 0; length && at + length <= stem; at++) {
        const bool starts = at == 0 || strchr(SEPARATORS, name[at - 1]), last = at + length == stem;
        if (starts && (last || strchr("-./", name[at + length])) &&
            text_is((ud_text){name + at, length}, tag))
            fit = last ? FIT_LAST_WORD : FIT_WORD;
    }
    return fit;
}

/* Moves those that fit best to the front, and counts them. With none, the order stays. */
static size_t keep_best(struct models *models, const char *tag) {
    enum fit best = FIT_WORD;
    size_t count = 0;
    for (size_t i = 0; i < models->count; i++) best = MAX(best, fit_of(models, models->names[i], tag));
    for (size_t i = 0; i < models->count; i++) {
        const char *name = models->names[i];
        if (fit_of(models, name, tag) != best) continue;
        models->names[i] = models->names[count];
        models->names[count++] = name;
    }
    return count;
}

static bool fail_choice(const char *model, const struct models *models, const char *tag, size_t fitting,
                        ud_error *error) {
    const bool ambiguous = tag && fitting > 1;
    struct buffer list = {0};
    for (size_t i = 0; i < (ambiguous ? fitting : models->count); i++) {
        const char *name = models->names[i];
        const ud_text text = ambiguous ? (ud_text){name, strlen(name)} : label_of(models, name);
        buffer_printf(&list, "%s%.*s", i ? ", " : "", (int)text.length, text.data);
    }
    if (models->count == 0)
        error_set(error, UD_ERR_NOT_FOUND, "%s has no GGUF model", model);
    else if (!tag)
        error_set(error, UD_ERR_INVALID,
                  "%s has several GGUF models; add a colon and one of these to --model-path: %s", model,
                  buffer_string(&list));
    else
        error_set(error, ambiguous ? UD_ERR_INVALID : UD_ERR_NOT_FOUND,
                  "%s has %s tagged \"%.100s\"; put one of these after the colon: %s", model,
                  ambiguous ? "several GGUF models" : "no GGUF model", tag, buffer_string(&list));
    buffer_free(&list);
    return false;
}

static bool add_splits(const char *model, json_t *present, const char *any, json_t *chosen, ud_error *error) {
    const int count = gguf_split_count(any);
    char *name = strdup(any);
    bool ok = name || FAIL_MEMORY(error, "a list of files");
    for (int number = 1; ok && number <= count; number++) {
        if (count > 1) gguf_name_split(name, number);
        ok = json_object_get(present, name)
                 ? add_name(chosen, name, error)
                 : FAIL(error, UD_ERR_NOT_FOUND, "%s lacks %.300s, one of %d splits", model, name, count);
    }
    free(name);
    return ok;
}

json_t *gguf_choose(const char *model, json_t *present, const char *tag, const char *usual, ud_error *error) {
    struct models models = {0};
    json_t *chosen = json_object();
    bool ok = chosen ? list_models(&models, present, error) : FAIL_MEMORY(error, "a list of files");
    if (ok) {
        const char *sought = tag ? tag : models.count > 1 ? usual : NULL;
        const size_t fitting = sought ? keep_best(&models, sought) : models.count;
        ok = fitting == 1 ? add_splits(model, present, models.names[0], chosen, error)
                          : fail_choice(model, &models, tag, fitting, error);
    }
    free((void *)models.names);
    if (ok) return chosen;
    json_decref(chosen);
    return NULL;
}
