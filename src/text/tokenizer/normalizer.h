#pragma once

#include "text/tokenizer/pipeline.h"

/* Appends the steps of the description's "normalizer". Each passes on at most one piece. */
bool normalizer_read(struct pipeline *pipeline, const json_t *description, ud_error *error);
