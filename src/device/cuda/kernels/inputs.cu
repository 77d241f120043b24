/* Brings rows into the form that a matrix takes. A block takes a row. */
#include <cfloat>

#include "device/cuda/kernels/common.cuh"

namespace {

constexpr int THREADS = 512;

__global__ void arrange(card_rows in, int parts, int depth, const int32_t *order, card_rows out) {
    begin_kernel();
    const uint16_t *from = (const uint16_t *)in.data + place_in(in, blockIdx.x, 0);
    uint16_t *to = (uint16_t *)out.data + place_in(out, blockIdx.x, 0);
    const int padded = out.stride / parts;
    for (int at = threadIdx.x; at < out.stride; at += blockDim.x) {
        const int column = at % padded;
        to[at] =
            column < depth ? from[at / padded * (in.width / parts) + (order ? order[column] : column)] : 0;
    }
}

__global__ void round_to_int8(card_rows in, int8_rounding rounding, int8_t *out, int out_stride,
                              float *scales) {
    begin_kernel();
    const int row = blockIdx.x;
    /* The bits of magnitudes sort as they do, and keep a NaN, which then spoils the row's outputs as it
     * should. */
    unsigned largest = 0;
    for (int column = threadIdx.x * 8; column < in.width; column += blockDim.x * 8) {
        const eight values = load_eight(in, row, column);
        FOR_EIGHT(i) largest = max(largest, __float_as_uint(values.at[i]) & INT32_MAX);
    }
    float scale = __uint_as_float(across_block(largest, max_values())) / INT8_MAX;
    if (scale < FLT_MIN) scale = FLT_MIN;
    if (rounding.scale && isfinite(scale)) scale = rounding.scale;
    if (threadIdx.x == 0) scales[row] = scale;

    const float inverse = 1 / scale;
    for (int column = threadIdx.x * 8; column < out_stride; column += blockDim.x * 8) {
        const eight values = column < in.width ? load_eight(in, row, column) : eight{};
        uint64_t bytes = 0;
        FOR_EIGHT(i) {
            const int level =
                min(max(__float2int_rn(values.at[i] * inverse + rounding.zero), INT8_MIN), INT8_MAX);
            bytes |= (uint64_t)(uint8_t)level << 8 * i;
        }
        *(uint64_t *)(out + (size_t)row * out_stride + column) = bytes;
    }
}

} // namespace

cudaError_t launch_arrange(const launcher *on, int rows, card_rows in, int parts, int depth,
                           const int32_t *order, card_rows out) {
    return launch(on, arrange, {dim3(rows), THREADS}, in, parts, depth, order, out);
}

cudaError_t launch_round_to_int8(const launcher *on, int rows, card_rows in, int8_rounding rounding,
                                 int8_t *out, int out_stride, float *scales) {
    return launch(on, round_to_int8, {dim3(rows), threads_for(out_stride, THREADS)}, in, rounding, out,
                  out_stride, scales);
}
