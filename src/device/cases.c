#include "device/cases.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"

struct matrix_case matrix_case_of(const struct matrix_source *source) {
    struct matrix_case matrix = {.use = source->use,
                                 .columns = (int)source->weights[0]->columns,
                                 .group_count = source->group_count,
                                 .dtype = source->dtype,
                                 .activation = source->activation,
                                 .precise = source->precise};
    for (int i = 0; i < MAX_MATRIX_PARTS && source->weights[i]; i++) {
        const struct quantization *quantization = source->weights[i]->quantization;
        matrix.part_rows[i] = (int)source->weights[i]->rows;
        matrix.biased |= source->biases[i] != NULL;
        if (!quantization) continue;
        matrix.formats[i] = quantization->format;
        matrix.reordered |= quantization->column_order != NULL;
    }
    return matrix;
}

bool matrix_cases_alike(const struct matrix_case *a, const struct matrix_case *b) {
    for (int i = 0; i < MAX_MATRIX_PARTS; i++)
        if (a->part_rows[i] != b->part_rows[i] || !quant_formats_equal(&a->formats[i], &b->formats[i]))
            return false;
    return a->use == b->use && a->columns == b->columns && a->group_count == b->group_count &&
           a->dtype == b->dtype && a->biased == b->biased && a->precise == b->precise &&
           a->activation.kind == b->activation.kind && a->activation.alpha == b->activation.alpha &&
           a->activation.limit == b->activation.limit;
}

bool matrix_case_is_quantized(const struct matrix_case *matrix) {
    bool quantized = false;
    for (int i = 0; i < MAX_MATRIX_PARTS; i++) quantized |= matrix->formats[i].name != NULL;
    return quantized;
}

double matrix_case_rows(const struct matrix_case *matrix) {
    double rows = 0;
    for (int i = 0; i < MAX_MATRIX_PARTS; i++) rows += matrix->part_rows[i];
    return rows * matrix->group_count;
}

double matrix_case_bytes(const struct matrix_case *matrix) {
    double bytes = 0;
    for (int i = 0; i < MAX_MATRIX_PARTS; i++)
        bytes += matrix->part_rows[i] * (matrix->formats[i].name
                                             ? quant_packed_bytes(&matrix->formats[i], matrix->columns)
                                             : (double)(matrix->columns * dtype_size(matrix->dtype)));
    return bytes * matrix->group_count;
}

static bool same_heads(const struct op_case *a, const struct op_case *b) {
    return a->heads.heads == b->heads.heads && a->heads.kv_heads == b->heads.kv_heads &&
           a->heads.key_size == b->heads.key_size && a->heads.value_size == b->heads.value_size &&
           a->heads.value_in_key == b->heads.value_in_key && a->tree == b->tree &&
           a->head_norms == b->head_norms && a->interleaved == b->interleaved && a->sinks == b->sinks &&
           a->rotary_size == b->rotary_size && a->window == b->window &&
           a->query_head_size == b->query_head_size;
}

static bool same_routing(const struct routing *a, const struct routing *b) {
    return a->experts == b->experts && a->top_k == b->top_k && a->scoring == b->scoring &&
           a->groups == b->groups && a->kept_groups == b->kept_groups && a->group_top == b->group_top &&
           a->renormalize == b->renormalize && a->scale == b->scale;
}

static bool same_case(const struct op_case *a, const struct op_case *b) {
    return a->kind == b->kind && matrix_cases_alike(&a->matrix, &b->matrix) &&
           a->matrix.reordered == b->matrix.reordered && a->width == b->width && a->biased == b->biased &&
           a->scaled == b->scaled && same_heads(a, b) && same_routing(&a->routing, &b->routing) &&
           a->shared == b->shared && a->shared_gate == b->shared_gate && a->vision == b->vision;
}

bool case_list_add(struct case_list *list, const struct op_case *op, ud_error *error) {
    for (size_t i = 0; i < list->count; i++) {
        if (!same_case(&list->cases[i], op)) continue;
        list->cases[i].instances += op->instances;
        return true;
    }
    if (!ARRAY_RESERVE(list->cases, list->capacity, list->count + 1))
        return FAIL_MEMORY(error, "the list of operations");

    size_t at = list->count++;
    for (; at > 0 && list->cases[at - 1].kind > op->kind; at--) list->cases[at] = list->cases[at - 1];
    list->cases[at] = *op;
    return true;
}

void case_list_free(struct case_list *list) {
    free(list->cases);
    *list = (struct case_list){0};
}

PRINTF_LIKE(2, 3) static void append(char *text, const char *format, ...) {
    const size_t length = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + length, CASE_TEXT_SIZE - length, format, arguments);
    va_end(arguments);
}

