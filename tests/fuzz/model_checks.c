#include "fuzz/model_checks.h"

#include <math.h>

#include "base/file.h"
#include "base/json_file.h"
#include "checkpoint/catalog.h"
#include "checkpoint/vision/parts.h"
#include "models/vision/encoder.h"

enum { MAX_READ_COLUMNS = 1 << 12, PICTURE_TOKENS = 1024 };

void check_config(const struct model_config *config) {
    CHECK(config->vocab_size > 0 && config->hidden_size > 0 && config->intermediate_size > 0);
    CHECK(config->layer_count > 0 && config->context_length > 0 && config->dtype < DTYPE_COUNT);
    CHECK(config->kv_head_count > 0 && config->head_count % config->kv_head_count == 0);
    CHECK(config->norm_epsilon > 0 && isfinite(config->attention_scale) && isfinite(config->logit_scale));
    CHECK(config->end_token_count <= MAX_END_TOKENS);

    const struct rope_config *rope = &config->rope;
    CHECK(config->head_size > 0 && rope->rotary_size <= config->head_size && rope->rotary_size % 2 == 0);
    CHECK(isfinite(rope->scale));
    for (int i = 0; i < rope->rotary_size / 2; i++)
        CHECK(isfinite(rope->frequencies[i] * (float)config->context_length));

    const struct routing *routing = &config->experts.routing;
    for (const struct layer_config *layer = config->layers; layer < config->layers + config->layer_count;
         layer++) {
        CHECK(layer->window >= 0 && isfinite(layer->activation.alpha) && isfinite(layer->activation.limit));
        if (!layer->sparse) continue;
        CHECK(routing->groups > 0 && routing->experts % routing->groups == 0);
        CHECK(routing->kept_groups <= routing->groups && isfinite(routing->scale));
        CHECK(routing->top_k > 0 &&
              routing->top_k <= routing->experts / routing->groups * routing->kept_groups);
    }
}

/* ---- A checkpoint that tries what it hands out ---- */

struct spy {
    struct checkpoint base, *inner;
};

/* Rows are the same whether they are read together or apart. Their values may be refused. */
static void check_rows(const struct tensor *tensor) {
    if (tensor->columns > MAX_READ_COLUMNS) return;
    const size_t count = MIN(tensor->rows, 2), size = tensor->columns * dtype_size(tensor->dtype);
    char *together = malloc(count * size), *apart = malloc(size);
    ud_error error = {0};
    CHECK(together && apart);
    if (checked(tensor->read(tensor, 0, count, together, &error), &error))
        CHECK(tensor->read(tensor, count - 1, 1, apart, &error) &&
              memcmp(apart, together + (count - 1) * size, size) == 0);
    checked(tensor->read(tensor, tensor->rows - 1, 1, apart, &error), &error);
    free(together);
    free(apart);
}

static const struct tensor *spy_take(struct checkpoint *base, const char *name, struct tensor_shape shape,
                                     ud_error *error) {
    struct checkpoint *inner = ((struct spy *)base)->inner;
    const struct tensor *tensor = inner->ops->take(inner, name, shape, error);
    if (!checked(tensor, error)) return NULL;
    CHECK(tensor->rows == shape.count * shape.rows && tensor->columns == shape.columns);
    check_rows(tensor);
    return tensor;
}

static bool spy_has(const struct checkpoint *base, const char *name) {
    return checkpoint_has(((const struct spy *)base)->inner, name);
}

static const char *spy_next_unused(const struct checkpoint *base, size_t *cursor) {
    return checkpoint_next_unused(((const struct spy *)base)->inner, cursor);
}

static struct spy spy_on(struct checkpoint *inner) {
    static const struct checkpoint_ops ops = {NULL, spy_has, spy_take, spy_next_unused};
    struct spy spy = {*inner, inner};
    spy.base.ops = &ops;
    return spy;
}

/* ---- Planning ---- */

static bool plan_encoder(const struct model_config *config, struct checkpoint *checkpoint, ud_error *error) {
    const struct model_source source = {config, checkpoint, NULL, DTYPE_COUNT};
    struct encoder *encoder = encoder_plan(&source, PICTURE_TOKENS, error);
    const bool planned = checked(encoder, error);
    encoder_free(encoder);
    return planned;
}

