#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/experts_config.h"

/* A checkpoint that gives the fused experts of another one by one, with a row for each output. Blocks then
 * run along the inputs, and that is how other tools store quantized experts. Each float tensor has the name
 * that it was asked for by; a quantized one is passed on as it is, to be refused. Takes over `stored`, even
 * on failure. */
struct checkpoint *split_experts_open(struct checkpoint *stored, const struct experts_config *config,
                                      ud_error *error);
