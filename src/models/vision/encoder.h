/* An image encoder on a device of its own: a view's pixels in, its features out, both on the host.
 *
 * The work is a fixed list of stages, each a part of one layer for a chunk of patches. It is run in slices of
 * whole stages, so that decoding goes on in between, and where the slices end changes no bit. One thread at a
 * time uses an encoder, and it works on one view at a time. */
#pragma once

#include "models/model.h"
#include "models/vision/views.h"

struct encoder;

struct stage {
    int phase, chunk;
};

struct encoder_slice {
    struct view view;
    struct stage first, end; /* {0} is the view's start */
    bool last;
};

/* Moves on to the view's next slice: at least one stage, and otherwise at most `flops`. Any thread may call
 * it.
 */
void encoder_next_slice(const struct model_config *config, double flops, struct encoder_slice *slice);

/* The source's checkpoint is the encoder's part. No picture will have more than `max_tokens`. */
struct encoder *encoder_plan(const struct model_source *source, int max_tokens, ud_error *error);
void encoder_free(struct encoder *encoder);

struct encoder_facts {
    enum dtype dtype;
    double weight_bytes;
    double buffer_values; /* of activations, all of which only the largest picture touches */
};

const struct encoder_facts *encoder_facts(const struct encoder *encoder);

bool encoder_list_cases(const struct encoder *encoder, struct case_list *cases, ud_error *error);

/* The device has vision operations, holds nothing else, and outlives the encoder. After a failure it may be
 * called again. */
bool encoder_load(struct encoder *encoder, struct device *device, ud_error *error);

/* Runs a slice and awaits it. `pixels` are the view's, and `features` are its rows, whole after the last
 * slice.
 */
bool encoder_run(struct encoder *encoder, const struct encoder_slice *slice, const uint8_t *pixels,
                 float *features, ud_error *error);
