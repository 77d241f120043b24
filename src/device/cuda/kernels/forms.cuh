/* How a warp reads each form of weights, straight from memory into the operands of the matrix units.
 *
 * A sum does not care about the order of its terms, so a lane need not hold the columns that the instruction
 * assigns to it, as long as weights and inputs agree. It takes 16 consecutive bytes of an input row for each
 * of a chunk's four pieces, and the weights that go with them. */
#pragma once

#include "device/cuda/kernels/tensor_core.cuh"

constexpr int PIECES = 4, PIECE_BYTES = CHUNK_BYTES / PIECES;

/* A lane's weights of one piece, for a row in each half of the panel. */
struct piece {
    uint4 upper, lower;
};

template <class Form> DEVICE_INLINE void multiply_piece(typename Form::sum (&sums)[4], piece w, uint4 in) {
    using Pairs = typename Form::pairs;
    multiply_add<Pairs>(sums, {w.upper.x, w.lower.x, w.upper.y, w.lower.y}, in.x, in.y);
    multiply_add<Pairs>(sums, {w.upper.z, w.lower.z, w.upper.w, w.lower.w}, in.z, in.w);
}

/* Weights are read once, so they leave the first cache to the inputs. */
DEVICE_INLINE uint4 stream_in(const char *address) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
    return v;
}

/* A form loads a chunk, of which a warp keeps CHUNKS_AHEAD on their way, and decodes it piece by piece. */

/* FORM_FLOATS, and with sums of int FORM_INT8. */
template <class Pairs, class Sum> struct plain_form {
    using pairs = Pairs;
    using sum = Sum;
    static constexpr int CHUNKS_AHEAD = 1;

    struct chunk {
        piece pieces[PIECES];
    };

    const char *upper, *lower;

    DEVICE_INLINE plain_form(const packed_matrix &matrix, size_t panel) {
        const size_t row_bytes = (size_t)matrix.chunks * CHUNK_BYTES, lane = threadIdx.x % WARP;
        upper = matrix.weights + (panel * PANEL + lane / 4) * row_bytes + lane % 4 * 16;
        lower = upper + HALF_PANEL * row_bytes;
    }

    DEVICE_INLINE chunk load(int number) const {
        chunk loaded;
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            loaded.pieces[i] = {stream_in(upper + number * CHUNK_BYTES + i * PIECE_BYTES),
                                stream_in(lower + number * CHUNK_BYTES + i * PIECE_BYTES)};
        return loaded;
    }

    static DEVICE_INLINE piece decode(const chunk &loaded, int i) {
        return loaded.pieces[i];
    }
};

template <class Pairs, weight_form FORM> struct coded_form {
    using pairs = Pairs;
    using sum = float;
    using pair = typename Pairs::pair;
    static constexpr int BITS = FORM == FORM_NIBBLES || FORM == FORM_E2M1 ? 4 : 8;
    static constexpr int VECTORS = BITS / 2, WORDS_PER_PIECE = BITS / 4, CHUNKS_AHEAD = 2;
    static constexpr uint32_t BOTH = 0x00010001;

    struct chunk {
        uint32_t words[4 * VECTORS];
        uint2 factors[PIECES];
    };

    const char *codes;
    const uint2 *factors;
    int run_shift; /* from a lane's share of 8 columns to its run */

    DEVICE_INLINE coded_form(const packed_matrix &matrix, size_t panel) {
        run_shift = __ffs(matrix.run / 8) - 1;
        const int lane = threadIdx.x % WARP;
        codes = matrix.weights + (panel * matrix.chunks * VECTORS * WARP + lane) * 16;
        factors =
            (const uint2 *)matrix.scales + panel * matrix.chunks * (16 >> run_shift) * HALF_PANEL + lane / 4;
    }

    DEVICE_INLINE chunk load(int number) const {
        chunk loaded;
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            const uint4 v = stream_in(codes + (number * VECTORS + i) * WARP * 16);
            loaded.words[4 * i] = v.x, loaded.words[4 * i + 1] = v.y;
            loaded.words[4 * i + 2] = v.z, loaded.words[4 * i + 3] = v.w;
        }
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            loaded.factors[i] =
                __ldg(factors + ((number * 16 + i * 4 + (int)threadIdx.x % 4) >> run_shift) * HALF_PANEL);
        return loaded;
    }

    static DEVICE_INLINE pair as_pair(uint32_t bits) {
        return reinterpret_cast<const pair &>(bits);
    }

    static DEVICE_INLINE uint32_t power_of_two(int exponent) {
        return ((uint32_t)(exponent + Pairs::EXPONENT_BIAS) << Pairs::FRACTION_BITS) * BOTH;
    }

    /* A small float's bits, put in the same places of a wider one, differ from it only by the exponent's
     * bias. */
    static DEVICE_INLINE pair widen(uint32_t codes, int fraction_bits, int bias) {
        const uint32_t sign = BOTH << (BITS - 1), magnitude = codes & (sign - BOTH);
        return __hmul2(
            as_pair((codes & sign) << (16 - BITS) | magnitude << (Pairs::FRACTION_BITS - fraction_bits)),
            as_pair(power_of_two(Pairs::EXPONENT_BIAS - bias)));
    }

    /* Of the codes at the bottom of each half. An integer is written into the fraction of a number whose last
     * place is 1. */
    static DEVICE_INLINE pair levels(uint32_t codes) {
        const uint32_t whole = power_of_two(Pairs::FRACTION_BITS);
        if constexpr (FORM == FORM_NIBBLES)
            return __hsub2(as_pair((codes & 0xF * BOTH) | whole), as_pair(8 * BOTH | whole));
        else if constexpr (FORM == FORM_BYTES)
            return __hsub2(as_pair((codes & 0x7F * BOTH) | whole), as_pair((codes & 0x80 * BOTH) + whole));
        else
            return FORM == FORM_E2M1 ? widen(codes, 1, 1) : widen(codes, 3, 7);
    }

    static DEVICE_INLINE uint4 decode_row(const uint32_t *words, uint32_t factors) {
        const pair scale = as_pair(__byte_perm(factors, 0, 0x1010)),
                   offset = as_pair(__byte_perm(factors, 0, 0x3232));
        uint32_t out[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const pair weights = __hfma2(levels(words[i * BITS / 16] >> i * BITS % 16), scale, offset);
            out[i] = reinterpret_cast<const uint32_t &>(weights);
        }
        return {out[0], out[1], out[2], out[3]};
    }

    static DEVICE_INLINE piece decode(const chunk &loaded, int i) {
        return {decode_row(loaded.words + i * WORDS_PER_PIECE, loaded.factors[i].x),
                decode_row(loaded.words + (PIECES + i) * WORDS_PER_PIECE, loaded.factors[i].y)};
    }
};
