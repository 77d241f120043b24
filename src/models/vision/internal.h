/* What the encoders are built from. */
#pragma once

#include "base/arena.h"
#include "device/vision.h"
#include "layers/loader.h"
#include "models/vision/encoder.h"

/* No operation but attention sees more rows than this. */
enum { CHUNK_ROWS = 1200 };

/* ---- Stages ---- */

/* One stage, as it runs. */
struct chunk {
    struct encoder *encoder;
    struct device *device;
    const struct view *view;
    const uint8_t *pixels;
    float *features;
    int index;       /* the phase's */
    int first, rows; /* of the phase's rows */
    int all_rows;
};

/* A pass over rows, which may use all that the phases before it have left. */
struct phase {
    void (*run)(const struct chunk *chunk);
    int index; /* such as its layer */
    int rows, chunk_rows;
    double row_flops;
};

enum { MAX_PHASES = 4 * MAX_TOWER_LAYERS + 2 * MAX_DEEPSTACK };

struct program {
    struct phase phases[MAX_PHASES];
    int count;
};

static inline void program_add(struct program *program, struct phase phase) {
    program->phases[program->count++] = phase;
}

/* Even chunks of whole units. */
static inline int even_chunk_rows(int rows, int unit) {
    return unit * DIV_UP(rows / unit, DIV_UP(rows / unit, CHUNK_ROWS / unit));
}

/* ---- The encoder ---- */

struct encoder_kind {
    size_t size; /* of its struct, which starts with an encoder */
    void (*wire)(struct encoder *encoder, int max_tokens);
    void (*list_phases)(const struct model_config *config, const struct view *view, struct program *program);
};

extern const struct encoder_kind qwen3_vl_encoder, deepseek_ocr_encoder;

struct encoder {
    const struct model_config *config;
    struct encoder_facts facts;
    struct loader loader;
    struct arena arena;
    struct planned_buffer *buffers;
    struct case_list cases; /* but for the matrices */

    struct device *device;
    size_t staging_width;
    float *staging; /* for a chunk's rows on the host */
    int32_t chosen[CHUNK_ROWS];
    ud_error failure; /* of this slice */
};

/* Wiring. As in the loader, whose prefix they take, the first failure sticks. */
void *wire_memory(struct encoder *encoder, size_t count, size_t item_size);
void wire_case(struct encoder *encoder, struct op_case op);
void wire_buffer(struct encoder *encoder, int rows, int width, bool precise, struct device_buffer **target);
void wire_layer_norm(struct encoder *encoder, const char *module, int width, struct norm_weights *target);
void wire_linear(struct encoder *encoder, const char *module, int rows, int columns,
                 struct device_matrix **target);

/* A stored shape. It ends at the first 0. */
struct sizes {
    uint64_t of[6];
};

/* Read as rows of `columns`. */
const struct tensor *wire_array(struct encoder *encoder, const char *name, struct sizes sizes,
                                size_t columns);

/* The same, as floats on the host. */
const float *wire_table(struct encoder *encoder, const char *name, struct sizes sizes);

/* A convolution's weights, as the matrix for one window of its input. With `channels_last` that window has
 * each pixel's channels together, and otherwise it is in the stored order. */
void wire_convolution(struct encoder *encoder, const char *module, struct sizes sizes, bool biased,
                      bool channels_last, struct device_matrix **target);

/* Running. */
void chunk_gather(const struct chunk *chunk, const struct device_buffer *tall, struct device_buffer *out);
void chunk_linear(const struct chunk *chunk, const struct device_buffer *in,
                  const struct device_matrix *matrix, struct device_buffer *out);
void chunk_norm(const struct chunk *chunk, struct device_buffer *residual, const struct device_buffer *delta,
                const struct norm_weights *norm, float epsilon, struct device_buffer *out);
void chunk_write_zeros(const struct chunk *chunk, struct device_buffer *buffer, int rows, int width);
void chunk_read(const struct chunk *chunk, const struct device_buffer *buffer, float *values);

/* Puts the encoder's chosen rows of `in` into the columns of `joined` from `column` on. */
void chunk_join(const struct chunk *chunk, const struct device_buffer *in, struct device_buffer *gathered,
                int width, struct column_range joined);

/* A patch as a convolution takes it: by channel, frame, y and x. */
void chunk_copy_patch(const struct chunk *chunk, int patch_y, int patch_x, float *out);
