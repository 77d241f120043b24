/* The first stage: finds and checks tensors, and notes how each is to be kept and cut. */
#include "layers/loader.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "layers/pending_load.h"

enum { MAX_NAME = 256, ROWS_COMPARED = 16 };

/* Tables that older exporters saved, and that are computed from the config. */
static const char *const inert_suffixes[] = {"rotary_emb.inv_freq", "rotary_emb.cos_cached",
                                             "rotary_emb.sin_cached"};

void loader_set_prefix(struct loader *loader, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(loader->prefix, sizeof loader->prefix, format, arguments);
    va_end(arguments);
}

static void format_name(const struct loader *loader, char name[MAX_NAME], const char *format,
                        va_list arguments) {
    int length = snprintf(name, MAX_NAME, "%s", loader->prefix);
    vsnprintf(name + length, MAX_NAME - length, format, arguments);
}

bool loader_has(const struct loader *loader, const char *format, ...) {
    char name[MAX_NAME];
    va_list arguments;
    va_start(arguments, format);
    format_name(loader, name, format, arguments);
    va_end(arguments);
    return checkpoint_has(loader->checkpoint, name);
}

const struct tensor *loader_find(struct loader *loader, int stack, int rows, int columns, const char *format,
                                 ...) {
    if (loader->failed) return NULL;
    char name[MAX_NAME];
    va_list arguments;
    va_start(arguments, format);
    format_name(loader, name, format, arguments);
    va_end(arguments);
    const struct tensor *tensor =
        stack  ? checkpoint_stack(loader->checkpoint, name, stack, rows, columns, loader->error)
        : rows ? checkpoint_matrix(loader->checkpoint, name, rows, columns, loader->error)
               : checkpoint_vector(loader->checkpoint, name, columns, loader->error);
    loader->failed = !tensor;
    return tensor;
}

static void add(struct loader *loader, const struct pending_load *load) {
    if (!ARRAY_RESERVE(loader->pending, loader->pending_capacity, loader->pending_count + 1)) {
        error_set_memory(loader->error, "the list of tensors");
        loader->failed = true;
        return;
    }
    loader->pending[loader->pending_count] = *load;
    loader->pending[loader->pending_count++].elsewhere = loader->elsewhere;
}

static void add_vector(struct loader *loader, const struct tensor *tensor, struct device_vector **target) {
    if (tensor) add(loader, &(struct pending_load){.spec.weights = {slice_whole(tensor)}, .vector = target});
}

void loader_add_vector(struct loader *loader, const char *name, int length, struct device_vector **target) {
    add_vector(loader, loader_find(loader, 0, 0, length, "%s", name), target);
}

void loader_add_vector_share(struct loader *loader, const char *name, int length, struct share kept,
                             struct device_vector **target) {
    const struct tensor_slice slice =
        slice_cut_vector(slice_whole(loader_find(loader, 0, 0, length, "%s", name)), kept.first, kept.count);
    if (slice.source) add(loader, &(struct pending_load){.spec.weights = {slice}, .vector = target});
}

/* NULL if the module has none. */
static const struct tensor *find_bias(struct loader *loader, const char *module, int length, bool in_config) {
    if (!in_config && !loader_has(loader, "%s." EXTRA_BIAS, module)) return NULL;
    return loader_find(loader, 0, 0, length, "%s.%s", module, in_config ? "bias" : EXTRA_BIAS);
}

void loader_add_norm(struct loader *loader, const char *module, int length, struct norm_weights *target) {
    add_vector(loader, loader_find(loader, 0, 0, length, "%s.weight", module), &target->weight);
    const struct tensor *bias = find_bias(loader, module, length, false);
    add_vector(loader, bias, &target->bias);
    loader->biased_norms |= bias != NULL;
}

static bool same_format(const struct tensor_slice *a, const struct tensor_slice *b) {
    const struct quant_format *first = slice_format(a), *second = slice_format(b);
    return first && second ? quant_formats_equal(first, second) : first == second;
}

/* Whether a device can take the quantized parts of these groups as they are. */
static bool can_keep_codes(const struct loader *loader, const struct pending_load *groups, int count) {
    if (groups->spec.role.precise || groups->spec.role.use == MATRIX_HEADS) return false;
    for (int i = MAX_MATRIX_PARTS; i < count * MAX_MATRIX_PARTS; i++) {
        const struct tensor_slice *first = &groups->spec.weights[i % MAX_MATRIX_PARTS];
        const struct tensor_slice *other = &groups[i / MAX_MATRIX_PARTS].spec.weights[i % MAX_MATRIX_PARTS];
        if (same_format(first, other)) continue;
        log_line(
            loader->logger, LOG_WARNING,
            "%s and %s are not quantized alike, so their layer's experts are expanded, and take more memory",
            first->source->name, other->source->name);
        return false;
    }
    return true;
}

