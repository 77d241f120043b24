/* A checkpoint over a float one, whose blocks' matrices are quantized as their rows are read.
 *
 * It is used in three steps: a model is wired from it, calibration may show it what each matrix multiplies,
 * and then it is read. Norms, biases and routers stay floats, but take their part of the factors. */
#pragma once

#include "checkpoint/catalog.h"
#include "checkpoint/config.h"
#include "checkpoint/quantize/profile.h"
#include "checkpoint/quantize/targets.h"
#include "checkpoint/vision/parts.h"

/* Takes over `stored`, even on failure. The config must outlive it. The functions below take the result. */
struct checkpoint *quantizer_open(struct checkpoint *stored, const struct quant_target *target,
                                  const struct model_config *config, ud_error *error);

/* NULL for a checkpoint of any other kind. */
const struct quant_target *quantizer_target(const struct checkpoint *checkpoint);

/* The same tensors under the same names, before any change. */
struct checkpoint *quantizer_source(struct checkpoint *checkpoint);

/* Of the matrices that share an input, the first to be observed speaks for all. */
bool quantizer_observe(struct checkpoint *checkpoint, const char *weight_name,
                       const struct input_samples *samples, struct thread_pool *pool, ud_error *error);

/* The tensors that have been taken, in that order, and their ranks. NULL after the last. */
const struct tensor *quantizer_tensor(const struct checkpoint *checkpoint, size_t index, size_t *rank);

/* What one of those is called in a model's files. */
void quantizer_stored_name(const struct checkpoint *checkpoint, const struct tensor *tensor,
                           char name[MAX_STORED_NAME]);

/* An image encoder's tensors, which stay as they are; then NULL. Start with `*cursor` at 0. */
const struct stored_tensor *quantizer_next_kept(const struct checkpoint *checkpoint, size_t *cursor);
