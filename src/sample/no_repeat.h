/* DeepSeek-OCR's rule against loops: no token may complete a run of `no_repeat_ngram_size` tokens that the
 * latest `no_repeat_window_size` tokens, the prompt's included, already hold. */
#pragma once

#include "sample/sampler.h"

/* Sets the logits of those tokens to minus infinity, unless they are whitelisted. `scratch` has room for a
 * row of logits. It takes time linear in the window. */
void no_repeat_apply(const struct sample_position *position, float *logits, float *scratch);
