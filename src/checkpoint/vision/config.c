#include <math.h>

#include "base/json_text.h"
#include "checkpoint/config_keys.h"
#include "checkpoint/vision/readers.h"

enum { MAX_TOWER_WIDTH = 1 << 14, MAX_PATCH_SIZE = 64 };

static const struct pixel_scaling usual_scaling = {1.0f / 255, {0.5f, 0.5f, 0.5f}, {0.5f, 0.5f, 0.5f}};

bool vision_config_flatten(json_t *root, ud_error *error) {
    static const char *const nests[] = {"text_config", "language_config"};
    /* These describe the whole model, whatever its decoder says. */
    static const char *const outer_keys[] = {"architectures", "model_type", "tie_word_embeddings"};
    for (size_t i = 0; i < COUNT_OF(nests); i++) {
        json_t *nested = json_object_get(root, nests[i]);
        if (!json_is_object(nested)) continue;
        for (size_t j = 0; j < COUNT_OF(outer_keys); j++)
            if (json_object_get(root, outer_keys[j])) json_object_del(nested, outer_keys[j]);
        /* Holds it, since a member of its own name would take its place. */
        if (json_object_update_new(root, json_incref(nested)) != 0)
            return FAIL_MEMORY(error, "the model's config");
        json_object_del(root, nests[i]);
    }
    return true;
}

bool config_open_nested(struct config_fields *outer, const char *key, struct config_fields *inner,
                        ud_error *error) {
    json_t *object = config_value(outer, key);
    *inner = (struct config_fields){0};
    if (object && !json_is_object(object))
        return FAIL_KEY(outer, key, error, UD_ERR_INVALID, "must be an object");
    return config_fields_open(inner, object, key, error);
}

static bool check_fixed(struct config_fields *fields, const struct fixed_key *keys, ud_error *error) {
    for (; keys->key; keys++) {
        const json_t *given = config_value(fields, keys->key);
        json_t *only = given && keys->value ? json_parse_string(keys->value, JSON_DECODE_ANY, NULL) : NULL;
        if (given && keys->value && !only) return FAIL_MEMORY(error, "the model's config");
        const bool fits = !given || !keys->value || json_equal(given, only);
        json_decref(only);
        if (!fits)
            return FAIL_KEY(fields, keys->key, error, UD_ERR_UNSUPPORTED, "Updraft supports only %s",
                            keys->value);
    }
    return true;
}

bool config_finish_nested(struct config_fields *fields, const struct fixed_key *keys, struct buffer *unknown,
                          ud_error *error) {
    if (!check_fixed(fields, keys, error)) return false;
    config_screen_inert(fields);
    config_list_unread(fields, unknown);
    return true;
}

/* A list of up to `most` whole numbers, each above the one before. */
static bool read_ascending(struct config_fields *fields, const char *key, int min, int max, int most,
                           int *values, int *count, ud_error *error) {
    const json_t *list = config_value(fields, key);
    if (list) *count = (int)MIN(json_array_size(list), (size_t)most + 1);
    bool fits = (!list || json_is_array(list)) && *count <= most;
    for (int i = 0; fits && i < *count; i++) {
        if (list)
            values[i] = config_is_int(json_array_get(list, i), min, max)
                            ? (int)json_number_value(json_array_get(list, i))
                            : -1;
        fits = values[i] >= (i ? values[i - 1] + 1 : min) && values[i] <= max;
    }
    return fits || FAIL_KEY(fields, key, error, UD_ERR_INVALID,
                            "must be an ascending list of at most %d numbers from %d to %d", most, min, max);
}

static bool read_tower(struct config_fields *fields, const char *layers, const char *width, const char *heads,
                       struct tower_config *tower, ud_error *error) {
    if (!config_int(fields, layers, 1, MAX_TOWER_LAYERS, &tower->layers, error) ||
        !config_int(fields, width, 1, MAX_TOWER_WIDTH, &tower->width, error) ||
        !config_int(fields, heads, 1, MAX_TOWER_WIDTH, &tower->heads, error))
        return false;
    tower->inner_size = 4 * tower->width;
    return (tower->width % tower->heads == 0 && tower->width / tower->heads <= MAX_PATCH_HEAD_SIZE) ||
           FAIL_KEY(fields, heads, error, UD_ERR_INVALID, "must divide %s, %d, into heads of at most %d",
                    width, tower->width, MAX_PATCH_HEAD_SIZE);
}

bool config_check_size(struct config_fields *fields, const char *key, int wanted, const char *source,
                       ud_error *error) {
    const json_t *given = config_value(fields, key);
    return !given || config_is_int(given, wanted, wanted) ||
           FAIL_KEY(fields, key, error, UD_ERR_INVALID, "%s is %d", source, wanted);
}

