/* Maps a format onto the packed layout, and onto the fastest of a level's kernels that takes it exactly. */
#include "base/minifloat.h"
#include "device/cpu/code_panel.h"

static float iq4_level(uint8_t code) {
    return quant_iq4_levels[code];
}

static const struct code_kind {
    float (*level)(uint8_t code); /* of codes that are looked up */
    int reach;                    /* their levels are within this many steps of 0 */
    float step;
    bool is_integer, is_e4m3; /* what the levels can be multiplied as */
} kinds[] = {
    [CODES_LINEAR] = {NULL, 0, 1, true, false},
    [CODES_IQ4_NL] = {iq4_level, 128, 1, true, false},
    [CODES_E2M1] = {e2m1_to_f32, 16, 0.5f, true, true},
    [CODES_E4M3] = {NULL, 0, 1, false, true},
};

static void use_floats(struct code_layout *layout, const struct code_kind *kind) {
    layout->carrier = CARRIER_FLOAT;
    layout->factor = E4M3_SHRINK;
    for (uint8_t code = 0; layout->looks_up && code < 16; code++)
        layout->table[code] = f32_to_e4m3(kind->level(code));
}

/* Returns the longest run whose sums cannot overflow. Weights are centred on 0, which doubles it. */
static int use_integers(struct code_layout *layout, const struct code_kind *kind,
                        const struct cpu_kernels *kernels) {
    const int reach = layout->looks_up ? kind->reach : 1 << (layout->bits - 1);
    const int largest_input = layout->format.input == INPUT_INT8_STATIC ? -INT8_MIN : INT8_MAX;
    const int narrow_run =
        kernels->codes[CARRIER_INT8].narrow_sums ? INT16_MAX / (reach * largest_input) * 2 : MAX_RUN;
    layout->carrier = narrow_run >= CHUNK ? CARRIER_INT8 : CARRIER_INT16;

    const bool flips = kernels->codes[layout->carrier].signed_bytes && reach == 128;
    layout->excess = flips ? 0 : reach;
    layout->factor = kind->step;
    if (!layout->looks_up) {
        layout->flip = flips ? 0x80 : 0;
        layout->shift = (float)(layout->format.zero - reach);
    }
    for (uint8_t code = 0; layout->looks_up && code < 16; code++)
        layout->table[code] = (uint8_t)((int)(kind->level(code) / kind->step) + layout->excess);
    return layout->carrier == CARRIER_INT8 ? narrow_run : MAX_RUN;
}

static void choose_runs(struct code_layout *layout, int longest) {
    const struct quant_format *format = &layout->format;
    const int depth = layout->depth, block = MIN((int)quant_block_size(format, depth), depth);
    layout->unit = format->group ? MIN(format->group, depth) : block;
    layout->block_units = DIV_UP(block, layout->unit);

    /* Only where inputs are encoded a whole row at a time can a run be longer than a band. */
    longest = MIN(longest, format->input == INPUT_INT8 ? MAX_RUN : BAND);
    const int padded = ROUND_UP(layout->unit, layout->unit == depth ? MIN(longest, BAND) : CHUNK);
    layout->run = CHUNK;
    while (2 * layout->run <= longest && padded % (2 * layout->run) == 0) layout->run *= 2;
    layout->unit_runs = DIV_UP(layout->unit, layout->run);
    layout->runs = depth / layout->unit * layout->unit_runs + DIV_UP(depth % layout->unit, layout->run);
}

struct code_layout code_layout_choose(const struct cpu_kernels *kernels, const struct quant_format *format,
                                      int depth) {
    const struct code_kind *kind = &kinds[format->codes];
    struct code_layout layout = {.format = *format,
                                 .bits = format->bits == 7 ? 8 : format->bits,
                                 .looks_up = kind->level != NULL,
                                 .depth = depth};
    /* No integer carrier holds MXFP8 inputs exactly. */
    const bool floats = !kind->is_integer || (kind->is_e4m3 && format->input == INPUT_MXFP8);
    if (floats) use_floats(&layout, kind);
    choose_runs(&layout, floats ? MAX_RUN : use_integers(&layout, kind, kernels));

    layout.kernel = &kernels->codes[layout.carrier];
    layout.has_offsets = layout.shift != 0 || format->offset != OFFSET_NONE;
    layout.scale_bytes = ROUND_UP(code_panel_scale_bytes(&layout), CACHE_LINE);
    const size_t chunk_bytes = (size_t)layout.kernel->columns * CHUNK * layout.bits / 8;
    layout.bytes = layout.scale_bytes + ROUND_UP(chunk_count(&layout) * chunk_bytes, CACHE_LINE);
    return layout;
}
