#include "checkpoint/shards.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json_file.h"

#define SINGLE_FILE "model.safetensors"
#define PICKLE_FILE "pytorch_model.bin"
#define PICKLE_INDEX PICKLE_FILE ".index.json"
#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define NUMBERED_SHARD "*-" FIVE_DIGITS "-of-" FIVE_DIGITS ".safetensors"
#define ANY_FILE "*.safetensors"

/* ModelSlim's files come first, since the index of the model that they were made from may lie beside them. */
#define MODELSLIM "quant_model_weight"

/* Why a model may have no safetensors to load. */
static const struct other_format {
    const char *pattern, *explanation;
} other_formats[] = {
    {"adapter_model.*", "a LoRA adapter; merge it into its base model first"},
    {"*.gguf", "a GGUF file; give --model-path that file, or use --load-format gguf"},
    {"pytorch_model*.bin", "a part of a PyTorch checkpoint; add its " PICKLE_INDEX},
    {"*.pt", "a PyTorch pickle; use the model's safetensors release"},
    {"*.pth", "a PyTorch pickle; use the model's safetensors release"},
};

bool name_stays_inside(const char *name) {
    for (const char *part = name;; part++) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) return false; /* empty, "." or ".." */
        part += length;
        if (!*part) return true;
    }
}

bool name_ends_with(const char *name, const char *ending) {
    size_t length = strlen(name), ending_length = strlen(ending);
    return length >= ending_length && strcmp(name + length - ending_length, ending) == 0;
}

/* Wildcards match neither hidden files, such as macOS's ._NAME, nor files in subfolders. */
static bool matches(const char *name, const char *pattern) {
    return fnmatch(pattern, name, FNM_PERIOD | FNM_PATHNAME | FNM_CASEFOLD) == 0;
}

static bool add_name(void *set, const char *name, ud_error *error) {
    return json_object_set_new_nocheck(set, name, json_true()) == 0 || FAIL_MEMORY(error, "a list of files");
}

json_t *shards_list_folder(const char *folder, ud_error *error) {
    json_t *names = json_object();
    if (names ? folder_visit(folder, add_name, names, error) : FAIL_MEMORY(error, "a list of files"))
        return names;
    json_decref(names);
    return NULL;
}

static bool choose_mapped(json_t *weight_map, json_t *chosen, ud_error *error) {
    if (json_object_size(weight_map) == 0)
        return FAIL(error, UD_ERR_CORRUPT, "weight_map must map tensors to files; download the index again");
    const char *tensor;
    json_t *value;
    json_object_foreach(weight_map, tensor, value) {
        const char *shard = json_string_value(value);
        if (!shard || strlen(shard) != json_string_length(value))
            return FAIL(error, UD_ERR_CORRUPT,
                        "weight_map has no file name for %.200s; download the index again", tensor);
        if (!name_stays_inside(shard))
            return FAIL(error, UD_ERR_CORRUPT,
                        "weight_map names \"%.200s\", but a shard must be inside the model's folder; "
                        "correct the index",
                        shard);
        if (!add_name(chosen, shard, error)) return false;
    }
    return true;
}

static bool choose_indexed(const char *folder, const char *name, json_t *chosen, ud_error *error) {
    char *path = path_join(folder, name);
    if (!path) return FAIL_MEMORY(error, name);
    json_t *index = json_file_load(path, error);
    bool ok = index && (choose_mapped(json_object_get(index, "weight_map"), chosen, error) ||
                        FAIL_IN(error, "%s", path));
    json_decref(index);
    free(path);
    return ok;
}

static bool choose_matching(json_t *present, const char *pattern, json_t *chosen, ud_error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(present, name, value) {
        if (matches(name, pattern) && !matches(name, "adapter_model.*") && !add_name(chosen, name, error))
            return false;
    }
    return true;
}

static bool check_run_is_whole(const char *model, json_t *chosen, ud_error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(chosen, name, value) {
        size_t total = strtoul(name + strlen(name) - strlen("00000.safetensors"), NULL, 10);
        if (json_object_size(chosen) < total)
            return FAIL(error, UD_ERR_NOT_FOUND,
                        "%s has only %zu of the %zu shards that go with %s; download the rest", model,
                        json_object_size(chosen), total, name);
    }
    return true;
}

static bool explain_absence(const char *model, json_t *present, ud_error *error) {
    const char *name;
    json_t *value;
    for (size_t i = 0; i < COUNT_OF(other_formats); i++) {
        json_object_foreach(present, name, value) {
            if (matches(name, other_formats[i].pattern))
                return FAIL(error, UD_ERR_UNSUPPORTED, "%s has no safetensors weights, and %s is %s", model,
                            name, other_formats[i].explanation);
        }
    }
    return FAIL(error, UD_ERR_NOT_FOUND,
                "%s has neither " SINGLE_FILE " nor " SHARDS_INDEX
                "; add the weights, or run without any by --load-format dummy",
                model);
}

static bool any_matches(const json_t *present, const char *pattern) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)present, name, value) {
        if (matches(name, pattern)) return true;
    }
    return false;
}

const char *shards_needed_index(const json_t *present) {
    if (json_object_get(present, SINGLE_FILE) || any_matches(present, MODELSLIM ANY_FILE)) return NULL;
    if (json_object_get(present, SHARDS_INDEX)) return SHARDS_INDEX;
    const bool has_other = any_matches(present, ANY_FILE) || json_object_get(present, PICKLE_FILE);
    return !has_other && json_object_get(present, PICKLE_INDEX) ? PICKLE_INDEX : NULL;
}

static bool choose(const char *model, json_t *present, const char *folder, json_t *chosen, ud_error *error) {
    const bool modelslim = any_matches(present, MODELSLIM ANY_FILE);
    const char *index = shards_needed_index(present);
    if (index) return choose_indexed(folder, index, chosen, error);
    if (!modelslim && json_object_get(present, SINGLE_FILE)) return add_name(chosen, SINGLE_FILE, error);
    if (!choose_matching(present, modelslim ? MODELSLIM NUMBERED_SHARD : NUMBERED_SHARD, chosen, error))
        return false;
    if (json_object_size(chosen)) return check_run_is_whole(model, chosen, error);
    if (!choose_matching(present, modelslim ? MODELSLIM ANY_FILE : ANY_FILE, chosen, error)) return false;
    if (json_object_size(chosen)) return true;
    return json_object_get(present, PICKLE_FILE) ? add_name(chosen, PICKLE_FILE, error)
                                                 : explain_absence(model, present, error);
}

json_t *shards_choose(const char *model, json_t *present, const char *folder, ud_error *error) {
    json_t *chosen = json_object();
    if (chosen ? choose(model, present, folder, chosen, error) : FAIL_MEMORY(error, "a list of files"))
        return chosen;
    json_decref(chosen);
    return NULL;
}
