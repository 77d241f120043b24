#include "checkpoint/quant/layer.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/minifloat.h"
#include "checkpoint/shards.h"

enum { NUMBERS_AT_ONCE = 1024, MAX_SUFFIX = 32 };

void layer_init(struct stored_layer *layer, const struct catalog *catalog, const char *name,
                const char *ending) {
    const bool ends = name_ends_with(name, ending);
    const int length =
        (int)MIN(strlen(name) - (ends ? strlen(ending) : 0), (size_t)MAX_TENSOR_NAME - MAX_SUFFIX);
    *layer = (struct stored_layer){.catalog = catalog};
    snprintf(layer->module, sizeof layer->module, "%.*s", length, name);
    snprintf(layer->weight, sizeof layer->weight, "%.*s%s", length, name, ends ? ".weight" : "");
}

static const char *stem(const struct stored_layer *layer, const char *suffix) {
    return *suffix == '.' ? layer->module : layer->weight;
}

struct stored_tensor *layer_peek(const struct stored_layer *layer, const char *suffix) {
    char name[MAX_TENSOR_NAME + MAX_SUFFIX];
    snprintf(name, sizeof name, "%s%s", stem(layer, suffix), suffix);
    return catalog_find(layer->catalog, name);
}

bool stored_is(const struct stored_tensor *stored, const char *type) {
    return strcmp(stored->type->name, type) == 0;
}

void stored_reject(const struct stored_tensor *stored, ud_error *error, ud_status status, const char *problem,
                   ...) {
    char text[sizeof error->message];
    va_list arguments;
    va_start(arguments, problem);
    vsnprintf(text, sizeof text, problem, arguments);
    va_end(arguments);
    error_set(error, status, "tensor %s in %s %s", stored->tensor.name, stored->file->path, text);
}

struct stored_tensor *layer_need(const struct stored_layer *layer, const char *suffix, const char *type,
                                 ud_error *error) {
    struct stored_tensor *stored = layer_peek(layer, suffix);
    if (!stored) {
        error_set(error, UD_ERR_NOT_FOUND,
                  "tensor %s%s is missing, but the layer's quantization needs it; " USE_MATCHING_FILES,
                  stem(layer, suffix), suffix);
    } else if (type && !stored_is(stored, type)) {
        stored_reject(stored, error, UD_ERR_INVALID,
                      "is stored as %s, but the layer's quantization calls for %s; " USE_MATCHING_FILES,
                      stored->type->name, type);
    } else {
        stored->used = true;
        return stored;
    }
    return NULL;
}

void layer_set_aside(const struct stored_layer *layer, const char *suffix) {
    struct stored_tensor *stored = layer_peek(layer, suffix);
    if (stored) stored->used = true;
}

bool stored_has_shape(const struct stored_tensor *stored, size_t rank, const uint64_t *shape) {
    if (stored->rank > KEPT_DIMENSIONS) return false;
    for (size_t have = 0, want = 0;; have++, want++) {
        while (have < stored->rank && stored->shape[have] == 1) have++;
        while (want < rank && shape[want] == 1) want++;
        if (have == stored->rank || want == rank) return have == stored->rank && want == rank;
        if (stored->shape[have] != shape[want]) return false;
    }
}

/* ---- Small tensors, which writers store in whichever type they had at hand ---- */

union number_run {
    float floats[NUMBERS_AT_ONCE];
    int8_t bytes[NUMBERS_AT_ONCE];
    int32_t words[NUMBERS_AT_ONCE];
    int64_t longs[NUMBERS_AT_ONCE];
};

static bool holds_numbers(const struct stored_tensor *stored) {
    return stored->type->dtype != DTYPE_COUNT || stored_is(stored, "I8") || stored_is(stored, "I32") ||
           stored_is(stored, "I64") || stored_is(stored, "U8") || stored_is(stored, "F8_E4M3");
}

static double number_at(const struct stored_type *type, const union number_run *run, size_t index) {
    if (type->dtype != DTYPE_COUNT) return dtype_get(type->dtype, run, index);
    if (type->bits > 8) return type->bits == 32 ? run->words[index] : (double)run->longs[index];
    const uint8_t byte = (uint8_t)run->bytes[index];
    return *type->name == 'F' ? (double)e4m3_to_f32(byte) : *type->name == 'U' ? byte : run->bytes[index];
}

/* With no `out`, they must be zeros. */
static bool read_numbers(const struct stored_tensor *stored, double *out, ud_error *error) {
    if (!holds_numbers(stored))
        return FAIL_STORED(stored, error, UD_ERR_UNSUPPORTED,
                           "is stored as %s, but must hold floats or signed integers; " USE_MATCHING_FILES,
                           stored->type->name);
    const size_t size = stored->type->bits / 8, total = stored->size / size;
    union number_run run;
    for (size_t i = 0; i < total; i++) {
        if (i % NUMBERS_AT_ONCE == 0 &&
            !weight_file_read(stored->file, stored->offset + i * size,
                              MIN(total - i, (size_t)NUMBERS_AT_ONCE) * size, &run, error))
            return false;
        const double number = number_at(stored->type, &run, i % NUMBERS_AT_ONCE);
        if (!isfinite(number))
            return FAIL_STORED(stored, error, UD_ERR_CORRUPT, "holds a NaN or an infinity; " USE_SOUND_COPY);
        if (out)
            out[i] = number;
        else if (number != 0)
            return FAIL_STORED(
                stored, error, UD_ERR_UNSUPPORTED,
                "holds %g, but only zeros are supported there; quantize the model symmetrically", number);
    }
    return true;
}

bool layer_read_numbers(const struct stored_layer *layer, const char *suffix, size_t count, double *out,
                        ud_error *error) {
    const struct stored_tensor *stored = layer_need(layer, suffix, NULL, error);
    const uint64_t length = count;
    if (!stored) return false;
    return stored_has_shape(stored, 1, &length) ? read_numbers(stored, out, error)
                                                : FAIL_SHAPE(stored, 1, &length, error);
}

bool stored_check_zeros(struct stored_tensor *stored, ud_error *error) {
    stored->used = true;
    return read_numbers(stored, NULL, error);
}

bool layer_check_zeros(const struct stored_layer *layer, const char *suffix, ud_error *error) {
    struct stored_tensor *stored = layer_peek(layer, suffix);
    return !stored || stored_check_zeros(stored, error);
}
