#include "checkpoint/checkpoint.h"

void checkpoint_close(struct checkpoint *checkpoint) {
    if (checkpoint) checkpoint->ops->close(checkpoint);
}

bool checkpoint_has(const struct checkpoint *checkpoint, const char *name) {
    return checkpoint->ops->has(checkpoint, name);
}

const struct tensor *checkpoint_stack(struct checkpoint *checkpoint, const char *name, size_t count,
                                      size_t rows, size_t columns, ud_error *error) {
    return checkpoint->ops->take(checkpoint, name, (struct tensor_shape){3, count, rows, columns}, error);
}

const struct tensor *checkpoint_matrix(struct checkpoint *checkpoint, const char *name, size_t rows,
                                       size_t columns, ud_error *error) {
    return checkpoint->ops->take(checkpoint, name, (struct tensor_shape){2, 1, rows, columns}, error);
}

const struct tensor *checkpoint_vector(struct checkpoint *checkpoint, const char *name, size_t length,
                                       ud_error *error) {
    return checkpoint->ops->take(checkpoint, name, (struct tensor_shape){1, 1, 1, length}, error);
}

const char *checkpoint_next_unused(const struct checkpoint *checkpoint, size_t *cursor) {
    return checkpoint->ops->next_unused(checkpoint, cursor);
}