static enum dtype choose_dtype(const struct loader *loader, const struct pending_load *groups, int count) {
    if (groups->spec.role.precise) return DTYPE_F32;
    if (loader->dtype != DTYPE_COUNT) return loader->dtype;
    enum dtype dtype = DTYPE_COUNT;
    for (int i = 0; i < count * MAX_MATRIX_PARTS; i++) {
        const struct tensor *source = groups[i / MAX_MATRIX_PARTS].spec.weights[i % MAX_MATRIX_PARTS].source;
        /* Only float32 holds two different types exactly. */
        if (source && !source->quantization)
            dtype = dtype == DTYPE_COUNT || dtype == source->dtype ? source->dtype : DTYPE_F32;
    }
    return dtype == DTYPE_COUNT ? DTYPE_BF16 : dtype;
}

static double part_bytes(const struct tensor_slice *part, enum dtype dtype) {
    const struct quant_format *format = slice_format(part);
    const size_t columns = slice_columns(part);
    return (double)part->count *
           (format ? quant_packed_bytes(format, columns) : (double)(columns * dtype_size(dtype)));
}

static void tally_format(struct format_tally *tally, const char *name, double values) {
    int at = 0;
    while (at < tally->count && strcmp(tally->uses[at].name, name) != 0) at++;
    if (at == MAX_NAMED_FORMATS) return;
    if (at == tally->count) tally->uses[tally->count++].name = name;
    tally->uses[at].values += values;
}

static void count_matrix(struct loader *loader, const struct pending_load *groups, int count) {
    const struct matrix_role *role = &groups->spec.role;
    double values = 0, integers = 0, bytes = 0;
    loader->took_int8 = true;
    for (const struct pending_load *group = groups; group < groups + count; group++) {
        for (int i = 0; i < MAX_MATRIX_PARTS && group->spec.weights[i].source; i++) {
            const struct tensor_slice *part = &group->spec.weights[i];
            const struct quant_format *format = slice_format(part);
            const double size = (double)part->count * (double)slice_columns(part);
            values += size;
            if (format && format->codes != CODES_E4M3 && format->input != INPUT_MXFP8) integers += size;
            bytes += part_bytes(part, group->dtype);
            if (!role->precise)
                tally_format(&loader->formats, format ? format->name : dtype_name(group->dtype), size);
            loader->took_int8 &= format && format->input == INPUT_INT8;
        }
    }
    loader->bytes += bytes;
    if (role->groups_per_token) loader->expert_bytes += bytes;
    loader->used_values += role->groups_per_token ? values * role->groups_per_token / count : values;
    loader->used_integers += role->groups_per_token ? integers * role->groups_per_token / count : integers;
}

/* Cuts a group down to this rank's rows, and numbers it among this rank's groups. */
static void keep_share(struct loader *loader, struct pending_load *load) {
    struct sliced_spec *spec = &load->spec;
    struct matrix_role *role = &spec->role;
    const struct share groups =
        role->use == MATRIX_EXPERTS ? share_experts(&loader->ranks, role->group_count) : role->groups;
    load->elsewhere |=
        groups.count && (role->group < groups.first || role->group >= groups.first + groups.count);
    if (load->elsewhere) return;
    role->group -= groups.first;
    if (groups.count) role->group_count = groups.count;
    for (int i = 0; i < MAX_MATRIX_PARTS && spec->weights[i].source; i++) {
        const struct share rows =
            role->rows[i].count ? role->rows[i]
                                : share_columns(&loader->ranks, role->team, (int)spec->weights[i].count);
        spec->weights[i] = slice_cut(spec->weights[i], rows.first, rows.count);
        spec->biases[i] = slice_cut_vector(spec->biases[i], rows.first, rows.count);
        loader->kept_bytes += part_bytes(&spec->weights[i], load->dtype);
    }
}

/* Once the last group of a matrix is in, decides how they are all kept, counts them, and cuts them. */
static void settle_matrix(struct loader *loader, const struct matrix_role *role) {
    const int count = MAX(role->group_count, 1);
    struct pending_load *groups = &loader->pending[loader->pending_count - count];
    const bool expanded = !can_keep_codes(loader, groups, count);
    const enum dtype dtype = choose_dtype(loader, groups, count);
    for (struct pending_load *group = groups; group < groups + count; group++) {
        group->dtype = dtype;
        for (int i = 0; i < MAX_MATRIX_PARTS; i++) group->spec.weights[i].expanded = expanded;
    }
    if (!role->copy) count_matrix(loader, groups, count);
    for (struct pending_load *group = groups; group < groups + count; group++) keep_share(loader, group);
}

