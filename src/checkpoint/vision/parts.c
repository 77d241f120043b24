#include "checkpoint/vision/parts.h"

#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/shards.h"

#define USUAL_PREFIX "model."

static const struct naming {
    const char *decoder;
    const char *encoder[6]; /* up to a NULL */
} namings[] = {
    [VISION_NONE] = {USUAL_PREFIX, {NULL}},
    [VISION_QWEN3_VL] = {"model.language_model.", {"model.visual."}},
    [VISION_DEEPSEEK_OCR] = {USUAL_PREFIX,
                             {"model.sam_model.", "model.vision_model.", "model.projector.",
                              "model.image_newline", "model.view_seperator"}},
};

struct part {
    struct checkpoint base;
    struct checkpoint *whole;
    enum vision_kind kind;
    bool renames;
    struct part *encoder; /* NULL in that part itself */
};

static bool starts_with(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

void vision_stored_name(enum vision_kind kind, const char *name, char stored[MAX_STORED_NAME]) {
    const bool renamed = starts_with(name, USUAL_PREFIX) && !starts_with(name, namings[kind].decoder) &&
                         !vision_is_encoder_tensor(kind, name);
    snprintf(stored, MAX_STORED_NAME, "%s%s", renamed ? namings[kind].decoder : "",
             name + (renamed ? strlen(USUAL_PREFIX) : 0));
}

bool vision_is_encoder_tensor(enum vision_kind kind, const char *name) {
    const char *const *prefix = namings[kind].encoder;
    while (*prefix && !starts_with(name, *prefix)) prefix++;
    return *prefix != NULL;
}

static bool has(const struct checkpoint *base, const char *name) {
    const struct part *part = (const struct part *)base;
    char stored[MAX_STORED_NAME];
    vision_stored_name(part->renames ? part->kind : VISION_NONE, name, stored);
    return checkpoint_has(part->whole, stored);
}

static const struct tensor *take(struct checkpoint *base, const char *name, struct tensor_shape shape,
                                 ud_error *error) {
    const struct part *part = (const struct part *)base;
    char stored[MAX_STORED_NAME];
    vision_stored_name(part->renames ? part->kind : VISION_NONE, name, stored);
    return part->whole->ops->take(part->whole, stored, shape, error);
}

/* CLIP's position_ids count from 0, and some exporters save them. */
static const char *next_unused(const struct checkpoint *base, size_t *cursor) {
    const struct part *part = (const struct part *)base;
    for (const char *name; (name = checkpoint_next_unused(part->whole, cursor));) {
        const bool in_encoder = vision_is_encoder_tensor(part->kind, name);
        if (part->encoder ? !in_encoder : in_encoder && !name_ends_with(name, ".position_ids")) return name;
    }
    return NULL;
}

static void close_parts(struct checkpoint *base) {
    checkpoint_close(((struct part *)base)->whole);
    free(base);
}

struct checkpoint *checkpoint_decoder_part(struct checkpoint *whole, const struct vision_config *vision,
                                           ud_error *error) {
    static const struct checkpoint_ops ops = {close_parts, has, take, next_unused};
    if (!whole || vision->kind == VISION_NONE) return whole;
    struct part *parts = allocate_zeroed(2, sizeof *parts, "a checkpoint", error);
    if (!parts) {
        checkpoint_close(whole);
        return NULL;
    }
    parts[0] = parts[1] =
        (struct part){{&ops, whole->method, whole->catalog, NULL}, whole, vision->kind, false, NULL};
    parts[0].encoder = &parts[1];
    /* A dummy, or a draft head that is opened with its target's config, has the usual names. */
    char norm[MAX_STORED_NAME];
    vision_stored_name(vision->kind, "model.norm.weight", norm);
    parts[0].renames = checkpoint_has(whole, norm);
    return &parts[0].base;
}

struct checkpoint *checkpoint_encoder_part(struct checkpoint *decoder) {
    return &((struct part *)decoder)->encoder->base;
}
