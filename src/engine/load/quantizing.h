/* What --quantization does while an engine opens. It asks for a float checkpoint to be quantized or, as in
 * SGLang, says what a quantized one already is. */
#pragma once

#include "engine/engine.h"
#include "engine/load/calibration.h"

/* Refuses a name that no checkpoint could answer to, before any is downloaded. NULL passes. */
bool quantizing_check_name(const char *name, ud_error *error);

/* Gives the checkpoint to wire the model from: a quantizer over `stored`, or `stored` itself. Takes over
 * `stored`, even on failure, and passes on a NULL. */
struct checkpoint *quantizing_open(const char *name, const struct model_config *config,
                                   struct checkpoint *stored, ud_error *error);

/* Comes between wiring the model and reading its weights, once the tokenizer has started to load. Calibrates
 * a quantizer, or checks stored formats against the flag. `progress` may be NULL. */
bool quantizing_prepare(ud_engine *engine, struct checkpoint *checkpoint, const struct reporter *progress,
                        ud_error *error);