static bool read_token(const struct model_config *config, struct config_fields *top, const char *key,
                       int usual, int32_t *token, ud_error *error) {
    *token = usual;
    return config_int(top, key, 0, config->vocab_size - 1, token, error) &&
           (*token < config->vocab_size ||
            FAIL_KEY(top, key, error, UD_ERR_INVALID, "its default, %d, is not in the vocabulary", usual));
}

/* ---- Qwen3-VL ---- */

static bool read_qwen_tower(struct model_config *config, struct config_fields *fields, ud_error *error) {
    static const char *const activations[] = {"gelu_pytorch_tanh", "gelu_new", "gelu"};
    struct vision_config *vision = &config->vision;
    struct tower_config *tower = &vision->tower;
    int positions = 2304, activation = 0;
    if (!read_tower(fields, "depth", "hidden_size", "num_heads", tower, error)) return false;
    if (tower->width / tower->heads % 4)
        return FAIL_KEY(fields, "num_heads", error, UD_ERR_INVALID,
                        "RoPE over rows and columns needs a head size that 4 divides, not %d",
                        tower->width / tower->heads);
    tower->inner_size = 4304;
    if (!config_int(fields, "intermediate_size", 1, MAX_WIDTH, &tower->inner_size, error) ||
        !config_int(fields, "patch_size", 1, MAX_PATCH_SIZE, &vision->patch_size, error) ||
        !config_int(fields, "spatial_merge_size", 1, 4, &vision->merge_size, error) ||
        !config_int(fields, "temporal_patch_size", 1, MAX_PICTURE_FRAMES, &vision->frames, error) ||
        !config_int(fields, "num_position_embeddings", 1, MAX_TABLE_SIDE * MAX_TABLE_SIDE, &positions,
                    error) ||
        !config_choice(fields, "hidden_act", activations, COUNT_OF(activations), &activation, error) ||
        !config_check_size(fields, "out_hidden_size", config->hidden_size, "the decoder's hidden_size",
                           error) ||
        !read_ascending(fields, "deepstack_visual_indexes", 0, tower->layers - 1,
                        MIN(MAX_DEEPSTACK, config->layer_count - 1), vision->deepstack_blocks,
                        &vision->deepstack_count, error))
        return false;
    vision->exact_gelu = activation == 2;
    tower->table_side = (int)sqrt(positions);
    return tower->table_side * tower->table_side == positions ||
           FAIL_KEY(fields, "num_position_embeddings", error, UD_ERR_INVALID, "must be a square");
}

/* transformers 5 writes out what was a constant. */
static bool check_qwen_rope(struct config_fields *fields, struct buffer *unknown, ud_error *error) {
    static const struct fixed_key fixed[] = {{"rope_type", "\"axial\""}, {0}};
    struct config_fields rope;
    const bool fits = config_open_nested(fields, "rope_parameters", &rope, error) &&
                      config_check_size(&rope, "rope_theta", PATCH_ROPE_THETA, "the encoder's", error) &&
                      config_finish_nested(&rope, fixed, unknown, error);
    config_fields_close(&rope);
    return fits;
}

static bool read_qwen(struct model_config *config, struct config_fields *top, struct buffer *unknown,
                      ud_error *error) {
    static const struct fixed_key fixed[] = {
        {"in_channels", "3"}, {"model_type", NULL}, {"dtype", NULL}, {"torch_dtype", NULL}, {0}};
    struct vision_config *vision = &config->vision;
    *vision = (struct vision_config){.kind = VISION_QWEN3_VL,
                                     .frames = 2,
                                     .patch_size = 16,
                                     .merge_size = 2,
                                     .image_scaling = usual_scaling,
                                     .video_scaling = usual_scaling,
                                     .tower = {.layers = 27, .width = 1152, .heads = 16},
                                     .image_pixels = {1 << 16, 1 << 24},
                                     .video_pixels = {1 << 12, 3 << 23},
                                     .deepstack_count = 3,
                                     .deepstack_blocks = {8, 16, 24}};
    struct config_fields fields = {0};
    const bool read = read_token(config, top, "image_token_id", 151655, &vision->image_token, error) &&
                      read_token(config, top, "video_token_id", 151656, &vision->video_token, error) &&
                      read_token(config, top, "vision_start_token_id", 151652, &vision->start_token, error) &&
                      read_token(config, top, "vision_end_token_id", 151653, &vision->end_token, error) &&
                      config_open_nested(top, "vision_config", &fields, error) &&
                      read_qwen_tower(config, &fields, error) && check_qwen_rope(&fields, unknown, error) &&
                      config_finish_nested(&fields, fixed, unknown, error);
    config_fields_close(&fields);
    return read;
}

/* ---- DeepSeek-OCR ---- */

