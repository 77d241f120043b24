/* Small operators on views, from which operations are composed. Each result is a temporary. Two operands have
 * one type, and broadcast as in NumPy. */
#pragma once

#include "device/ascend/npu.h"

/* Converts and broadcasts too. The two must not overlap. */
void npu_copy(struct npu *npu, struct view to, struct view from);

/* Dense and of this type: `x` itself if it already is. */
struct view npu_as(struct npu *npu, aclDataType type, struct view x);

/* The same, with zeros after each row up to this width. */
struct view npu_padded(struct npu *npu, struct view x, int64_t width);

struct view npu_add(struct npu *npu, struct view a, struct view b, double b_factor);
struct view npu_multiply(struct npu *npu, struct view a, struct view b);
struct view npu_divide(struct npu *npu, struct view a, struct view b);
struct view npu_plus(struct npu *npu, struct view x, double term);
struct view npu_times(struct npu *npu, struct view x, double factor);
struct view npu_clamp(struct npu *npu, struct view x, double least, double most);
struct view npu_sigmoid(struct npu *npu, struct view x);
struct view npu_tanh(struct npu *npu, struct view x);
struct view npu_sqrt(struct npu *npu, struct view x);
struct view npu_softmax(struct npu *npu, struct view x);

/* In float32. The dimension stays, with a size of 1. */
struct view npu_sum(struct npu *npu, struct view x, int dim);

/* [batch][m][k] times [batch][k][n] */
struct view npu_batch_product(struct npu *npu, struct view a, struct view b);

/* out[i] = table[indices[i]], for a table of two dimensions. */
void npu_select_rows(struct npu *npu, struct view table, struct view indices, struct view out);

/* Over the last dimension. `out` is dense, and apart from `x`. */
void npu_rms_norm(struct npu *npu, struct view x, struct view weight, float epsilon, struct view out);
