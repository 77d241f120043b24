/* Brings weights from a checkpoint to a device, in two stages. Wiring a model only notes what goes where, so
 * a missing or misshapen tensor, a stray one, or too little memory is found before anything large is read.
 *
 * Every rank wires the whole model, so that all check the same tensors and choose the same types. Each then
 * keeps, and reads, only its share.
 *
 * The first failure sticks and makes later calls do nothing, so that wiring reads as a plain list. */
#pragma once

#include "checkpoint/tensor_view.h"
#include "device/cases.h"
#include "layers/share.h"

#define LAYER_PREFIX "model.layers."

enum { MAX_NAMED_FORMATS = 32 };

struct format_tally {
    struct format_use {
        const char *name;
        double values;
    } uses[MAX_NAMED_FORMATS];
    int count;
};

struct loader {
    struct checkpoint *checkpoint;
    const struct logger *logger;
    enum dtype dtype; /* of matrices that are not quantized; DTYPE_COUNT keeps each as it is stored */
    struct model_ranks ranks;
    bool elsewhere; /* what follows belongs to another stage */
    ud_error *error;
    bool failed;
    bool biased_norms; /* some norm has a bias */

    char prefix[96]; /* of the names that follow */
    struct pending_load *pending;
    size_t pending_count, pending_capacity;
    double kept_bytes;    /* that this rank's matrices will take */
    double bytes;         /* of the whole model's */
    double expert_bytes;  /* of those, in matrices of which a token meets only some groups */
    double used_values;   /* that one token meets */
    double used_integers; /* of those, in formats that are multiplied as integers */
    struct format_tally formats;
    bool took_int8; /* every part of the last matrix takes INPUT_INT8 */
};

/* How a matrix is used, whatever it is read from. */
struct matrix_role {
    struct activation activation;
    int group,
        group_count; /* which of a stack of experts or heads this is, added in order; 0 and 0 for no stack */
    int groups_per_token; /* 0 is all */
    bool precise;         /* keep it in float32, with its inputs */
    enum matrix_use use;

    enum team team; /* that cuts each part's rows; experts' groups are shared out too */
    struct share rows[MAX_MATRIX_PARTS], groups; /* instead, where they have a count: what this rank keeps */
    bool copy;                                   /* of a matrix that is counted already */
};

/* A module with a ".weight" of [rows, columns], and maybe a ".bias". */
struct linear_part {
    const char *name;
    int rows;
};

struct linear_spec {
    struct linear_part parts[MAX_MATRIX_PARTS];
    int columns;
    bool biased;
    struct matrix_role role;
};

struct sliced_spec {
    struct tensor_slice weights[MAX_MATRIX_PARTS], biases[MAX_MATRIX_PARTS];
    struct matrix_role role;
};

struct norm_weights {
    struct device_vector *weight;
    struct device_vector *bias; /* NULL, unless a quantizer has added one */
};

void loader_set_prefix(struct loader *loader, const char *format, ...) PRINTF_LIKE(2, 3);

bool loader_has(const struct loader *loader, const char *format, ...) PRINTF_LIKE(2, 3);

/* A vector has 0 rows, and a matrix a stack of 0. NULL after any failure. */
const struct tensor *loader_find(struct loader *loader, int stack, int rows, int columns, const char *format,
                                 ...) PRINTF_LIKE(5, 6);

/* `target` is filled in by loader_run. */
void loader_add_vector(struct loader *loader, const char *name, int length, struct device_vector **target);
void loader_add_vector_share(struct loader *loader, const char *name, int length, struct share kept,
                             struct device_vector **target);
void loader_add_norm(struct loader *loader, const char *module, int length, struct norm_weights *target);
void loader_add_linear(struct loader *loader, const struct linear_spec *spec, struct device_matrix **target);
void loader_add_sliced(struct loader *loader, const struct sliced_spec *spec, struct device_matrix **target);

/* Whether a matrix that should be tied to the embedding is stored too, with other values. */
bool loader_stores_another(struct loader *loader, const char *name, const struct tensor *embedding);

/* Ends the wiring. Refuses a tensor that nothing asked for, unless it is known to be inert or belongs to one
 * of the layers from `first_spare_layer` up to `end_layer`. */
bool loader_check(struct loader *loader, int first_spare_layer, int end_layer);

/* Gives each of this rank's matrices once, until `visit` returns false, which is then the result. */
bool loader_each_matrix(const struct loader *loader,
                        bool (*visit)(void *context, const struct matrix_case *matrix), void *context);

/* What the whole model's matrices will be kept in, the most used first, such as "Q4_K and Q6_K". */
void loader_name_formats(const struct loader *loader, char *text, size_t size);

bool loader_run(struct loader *loader, struct device *device);
void loader_free(struct loader *loader);
