/* Matrix products for what cuBLASLt does not do, or does slowly: few rows, experts, heads, and codes. The
 * weights are the matrix units' rows, and the inputs their columns, of which there can be as few as eight. */
#include "device/cuda/kernels/finish.cuh"
#include "device/cuda/kernels/forms.cuh"

namespace {

/* An expert's tile is an earlier kernel's work, so only other products can fetch weights ahead. */
DEVICE_INLINE row_tile find_tile(const product_call &call) {
    if (call.tiles) {
        await_earlier_kernels();
        return call.tiles[blockIdx.y];
    }
    const int first = blockIdx.y * call.tile_rows;
    return {(int)blockIdx.z, first, min(call.tile_rows, call.rows - first)};
}

DEVICE_INLINE const char *input_row(const product_call &call, row_tile tile, int row) {
    const size_t at = place_in(call.in, tile.first + row, tile.group * call.in_part);
    return (const char *)call.in.data + at * (call.row_scales ? 1 : 2);
}

/* Leaves a warp's sums for eight rows with the outputs of each side by side. */
template <class Sum> DEVICE_INLINE void lay_out(const Sum (&sums)[4], float *to, int pitch) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < 4; i++)
        to[(lane % 4 * 2 + i % 2) * pitch + i / 2 * HALF_PANEL + lane / 4] = (float)sums[i];
}

/* ---- Few rows: a block takes one panel, and its warps share the depth ---- */

constexpr int THIN_WARPS = 8, THIN_THREADS = THIN_WARPS * WARP;

template <class Form, int ROWS>
__global__ void __launch_bounds__(THIN_THREADS, 2) thin_product(const __grid_constant__ product_call call) {
    constexpr int OCTETS = ROWS / 8, AHEAD = Form::CHUNKS_AHEAD;
    __shared__ __align__(16) float shares[THIN_WARPS][ROWS * PANEL];
    release_next_kernel();
    const row_tile tile = find_tile(call);
    if (tile.count == 0) return;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    const int chunks = call.matrix.chunks;
    const Form form(call.matrix, (size_t)tile.group * call.matrix.panels + blockIdx.x);

    typename Form::chunk weights[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
        if (warp + i * warps < chunks) weights[i] = form.load(warp + i * warps);
    await_earlier_kernels();

    /* A lane with no row of its own repeats the last, and its sums are not used. */
    const char *inputs[OCTETS];
#pragma unroll
    for (int n = 0; n < OCTETS; n++)
        inputs[n] = input_row(call, tile, min(n * 8 + lane / 4, tile.count - 1)) + lane % 4 * 16;

    typename Form::sum sums[OCTETS][4] = {};
    for (int first = warp; first < chunks; first += AHEAD * warps) {
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            const int chunk = first + i * warps;
            if (chunk >= chunks) break;
            const typename Form::chunk arrived = weights[i];
            uint4 in[PIECES][OCTETS];
#pragma unroll
            for (int k = 0; k < PIECES * OCTETS; k++)
                in[k / OCTETS][k % OCTETS] =
                    *(const uint4 *)(inputs[k % OCTETS] + chunk * CHUNK_BYTES + k / OCTETS * PIECE_BYTES);
            if (chunk + AHEAD * warps < chunks) weights[i] = form.load(chunk + AHEAD * warps);
#pragma unroll
            for (int p = 0; p < PIECES; p++) {
                const piece decoded = Form::decode(arrived, p);
#pragma unroll
                for (int n = 0; n < OCTETS; n++) multiply_piece<Form>(sums[n], decoded, in[p][n]);
            }
        }
    }

#pragma unroll
    for (int n = 0; n < OCTETS; n++) lay_out(sums[n], shares[warp] + n * 8 * PANEL, PANEL);
    __syncthreads();
    for (int at = threadIdx.x; at < tile.count * PANEL; at += blockDim.x) {
        float sum = 0;
        for (int i = 0; i < warps; i++) sum += shares[i][at];
        shares[0][at] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= tile.count) return;
    const float *own = shares[0] + threadIdx.x * PANEL;
    finish_panel(call, tile.group, blockIdx.x, tile.first + threadIdx.x, load_floats(own),
                 load_floats(own + HALF_PANEL));
}

/* ---- Many rows: each warp takes two panels, and all share the inputs ---- */

