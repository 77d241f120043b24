/* Brings weights from a checkpoint to a device, in two stages. Wiring a model only notes what goes where, so
 * a missing or misshapen tensor, a stray one, or too little memory is found before anything large is read.
 *
 * The first failure sticks and makes later calls do nothing, so that wiring reads as a plain list. */
#pragma once

#include "device/device.h"

struct loader {
    struct checkpoint *checkpoint;
    const struct logger *logger;
    enum dtype dtype; /* of matrices; DTYPE_COUNT keeps each as it is stored */
    ud_error *error;
    bool failed;

    char prefix[96]; /* of the names that follow */
    struct pending_load *pending;
    size_t pending_count, pending_capacity;
    size_t bytes; /* that the weights will take */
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
    enum activation activation;
};

void loader_set_prefix(struct loader *loader, const char *format, ...) PRINTF_LIKE(2, 3);

/* `target` is filled in by loader_run. */
void loader_add_vector(struct loader *loader, const char *module, int length, struct device_vector **target);
const struct matrix_source *loader_add_linear(struct loader *loader, const struct linear_spec *spec,
                                              struct device_matrix **target);

/* Whether a module that should be tied to the embedding is stored too, with other values. */
bool loader_stores_another(struct loader *loader, const char *module, const struct tensor *embedding);

/* Ends the wiring. Refuses a tensor that nothing asked for, unless it is known to be inert. */
bool loader_check(struct loader *loader);

bool loader_run(struct loader *loader, struct device *device);
void loader_free(struct loader *loader);
