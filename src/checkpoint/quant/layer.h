/* The stored tensors of one linear layer, or of one fused stack of experts, found by the suffixes of
 * layouts.h. */
#pragma once

#include "checkpoint/catalog.h"

enum { MAX_TENSOR_NAME = 256 };

struct stored_layer {
    const struct catalog *catalog;
    char weight[MAX_TENSOR_NAME];
    char module[MAX_TENSOR_NAME]; /* the weight's name without ".weight", which a fused stack may lack */
    struct tensor_shape shape;    /* that the config calls for */
};

/* `name` is the weight's, or else the module's followed by `ending`. */
void layer_init(struct stored_layer *layer, const struct catalog *catalog, const char *name,
                const char *ending);

/* NULL if it is not there. */
struct stored_tensor *layer_peek(const struct stored_layer *layer, const char *suffix);

/* These mark the tensor as used. It must be there, and of `type` unless that is NULL. */
struct stored_tensor *layer_need(const struct stored_layer *layer, const char *suffix, const char *type,
                                 ud_error *error);
bool layer_read_numbers(const struct stored_layer *layer, const char *suffix, size_t count, double *out,
                        ud_error *error);

/* These do too, if it is there. */
void layer_set_aside(const struct stored_layer *layer, const char *suffix);
bool layer_check_zeros(const struct stored_layer *layer, const char *suffix, ud_error *error);

bool stored_is(const struct stored_tensor *stored, const char *type);

/* Writers differ over axes of length 1, so those are not compared. */
bool stored_has_shape(const struct stored_tensor *stored, size_t rank, const uint64_t *shape);

/* Marks it as used. */
bool stored_check_zeros(struct stored_tensor *stored, ud_error *error);

/* Sets the error to "tensor NAME in FILE PROBLEM". */
void stored_reject(const struct stored_tensor *stored, ud_error *error, ud_status status, const char *problem,
                   ...) PRINTF_LIKE(4, 5);
#define FAIL_STORED(...) (stored_reject(__VA_ARGS__), false)

#define USE_SOUND_COPY "the checkpoint is damaged, so download or quantize it again"
