/* A folder of safetensors files or of PyTorch's, as a checkpoint. */
#include "checkpoint/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/pickle/pickle.h"
#include "checkpoint/quant/scheme.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/shards.h"

#define UNDESCRIBED "but no quantization config describes it; " USE_MATCHING_FILES

struct folder_checkpoint {
    struct checkpoint base;
    char *folder;
    struct catalog catalog;
};

static bool read_headers(struct folder_checkpoint *checkpoint, json_t *shards, ud_error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(shards, name, value) {
        const struct weight_file *file =
            catalog_open_file(&checkpoint->catalog, checkpoint->folder, name, error);
        const bool pickled = name_ends_with(name, ".bin");
        if (!file ||
            !(pickled ? pickle_read_header : safetensors_read_header)(file, &checkpoint->catalog, error))
            return false;
    }
    return catalog_seal(&checkpoint->catalog, error);
}

static bool read_folder(struct folder_checkpoint *checkpoint, const char *folder, json_t *present,
                        ud_error *error) {
    if (!(checkpoint->folder = strdup(folder))) return FAIL_MEMORY(error, "a checkpoint");
    json_t *shards = shards_choose(folder, present, folder, error);
    bool ok = shards && read_headers(checkpoint, shards, error);
    json_decref(shards);
    return ok;
}

static void close_folder(struct checkpoint *base) {
    struct folder_checkpoint *checkpoint = (struct folder_checkpoint *)base;
    catalog_free(&checkpoint->catalog);
    free(checkpoint->folder);
    free(checkpoint);
}

static bool has(const struct checkpoint *base, const char *name) {
    return catalog_find(&((const struct folder_checkpoint *)base)->catalog, name) != NULL;
}

static bool read_stored(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                        ud_error *error) {
    const struct stored_tensor *stored = (const struct stored_tensor *)tensor;
    size_t row_size = tensor->columns * dtype_size(tensor->dtype);
    return tensor_check_rows(tensor, first_row, row_count, error) &&
           weight_file_read(stored->file, stored->offset + first_row * row_size, row_count * row_size, out,
                            error);
}

static void explain_missing(const struct folder_checkpoint *checkpoint, const char *name, ud_error *error) {
    /* GPTQ, AWQ and compressed-tensors keep LAYER.weight under these names. */
    static const char *const packed_names[] = {"qweight", "weight_packed"};
    const char *dot = strrchr(name, '.');
    for (size_t i = 0; dot && i < COUNT_OF(packed_names); i++) {
        char packed[256];
        snprintf(packed, sizeof packed, "%.*s.%s", (int)(dot - name), name, packed_names[i]);
        if (has(&checkpoint->base, packed)) {
            error_set(error, UD_ERR_UNSUPPORTED, "tensor %s in %s is quantized, " UNDESCRIBED, packed,
                      checkpoint->folder);
            return;
        }
    }
    error_set(error, UD_ERR_NOT_FOUND, "tensor %s is missing from %s; " USE_MATCHING_FILES, name,
              checkpoint->folder);
}

static bool check_stored(const struct stored_tensor *stored, size_t rank, const uint64_t *shape,
                         ud_error *error) {
    const char *name = stored->tensor.name, *path = stored->file->path;
    if (stored->type->dtype == DTYPE_COUNT && stored->type->bits < 64)
        return FAIL(error, UD_ERR_UNSUPPORTED, "tensor %s in %s is quantized as %s, " UNDESCRIBED, name, path,
                    stored->type->name);
    if (stored->type->dtype == DTYPE_COUNT)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "tensor %s in %s is stored as %s, which is not supported; use a release of the model in "
                    "BF16, F16 or F32",
                    name, path, stored->type->name);
    return (stored->rank == rank && memcmp(stored->shape, shape, rank * sizeof *shape) == 0) ||
           FAIL_SHAPE(stored, rank, shape, error);
}

static const struct tensor *use(struct stored_tensor *stored, size_t rows, size_t columns) {
    stored->tensor =
        (struct tensor){stored->tensor.name, stored->type->dtype, rows, columns, read_stored, NULL};
    stored->used = true;
    return &stored->tensor;
}

const struct tensor *checkpoint_array(struct checkpoint *checkpoint, const char *name, size_t rank,
                                      const uint64_t *sizes, size_t columns, ud_error *error) {
    struct stored_tensor *stored = checkpoint->catalog ? catalog_find(checkpoint->catalog, name) : NULL;
    size_t count = 1;
    for (size_t i = 0; i < rank; i++) count *= sizes[i];
    if (!stored) return checkpoint_matrix(checkpoint, name, count / columns, columns, error);
    return check_stored(stored, rank, sizes, error) ? use(stored, count / columns, columns) : NULL;
}

static const struct tensor *take(struct checkpoint *base, const char *name, struct tensor_shape shape,
                                 ud_error *error) {
    struct folder_checkpoint *checkpoint = (struct folder_checkpoint *)base;
    const uint64_t sizes[] = {shape.count, shape.rows, shape.columns};
    struct stored_tensor *stored = catalog_find(&checkpoint->catalog, name);
    if (!stored) explain_missing(checkpoint, name, error);
    if (!stored || !check_stored(stored, shape.rank, sizes + 3 - shape.rank, error)) return NULL;
    return use(stored, shape.count * shape.rows, shape.columns);
}

static const char *next_unused(const struct checkpoint *base, size_t *cursor) {
    const struct catalog *catalog = &((const struct folder_checkpoint *)base)->catalog;
    while (*cursor < catalog->count) {
        const struct stored_tensor *stored = &catalog->tensors[(*cursor)++];
        if (!stored->used) return stored->tensor.name;
    }
    return NULL;
}

struct checkpoint *checkpoint_open(const char *folder, ud_error *error) {
    static const struct checkpoint_ops ops = {close_folder, has, take, next_unused};
    struct folder_checkpoint *checkpoint = allocate_zeroed(1, sizeof *checkpoint, "a checkpoint", error);
    if (!checkpoint) return NULL;
    checkpoint->base.ops = &ops;
    json_t *present = shards_list_folder(folder, error);
    struct checkpoint *opened = NULL;
    if (present && read_folder(checkpoint, folder, present, error))
        opened = scheme_open(&checkpoint->base, &checkpoint->catalog, folder, present, error);
    else
        close_folder(&checkpoint->base);
    if (opened) opened->catalog = &checkpoint->catalog;
    json_decref(present);
    return opened;
}
