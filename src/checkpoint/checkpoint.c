#include "checkpoint/checkpoint.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "checkpoint/dummy.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/shards.h"

#define USE_UNQUANTIZED "use a release of the model in BF16, F16 or F32"
#define USE_MATCHING_FILES "check that config.json and the weights are of the same model"

struct checkpoint {
    char *folder; /* NULL for a dummy */
    struct catalog catalog;
    enum dtype dummy_dtype;
    struct dummy_tensor *dummies;
};

static bool read_headers(struct checkpoint *checkpoint, json_t *shards, ud_error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(shards, name, value) {
        const struct weight_file *file =
            catalog_open_file(&checkpoint->catalog, checkpoint->folder, name, error);
        if (!file || !safetensors_read_header(file, &checkpoint->catalog, error)) return false;
    }
    return catalog_seal(&checkpoint->catalog, error);
}

static bool read_folder(struct checkpoint *checkpoint, const char *folder, ud_error *error) {
    if (!checkpoint || !(checkpoint->folder = strdup(folder))) return FAIL_MEMORY(error, "a checkpoint");
    json_t *present = shards_list_folder(folder, error);
    json_t *shards = present ? shards_choose(folder, present, folder, error) : NULL;
    bool ok = shards && read_headers(checkpoint, shards, error);
    json_decref(shards);
    json_decref(present);
    return ok;
}

struct checkpoint *checkpoint_open(const char *folder, ud_error *error) {
    struct checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (read_folder(checkpoint, folder, error)) return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

struct checkpoint *checkpoint_open_dummy(enum dtype dtype, ud_error *error) {
    struct checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (checkpoint)
        checkpoint->dummy_dtype = dtype;
    else
        error_set(error, UD_ERR_MEMORY, "out of memory for a checkpoint");
    return checkpoint;
}

void checkpoint_close(struct checkpoint *checkpoint) {
    if (!checkpoint) return;
    catalog_free(&checkpoint->catalog);
    dummy_tensors_free(checkpoint->dummies);
    free(checkpoint->folder);
    free(checkpoint);
}

bool checkpoint_has(const struct checkpoint *checkpoint, const char *name) {
    return catalog_find(&checkpoint->catalog, name) != NULL;
}

static bool read_stored(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                        ud_error *error) {
    const struct stored_tensor *stored = (const struct stored_tensor *)tensor;
    size_t row_size = tensor->columns * dtype_size(tensor->dtype);
    return tensor_check_rows(tensor, first_row, row_count, error) &&
           weight_file_read(stored->file, stored->offset + first_row * row_size, row_count * row_size, out,
                            error);
}

static void explain_missing(const struct checkpoint *checkpoint, const char *name, ud_error *error) {
    /* GPTQ, AWQ and compressed-tensors keep LAYER.weight under these names. */
    static const char *const packed_names[] = {"qweight", "weight_packed"};
    const char *dot = strrchr(name, '.');
    for (size_t i = 0; dot && i < COUNT_OF(packed_names); i++) {
        char packed[256];
        snprintf(packed, sizeof packed, "%.*s.%s", (int)(dot - name), name, packed_names[i]);
        if (checkpoint_has(checkpoint, packed)) {
            error_set(error, UD_ERR_UNSUPPORTED,
                      "tensor %s in %s is quantized, which is not supported; " USE_UNQUANTIZED, packed,
                      checkpoint->folder);
            return;
        }
    }
    error_set(error, UD_ERR_NOT_FOUND, "tensor %s is missing from %s; " USE_MATCHING_FILES, name,
              checkpoint->folder);
}

static void append_shape(struct buffer *text, size_t rank, const uint64_t *shape) {
    buffer_append_byte(text, '[');
    for (size_t i = 0; i < MIN(rank, (size_t)KEPT_DIMENSIONS); i++)
        buffer_printf(text, "%s%" PRIu64, i ? ", " : "", shape[i]);
    buffer_append_string(text, rank > KEPT_DIMENSIONS ? ", ...]" : "]");
}

static bool check_stored(const struct stored_tensor *stored, size_t rank, const uint64_t *shape,
                         ud_error *error) {
    const char *name = stored->tensor.name, *path = stored->file->path;
    if (stored->type->dtype == DTYPE_COUNT)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "tensor %s in %s is %s as %s, which is not supported; " USE_UNQUANTIZED, name, path,
                    stored->type->bits < 64 ? "quantized" : "stored", stored->type->name);
    if (stored->rank == rank && memcmp(stored->shape, shape, rank * sizeof *shape) == 0) return true;

    struct buffer shapes = {0};
    append_shape(&shapes, stored->rank, stored->shape);
    buffer_append_string(&shapes, ", but the config calls for ");
    append_shape(&shapes, rank, shape);
    error_set(error, UD_ERR_INVALID, "tensor %s in %s has shape %s; " USE_MATCHING_FILES, name, path,
              buffer_string(&shapes));
    buffer_free(&shapes);
    return false;
}

/* The shape's last `rank` numbers count; those before are 1. */
static const struct tensor *take(struct checkpoint *checkpoint, const char *name, size_t rank,
                                 const uint64_t shape[3], ud_error *error) {
    const size_t rows = shape[0] * shape[1], columns = shape[2];
    if (!checkpoint->folder)
        return dummy_tensor_add(&checkpoint->dummies, name, checkpoint->dummy_dtype, rank, rows, columns,
                                error);

    struct stored_tensor *stored = catalog_find(&checkpoint->catalog, name);
    if (!stored) explain_missing(checkpoint, name, error);
    if (!stored || !check_stored(stored, rank, shape + 3 - rank, error)) return NULL;
    stored->tensor = (struct tensor){stored->tensor.name, stored->type->dtype, rows, columns, read_stored};
    stored->used = true;
    return &stored->tensor;
}

const struct tensor *checkpoint_stack(struct checkpoint *checkpoint, const char *name, size_t count,
                                      size_t rows, size_t columns, ud_error *error) {
    return take(checkpoint, name, 3, (const uint64_t[]){count, rows, columns}, error);
}

const struct tensor *checkpoint_matrix(struct checkpoint *checkpoint, const char *name, size_t rows,
                                       size_t columns, ud_error *error) {
    return take(checkpoint, name, 2, (const uint64_t[]){1, rows, columns}, error);
}

const struct tensor *checkpoint_vector(struct checkpoint *checkpoint, const char *name, size_t length,
                                       ud_error *error) {
    return take(checkpoint, name, 1, (const uint64_t[]){1, 1, length}, error);
}

const char *checkpoint_next_unused(const struct checkpoint *checkpoint, size_t *cursor) {
    while (*cursor < checkpoint->catalog.count) {
        const struct stored_tensor *stored = &checkpoint->catalog.tensors[(*cursor)++];
        if (!stored->used) return stored->tensor.name;
    }
    return NULL;
}
