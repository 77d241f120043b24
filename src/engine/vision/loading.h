/* Puts a model's image encoder on a device of its own, on the ranks that have one. */
#pragma once

#include "device/fallback.h"
#include "engine/vision/encoders.h"
#include "engine/vision/queue.h"

/* {0} on a rank without one. */
struct loaded_encoder {
    struct encoder *encoder;
    struct checkpoint *checkpoint; /* until it is loaded */
    struct device_options options;
    struct device *device;
    struct fallback *fallback;
};

/* Before the KV pool is sized: wires the encoder, finds out where it can run, and sets its memory aside. */
bool encoder_place(ud_engine *engine, const struct device_options *options, ud_error *error);
bool encoder_finish_loading(ud_engine *engine, ud_error *error);
void encoder_unload(struct loaded_encoder *loaded);

struct encoders encoders_of(const ud_engine *engine, int replica);
struct encoding_options encoding_options_of(const ud_engine *engine);
