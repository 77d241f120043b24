/* Made-up tensors, for running a model of which there is only a config. */
#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/shards.h"

/* Each random byte picks one of 256 evenly spaced values, kept ready in the tensor's type. One hash then
 * gives eight elements, and nothing is converted. */
enum { LEVELS = 256, PER_HASH = 8 };

struct dummy_tensor {
    struct tensor tensor;
    struct dummy_tensor *next;
    uint64_t key;
    union {
        float wide[LEVELS];
        uint16_t narrow[LEVELS];
    } levels;
    char name[];
};

ALWAYS_INLINE void fill_row(char *restrict out, const char *restrict levels, size_t element_size,
                            uint64_t key, size_t columns) {
    size_t whole = columns / PER_HASH;
    for (size_t group = 0; group < whole; group++) {
        uint64_t bits = random_at(key, group);
#pragma GCC unroll 8
        for (size_t i = 0; i < PER_HASH; i++, bits >>= 8, out += element_size)
            memcpy(out, levels + bits % LEVELS * element_size, element_size);
    }
    uint64_t bits = random_at(key, whole);
    for (size_t i = 0; i < columns % PER_HASH; i++, bits >>= 8, out += element_size)
        memcpy(out, levels + bits % LEVELS * element_size, element_size);
}

static bool read_dummy(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                       ud_error *error) {
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    const struct dummy_tensor *dummy = (const struct dummy_tensor *)tensor;
    const char *levels = (const char *)&dummy->levels;
    for (size_t row = 0; row < row_count; row++) {
        char *start = (char *)out + row * tensor->columns * dtype_size(tensor->dtype);
        uint64_t key = random_at(dummy->key, first_row + row);
        if (tensor->dtype == DTYPE_F32)
            fill_row(start, levels, sizeof(float), key, tensor->columns);
        else
            fill_row(start, levels, sizeof(uint16_t), key, tensor->columns);
    }
    return true;
}

static void set_levels(struct dummy_tensor *dummy, float centre, float reach) {
    for (size_t i = 0; i < LEVELS; i++)
        dtype_set(dummy->tensor.dtype, &dummy->levels, i, centre + reach * ((float)(2 * i + 1) / LEVELS - 1));
}

struct dummy_checkpoint {
    struct checkpoint base;
    enum dtype dtype;
    struct dummy_tensor *tensors;
};

static const struct tensor *take(struct checkpoint *base, const char *name, struct tensor_shape shape,
                                 ud_error *error) {
    struct dummy_checkpoint *checkpoint = (struct dummy_checkpoint *)base;
    size_t name_size = strlen(name) + 1;
    struct dummy_tensor *dummy = calloc(1, sizeof *dummy + name_size);
    if (!dummy) {
        error_set(error, UD_ERR_MEMORY, "out of memory for tensor %s", name);
        return NULL;
    }
    memcpy(dummy->name, name, name_size);
    dummy->tensor = (struct tensor){dummy->name,   checkpoint->dtype, shape.count * shape.rows,
                                    shape.columns, read_dummy,        NULL};
    for (const char *at = name; *at; at++) dummy->key = random_at(dummy->key, (unsigned char)*at);

    /* A variance of 1 / columns keeps an input's scale. */
    if (shape.rank >= 2)
        set_levels(dummy, 0, sqrtf(3.0f / (float)shape.columns));
    else if (name_ends_with(name, "bias"))
        set_levels(dummy, 0, 0.02f);
    else
        set_levels(dummy, 1, 0.1f);

    dummy->next = checkpoint->tensors;
    checkpoint->tensors = dummy;
    return &dummy->tensor;
}

static void close_dummy(struct checkpoint *base) {
    for (struct dummy_tensor *dummy = ((struct dummy_checkpoint *)base)->tensors, *next; dummy;
         dummy = next) {
        next = dummy->next;
        free(dummy);
    }
    free(base);
}

static bool has(const struct checkpoint *checkpoint, const char *name) {
    (void)checkpoint, (void)name;
    return false;
}

static const char *next_unused(const struct checkpoint *checkpoint, size_t *cursor) {
    (void)checkpoint;
    *cursor = 0;
    return NULL;
}

struct checkpoint *checkpoint_open_dummy(enum dtype dtype, ud_error *error) {
    static const struct checkpoint_ops ops = {close_dummy, has, take, next_unused};
    struct dummy_checkpoint *checkpoint = allocate_zeroed(1, sizeof *checkpoint, "a checkpoint", error);
    if (checkpoint) *checkpoint = (struct dummy_checkpoint){{.ops = &ops}, dtype, NULL};
    return (struct checkpoint *)checkpoint;
}
