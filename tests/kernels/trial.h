/* One run of one case on one device. A case draws its shape and inputs from the trial's seed, so every trial
 * of it sees the same ones, and reports each value it got beside a double-precision formula and an error
 * bound. */
#pragma once

#include <float.h>

#include "base/arena.h"
#include "base/buffer.h"
#include "device/device.h"

/* The relative error of one rounded operation. */
#define ROUNDING (FLT_EPSILON / 2.0)

/* How the rows are fed to the device. Results must have the same bits each way. */
enum feeding { ALL_AT_ONCE, ONE_BY_ONE, IN_CHUNKS };

struct outcome {
    float value;
    double expected, bound;
};

struct trial {
    struct device *device;
    const char *level;
    enum feeding feeding;
    bool wants_formula; /* otherwise `expected` and `bound` may be left out */
    bool timed;         /* so it draws nothing that is rare and slow */
    int number;         /* of the case */
    uint64_t seed, draws;
    struct arena memory;
    char description[256];
    struct buffer outcomes;
};

struct device *open_device(const char *level, struct thread_pool *pool);

/* Ends the program if something that cannot fail has. */
void *must(const void *result, const ud_error *error);

void *trial_alloc(struct trial *trial, size_t count, size_t item_size) __attribute__((returns_nonnull));
void trial_describe(struct trial *trial, const char *format, ...) PRINTF_LIKE(2, 3);
void trial_report(struct trial *trial, float value, double expected, double bound);

/* The number of rows to feed next, of those that are left. It draws nothing, so inputs stay the same. */
int trial_chunk(const struct trial *trial, int left);

int draw_between(struct trial *trial, int least, int most);
#define DRAW_FROM(trial, ...)                                                                                \
    ((const int[]){__VA_ARGS__})[draw_between(trial, 0, COUNT_OF(((int[]){__VA_ARGS__})) - 1)]

enum dtype draw_kv_dtype(struct trial *trial);
struct activation draw_activation(struct trial *trial, enum activation_kind kind);

/* Uniform within +-scale. `short_values` are exact in both 16-bit types, if the scale is a power of two. */
float *draw_values(struct trial *trial, size_t count, float scale, bool short_values);

/* Rounds the values to the type, in place, and makes a tensor of them. */
const struct tensor *make_tensor(struct trial *trial, float *values, int rows, int columns, enum dtype dtype);
struct device_vector *make_vector(struct trial *trial, float *values, int length);
void load_group(struct trial *trial, const struct matrix_source *source, struct device_matrix **matrix);
struct device_buffer *make_buffer(struct trial *trial, int rows, int width);
struct device_kv *make_kv(struct trial *trial, const struct kv_layout *layout, int pages);
void reserve_steps(struct trial *trial, int rows, struct head_shape shape);
void read_back(struct trial *trial, const struct device_buffer *buffer, int rows, float *values);

/* The groups of `count` rows from `first`, where all the rows' groups end at `ends`. */
void write_group_list(struct trial *trial, struct device_groups *groups, const int *ends, int group_count,
                      int first, int count, enum group_list_kind kind);

/* The cases. */
void check_linear(struct trial *trial);
void check_grouped_linear(struct trial *trial);
void check_compact_panels(struct trial *trial);
void check_quantized_linear(struct trial *trial);
void check_any_format(struct trial *trial);
void check_quantized_embedding(struct trial *trial);
void check_packed_size(struct trial *trial);
void check_spoiled_rows(struct trial *trial);
void check_mlp_grid(struct trial *trial);
void check_large_mlp(struct trial *trial);
void check_routing(struct trial *trial);
void check_embedding(struct trial *trial);
void check_add_norm(struct trial *trial);
void check_split_qkv(struct trial *trial);
void check_narrowing(struct trial *trial);
void check_paged_attention(struct trial *trial);
void check_long_attention(struct trial *trial);
void check_tree_attention(struct trial *trial);
void check_layer_norm(struct trial *trial);
void check_gelu(struct trial *trial);
void check_patch_rows(struct trial *trial);
void check_rounded_linear(struct trial *trial);
void check_patch_attention(struct trial *trial);

/* Prints each operation's speed at a level, and its ratio to the first level that was timed. */
void time_level(const char *level, struct thread_pool *pool);
