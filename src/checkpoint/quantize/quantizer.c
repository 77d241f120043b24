#include "checkpoint/quantize/quantizer.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "checkpoint/quantize/factors.h"
#include "checkpoint/quantize/rounding.h"
#include "checkpoint/quantize/split_experts.h"
#include "checkpoint/shards.h"
#include "checkpoint/tensor_read.h"

#define LAYERS "model.layers."

enum { MAX_NAME = 256 };

enum producer_kind {
    FROM_NORM,   /* named within the layer */
    FROM_VALUES, /* attention's, which several heads may share; named beside the matrix */
    FROM_UP,     /* through the activation; likewise */
};

/* Every matrix of a block, by the end of its name, and what produces its input. */
static const struct matrix_rule {
    const char *ending, *producer;
    enum producer_kind kind;
    bool quantized;
} rules[] = {
    {".q_proj.weight", "input_layernorm", FROM_NORM, true},
    {".k_proj.weight", "input_layernorm", FROM_NORM, true},
    {".v_proj.weight", "input_layernorm", FROM_NORM, true},
    {".q_a_proj.weight", "input_layernorm", FROM_NORM, true},
    {".kv_a_proj_with_mqa.weight", "input_layernorm", FROM_NORM, true},
    {".q_b_proj.weight", "self_attn.q_a_layernorm", FROM_NORM, true},
    {".kv_b_proj.weight", NULL, FROM_NORM, false}, /* is multiplied from both sides */
    {".k_b_proj.weight", NULL, FROM_NORM, false},
    {".v_b_proj.weight", NULL, FROM_NORM, false},
    {".o_proj.weight", "v_proj", FROM_VALUES, true},
    {".gate_proj.weight", "post_attention_layernorm", FROM_NORM, true},
    {".up_proj.weight", "post_attention_layernorm", FROM_NORM, true},
    {".down_proj.weight", "up_proj", FROM_UP, true},
    {".w1.weight", "post_attention_layernorm", FROM_NORM, true},
    {".w3.weight", "post_attention_layernorm", FROM_NORM, true},
    {".w2.weight", "w3", FROM_UP, true},
    {".gate.weight", "post_attention_layernorm", FROM_NORM, false},
    {".router.weight", "post_attention_layernorm", FROM_NORM, false},
    {".router.layer.weight", "post_attention_layernorm", FROM_NORM, false},
    {".shared_expert_gate.weight", "post_attention_layernorm", FROM_NORM, false},
};

/* A norm or a matrix, as the producer of other matrices' inputs. */
struct module {
    const struct tensor *weight; /* as stored; NULL if the model has no such module */
    bool observed;
    struct factors factors;
    struct input_profile profile;
};

struct made_tensor {
    struct tensor tensor;
    struct quantization quantization;
    const struct quant_target *target;
    const struct tensor *source;
    size_t rank;
    const struct module *module, *producer; /* the second may be NULL */
};

struct quantizer {
    struct checkpoint base;
    struct checkpoint *source;
    const struct quant_target *target;
    const struct model_config *config;
    const struct catalog *catalog;

    json_t *module_numbers; /* by name */
    struct module **modules;
    struct made_tensor **tensors;
    size_t module_count, module_capacity, tensor_count, tensor_capacity;
};

/* ---- Reading ---- */

/* A vector's outputs are its columns. */
static float factor_at(const struct made_tensor *made, size_t row, size_t column) {
    const float *inputs = made->producer ? made->producer->factors.inputs : NULL;
    const float *outputs = made->module->factors.outputs;
    return (inputs ? inputs[column] : 1) / (outputs ? outputs[made->rank == 1 ? column : row] : 1);
}

static bool read_floats(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                        ud_error *error) {
    const struct made_tensor *made = (const struct made_tensor *)tensor;
    if (!made->source->read(made->source, first_row, row_count, out, error)) return false;
    if (!made->producer && !made->module->factors.outputs) return true;
    for (size_t row = 0, at = 0; row < row_count; row++)
        for (size_t column = 0; column < tensor->columns; column++, at++)
            dtype_set(tensor->dtype, out, at,
                      dtype_get(tensor->dtype, out, at) * factor_at(made, first_row + row, column));
    return true;
}

