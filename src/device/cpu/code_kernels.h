/* The kernels for quantized weights, and the one layout into which every format is packed. docs/kernels.md
 * has the reasons.
 *
 * The depth is cut into runs, within which neither a weight's scale nor an input's changes. A run is whole
 * chunks of 16 depths, and a block that is not whole runs is padded. For each run, in order,
 *
 *     out += sum(weight * input) * (scale * input_scale) + offset * input_total
 *
 * A panel holds all its scales, as they were stored, and then its chunks. Each box has a value for every
 * column, and those that the format lacks are left out:
 *
 *     block 0                            group 0             group 1     block 1
 *     | scale | minimum | zero point |   | scale | minimum |   ...         ...       | chunk 0 | chunk 1 |
 * ...
 *
 * Unpacked, a chunk is a byte for each code, in 8 vectors, with `depth_group` depths of a column side by
 * side. Packed, it is `bits` vectors: a plane of each code's low 4 or 2 bits, and then a plane of the rest.
 * Byte i of a plane's first vector holds those bits from byte i of the first 2, 4 or 8 unpacked vectors, and
 * so on. */
#pragma once

#include "base/macros.h"
#include "checkpoint/quant/format.h"

enum { CHUNK = 16, CHUNK_VECTORS = 8, MAX_RUN = 128 };

/* The type in which inputs meet the weights' bytes. With floats, those are E4M3. */
enum carrier { CARRIER_INT8, CARRIER_INT16, CARRIER_FLOAT, CARRIER_COUNT };

/* An encoded row holds, for each run, an int32 from which the integer sums start, the values, and this. */
struct run_tail {
    float scale, total;
};

enum { RUN_HEAD_BYTES = sizeof(int32_t) };

struct code_layout {
    const struct code_kernel *kernel;
    enum carrier carrier;
    struct quant_format format;

    int bits;     /* 2 to 6, or 8 */
    uint8_t flip; /* exclusive-ored into each code */
    bool looks_up;
    uint8_t table[16]; /* what a code then unpacks to */
    int excess;        /* of an unpacked byte over the weight that it stands for, which the start takes off */
    float factor;      /* level = weight * factor - shift */
    float shift;
    bool has_offsets;

    /* A unit is a group, or a block without groups. */
    int depth, unit, block_units, unit_runs, run, runs;
    size_t scale_bytes, bytes; /* of a panel */
};

/* Makes inputs round(value / scale + zero), within int8. With no scale, each run takes the finest that its
 * carrier allows. */
struct rounding {
    float scale, zero;
};

struct tile;
typedef void tile_function(const struct tile *tile, int rows);

struct code_kernel {
    int columns, depth_group, tile_rows;
    bool signed_bytes;
    bool narrow_sums; /* half of a run's products are summed in an int16 */

    /* A run that is not all finite gets a scale of NaN. */
    void (*encode)(const struct code_layout *layout, struct rounding rounding, const float *values, int runs,
                   char *out);

    /* For each run, a float scale for every column and then, if the layout has them, as many offsets. */
    void (*widen_scales)(const struct code_layout *layout, const char *panel, float *out);

    /* Makes a byte of each code or, for the float carrier, a float that is E4M3_SHRINK times too small. */
    void (*unpack)(const struct tile *tile, void *out);

    /* The first takes unpacked chunks. The second takes packed ones, and is the faster for up to
     * `packed_rows` rows in all. */
    tile_function *multiply, *multiply_packed;
    int packed_rows;
};

static inline size_t carrier_size(enum carrier carrier) {
    return (size_t)1 << carrier;
}

static inline float carrier_limit(enum carrier carrier) {
    return carrier == CARRIER_INT16 ? INT16_MAX : INT8_MAX;
}

static inline size_t encoded_run_bytes(const struct code_layout *layout) {
    return RUN_HEAD_BYTES + layout->run * carrier_size(layout->carrier) + sizeof(struct run_tail);
}

static inline int low_plane_bits(int bits) {
    return bits == 8 ? 8 : bits >= 4 ? 4 : 2;
}

static inline int chunk_count(const struct code_layout *layout) {
    return layout->runs * (layout->run / CHUNK);
}

static inline size_t scale_size(enum quant_scales type) {
    return type == SCALES_F32 ? 4 : type == SCALES_E8M0 ? 1 : 2;
}