constexpr int WIDE_WARPS = 4, WIDE_THREADS = WIDE_WARPS * WARP;
constexpr int WARP_PANELS = 2, WIDE_PANELS = WIDE_WARPS * WARP_PANELS;
/* Both pitches keep a warp's accesses in different banks. */
constexpr int INPUT_PITCH = CHUNK_BYTES + PIECE_BYTES, SUM_PITCH = WIDE_PANELS * PANEL + 4;

union wide_memory {
    char inputs[2][WIDE_ROWS * INPUT_PITCH];
    float sums[WIDE_ROWS * SUM_PITCH];
};

DEVICE_INLINE void fetch_inputs(const product_call &call, row_tile tile, int chunk, char *to) {
    constexpr int PER_ROW = CHUNK_BYTES / 16, ROWS_AT_ONCE = WIDE_THREADS / PER_ROW;
    const int byte = threadIdx.x % PER_ROW * 16;
#pragma unroll
    for (int i = 0; i < WIDE_ROWS / ROWS_AT_ONCE; i++) {
        const int row = i * ROWS_AT_ONCE + threadIdx.x / PER_ROW;
        start_copy(to + row * INPUT_PITCH + byte,
                   input_row(call, tile, min(row, tile.count - 1)) + chunk * CHUNK_BYTES + byte,
                   row < tile.count);
    }
}

template <class Form>
__global__ void __launch_bounds__(WIDE_THREADS) wide_product(const __grid_constant__ product_call call) {
    constexpr int OCTETS = WIDE_ROWS / 8;
    __shared__ __align__(16) wide_memory memory;
    begin_kernel();
    const row_tile tile = find_tile(call);
    if (tile.count == 0) return;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, panels = call.matrix.panels;
    const int first_panel = blockIdx.x * WIDE_PANELS, own_panel = first_panel + warp * WARP_PANELS;
    const Form forms[WARP_PANELS] = {
        {call.matrix, (size_t)tile.group * panels + min(own_panel, panels - 1)},
        {call.matrix, (size_t)tile.group * panels + min(own_panel + 1, panels - 1)}};

    typename Form::sum sums[WARP_PANELS][OCTETS][4] = {};
    typename Form::chunk next[WARP_PANELS] = {forms[0].load(0), forms[1].load(0)};
    fetch_inputs(call, tile, 0, memory.inputs[0]);
    for (int chunk = 0; chunk < call.matrix.chunks; chunk++) {
        const typename Form::chunk weights[WARP_PANELS] = {next[0], next[1]};
        await_copies();
        if (chunk + 1 < call.matrix.chunks) {
            fetch_inputs(call, tile, chunk + 1, memory.inputs[(chunk + 1) % 2]);
            next[0] = forms[0].load(chunk + 1), next[1] = forms[1].load(chunk + 1);
        }
        const char *inputs = memory.inputs[chunk % 2] + lane / 4 * INPUT_PITCH + lane % 4 * 16;
#pragma unroll
        for (int p = 0; p < PIECES; p++) {
            const piece decoded[WARP_PANELS] = {Form::decode(weights[0], p), Form::decode(weights[1], p)};
#pragma unroll
            for (int n = 0; n < OCTETS; n++) {
                const uint4 in = *(const uint4 *)(inputs + n * 8 * INPUT_PITCH + p * PIECE_BYTES);
                multiply_piece<Form>(sums[0][n], decoded[0], in);
                multiply_piece<Form>(sums[1][n], decoded[1], in);
            }
        }
    }

    __syncthreads();
#pragma unroll
    for (int i = 0; i < WARP_PANELS * OCTETS; i++)
        lay_out(sums[i / OCTETS][i % OCTETS],
                memory.sums + i % OCTETS * 8 * SUM_PITCH + (warp * WARP_PANELS + i / OCTETS) * PANEL,
                SUM_PITCH);
    __syncthreads();
    for (int at = threadIdx.x; at < tile.count * WIDE_PANELS; at += blockDim.x) {
        const int row = at / WIDE_PANELS, panel = first_panel + at % WIDE_PANELS;
        const float *own = memory.sums + row * SUM_PITCH + at % WIDE_PANELS * PANEL;
        if (panel < panels)
            finish_panel(call, tile.group, panel, tile.first + row, load_floats(own),
                         load_floats(own + HALF_PANEL));
    }
}

