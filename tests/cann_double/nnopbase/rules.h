// Rules that many operators share. Those that take a tensor pass if it is NULL.
#pragma once

#include "nnopbase/operator.h"

void expect_type(const struct tensor *tensor, uint64_t types);
void expect_rank(const struct tensor *tensor, int least, int most);
void expect_shape(const struct tensor *tensor, struct shape shape);
void expect_either_shape(const struct tensor *tensor, struct shape one, struct shape other);
// The same type and shape.
void expect_like(const struct tensor *tensor, const struct tensor *model);
void expect_absent(const struct tensor *tensor, const char *when);
void expect_present(const void *argument, const char *name, const char *when);
void expect_range(const char *name, int64_t value, int64_t least, int64_t most);
void expect_multiple(const char *name, int64_t value, int64_t unit);
// NULL stands for the default, which is `wanted`.
void expect_text(const char *name, const char *text, const char *wanted);
// Returns the axis counted from the front.
int expect_axis(const struct tensor *tensor, int64_t axis);
// Returns the shape that both broadcast to.
struct shape expect_broadcast(struct shape a, struct shape b);
void expect_broadcasts_to(const struct tensor *tensor, struct shape shape);
// A result of this type may be stored in `out`: no float goes to an integer, and no number to BOOL.
void expect_castable(enum type type, const struct tensor *out);

// For kernels: an element that must lie in [0, limit).
int64_t index_at(const struct tensor *indices, int64_t at, int64_t limit);
// For kernels: the sum of counts of rows, which must not be more than there are.
int64_t total_of(const struct tensor *counts, int64_t rows);

static inline int64_t ceil_div(int64_t value, int64_t unit) {
    return (value + unit - 1) / unit;
}