static bool read_sam(struct vision_config *vision, struct config_fields *fields, ud_error *error) {
    int globals[MAX_TOWER_LAYERS] = {2, 5, 8, 11}, global_count = 4, stages = 2;
    if (!read_tower(fields, "layers", "width", "heads", &vision->tower, error) ||
        !read_ascending(fields, "global_attn_indexes", 0, vision->tower.layers - 1, MAX_TOWER_LAYERS, globals,
                        &global_count, error) ||
        !read_ascending(fields, "downsample_channels", 2, MAX_TOWER_WIDTH, 2, vision->neck_widths + 1,
                        &stages, error))
        return false;
    for (int i = 0; i < global_count; i++) vision->global_blocks |= (uint64_t)1 << globals[i];
    vision->neck_widths[0] = vision->neck_widths[1] / 2;
    return (stages == 2 && vision->neck_widths[2] == vision->clip.width) ||
           FAIL_KEY(fields, "downsample_channels", error, UD_ERR_INVALID,
                    "must be two widths, of which the second is CLIP's, %d", vision->clip.width);
}

static bool read_clip(struct vision_config *vision, struct config_fields *fields, ud_error *error) {
    int side = 224;
    if (!read_tower(fields, "layers", "width", "heads", &vision->clip, error) ||
        !config_int(fields, "patch_size", 1, MAX_PATCH_SIZE, &vision->clip_patch_size, error) ||
        !config_int(fields, "image_size", vision->clip_patch_size, vision->clip_patch_size * MAX_TABLE_SIDE,
                    &side, error))
        return false;
    vision->clip.table_side = side / vision->clip_patch_size;
    return true;
}

/* The model's own code has an MLP ratio of 4, whatever the file says. */
static bool read_deep_encoder(struct vision_config *vision, struct config_fields *fields,
                              struct buffer *unknown, ud_error *error) {
    static const struct fixed_key fixed[] = {
        {"model_name", "\"deeplip_b_l\""}, {"model_type", NULL}, {"mlp_ratio", NULL}, {0}};
    static const struct fixed_key none[] = {{0}};
    struct config_fields towers = {0}, sam = {0}, clip = {0};
    int side = 1024;
    const bool read = check_fixed(fields, fixed, error) &&
                      config_int(fields, "image_size", vision->patch_size,
                                 vision->patch_size * MAX_TABLE_SIDE, &side, error) &&
                      config_open_nested(fields, "width", &towers, error) &&
                      config_open_nested(&towers, "clip-l-14-224", &clip, error) &&
                      read_clip(vision, &clip, error) &&
                      config_open_nested(&towers, "sam_vit_b", &sam, error) &&
                      read_sam(vision, &sam, error) && config_finish_nested(&clip, none, unknown, error) &&
                      config_finish_nested(&sam, none, unknown, error) &&
                      config_finish_nested(&towers, none, unknown, error) &&
                      config_finish_nested(fields, none, unknown, error);
    vision->tower.table_side = side / vision->patch_size;
    config_fields_close(&towers);
    config_fields_close(&sam);
    config_fields_close(&clip);
    return read;
}

/* Tiles come before the whole view, although the published file says that the whole view is at the head. */
static bool read_deepseek(struct model_config *config, struct config_fields *top, struct buffer *unknown,
                          ud_error *error) {
    static const struct fixed_key outer[] = {
        {"tile_tag", "\"2D\""}, {"global_view_pos", NULL}, {"candidate_resolutions", NULL}, {0}};
    static const struct fixed_key linear[] = {{"projector_type", "\"linear\""}, {"model_type", NULL}, {0}};
    struct vision_config *vision = &config->vision;
    *vision = (struct vision_config){.kind = VISION_DEEPSEEK_OCR,
                                     .video_token = -1,
                                     .start_token = -1,
                                     .end_token = -1,
                                     .frames = 1,
                                     .patch_size = 16,
                                     .merge_size = 4,
                                     .image_scaling = usual_scaling,
                                     .tower = {.layers = 12, .width = 768, .heads = 12},
                                     .neck_widths = {256, 512, 1024},
                                     .clip = {.layers = 24, .width = 1024, .heads = 16},
                                     .clip_patch_size = 14};
    struct config_fields encoder = {0}, projector = {0};
    const bool read =
        check_fixed(top, outer, error) &&
        read_token(config, top, "image_token_index", 128815, &vision->image_token, error) &&
        config_open_nested(top, "vision_config", &encoder, error) &&
        read_deep_encoder(vision, &encoder, unknown, error) &&
        config_open_nested(top, "projector_config", &projector, error) &&
        config_check_size(&projector, "input_dim", 2 * vision->clip.width, "twice CLIP's width", error) &&
        config_check_size(&projector, "n_embed", config->hidden_size, "the decoder's hidden_size", error) &&
        config_finish_nested(&projector, linear, unknown, error);
    config_fields_close(&encoder);
    config_fields_close(&projector);
    return read;
}

bool vision_config_read(struct model_config *config, struct config_fields *top, struct buffer *unknown,
                        ud_error *error) {
    if (config->vision.kind == VISION_NONE) return true;
    return (config->vision.kind == VISION_QWEN3_VL ? read_qwen : read_deepseek)(config, top, unknown, error);
}