static void describe_matrix(const struct matrix_case *matrix, char *text) {
    static const char *const activations[ACTIVATION_COUNT] = {
        [ACTIVATION_SWIGLU] = "SwiGLU",
        [ACTIVATION_GEGLU] = "GeGLU",
        [ACTIVATION_SWIGLU_OAI] = "SwiGLU-OAI",
        [ACTIVATION_CLAMP_AFTER] = "SwiGLU clamped after",
        [ACTIVATION_CLAMP_BEFORE] = "SwiGLU clamped before",
        [ACTIVATION_SITU] = "SiTU",
    };
    if (matrix->use == MATRIX_HEADS || matrix->use == MATRIX_EXPERTS)
        append(text, ", %d %s", matrix->group_count, matrix->use == MATRIX_HEADS ? "heads" : "experts");
    append(text, ", %.0f x %d", matrix_case_rows(matrix) / matrix->group_count, matrix->columns);
    const char *last = "";
    for (int i = 0; i < MAX_MATRIX_PARTS && matrix->part_rows[i]; i++) {
        const char *name = matrix->formats[i].name ? matrix->formats[i].name : dtype_name(matrix->dtype);
        if (strcmp(name, last) != 0) append(text, "%s%s", i ? "+" : " ", name);
        last = name;
    }
    if (matrix->reordered) append(text, ", act-order");
    if (matrix->biased) append(text, ", bias");
    if (matrix->activation.kind != ACTIVATION_NONE)
        append(text, ", %s", activations[matrix->activation.kind]);
}

static void describe_heads(const struct op_case *op, char *text) {
    append(text, ", %d/%d heads of %d", op->heads.heads, op->heads.kv_heads, op->heads.key_size);
    if (op->heads.value_size != op->heads.key_size) append(text, "/%d", op->heads.value_size);
    if (op->tree) append(text, ", tree");
    if (op->window) append(text, ", window %d", op->window);
    if (op->sinks) append(text, ", sinks");
    if (op->head_norms) append(text, ", norms");
    if (op->rotary_size)
        append(text, ", rotary %d%s", op->rotary_size, op->interleaved ? " interleaved" : "");
}

static void describe_routing(const struct routing *routing, char *text) {
    static const char *const scorings[SCORING_COUNT] = {[SCORING_SOFTMAX] = "softmax",
                                                        [SCORING_SIGMOID] = "sigmoid",
                                                        [SCORING_SQRT_SOFTPLUS] = "sqrt-softplus"};
    append(text, ", %s", scorings[routing->scoring]);
    if (routing->kept_groups < routing->groups)
        append(text, ", %d of %d groups", routing->kept_groups, routing->groups);
    if (routing->renormalize) append(text, ", renormalized");
}

void case_describe(const struct op_case *op, char text[CASE_TEXT_SIZE]) {
    static const char *const names[OP_KIND_COUNT] = {
        [OP_EMBED] = "embed",
        [OP_GATHER_ROWS] = "gather_rows",
        [OP_COPY_COLUMNS] = "copy_columns",
        [OP_ADD_NORM] = "add_norm",
        [OP_LINEAR] = "linear",
        [OP_ATTENTION] = "attention",
        [OP_SPLIT_QKV] = "split_qkv",
        [OP_SPLIT_LATENT] = "split_latent",
        [OP_COPY_KV] = "copy_kv",
        [OP_ROUTE] = "route",
        [OP_PERMUTE] = "permute and combine",
        [OP_PICK_TOKENS] = "pick_tokens",
        [OP_FUSED_MLP] = "fused mlp",
        [OP_REPLAY] = "replay",
    };
    static const char *const vision_names[] = {
        [VISION_LAYER_NORM] = "layer_norm",
        [VISION_GELU] = "gelu",
        [VISION_PLACE_ROWS] = "place_rows",
        [VISION_ROTATE] = "rotate_patches",
        [VISION_ATTEND] = "attend_patches",
        [VISION_ATTEND_GRID] = "attend_patches on a grid",
        [VISION_ATTEND_WINDOWS] = "attend_patches in windows",
    };
    snprintf(text, CASE_TEXT_SIZE, "%s", op->kind == OP_VISION ? vision_names[op->vision] : names[op->kind]);
    if (op->matrix.columns) describe_matrix(&op->matrix, text);
    if (op->heads.heads) describe_heads(op, text);
    if (op->routing.experts) append(text, ", %d of %d experts", op->routing.top_k, op->routing.experts);
    if (op->kind == OP_ROUTE) describe_routing(&op->routing, text);
    if (op->width) append(text, ", width %d", op->width);
    if (op->biased) append(text, ", bias");
    if (op->scaled) append(text, ", scaled");
    if (op->shared) append(text, op->shared_gate ? ", gated shared expert" : ", shared expert");
}
