/* What all kernels share: launching, the order between kernels, and values of a type that is known at run
 * time. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "base/macros.h"
#include "device/cuda/kernels/kernels.h"

#define DEVICE_INLINE __device__ __forceinline__

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;

struct launch_shape {
    dim3 grid;
    int threads;
    size_t shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
cudaError_t launch(const launcher *on, void (*kernel)(Parameters...), launch_shape shape,
                   const Arguments &...arguments) {
    constexpr size_t USUAL_SHARED_BYTES = 40 << 10; /* which leaves room for static arrays */
    if (shape.grid.x == 0 || shape.grid.y == 0) return cudaSuccess;
    if (shape.shared_bytes > USUAL_SHARED_BYTES)
        if (cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                      (int)shape.shared_bytes))
            return status;
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {shape.grid, dim3(shape.threads), shape.shared_bytes, on->stream,
                                       &overlap,   on->overlaps};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

/* Threads for a row, of which each takes eight values at a time. */
inline int threads_for(int width, int most) {
    return MIN(ROUND_UP(DIV_UP(width, 8), WARP), most);
}

/* A kernel may start before the one ahead of it has ended. Until it has awaited that one, it writes nothing
 * and reads only what the host sent. Every block must await, or the next kernel could overtake both. */
DEVICE_INLINE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE_INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE_INLINE void begin_kernel() {
    release_next_kernel();
    await_earlier_kernels();
}

/* ---- Pairs of 16-bit values, in a register ---- */

struct bf16_pairs {
    static constexpr dtype TYPE = DTYPE_BF16;
    static constexpr int FRACTION_BITS = 7, EXPONENT_BIAS = 127;
    using pair = __nv_bfloat162;

    static DEVICE_INLINE uint32_t pack(float low, float high) {
        const pair both = __floats2bfloat162_rn(low, high);
        return reinterpret_cast<const uint32_t &>(both);
    }
    static DEVICE_INLINE float2 unpack(uint32_t bits) {
        return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)};
    }
};

struct f16_pairs {
    static constexpr dtype TYPE = DTYPE_F16;
    static constexpr int FRACTION_BITS = 10, EXPONENT_BIAS = 15;
    using pair = __half2;

    static DEVICE_INLINE uint32_t pack(float low, float high) {
        const pair both = __floats2half2_rn(low, high);
        return reinterpret_cast<const uint32_t &>(both);
    }
    static DEVICE_INLINE float2 unpack(uint32_t bits) {
        return __half22float2(reinterpret_cast<const pair &>(bits));
    }
};

/* ---- Values of any type ---- */

DEVICE_INLINE float load_value(const void *data, dtype type, size_t at) {
    if (type == DTYPE_BF16) return (float)((const __nv_bfloat16 *)data)[at];
    if (type == DTYPE_F16) return (float)((const __half *)data)[at];
    return type == DTYPE_F32 ? ((const float *)data)[at] : (float)((const __nv_fp8_e4m3 *)data)[at];
}

DEVICE_INLINE void store_value(void *data, dtype type, size_t at, float value) {
    if (type == DTYPE_BF16)
        ((__nv_bfloat16 *)data)[at] = __nv_bfloat16(value);
    else if (type == DTYPE_F16)
        ((__half *)data)[at] = __half(value);
    else if (type == DTYPE_F32)
        ((float *)data)[at] = value;
    else
        ((__nv_fp8_e4m3 *)data)[at] = __nv_fp8_e4m3(value); /* saturates */
}

DEVICE_INLINE size_t place_in(const card_rows &rows, int row, int column) {
    return (size_t)row * rows.stride + column;
}

struct eight {
    float at[8];
};

#define FOR_EIGHT(i) _Pragma("unroll") for (int i = 0; i < 8; i++)

