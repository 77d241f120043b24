/* What only image encoders need. */
#include "device/cuda/kernels/common.cuh"

namespace {

constexpr int THREADS = 256, TERM_THREADS = 128;

/* A block takes a row. The variance is taken about the mean, which may be large beside it. */
__global__ void layer_norm(norm_call call) {
    begin_kernel();
    const int row = blockIdx.x, width = call.out.width, first = threadIdx.x * 8, step = blockDim.x * 8;
    float sum = 0, squares = 0;
    for (int column = first; column < width; column += step) {
        const eight values = add_to_stream(call, row, column);
        FOR_EIGHT(i) sum += values.at[i];
    }
    const float mean = across_block(sum, add_values()) / (float)width;
    for (int column = first; column < width; column += step) {
        const eight values = load_eight(call.residual, row, column);
        FOR_EIGHT(i) squares += column + i < width ? (values.at[i] - mean) * (values.at[i] - mean) : 0;
    }
    const float factor = rsqrtf(across_block(squares, add_values()) / (float)width + call.epsilon);
    for (int column = first; column < width; column += step) {
        eight values = load_eight(call.residual, row, column);
        const eight weights = load_floats(call.weight + column), bias = load_floats(call.bias + column);
        FOR_EIGHT(i) values.at[i] = (values.at[i] - mean) * factor * weights.at[i] + bias.at[i];
        store_eight(call.out, row, column, width, values);
    }
}

__global__ void gelu(card_rows rows, gelu_curve curve) {
    begin_kernel();
    for (int column = threadIdx.x * 8; column < rows.width; column += blockDim.x * 8) {
        eight values = load_eight(rows, blockIdx.x, column);
        FOR_EIGHT(i) {
            const float x = values.at[i];
            values.at[i] =
                x * (curve.slope ? sigmoid(curve.slope * x * (1 + curve.cubic * x * x)) : normcdff(x));
        }
        store_eight(rows, blockIdx.x, column, rows.width, values);
    }
}

/* A block takes a query, and a thread the term of one of the grid's rows or columns. */
__global__ void relative_terms(head_rows queries, int head_size, int first_query, card_rows offsets, int side,
                               card_rows terms) {
    extern __shared__ float query[];
    begin_kernel();
    const int row = blockIdx.x, head = blockIdx.y, place = (first_query + row) % (side * side);
    const size_t start = (size_t)row * queries.stride + head * queries.head_stride;
    for (int i = threadIdx.x; i < ROUND_UP(head_size, 8); i += blockDim.x)
        query[i] = i < head_size ? load_value(queries.data, queries.dtype, start + i) : 0;
    __syncthreads();
    for (int term = threadIdx.x; term < 2 * side; term += blockDim.x) {
        const int offset =
            side - 1 + (term < side ? place / side - term : 2 * side - 1 + place % side - (term - side));
        float sum = 0;
        for (int column = 0; column < head_size; column += 8) {
            const eight values = load_eight(offsets, offset, column);
            FOR_EIGHT(i) sum += values.at[i] * query[column + i];
        }
        store_value(terms.data, terms.dtype, place_in(terms, row, head * 2 * side + term), sum);
    }
}

} // namespace

cudaError_t launch_layer_norm(const launcher *on, int rows, const norm_call *call) {
    return launch(on, layer_norm, {dim3(rows), threads_for(call->out.width, THREADS)}, *call);
}

cudaError_t launch_gelu(const launcher *on, int count, card_rows rows, gelu_curve curve) {
    return launch(on, gelu, {dim3(count), threads_for(rows.width, THREADS)}, rows, curve);
}

cudaError_t launch_relative_terms(const launcher *on, const attention_call *call, int first_query,
                                  card_rows offsets) {
    return launch(
        on, relative_terms,
        {dim3(call->step.rows, call->heads), TERM_THREADS, ROUND_UP(call->key_size, 8) * sizeof(float)},
        call->queries, call->key_size, first_query, offsets, call->grid_width, call->relative_bias);
}