void loader_add_sliced(struct loader *loader, const struct sliced_spec *spec, struct device_matrix **target) {
    if (!loader->failed) add(loader, &(struct pending_load){.spec = *spec, .matrix = target});
    if (!loader->failed && spec->role.group + 1 >= spec->role.group_count) settle_matrix(loader, &spec->role);
}

void loader_add_linear(struct loader *loader, const struct linear_spec *spec, struct device_matrix **target) {
    struct sliced_spec sliced = {.role = spec->role};
    for (int i = 0; i < MAX_MATRIX_PARTS && spec->parts[i].name; i++) {
        const struct linear_part *part = &spec->parts[i];
        sliced.weights[i] =
            slice_whole(loader_find(loader, 0, part->rows, spec->columns, "%s.weight", part->name));
        sliced.biases[i] = slice_whole(find_bias(loader, part->name, part->rows, spec->biased));
    }
    loader_add_sliced(loader, &sliced, target);
}

bool loader_stores_another(struct loader *loader, const char *name, const struct tensor *embedding) {
    if (loader->failed || !loader_has(loader, "%s", name)) return false;
    const struct tensor *copy =
        loader_find(loader, 0, (int)embedding->rows, (int)embedding->columns, "%s", name);
    float *rows = copy ? allocate_zeroed(2 * embedding->columns, sizeof *rows, name, loader->error) : NULL;
    loader->failed = !rows;

    /* A head that was trained apart differs nearly everywhere, so a sample of rows tells. */
    bool differs = false;
    for (size_t i = 0; rows && i < ROWS_COMPARED && !differs && !loader->failed; i++) {
        size_t row = (embedding->rows - 1) * i / (ROWS_COMPARED - 1);
        float *other = rows + embedding->columns;
        loader->failed = !embedding->read(embedding, row, 1, rows, loader->error) ||
                         !copy->read(copy, row, 1, other, loader->error);
        for (size_t k = 0; k < embedding->columns && !loader->failed; k++)
            differs |= dtype_get(embedding->dtype, rows, k) != dtype_get(copy->dtype, other, k);
    }
    free(rows);
    if (differs)
        log_line(loader->logger, LOG_WARNING,
                 "tie_word_embeddings is true, but %s is stored with values of its own; using those", name);
    return differs;
}

static bool is_inert(const char *name, int first_spare_layer, int end_layer) {
    for (size_t i = 0, length = strlen(name); i < COUNT_OF(inert_suffixes); i++) {
        size_t suffix = strlen(inert_suffixes[i]);
        if (length >= suffix && strcmp(name + length - suffix, inert_suffixes[i]) == 0) return true;
    }
    if (strncmp(name, LAYER_PREFIX, strlen(LAYER_PREFIX)) != 0) return false;
    long layer = strtol(name + strlen(LAYER_PREFIX), NULL, 10);
    return layer >= first_spare_layer && layer < end_layer;
}

bool loader_check(struct loader *loader, int first_spare_layer, int end_layer) {
    size_t cursor = 0;
    if (loader->failed) return false;
    for (const char *name; (name = checkpoint_next_unused(loader->checkpoint, &cursor));)
        if (!is_inert(name, first_spare_layer, end_layer))
            return FAIL(loader->error, UD_ERR_UNSUPPORTED,
                        "the checkpoint holds tensor %s, for which its config describes no use; check that "
                        "config.json, or a GGUF file's metadata, belongs to these weights",
                        name);
    return true;
}

static int compare_uses(const void *left, const void *right) {
    const struct format_use *a = left, *b = right;
    return a->values == b->values ? strcmp(a->name, b->name) : a->values < b->values ? 1 : -1;
}

void loader_name_formats(const struct loader *loader, char *text, size_t size) {
    struct format_tally tally = loader->formats;
    qsort(tally.uses, tally.count, sizeof *tally.uses, compare_uses);
    *text = 0;
    for (int i = 0; i < tally.count; i++) {
        const size_t length = strlen(text);
        snprintf(text + length, size - length, "%s%s",
                 i == 0                ? ""
                 : i + 1 < tally.count ? ", "
                                       : " and ",
                 tally.uses[i].name);
    }
}

void loader_free(struct loader *loader) {
    free(loader->pending);
    loader->pending = NULL;
    loader->pending_count = loader->pending_capacity = 0;
}
