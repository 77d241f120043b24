/* Finds an encoder's tensors, among them those of shapes that no decoder has. */
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/tensor_read.h"
#include "models/vision/internal.h"

enum { MAX_NAME = 192 };

void *wire_memory(struct encoder *encoder, size_t count, size_t item_size) {
    struct loader *loader = &encoder->loader;
    void *memory = loader->failed
                       ? NULL
                       : arena_alloc(&encoder->arena, count, item_size, "the image encoder", loader->error);
    loader->failed = !memory;
    return memory;
}

void wire_case(struct encoder *encoder, struct op_case op) {
    struct loader *loader = &encoder->loader;
    loader->failed = loader->failed || !case_list_add(&encoder->cases, &op, loader->error);
}

void wire_layer_norm(struct encoder *encoder, const char *module, int width, struct norm_weights *target) {
    char name[MAX_NAME];
    snprintf(name, sizeof name, "%s.weight", module);
    loader_add_vector(&encoder->loader, name, width, &target->weight);
    snprintf(name, sizeof name, "%s.bias", module);
    loader_add_vector(&encoder->loader, name, width, &target->bias);
    wire_case(encoder, (struct op_case){OP_VISION, .vision = VISION_LAYER_NORM, .width = width});
}

void wire_linear(struct encoder *encoder, const char *module, int rows, int columns,
                 struct device_matrix **target) {
    const struct linear_spec spec = {.parts = {{module, rows}}, .columns = columns, .biased = true};
    loader_add_linear(&encoder->loader, &spec, target);
}

static size_t rank_of(const struct sizes *sizes) {
    size_t rank = 0;
    while (rank < COUNT_OF(sizes->of) && sizes->of[rank]) rank++;
    return rank;
}

static size_t count_of(const struct sizes *sizes) {
    size_t count = 1;
    for (size_t i = 0; i < rank_of(sizes); i++) count *= sizes->of[i];
    return count;
}

const struct tensor *wire_array(struct encoder *encoder, const char *name, struct sizes sizes,
                                size_t columns) {
    struct loader *loader = &encoder->loader;
    char whole[sizeof loader->prefix + MAX_NAME];
    snprintf(whole, sizeof whole, "%s%s", loader->prefix, name);
    const struct tensor *tensor =
        loader->failed
            ? NULL
            : checkpoint_array(loader->checkpoint, whole, rank_of(&sizes), sizes.of, columns, loader->error);
    loader->failed = !tensor;
    return tensor;
}

const float *wire_table(struct encoder *encoder, const char *name, struct sizes sizes) {
    const struct tensor *tensor = wire_array(encoder, name, sizes, count_of(&sizes));
    float *values = wire_memory(encoder, count_of(&sizes), sizeof *values);
    encoder->loader.failed = !values || !tensor_read_floats(tensor, values, encoder->loader.error);
    return values;
}

struct reordered_tensor {
    struct tensor tensor;
    const struct tensor *stored;
    size_t channels;
};

static bool read_reordered(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                           ud_error *error) {
    const struct reordered_tensor *self = (const struct reordered_tensor *)tensor;
    const size_t size = dtype_size(tensor->dtype), taps = tensor->columns / self->channels;
    char *stored = allocate_zeroed(row_count, tensor->columns * size, tensor->name, error), *to = out;
    const bool read = stored && self->stored->read(self->stored, first_row, row_count, stored, error);
    for (size_t row = 0; read && row < row_count; row++)
        for (size_t tap = 0; tap < taps; tap++)
            for (size_t channel = 0; channel < self->channels; channel++, to += size)
                memcpy(to, stored + ((row * self->channels + channel) * taps + tap) * size, size);
    free(stored);
    return read;
}

void wire_convolution(struct encoder *encoder, const char *module, struct sizes sizes, bool biased,
                      bool channels_last, struct device_matrix **target) {
    char name[MAX_NAME];
    snprintf(name, sizeof name, "%s.weight", module);
    const struct tensor *weights = wire_array(encoder, name, sizes, count_of(&sizes) / sizes.of[0]);
    struct reordered_tensor *reordered = channels_last ? wire_memory(encoder, 1, sizeof *reordered) : NULL;
    if (reordered) {
        *reordered = (struct reordered_tensor){*weights, weights, sizes.of[1]};
        reordered->tensor.read = read_reordered;
        weights = &reordered->tensor;
    }
    struct sliced_spec spec = {.weights = {slice_whole(weights)}};
    if (biased)
        spec.biases[0] =
            slice_whole(loader_find(&encoder->loader, 0, 0, (int)sizes.of[0], "%s.bias", module));
    loader_add_sliced(&encoder->loader, &spec, target);
}
