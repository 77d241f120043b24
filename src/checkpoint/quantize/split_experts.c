#include "checkpoint/quantize/split_experts.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/shards.h"
#include "checkpoint/tensor_view.h"

#define EXPERTS ".experts."

enum { GATE, UP, DOWN, PRODUCTS, MAX_NAME = 256 };

static const char *const fused_names[][2] = {{"experts.gate_up_proj", "experts.down_proj"},
                                             {"input_linear.weight", "output_linear.weight"}};

/* Each of the two modules that hold experts has its own customary names for their products. */
static const char *const usual_names[PRODUCTS] = {"gate_proj", "up_proj", "down_proj"};
static const char *const mixtral_names[PRODUCTS] = {"w1", "w3", "w2"};

struct split_checkpoint {
    struct checkpoint base;
    struct checkpoint *stored;
    struct experts_config config;
    struct sliced_tensor *tensors;

    /* A transposed expert must be read whole. Experts load in turn, so one is kept. */
    pthread_rwlock_t lock;
    const struct sliced_tensor *staged;
    struct tensor_view view;
};

struct sliced_tensor {
    struct tensor tensor;
    struct split_checkpoint *owner;
    struct sliced_tensor *next;
    struct tensor_slice slice;
    char name[];
};

struct expert_name {
    char stack[MAX_NAME]; /* the fused tensor's name */
    size_t expert;
    int product;
    bool bias;
};

static bool has_in_module(const struct checkpoint *stored, const char *name, int module_length,
                          const char *rest) {
    char joined[MAX_NAME];
    snprintf(joined, sizeof joined, "%.*s.%s", module_length, name, rest);
    return checkpoint_has(stored, joined);
}

/* NULL unless the module's experts are fused. Where no name is there, as in a dummy, the config decides. */
static const char *const *find_fused(const struct split_checkpoint *split, const char *name,
                                     int module_length) {
    const char *const *found = split->config.fused_transposed ? fused_names[0] : NULL;
    for (size_t i = 0; i < COUNT_OF(fused_names); i++)
        if (has_in_module(split->stored, name, module_length, fused_names[i][0])) found = fused_names[i];
    const bool separate = has_in_module(split->stored, name, module_length, "experts.0.down_proj.weight") ||
                          has_in_module(split->stored, name, module_length, "experts.0.w2.weight");
    return separate ? NULL : found;
}

/* Whether this is MODULE.experts.N.PRODUCT.weight, or its bias, and is part of a fused tensor. */
static bool parse_name(const struct split_checkpoint *split, const char *name, struct expert_name *parsed) {
    const char *experts = strstr(name, EXPERTS);
    const char *const *fused = experts ? find_fused(split, name, (int)(experts - name)) : NULL;
    if (!fused) return false;
    const char *const *products = strstr(name, ".block_sparse_moe.") ? mixtral_names : usual_names;
    char *rest, ending[32];
    parsed->expert = strtoul(experts + strlen(EXPERTS), &rest, 10);
    parsed->bias = name_ends_with(name, ".bias");
    for (parsed->product = 0; parsed->product < PRODUCTS; parsed->product++) {
        snprintf(ending, sizeof ending, ".%s.%s", products[parsed->product],
                 parsed->bias ? "bias" : "weight");
        if (strcmp(rest, ending) != 0) continue;
        snprintf(parsed->stack, sizeof parsed->stack, "%.*s.%s%s", (int)(experts - name), name,
                 fused[parsed->product == DOWN], parsed->bias ? "_bias" : "");
        return parsed->expert < (size_t)split->config.routing.experts;
    }
    return false;
}

static bool read_unstaged(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                          ud_error *error) {
    struct tensor_view view;
    /* A bias is one row here, but its slice is a column. */
    const struct tensor_slice *slice = &((const struct sliced_tensor *)tensor)->slice;
    const size_t scale = slice->count / tensor->rows;
    const bool read = tensor_view_open(&view, slice, error) &&
                      view.tensor.read(&view.tensor, first_row * scale, row_count * scale, out, error);
    tensor_view_close(&view);
    return read;
}

/* A gate and its up are read by turns, and come from one run of rows. */
static bool is_staged(const struct split_checkpoint *split, const struct tensor_slice *slice) {
    return split->staged && split->staged->slice.first_row == slice->first_row &&
           strcmp(split->staged->slice.source->name, slice->source->name) == 0;
}

