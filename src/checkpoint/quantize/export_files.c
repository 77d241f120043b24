#include <fnmatch.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json_text.h"
#include "checkpoint/quantize/export.h"
#include "checkpoint/quantize/quantizer.h"
#include "checkpoint/shards.h"

#define TEMPLATES "additional_chat_templates"

enum { MAX_CONFIG_BYTES = 256 << 20 };

/* Each list ends with NULL. A config's auto_map may name Python files. */
static const char *const model_files[] = {
    "generation_config.json", "*processor_config.json", "*.py", "LICENSE*", "NOTICE*", NULL};
static const char *const tokenizer_files[] = {"tokenizer.json",     "tokenizer_config.json",
                                              "tokenizer.model",    "special_tokens_map.json",
                                              "added_tokens.json",  "vocab.json",
                                              "merges.txt",         "chat_template.jinja",
                                              "chat_template.json", NULL};
static const char *const template_files[] = {"*.jinja", NULL};

static bool matches_any(const char *const *patterns, const char *name) {
    while (*patterns && fnmatch(*patterns, name, FNM_PERIOD) != 0) patterns++;
    return *patterns;
}

static bool copy_file(const struct export_job *job, const char *folder, const char *prefix, const char *name,
                      ud_error *error) {
    char *source = path_join(folder, name), *target = string_printf("%s%s", prefix, name);
    const bool copied = source && target
                            ? folder_exists(source) || new_folder_copy(job->folder, target, source, error)
                            : FAIL_MEMORY(error, name);
    free(source);
    free(target);
    return copied;
}

static bool copy_files(const struct export_job *job, const char *folder, const char *prefix,
                       const char *const *patterns, ud_error *error) {
    const enum path_kind kind = path_examine(folder, error);
    if (kind != PATH_FOLDER) return kind != PATH_UNKNOWN;
    json_t *present = shards_list_folder(folder, error), *value;
    bool copied = present != NULL;
    const char *name;
    json_object_foreach(present, name, value) {
        copied = copied && (!matches_any(patterns, name) || copy_file(job, folder, prefix, name, error));
    }
    json_decref(present);
    return copied;
}

/* ---- config.json ---- */

/* Of weights, or of the inputs that they multiply. */
static json_t *describe_values(const struct quant_format *format, bool inputs) {
    const bool microscaled = format->scales == SCALES_E8M0,
               grouped = microscaled || (!inputs && format->block);
    json_t *group_size = grouped ? json_integer(format->block) : NULL;
    if (grouped && !group_size) return NULL;
    return json_pack(microscaled ? "{si ss sb ss so* sb ss}" : "{si ss sb ss so* sb}", "num_bits",
                     inputs ? 8 : format->bits, "type", microscaled ? "float" : "int", "symmetric", true,
                     "strategy",
                     grouped  ? "group"
                     : inputs ? "token"
                              : "channel",
                     "group_size", group_size, "dynamic", inputs, "scale_dtype", "torch.uint8");
}

static bool list_module(json_t *names, const char *weight) {
    return json_array_append_new(names, json_stringn(weight, strrchr(weight, '.') - weight)) == 0;
}

/* The head is named even where it is the embedding, since other loaders make a module for it. */
static json_t *list_float_modules(const struct checkpoint *quantizer) {
    json_t *names = json_pack("[s]", "lm_head");
    const struct tensor *tensor;
    const struct stored_tensor *kept;
    bool listed = true;
    for (size_t i = 0, rank; listed && (tensor = quantizer_tensor(quantizer, i, &rank)); i++) {
        char name[MAX_STORED_NAME];
        quantizer_stored_name(quantizer, tensor, name);
        listed = rank == 1 || tensor->quantization || !strstr(name, ".layers.") || list_module(names, name);
    }
    for (size_t cursor = 0; listed && (kept = quantizer_next_kept(quantizer, &cursor));)
        listed = kept->rank != 2 || !name_ends_with(kept->tensor.name, ".weight") ||
                 list_module(names, kept->tensor.name);
    if (listed) return names;
    json_decref(names);
    return NULL;
}

/* An object with that one key, as text. */
static char *describe_quantization(const struct checkpoint *quantizer) {
    const struct quant_target *target = quantizer_target(quantizer);
    json_t *group = json_pack("{s[s] ss so so}", "targets", "Linear", "format", target->stored.format,
                              "weights", describe_values(&target->format, false), "input_activations",
                              describe_values(&target->format, true));
    json_t *root =
        json_pack("{s{ss ss ss s{so} so}}", "quantization_config", "quant_method", "compressed-tensors",
                  "format", target->stored.format, "quantization_status", "compressed", "config_groups",
                  "group_0", group, "ignore", list_float_modules(quantizer));
    char *text = json_print(root, JSON_INDENT(2));
    json_decref(root);
    return text;
}

/* The key is added to the text, since parsing and printing would respell its numbers. */
static bool write_config(const struct export_job *job, ud_error *error) {
    static const char name[] = "config.json";
    struct buffer text = {0};
    char *path = path_join(job->model_folder, name), *added = describe_quantization(job->quantizer);
    bool written =
        path && added ? file_read_text(path, MAX_CONFIG_BYTES, &text, error) : FAIL_MEMORY(error, name);
    if (written) {
        const char *end = strrchr(text.data, '}');
        while (end && end > text.data && strchr(" \t\r\n", end[-1])) end--;
        buffer_truncate(&text, end ? (size_t)(end - text.data) : 0);
        buffer_printf(&text, ",%s\n", added + 1);
        written = text.failed ? FAIL_MEMORY(error, name)
                              : new_folder_put(job->folder, name, text.data, text.length, error);
    }
    buffer_free(&text);
    free(added);
    free(path);
    return written;
}

bool export_other_files(const struct export_job *job, ud_error *error) {
    char *templates = path_join(job->tokenizer_folder, TEMPLATES);
    const bool written = (templates || FAIL_MEMORY(error, "a path")) &&
                         copy_files(job, job->model_folder, "", model_files, error) &&
                         copy_files(job, job->tokenizer_folder, "", tokenizer_files, error) &&
                         copy_files(job, templates, TEMPLATES "/", template_files, error) &&
                         write_config(job, error);
    free(templates);
    return written;
}
