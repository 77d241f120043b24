#include "checkpoint/dummy.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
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

const struct tensor *dummy_tensor_add(struct dummy_tensor **list, const char *name, enum dtype dtype,
                                      size_t rank, size_t rows, size_t columns, ud_error *error) {
    size_t name_size = strlen(name) + 1;
    struct dummy_tensor *dummy = calloc(1, sizeof *dummy + name_size);
    if (!dummy) {
        error_set(error, UD_ERR_MEMORY, "out of memory for tensor %s", name);
        return NULL;
    }
    memcpy(dummy->name, name, name_size);
    dummy->tensor = (struct tensor){dummy->name, dtype, rows, columns, read_dummy};
    for (const char *at = name; *at; at++) dummy->key = random_at(dummy->key, (unsigned char)*at);

    if (rank >= 2)
        set_levels(dummy, 0,
                   sqrtf(3.0f / (float)columns)); /* a variance of 1 / columns keeps an input's scale */
    else if (name_ends_with(name, "bias"))
        set_levels(dummy, 0, 0.02f);
    else
        set_levels(dummy, 1, 0.1f);

    dummy->next = *list;
    *list = dummy;
    return &dummy->tensor;
}

void dummy_tensors_free(struct dummy_tensor *list) {
    for (struct dummy_tensor *next; list; list = next) {
        next = list->next;
        free(list);
    }
}