template <class Pairs> DEVICE_INLINE eight unpack_eight(uint4 bits) {
    const float2 a = Pairs::unpack(bits.x), b = Pairs::unpack(bits.y), c = Pairs::unpack(bits.z),
                 d = Pairs::unpack(bits.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <class Pairs> DEVICE_INLINE uint4 pack_eight(const eight &v) {
    return {Pairs::pack(v.at[0], v.at[1]), Pairs::pack(v.at[2], v.at[3]), Pairs::pack(v.at[4], v.at[5]),
            Pairs::pack(v.at[6], v.at[7])};
}

DEVICE_INLINE eight load_floats(const float *values) {
    const float4 a = ((const float4 *)values)[0], b = ((const float4 *)values)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

/* Of a 16-bit type, from a multiple of 8. */
DEVICE_INLINE eight load_eight(const card_rows &rows, int row, int column) {
    const uint4 bits = *(const uint4 *)((const uint16_t *)rows.data + place_in(rows, row, column));
    return rows.dtype == DTYPE_BF16 ? unpack_eight<bf16_pairs>(bits) : unpack_eight<f16_pairs>(bits);
}

/* Stores those that lie before `end`. */
DEVICE_INLINE void store_eight(const card_rows &rows, int row, int column, int end, const eight &values) {
    const size_t at = place_in(rows, row, column);
    if (rows.dtype != DTYPE_F32 && column % 8 == 0 && column + 8 <= end) {
        *(uint4 *)((uint16_t *)rows.data + at) =
            rows.dtype == DTYPE_BF16 ? pack_eight<bf16_pairs>(values) : pack_eight<f16_pairs>(values);
        return;
    }
    FOR_EIGHT(i) if (column + i < end) store_value(rows.data, rows.dtype, at + i, values.at[i]);
}

/* Gives eight of the stream's values, once the call's delta is added. */
DEVICE_INLINE eight add_to_stream(const norm_call &call, int row, int column) {
    eight values = load_eight(call.residual, row, column);
    if (!call.delta.data) return values;
    const eight delta = load_eight(call.delta, row, column);
    FOR_EIGHT(i) values.at[i] += delta.at[i] * call.delta_scale;
    store_eight(call.residual, row, column, call.residual.width, values);
    return values;
}

/* By the whole block, between rows of one type and width. */
DEVICE_INLINE void copy_row(const card_rows &in, int from, const card_rows &out, int to) {
    const int per_vector = in.dtype == DTYPE_F32 ? 4 : 8;
    const uint4 *source = (const uint4 *)in.data + place_in(in, from, 0) / per_vector;
    uint4 *target = (uint4 *)out.data + place_in(out, to, 0) / per_vector;
    for (int i = threadIdx.x; i * per_vector < out.width; i += blockDim.x) target[i] = source[i];
}

/* ---- Sums and maxima, which every thread gets ---- */

struct add_values {
    template <class T> DEVICE_INLINE T operator()(T a, T b) const {
        return a + b;
    }
};

struct max_values {
    template <class T> DEVICE_INLINE T operator()(T a, T b) const {
        return max(a, b);
    }
};

template <class T, class Join> DEVICE_INLINE T across_lanes(T value, Join join, int lanes = WARP) {
    for (int distance = lanes / 2; distance > 0; distance /= 2)
        value = join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* Zero must change nothing. */
template <class T, class Join> DEVICE_INLINE T across_block(T value, Join join) {
    __shared__ T of_warps[WARP];
    value = across_lanes(value, join);
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    return across_lanes(threadIdx.x % WARP < blockDim.x / WARP ? of_warps[threadIdx.x % WARP] : T(0), join);
}

/* The sum over the threads before this one. */
template <class T> DEVICE_INLINE T sum_before(T value, T *total) {
    __shared__ T of_warps[WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    for (int distance = 1; distance < WARP; distance *= 2) {
        const T earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane >= distance) value += earlier;
    }
    const T in_warp = __shfl_up_sync(ALL_LANES, value, 1);
    __syncthreads();
    if (lane == WARP - 1) of_warps[warp] = value;
    __syncthreads();
    const T own = lane < blockDim.x / WARP ? of_warps[lane] : T(0);
    *total = across_lanes(own, add_values());
    return across_lanes(lane < warp ? own : T(0), add_values()) + (lane ? in_warp : T(0));
}

DEVICE_INLINE float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}
