#include "device/ascend/algebra.h"

enum { COPY_ALIGNMENT = 64 };

static bool is_plain(struct view view) {
    return view_is_dense(view) && type_bytes(view.type, view.offset) % COPY_ALIGNMENT == 0;
}

void npu_copy(struct npu *npu, struct view to, struct view from) {
    const bool plain = is_plain(to) && is_plain(from) && shape_count(to.shape) == shape_count(from.shape);
    if (plain && to.type == from.type)
        (void)CALL(npu, aclrtMemcpyAsync, view_address(to), view_bytes(to), view_address(from),
                   view_bytes(from), ACL_MEMCPY_DEVICE_TO_DEVICE, npu->stream);
    else if (plain && npu_has(npu, OPERATOR_Cast))
        LAUNCH(npu, Cast, T(view_reshape(from, to.shape)), to.type, T(to));
    else
        LAUNCH(npu, InplaceCopy, T(to), T(from));
}

struct view npu_as(struct npu *npu, aclDataType type, struct view x) {
    if (x.type == type && is_plain(x)) return x;
    const struct view out = npu_temporary(npu, type, x.shape);
    npu_copy(npu, out, x);
    return out;
}

struct view npu_padded(struct npu *npu, struct view x, int64_t width) {
    const int last = x.shape.rank - 1;
    if (width == view_width(x)) return npu_as(npu, x.type, x);
    const struct view out = npu_temporary(npu, x.type, shape_with(x.shape, last, width));
    npu_zero(npu, out);
    npu_copy(npu, view_narrow(out, last, 0, view_width(x)), x);
    return out;
}

static struct view result_of(struct npu *npu, struct view a, struct view b) {
    struct shape shape = a.shape.rank >= b.shape.rank ? a.shape : b.shape;
    for (int back = 1; back <= MIN(a.shape.rank, b.shape.rank); back++)
        shape.sizes[shape.rank - back] =
            MAX(a.shape.sizes[a.shape.rank - back], b.shape.sizes[b.shape.rank - back]);
    return npu_temporary(npu, a.type, shape);
}

struct view npu_add(struct npu *npu, struct view a, struct view b, double b_factor) {
    const struct view out = result_of(npu, a, b);
    LAUNCH(npu, Add, T(a), T(b), npu_scalar(npu, a.type, b_factor), T(out));
    return out;
}

struct view npu_multiply(struct npu *npu, struct view a, struct view b) {
    const struct view out = result_of(npu, a, b);
    LAUNCH(npu, Mul, T(a), T(b), T(out));
    return out;
}

struct view npu_divide(struct npu *npu, struct view a, struct view b) {
    const struct view out = result_of(npu, a, b);
    LAUNCH(npu, Div, T(a), T(b), T(out));
    return out;
}

struct view npu_plus(struct npu *npu, struct view x, double term) {
    const struct view out = result_of(npu, x, x);
    LAUNCH(npu, Adds, T(x), REAL(term), REAL(1), T(out));
    return out;
}

struct view npu_times(struct npu *npu, struct view x, double factor) {
    if (factor == 1) return x;
    const struct view out = result_of(npu, x, x);
    LAUNCH(npu, Muls, T(x), REAL(factor), T(out));
    return out;
}

struct view npu_clamp(struct npu *npu, struct view x, double least, double most) {
    const struct view out = result_of(npu, x, x);
    LAUNCH(npu, Clamp, T(x), REAL(least), REAL(most), T(out));
    return out;
}

struct view npu_sigmoid(struct npu *npu, struct view x) {
    const struct view out = result_of(npu, x, x);
    LAUNCH(npu, Sigmoid, T(x), T(out));
    return out;
}

struct view npu_tanh(struct npu *npu, struct view x) {
    const struct view out = result_of(npu, x, x);
    LAUNCH(npu, Tanh, T(x), T(out));
    return out;
}

struct view npu_sqrt(struct npu *npu, struct view x) {
    const struct view out = result_of(npu, x, x);
    LAUNCH(npu, Sqrt, T(x), T(out));
    return out;
}

struct view npu_softmax(struct npu *npu, struct view x) {
    const struct view out = result_of(npu, x, x);
    LAUNCH(npu, Softmax, T(x), x.shape.rank - 1, T(out));
    return out;
}

struct view npu_sum(struct npu *npu, struct view x, int dim) {
    const struct view out = npu_temporary(npu, ACL_FLOAT, shape_with(x.shape, dim, 1));
    LAUNCH(npu, ReduceSum, T(x), INTS(dim), true, ACL_FLOAT, T(out));
    return out;
}

struct view npu_batch_product(struct npu *npu, struct view a, struct view b) {
    const struct view out = npu_temporary(npu, a.type, shape_with(a.shape, 2, view_width(b)));
    if (npu_prefers(npu, OPERATOR_BatchMatMul, "the general product is used"))
        LAUNCH(npu, BatchMatMul, T(a), T(b), T(out), 0);
    else
        LAUNCH(npu, Matmul, T(a), T(b), T(out), 0);
    return out;
}

void npu_select_rows(struct npu *npu, struct view table, struct view indices, struct view out) {
    indices = view_reshape(indices, SHAPE(shape_count(indices.shape)));
    out = view_reshape(out, SHAPE(view_width(indices), view_width(table)));
    if (npu_prefers(npu, OPERATOR_IndexSelect, "rows are looked up as embeddings"))
        LAUNCH(npu, IndexSelect, T(table), 0, T(indices), T(out));
    else
        LAUNCH(npu, Embedding, T(table), T(indices), T(out));
}

void npu_rms_norm(struct npu *npu, struct view x, struct view weight, float epsilon, struct view out) {
    const int last = x.shape.rank - 1;
    if (npu_prefers(npu, OPERATOR_RmsNorm, "the norm is composed")) {
        const struct view inverse_rms = npu_temporary(npu, ACL_FLOAT, shape_with(x.shape, last, 1));
        LAUNCH(npu, RmsNorm, T(x), T(weight), epsilon, T(out), T(inverse_rms));
        return;
    }
    x = npu_as(npu, ACL_FLOAT, x);
    const struct view mean =
        npu_times(npu, npu_sum(npu, npu_multiply(npu, x, x), last), 1 / (double)view_width(x));
    x = npu_divide(npu, x, npu_sqrt(npu, npu_plus(npu, mean, epsilon)));
    npu_copy(npu, out, npu_multiply(npu, x, npu_as(npu, ACL_FLOAT, weight)));
}