/* ---- Around cuBLASLt ---- */

constexpr int FINISH_THREADS = 256, EXPAND_WARPS = 8;

DEVICE_INLINE eight load_sums(const product_call &call, const card_rows &sums, int row, int column) {
    if (!call.row_scales) return load_eight(sums, row, column);
    eight values = load_floats((const float *)sums.data + place_in(sums, row, column));
    FOR_EIGHT(i) values.at[i] = (float)__float_as_int(values.at[i]);
    return values;
}

__global__ void finish(const __grid_constant__ product_call call, card_rows sums) {
    begin_kernel();
    const int row = blockIdx.x;
    for (int panel = threadIdx.x; panel < call.matrix.panels; panel += blockDim.x)
        finish_panel(call, 0, panel, row, load_sums(call, sums, row, panel * PANEL),
                     load_sums(call, sums, row, panel * PANEL + HALF_PANEL));
}

template <class Form> __global__ void expand(packed_matrix matrix, char *floats) {
    begin_kernel();
    const Form form(matrix, blockIdx.x);
    const size_t row_bytes = (size_t)matrix.chunks * CHUNK_BYTES, lane = threadIdx.x % WARP;
    char *upper = floats + ((size_t)blockIdx.x * PANEL + lane / 4) * row_bytes + lane % 4 * 16;
    for (int chunk = threadIdx.x / WARP; chunk < matrix.chunks; chunk += EXPAND_WARPS) {
        const typename Form::chunk weights = form.load(chunk);
#pragma unroll
        for (int p = 0; p < PIECES; p++) {
            const piece decoded = Form::decode(weights, p);
            char *to = upper + chunk * CHUNK_BYTES + p * PIECE_BYTES;
            *(uint4 *)to = decoded.upper;
            *(uint4 *)(to + HALF_PANEL * row_bytes) = decoded.lower;
        }
    }
}

struct form_kernels {
    void (*thin)(product_call), (*medium)(product_call), (*wide)(product_call);
    void (*expand)(packed_matrix, char *);
};

template <class Form>
constexpr form_kernels KERNELS_OF = {thin_product<Form, THIN_ROWS>, thin_product<Form, MEDIUM_ROWS>,
                                     wide_product<Form>, expand<Form>};

template <class Pairs>
constexpr form_kernels FORMS[FORM_COUNT] = {
    KERNELS_OF<plain_form<Pairs, float>>,        KERNELS_OF<plain_form<void, int>>,
    KERNELS_OF<coded_form<Pairs, FORM_NIBBLES>>, KERNELS_OF<coded_form<Pairs, FORM_E2M1>>,
    KERNELS_OF<coded_form<Pairs, FORM_BYTES>>,   KERNELS_OF<coded_form<Pairs, FORM_E4M3>>,
};

const form_kernels &kernels_for(const packed_matrix &matrix) {
    return (matrix.dtype == DTYPE_BF16 ? FORMS<bf16_pairs> : FORMS<f16_pairs>)[matrix.form];
}

} // namespace

cudaError_t launch_product(const launcher *on, const product_call *call) {
    const packed_matrix &matrix = call->matrix;
    const form_kernels &kernels = kernels_for(matrix);
    if (call->tile_rows == WIDE_ROWS)
        return launch(on, kernels.wide,
                      {dim3(DIV_UP(matrix.panels, WIDE_PANELS), call->tile_count, call->heads), WIDE_THREADS},
                      *call);
    /* The fewest warps that need no more turns. */
    const int warps = DIV_UP(matrix.chunks, DIV_UP(matrix.chunks, THIN_WARPS));
    return launch(on, call->tile_rows == THIN_ROWS ? kernels.thin : kernels.medium,
                  {dim3(matrix.panels, call->tile_count, call->heads), warps * WARP}, *call);
}

cudaError_t launch_finish(const launcher *on, const product_call *call, card_rows sums) {
    return launch(on, finish, {dim3(call->rows), FINISH_THREADS}, *call, sums);
}

cudaError_t launch_expand(const launcher *on, const packed_matrix *matrix, void *floats) {
    return launch(on, kernels_for(*matrix).expand, {dim3(matrix->panels), EXPAND_WARPS * WARP}, *matrix,
                  (char *)floats);
}