/* `stored` has room for the rows as floats. */
static bool read_columns(const struct made_tensor *made, size_t first_row, size_t row_count, void *stored,
                         struct weight_column *weights, ud_error *error) {
    const struct tensor *source = made->source;
    const float *inputs = made->producer->factors.inputs, *outputs = made->module->factors.outputs;
    if (!tensor_read_finite(source, first_row, row_count, source->dtype, stored, NULL, error)) return false;
    if (row_count < ROUNDED_ROWS) memset(weights, 0, source->columns * sizeof *weights);
    for (size_t row = 0; row < row_count; row++) {
        const float factor = outputs ? 1 / outputs[first_row + row] : 1;
        for (size_t i = 0; i < source->columns; i++)
            weights[i].rows[row] = dtype_get(source->dtype, stored, row * source->columns + i) * factor *
                                   (inputs ? inputs[i] : 1);
    }
    return true;
}

static bool read_codes(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                       ud_error *error) {
    const struct made_tensor *made = (const struct made_tensor *)tensor;
    const size_t columns = tensor->columns, row_bytes = quant_row_bytes(&made->target->format, columns);
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    struct weight_column *stored =
        malloc((columns + rounding_columns(made->target, columns)) * sizeof *stored);
    bool read = stored || FAIL_MEMORY(error, tensor->name);
    for (size_t done = 0, count; read && done < row_count; done += count) {
        count = MIN(row_count - done, (size_t)ROUNDED_ROWS);
        read = read_columns(made, first_row + done, count, stored, stored + columns, error);
        if (read)
            round_rows(made->target, &made->producer->profile, stored + columns, columns, count,
                       (char *)out + done * row_bytes);
    }
    free(stored);
    return read;
}

/* ---- Wiring ---- */

static const struct matrix_rule *find_rule(const char *name) {
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (name_ends_with(name, rules[i].ending)) return &rules[i];
    return NULL;
}

static size_t module_length(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? (size_t)(dot - name) : strlen(name);
}

static struct module *find_module(struct quantizer *quantizer, const char *name, size_t length,
                                  ud_error *error) {
    const json_t *number = json_object_getn(quantizer->module_numbers, name, length);
    if (number) return quantizer->modules[json_integer_value(number)];
    struct module *module = calloc(1, sizeof *module);
    const size_t count = quantizer->module_count;
    if (module &&
        array_reserve((void *)&quantizer->modules, &quantizer->module_capacity, count + 1,
                      sizeof(struct module *)) &&
        json_object_setn_new(quantizer->module_numbers, name, length, json_integer((json_int_t)count)) == 0)
        return quantizer->modules[quantizer->module_count++] = module;
    free(module);
    error_set_memory(error, "the list of tensors");
    return NULL;
}

static struct module *find_producer(struct quantizer *quantizer, const char *name,
                                    const struct matrix_rule *rule, ud_error *error) {
    const size_t stem = rule->kind == FROM_NORM ? strlen(LAYERS) + strcspn(name + strlen(LAYERS), ".")
                                                : strlen(name) - strlen(rule->ending);
    char producer[MAX_NAME];
    snprintf(producer, sizeof producer, "%.*s.%s", (int)stem, name, rule->producer);
    return find_module(quantizer, producer, strlen(producer), error);
}