static bool read_staged(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                        ud_error *error) {
    const struct sliced_tensor *expert = (const struct sliced_tensor *)tensor;
    struct split_checkpoint *split = expert->owner;
    pthread_rwlock_rdlock(&split->lock);
    if (!is_staged(split, &expert->slice)) {
        pthread_rwlock_unlock(&split->lock);
        pthread_rwlock_wrlock(&split->lock);
    }
    if (!is_staged(split, &expert->slice)) {
        tensor_view_close(&split->view);
        split->staged = tensor_view_open(&split->view, &expert->slice, error) ? expert : NULL;
    }
    struct tensor_view view = split->view;
    view.slice = expert->slice;
    const bool read = split->staged && view.tensor.read(&view.tensor, first_row, row_count, out, error);
    pthread_rwlock_unlock(&split->lock);
    return read;
}

static const struct tensor *take_stack(struct split_checkpoint *split, const struct expert_name *parsed,
                                       struct tensor_shape shape, ud_error *error) {
    const size_t count = split->config.routing.experts, sides = parsed->product == DOWN ? 1 : 2;
    if (parsed->bias)
        return checkpoint_matrix(split->stored, parsed->stack, count, sides * shape.columns, error);
    const size_t outputs = sides * shape.rows;
    return split->config.fused_transposed
               ? checkpoint_stack(split->stored, parsed->stack, count, shape.columns, outputs, error)
               : checkpoint_stack(split->stored, parsed->stack, count, outputs, shape.columns, error);
}

static struct tensor_slice slice_product(const struct experts_config *config, const struct tensor *stack,
                                         const struct expert_name *parsed) {
    const size_t rows = stack->rows / config->routing.experts;
    const struct tensor_slice whole =
        slice_rows(stack, parsed->expert * rows, rows, config->fused_transposed || parsed->bias);
    return parsed->product == DOWN ? whole : slice_half(whole, parsed->product, config->interleaved);
}

static const struct tensor *take(struct checkpoint *base, const char *name, struct tensor_shape shape,
                                 ud_error *error) {
    struct split_checkpoint *split = (struct split_checkpoint *)base;
    struct expert_name parsed;
    const bool fused = parse_name(split, name, &parsed);
    const struct tensor *source = fused ? take_stack(split, &parsed, shape, error)
                                        : split->stored->ops->take(split->stored, name, shape, error);
    if (!source || source->quantization || strcmp(source->name, name) == 0) return source;
    struct sliced_tensor *made = allocate_zeroed(1, sizeof *made + strlen(name) + 1, name, error);
    if (!made) return NULL;
    const bool staged = fused && split->config.fused_transposed && !parsed.bias;
    *made = (struct sliced_tensor){.tensor = {made->name, source->dtype, shape.count * shape.rows,
                                              shape.columns, staged ? read_staged : read_unstaged, NULL},
                                   .owner = split,
                                   .next = split->tensors,
                                   .slice = fused ? slice_product(&split->config, source, &parsed)
                                                  : slice_whole(source)};
    memcpy(made->name, name, strlen(name) + 1);
    split->tensors = made;
    return &made->tensor;
}

static bool has(const struct checkpoint *base, const char *name) {
    const struct split_checkpoint *split = (const struct split_checkpoint *)base;
    struct expert_name parsed;
    return checkpoint_has(split->stored, name) ||
           (parse_name(split, name, &parsed) && (!parsed.bias || split->config.expert_bias));
}

static const char *next_unused(const struct checkpoint *base, size_t *cursor) {
    return checkpoint_next_unused(((const struct split_checkpoint *)base)->stored, cursor);
}

static void close_split(struct checkpoint *base) {
    struct split_checkpoint *split = (struct split_checkpoint *)base;
    for (struct sliced_tensor *expert = split->tensors, *next; expert; expert = next) {
        next = expert->next;
        free(expert);
    }
    tensor_view_close(&split->view);
    pthread_rwlock_destroy(&split->lock);
    checkpoint_close(split->stored);
    free(split);
}

struct checkpoint *split_experts_open(struct checkpoint *stored, const struct experts_config *config,
                                      ud_error *error) {
    static const struct checkpoint_ops ops = {close_split, has, take, next_unused};
    struct split_checkpoint *split = allocate_zeroed(1, sizeof *split, "a checkpoint", error);
    if (!split) {
        checkpoint_close(stored);
        return NULL;
    }
    *split = (struct split_checkpoint){.base.ops = &ops, .stored = stored, .config = *config};
    pthread_rwlock_init(&split->lock, NULL);
    return &split->base;
}
