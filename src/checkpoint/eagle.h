/* What an EAGLE head is, from its config.json and its tensors. Published configs are often stale copies of
 * the target's, so wherever a tensor tells, the tensor is believed. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"

enum { MAX_TAPS = 16 };

/* The hidden states that a head reads from its target, side by side. */
struct taps {
    int count;
    int layers[MAX_TAPS]; /* ascending: the stream that enters each, or with the count of layers, leaves the
                             last */
    bool after_norm;      /* instead, the one tap is the output of the final norm */
};

struct eagle_config {
    bool third; /* EAGLE3 */
    struct taps taps;
    int tap_width;
    int logit_count;
    int32_t *token_map; /* the target's token for each logit, or NULL if they are the same */

    bool own_embedding, own_head; /* or else the target's */
    bool fusion_bias;
    bool norm_all_taps, norm_each_tap; /* before they are fused */
    bool norm_before_residual, norm_output;
};

/* A checkpoint in which a head of any layout has a Llama's names, with "model.fc" besides. Takes over
 * `stored`, even on failure, and passes on a NULL. */
struct checkpoint *eagle_rename(struct checkpoint *stored, ud_error *error);

struct eagle_source {
    json_t *object; /* of config.json */
    const char *path;
    struct checkpoint *checkpoint; /* from eagle_rename */
    bool third;                    /* as the flag says */
    const struct model_config *target;
    const struct logger *logger;
};

/* `layers` describes the head's blocks as a Llama. Both free functions are safe either way. */
bool eagle_config_read(struct eagle_config *eagle, struct model_config *layers,
                       const struct eagle_source *source, ud_error *error);
void eagle_config_free(struct eagle_config *eagle);