static bool connect(struct quantizer *quantizer, struct made_tensor *made, const char *name,
                    ud_error *error) {
    struct module *module = find_module(quantizer, name, module_length(name), error);
    if (!(made->module = module)) return false;
    if (name_ends_with(name, ".weight")) module->weight = made->source;
    if (made->rank == 1 || strncmp(name, LAYERS, strlen(LAYERS)) != 0) return true;

    /* An unknown matrix might read an input whose size is about to change. */
    const struct matrix_rule *rule = find_rule(name);
    if (!rule)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "there is no rule for quantizing tensor %s; leave out --quantization", name);
    if (rule->producer && !(made->producer = find_producer(quantizer, name, rule, error))) return false;
    if (rule->quantized) {
        made->quantization =
            (struct quantization){.format = quantizer->target->format, .read_codes = read_codes};
        made->tensor.quantization = &made->quantization;
        made->tensor.dtype = DTYPE_F32;
        made->tensor.read = quant_read_weights;
    }
    return true;
}

static const struct tensor *take(struct checkpoint *base, const char *name, struct tensor_shape shape,
                                 ud_error *error) {
    struct quantizer *quantizer = (struct quantizer *)base;
    const struct tensor *last =
        quantizer->tensor_count ? &quantizer->tensors[quantizer->tensor_count - 1]->tensor : NULL;
    if (last && strcmp(last->name, name) == 0) return last; /* a head is looked at before it is wired */
    const struct tensor *source = quantizer->source->ops->take(quantizer->source, name, shape, error);
    if (!source) return NULL;
    if (source->quantization) {
        error_set(error, UD_ERR_INVALID,
                  "--quantization %s needs float weights, but tensor %s is already %s; leave the flag out",
                  quantizer->target->format.name, source->name, source->quantization->format.name);
        return NULL;
    }
    struct made_tensor *made = malloc(sizeof *made);
    if (!made || !array_reserve((void *)&quantizer->tensors, &quantizer->tensor_capacity,
                                quantizer->tensor_count + 1, sizeof(struct made_tensor *))) {
        free(made);
        error_set_memory(error, "the list of tensors");
        return NULL;
    }
    quantizer->tensors[quantizer->tensor_count++] = made;
    *made = (struct made_tensor){
        .tensor = *source, .target = quantizer->target, .source = source, .rank = shape.rank};
    made->tensor.read = read_floats;
    return connect(quantizer, made, name, error) ? &made->tensor : NULL;
}

/* ---- Calibration ---- */

static bool is_linear_in_up(struct activation activation) {
    return activation.kind == ACTIVATION_NONE || activation.kind == ACTIVATION_SWIGLU ||
           activation.kind == ACTIVATION_GEGLU;
}

static bool can_fold(const struct quantizer *quantizer, const char *name, const struct matrix_rule *rule,
                     const struct module *producer) {
    const struct layer_config *layer = &quantizer->config->layers[strtoul(name + strlen(LAYERS), NULL, 10)];
    return producer->weight && (rule->kind != FROM_UP || (is_linear_in_up(layer->activation) &&
                                                          is_linear_in_up(layer->shared_activation)));
}

static bool choose_factors(struct quantizer *quantizer, const char *name, const struct matrix_rule *rule,
                           struct module *producer, const struct input_samples *samples, ud_error *error) {
    const struct model_config *config = quantizer->config;
    const struct module *consumer = find_module(quantizer, name, module_length(name), error);
    if (!consumer) return false;
    const struct factor_site site = {
        .head_size = rule->kind == FROM_VALUES ? config->head_size : 1,
        .sharing_heads = rule->kind == FROM_VALUES ? config->head_count / config->kv_head_count : 1,
        .norm = rule->kind == FROM_NORM ? producer->weight : NULL,
        .only_consumer = rule->kind == FROM_UP ? consumer->weight : NULL};
    return factors_choose(&producer->factors, quantizer->target, &site, samples, error);
}

