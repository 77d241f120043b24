#include "layers/loader.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"

enum { MAX_NAME = 256, ROWS_COMPARED = 16 };

/* Tables that older exporters saved, and that are computed from the config. */
static const char *const inert_suffixes[] = {"rotary_emb.inv_freq", "rotary_emb.cos_cached",
                                             "rotary_emb.sin_cached"};

struct pending_load {
    struct matrix_source source; /* a vector is its first weight */
    struct device_vector **vector;
    struct device_matrix **matrix;
};

void loader_set_prefix(struct loader *loader, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(loader->prefix, sizeof loader->prefix, format, arguments);
    va_end(arguments);
}

static const char *full_name(const struct loader *loader, const char *module, const char *kind,
                             char name[MAX_NAME]) {
    snprintf(name, MAX_NAME, "%s%s.%s", loader->prefix, module, kind);
    return name;
}

/* A vector has 0 rows. */
static const struct tensor *find(struct loader *loader, const char *module, const char *kind, int rows,
                                 int columns) {
    if (loader->failed) return NULL;
    char name[MAX_NAME];
    full_name(loader, module, kind, name);
    const struct tensor *tensor =
        rows ? checkpoint_matrix(loader->checkpoint, name, rows, columns, loader->error)
             : checkpoint_vector(loader->checkpoint, name, columns, loader->error);
    loader->failed = !tensor;
    return tensor;
}

static const struct matrix_source *add(struct loader *loader, struct pending_load load, size_t bytes) {
    if (loader->failed) return NULL;
    if (!ARRAY_RESERVE(loader->pending, loader->pending_capacity, loader->pending_count + 1)) {
        error_set_memory(loader->error, "the list of tensors");
        loader->failed = true;
        return NULL;
    }
    if (__builtin_add_overflow(loader->bytes, bytes, &loader->bytes)) loader->bytes = SIZE_MAX;
    loader->pending[loader->pending_count] = load;
    return &loader->pending[loader->pending_count++].source;
}

void loader_add_vector(struct loader *loader, const char *module, int length, struct device_vector **target) {
    struct pending_load load = {.source.weights = {find(loader, module, "weight", 0, length)},
                                .vector = target};
    add(loader, load, length * sizeof(float));
}

const struct matrix_source *loader_add_linear(struct loader *loader, const struct linear_spec *spec,
                                              struct device_matrix **target) {
    struct matrix_source source = {.activation = spec->activation};
    size_t rows = 0;
    for (int i = 0; i < MAX_MATRIX_PARTS && spec->parts[i].name; i++) {
        const struct linear_part *part = &spec->parts[i];
        source.weights[i] = find(loader, part->name, "weight", part->rows, spec->columns);
        if (spec->biased) source.biases[i] = find(loader, part->name, "bias", 0, part->rows);
        if (!source.weights[i]) return NULL;
        /* Only float32 holds both of two different types exactly. */
        source.dtype =
            i == 0 || source.weights[i]->dtype == source.dtype ? source.weights[i]->dtype : DTYPE_F32;
        rows += part->rows;
    }
    if (loader->dtype != DTYPE_COUNT) source.dtype = loader->dtype;
    return add(loader, (struct pending_load){.source = source, .matrix = target},
               rows * spec->columns * dtype_size(source.dtype));
}

bool loader_stores_another(struct loader *loader, const char *module, const struct tensor *embedding) {
    char name[MAX_NAME];
    if (loader->failed || !checkpoint_has(loader->checkpoint, full_name(loader, module, "weight", name)))
        return false;
    const struct tensor *copy = find(loader, module, "weight", (int)embedding->rows, (int)embedding->columns);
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

static bool is_inert(const char *name) {
    for (size_t i = 0, length = strlen(name); i < COUNT_OF(inert_suffixes); i++) {
        size_t suffix = strlen(inert_suffixes[i]);
        if (length >= suffix && strcmp(name + length - suffix, inert_suffixes[i]) == 0) return true;
    }
    return false;
}

bool loader_check(struct loader *loader) {
    size_t cursor = 0;
    if (loader->failed) return false;
    for (const char *name; (name = checkpoint_next_unused(loader->checkpoint, &cursor));)
        if (!is_inert(name))
            return FAIL(loader->error, UD_ERR_UNSUPPORTED,
                        "the checkpoint holds tensor %s, for which config.json describes no use; check that "
                        "the config belongs to these weights",
                        name);
    return true;
}

bool loader_run(struct loader *loader, struct device *device) {
    for (size_t i = 0; i < loader->pending_count; i++) {
        const struct pending_load *load = &loader->pending[i];
        bool loaded =
            load->vector
                ? (*load->vector =
                       device->ops->load_vector(device, load->source.weights[0], loader->error)) != NULL
                : (*load->matrix = device->ops->load_matrix(device, &load->source, loader->error)) != NULL;
        if (!loaded) return false;
    }
    return true;
}

void loader_free(struct loader *loader) {
    free(loader->pending);
}
