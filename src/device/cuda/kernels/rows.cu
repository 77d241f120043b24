/* The operations that work row by row. A block takes a row. */
#include "device/cuda/kernels/common.cuh"

namespace {

constexpr int COPY_THREADS = 256, NORM_THREADS = 512;

__global__ void embed(step_view step, card_rows table, int table_rows, float scale, card_rows out) {
    begin_kernel();
    int token = step.tokens[blockIdx.x];
    if (token < 0) token = (*step.picks)[-1 - token];
    if (token < 0 || token >= table_rows) token = 0; /* the step after a failed one still runs */
    for (int column = threadIdx.x * 8; column < out.width; column += blockDim.x * 8) {
        eight values = load_eight(table, token, column);
        FOR_EIGHT(i) values.at[i] *= scale;
        store_eight(out, blockIdx.x, column, out.width, values);
    }
}

/* They travel as an argument, which needs no copy and can be part of a graph. */
struct chosen_rows {
    static constexpr int MOST = 256;
    int32_t rows[MOST];
};

__global__ void gather_rows(card_rows in, const __grid_constant__ chosen_rows chosen, int first,
                            card_rows out) {
    begin_kernel();
    copy_row(in, chosen.rows[blockIdx.x], out, first + blockIdx.x);
}

__global__ void copy_columns(card_rows from, card_rows to) {
    begin_kernel();
    for (int column = threadIdx.x; column < to.width; column += blockDim.x)
        store_value(to.data, to.dtype, place_in(to, blockIdx.x, column),
                    load_value(from.data, from.dtype, place_in(from, blockIdx.x, column)));
}

/* A thread keeps its first values in registers, and reads any others again. */
__global__ void __launch_bounds__(NORM_THREADS) add_norm(norm_call call) {
    release_next_kernel();
    const int row = blockIdx.x, width = call.out.width, first = threadIdx.x * 8, step = blockDim.x * 8;
    eight kept = {}, weights = first < width ? load_floats(call.weight + first) : eight{};
    await_earlier_kernels();

    float squares = 0;
    for (int column = first; column < width; column += step) {
        const eight values = add_to_stream(call, row, column);
        FOR_EIGHT(i) squares += values.at[i] * values.at[i];
        if (column == first) kept = values;
    }
    const float factor = rsqrtf(across_block(squares, add_values()) / (float)width + call.epsilon);
    for (int column = first; column < width; column += step) {
        if (column != first) {
            kept = load_eight(call.residual, row, column);
            weights = load_floats(call.weight + column);
        }
        const eight bias = call.bias ? load_floats(call.bias + column) : eight{};
        FOR_EIGHT(i) kept.at[i] = (kept.at[i] * factor * weights.at[i] + bias.at[i]) * call.gain;
        store_eight(call.out, row, column, width, kept);
    }
}

} // namespace

cudaError_t launch_embed(const launcher *on, const step_view *step, card_rows table, int table_rows,
                         float scale, card_rows out) {
    return launch(on, embed, {dim3(step->rows), threads_for(out.width, NORM_THREADS)}, *step, table,
                  table_rows, scale, out);
}

cudaError_t launch_gather_rows(const launcher *on, card_rows in, const int32_t *host_chosen, int rows,
                               card_rows out) {
    cudaError_t status = cudaSuccess;
    for (int first = 0; !status && first < rows; first += chosen_rows::MOST) {
        const int count = MIN(rows - first, chosen_rows::MOST);
        chosen_rows chosen = {};
        memcpy(chosen.rows, host_chosen + first, count * sizeof *host_chosen);
        status = launch(on, gather_rows, {dim3(count), threads_for(out.width, COPY_THREADS)}, in, chosen,
                        first, out);
    }
    return status;
}

cudaError_t launch_copy_columns(const launcher *on, int rows, card_rows from, card_rows to) {
    return launch(on, copy_columns, {dim3(rows), COPY_THREADS}, from, to);
}

cudaError_t launch_add_norm(const launcher *on, int rows, const norm_call *call) {
    return launch(on, add_norm, {dim3(rows), threads_for(call->out.width, NORM_THREADS)}, *call);
}