bool quantizer_observe(struct checkpoint *checkpoint, const char *weight_name,
                       const struct input_samples *samples, struct thread_pool *pool, ud_error *error) {
    struct quantizer *quantizer = (struct quantizer *)checkpoint;
    const struct matrix_rule *rule = find_rule(weight_name);
    if (!rule || !rule->producer) return true;
    struct module *producer = find_producer(quantizer, weight_name, rule, error);
    if (!producer || producer->observed) return producer != NULL;
    producer->observed = true;
    if (!dtype_all_finite(DTYPE_F32, samples->values, samples->count * samples->columns))
        return FAIL(error, UD_ERR_CORRUPT,
                    "the inputs of tensor %s are not finite; check the weights before it", weight_name);
    const int rank = quantizer->target->rank;
    return (!can_fold(quantizer, weight_name, rule, producer) ||
            choose_factors(quantizer, weight_name, rule, producer, samples, error)) &&
           (!rank ||
            input_profile_build(&producer->profile, samples, producer->factors.inputs, rank, pool, error));
}

/* ---- The checkpoint ---- */

static bool has(const struct checkpoint *base, const char *name) {
    return checkpoint_has(((const struct quantizer *)base)->source, name);
}

static const char *next_unused(const struct checkpoint *base, size_t *cursor) {
    return checkpoint_next_unused(((const struct quantizer *)base)->source, cursor);
}

static void close_quantizer(struct checkpoint *base) {
    struct quantizer *quantizer = (struct quantizer *)base;
    for (size_t i = 0; i < quantizer->module_count; i++) {
        struct module *module = quantizer->modules[i];
        factors_free(&module->factors);
        input_profile_free(&module->profile);
        free(module);
    }
    for (size_t i = 0; i < quantizer->tensor_count; i++) free(quantizer->tensors[i]);
    free((void *)quantizer->modules);
    free((void *)quantizer->tensors);
    json_decref(quantizer->module_numbers);
    checkpoint_close(quantizer->source);
    free(quantizer);
}

static const struct checkpoint_ops ops = {close_quantizer, has, take, next_unused};

struct checkpoint *quantizer_open(struct checkpoint *stored, const struct quant_target *target,
                                  const struct model_config *config, ud_error *error) {
    const struct catalog *catalog = stored->catalog;
    struct checkpoint *source = split_experts_open(stored, &config->experts, error);
    if (!source) return NULL;
    struct quantizer *quantizer = malloc(sizeof *quantizer);
    json_t *numbers = json_object();
    if (quantizer && numbers) {
        *quantizer = (struct quantizer){.base.ops = &ops,
                                        .source = source,
                                        .target = target,
                                        .config = config,
                                        .catalog = catalog,
                                        .module_numbers = numbers};
        return &quantizer->base;
    }
    free(quantizer);
    json_decref(numbers);
    checkpoint_close(source);
    error_set_memory(error, "a checkpoint");
    return NULL;
}

const struct quant_target *quantizer_target(const struct checkpoint *checkpoint) {
    return checkpoint->ops == &ops ? ((const struct quantizer *)checkpoint)->target : NULL;
}

struct checkpoint *quantizer_source(struct checkpoint *checkpoint) {
    return ((struct quantizer *)checkpoint)->source;
}

const struct tensor *quantizer_tensor(const struct checkpoint *checkpoint, size_t index, size_t *rank) {
    const struct quantizer *quantizer = (const struct quantizer *)checkpoint;
    if (index >= quantizer->tensor_count) return NULL;
    *rank = quantizer->tensors[index]->rank;
    return &quantizer->tensors[index]->tensor;
}

void quantizer_stored_name(const struct checkpoint *checkpoint, const struct tensor *tensor,
                           char name[MAX_STORED_NAME]) {
    vision_stored_name(((const struct quantizer *)checkpoint)->config->vision.kind, tensor->name, name);
}

const struct stored_tensor *quantizer_next_kept(const struct checkpoint *checkpoint, size_t *cursor) {
    const struct quantizer *quantizer = (const struct quantizer *)checkpoint;
    while (quantizer->catalog && *cursor < quantizer->catalog->count) {
        const struct stored_tensor *stored = &quantizer->catalog->tensors[(*cursor)++];
        if (vision_is_encoder_tensor(quantizer->config->vision.kind, stored->tensor.name) &&
            stored->type->dtype != DTYPE_COUNT && stored->rank <= KEPT_DIMENSIONS)
            return stored;
    }
    return NULL;
}
