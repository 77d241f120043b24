#include "checkpoint/eagle/tensors.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/catalog.h"
#include "checkpoint/config_readers.h"

enum { MAX_NAME = 320, RULE_COUNT = 3 };

struct renamed_checkpoint {
    struct checkpoint base;
    struct checkpoint *stored;
    const char *root, *fusion, *first_layer; /* as they are stored; the last two are within the first */
};

struct name {
    char text[MAX_NAME];
};

static struct name stored_name(const struct checkpoint *base, const char *name) {
    const struct renamed_checkpoint *head = (const struct renamed_checkpoint *)base;
    const char *const starts[RULE_COUNT] = {FIRST_LAYER, "model.fc.", "model."};
    const char *const stored_starts[RULE_COUNT] = {head->first_layer, head->fusion, ""};
    struct name stored;
    int rule = 0;
    while (rule < RULE_COUNT && strncmp(name, starts[rule], strlen(starts[rule])) != 0) rule++;
    if (rule == RULE_COUNT)
        snprintf(stored.text, MAX_NAME, "%s", name);
    else
        snprintf(stored.text, MAX_NAME, "%s%s%s", head->root, stored_starts[rule],
                 name + strlen(starts[rule]));
    return stored;
}

static struct checkpoint *stored_of(const struct checkpoint *base) {
    return ((const struct renamed_checkpoint *)base)->stored;
}

static void close_renamed(struct checkpoint *base) {
    checkpoint_close(stored_of(base));
    free(base);
}

static bool has(const struct checkpoint *base, const char *name) {
    return checkpoint_has(stored_of(base), stored_name(base, name).text);
}

static const struct tensor *take(struct checkpoint *base, const char *name, struct tensor_shape shape,
                                 ud_error *error) {
    return stored_of(base)->ops->take(stored_of(base), stored_name(base, name).text, shape, error);
}

static const char *next_unused(const struct checkpoint *base, size_t *cursor) {
    return checkpoint_next_unused(stored_of(base), cursor);
}

struct checkpoint *eagle_rename(struct checkpoint *stored, ud_error *error) {
    static const struct checkpoint_ops ops = {close_renamed, has, take, next_unused};
    static const char *const first_layers[] = {"midlayer.", "transformer.", "layers.0."};
    struct renamed_checkpoint *head = stored ? allocate_zeroed(1, sizeof *head, "a checkpoint", error) : NULL;
    if (!head) {
        checkpoint_close(stored);
        return NULL;
    }
    *head = (struct renamed_checkpoint){.base = *stored, .stored = stored};
    head->base.ops = &ops;
    head->root = checkpoint_has(stored, "model.fc.weight") ? "model." : "";
    head->fusion = checkpoint_has(stored, "fusion_fc.weight") ? "fusion_fc." : "fc.";
    for (size_t i = 0; i < COUNT_OF(first_layers); i++) {
        head->first_layer = first_layers[i];
        if (has(&head->base, FIRST_LAYER "post_attention_layernorm.weight")) break;
    }
    return &head->base;
}

static struct stored_tensor *find(const struct checkpoint *head, const char *name) {
    return head->catalog ? catalog_find(head->catalog, stored_name(head, name).text) : NULL;
}

int head_length(const struct checkpoint *head, const char *name, size_t axis) {
    const struct stored_tensor *stored = find(head, name);
    const bool packed = stored && stored->rank > 1 && stored->type->dtype == DTYPE_COUNT;
    return !stored || packed || axis >= stored->rank ? 0 : (int)MIN(stored->shape[axis], INT_MAX);
}

int head_count_layers(const struct checkpoint *head) {
    int count = 1;
    for (char name[MAX_NAME]; count < MAX_LAYERS; count++) {
        snprintf(name, sizeof name, "model.layers.%d.post_attention_layernorm.weight", count);
        if (!has(head, name)) break;
    }
    return count;
}

void head_pass_over_inert(struct checkpoint *head) {
    static const char *const names[] = {"t2d", "verifier_norm.weight", "verifier_lm_head.weight"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct stored_tensor *stored = find(head, names[i]);
        if (stored) stored->used = true;
    }
}

static bool fill_token_map(struct eagle_config *eagle, const struct stored_tensor *stored,
                           const char *offsets, int vocab_size, ud_error *error) {
    const bool wide = stored->type->bits == 64;
    bool moves = false;
    for (int i = 0; i < eagle->logit_count; i++) {
        const int64_t offset = wide ? ((const int64_t *)offsets)[i] : ((const int32_t *)offsets)[i];
        if (offset < -i || offset >= vocab_size - i)
            return FAIL(error, UD_ERR_INVALID,
                        "tensor d2t in %s moves token %d by %" PRId64 ", but the target has tokens 0 to %d; "
                        "d2t must hold offsets, not ids",
                        stored->file->path, i, offset, vocab_size - 1);
        eagle->token_map[i] = i + (int32_t)offset;
        moves |= offset != 0;
    }
    if (!moves) eagle_config_free(eagle);
    return true;
}

bool head_read_token_map(struct eagle_config *eagle, struct checkpoint *head, int vocab_size,
                         ud_error *error) {
    struct stored_tensor *stored = find(head, "d2t");
    const uint64_t count = eagle->logit_count;
    if (!stored)
        return !head->catalog || eagle->logit_count == vocab_size ||
               FAIL(
                   error, UD_ERR_INVALID,
                   "it has %d logits and the target %d tokens, but no tensor d2t says which they are; export "
                   "the head with its vocabulary map",
                   eagle->logit_count, vocab_size);
    if (strcmp(stored->type->name, "I64") != 0 && strcmp(stored->type->name, "I32") != 0)
        return FAIL(error, UD_ERR_UNSUPPORTED, "tensor d2t in %s is stored as %s, but must be I64 or I32",
                    stored->file->path, stored->type->name);
    if (stored->rank != 1 || stored->shape[0] != count) return FAIL_SHAPE(stored, 1, &count, error);
    stored->used = true;

    char *offsets = allocate_zeroed(stored->size, 1, "d2t", error);
    const bool read = offsets && (eagle->token_map = allocate_zeroed(count, sizeof(int32_t), "d2t", error)) &&
                      weight_file_read(stored->file, stored->offset, stored->size, offsets, error) &&
                      fill_token_map(eagle, stored, offsets, vocab_size, error);
    free(offsets);
    return read;
}