bool check_model(const struct model_config *config, struct checkpoint *checkpoint, ud_error *error) {
    checkpoint = checkpoint_decoder_part(checkpoint, &config->vision, error);
    if (!checked(checkpoint, error)) return false;
    struct spy spy = spy_on(checkpoint);
    struct model *model = model_plan(&(struct model_source){config, &spy.base, NULL, DTYPE_COUNT}, error);
    const bool planned =
        checked(model, error) && (config->vision.kind == VISION_NONE ||
                                  plan_encoder(config, checkpoint_encoder_part(checkpoint), error));
    model_free(model);
    checkpoint_close(checkpoint);
    return planned;
}

static bool plan_head(const struct eagle_source *source, ud_error *error) {
    struct eagle_config eagle;
    struct model_config layers;
    bool ok = checked(eagle_config_read(&eagle, &layers, source, error), error);
    if (ok) {
        check_config(&layers);
        for (int i = 0; eagle.token_map && i < eagle.logit_count; i++)
            CHECK(eagle.token_map[i] >= 0 && eagle.token_map[i] < source->target->vocab_size);
        struct checkpoint *dummy = checkpoint_open_dummy(DTYPE_BF16, error);
        struct spy spy = spy_on(source->checkpoint);
        struct model *target =
            model_plan(&(struct model_source){source->target, dummy, NULL, DTYPE_COUNT}, error);
        const struct model_source head_source = {&layers, &spy.base, NULL, DTYPE_COUNT};
        struct model *head = target ? model_plan_draft(&head_source, &eagle, target, error) : NULL;
        ok = checked(head, error);
        model_free(head);
        model_free(target);
        checkpoint_close(dummy);
    }
    eagle_config_free(&eagle);
    model_config_free(&layers);
    return ok;
}

/* Takes over the checkpoint. */
static bool check_head(json_t *target_object, struct checkpoint *stored, ud_error *error) {
    struct model_config target;
    char *path = path_join(scratch_folder(), "config.json");
    struct eagle_source source = {.path = path,
                                  .checkpoint = eagle_rename(stored, error),
                                  .third = json_is_true(json_object_get(target_object, "eagle3")),
                                  .target = &target};
    const bool ok =
        checked(model_config_read(&target, target_object, NULL, "target.json", NULL, NULL, error) &&
                    source.checkpoint && (source.object = json_file_load(path, error)),
                error) &&
        is_small(&target) && plan_head(&source, error);
    json_decref(source.object);
    checkpoint_close(source.checkpoint);
    model_config_free(&target);
    free(path);
    return ok;
}

/* Every tensor lies in its file, and is as large as its shape says. */
static void check_catalog(const struct catalog *catalog) {
    for (size_t i = 0; i < catalog->count; i++) {
        const struct stored_tensor *stored = &catalog->tensors[i];
        CHECK(stored->offset <= stored->file->size && stored->size <= stored->file->size - stored->offset);
        CHECK(catalog_find(catalog, stored->tensor.name) == stored);
        double bits = stored->type->bits;
        for (size_t axis = 0; axis < MIN(stored->rank, KEPT_DIMENSIONS); axis++)
            bits *= (double)stored->shape[axis];
        CHECK(stored->rank > KEPT_DIMENSIONS || bits == 8 * (double)stored->size);
    }
}

bool check_weights(const struct input *input, ud_error *error) {
    struct checkpoint *checkpoint = checkpoint_open(scratch_folder(), error);
    if (!checked(checkpoint, error)) return false;
    check_catalog(checkpoint->catalog);

    json_t *target = input_json(input, "target.json");
    struct model_config config = {0};
    bool ok = !input_part(input, "config.json").data;
    if (json_is_object(target))
        ok = check_head(target, checkpoint, error);
    else if (!ok && checked(model_config_load(&config, scratch_folder(), NULL, NULL, error), error))
        ok = check_model(&config, checkpoint, error);
    else
        checkpoint_close(checkpoint);
    model_config_free(&config);
    json_decref(target);
    return ok;
}
