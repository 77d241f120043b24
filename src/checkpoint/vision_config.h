/* A model's image encoder and the processor before it, as its config files describe them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum vision_kind { VISION_NONE, VISION_QWEN3_VL, VISION_DEEPSEEK_OCR };

enum {
    MAX_TOWER_LAYERS = 64,
    MAX_TABLE_SIDE = 256,
    MAX_PATCH_HEAD_SIZE = 256,
    MAX_DEEPSTACK = 8,
    MAX_PICTURE_FRAMES = 2
};

enum { PATCH_ROPE_THETA = 10000 };

/* A stack of pre-norm transformer blocks over patches. */
struct tower_config {
    int layers, width, heads, inner_size;
    int table_side; /* of its square table of position embeddings */
};

/* Areas in pixels, of an image or of all of a video's frames. */
struct pixel_bounds {
    int64_t min, max;
};

/* A byte becomes (byte * scale - mean) / deviation. */
struct pixel_scaling {
    float scale, mean[3], deviation[3];
};

struct vision_config {
    enum vision_kind kind;
    int32_t image_token, video_token, start_token, end_token; /* -1 where the model has none */
    int frames;                                               /* of a video that make one picture */
    int patch_size;
    int merge_size; /* a token stands for this many patches each way */
    struct pixel_scaling image_scaling, video_scaling;
    struct tower_config tower; /* Qwen's, or SAM */

    /* Qwen3-VL */
    struct pixel_bounds image_pixels, video_pixels;
    int max_frame_tokens; /* of a video's picture, or 0 */
    bool exact_gelu;      /* in the blocks, rather than the tanh form */
    int deepstack_count;
    int deepstack_blocks[MAX_DEEPSTACK]; /* feature i comes from this block, and follows decoder layer i */

    /* DeepSeek-OCR */
    uint64_t global_blocks; /* a bit for each of SAM's that has no windows */
    int neck_widths[3];     /* the last is CLIP's */
    struct tower_config clip;
    int clip_patch_size; /* of a convolution that is stored but never run */
};
