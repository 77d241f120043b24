/* Runs the float model once over a short text, and shows a quantizer what each matrix multiplies. */
#pragma once

#include "base/reporter.h"
#include "checkpoint/config.h"
#include "device/device.h"
#include "text/tokenizer.h"

struct calibration {
    struct checkpoint *quantizer; /* from which the model has been wired */
    const struct model_config *config;
    const struct tokenizer *tokenizer;
    const char *cpu_level; /* it runs on the CPU, whatever serves the model */
    struct thread_pool *pool;
    const struct reporter *progress; /* counts bytes of weights; or NULL */
};

/* Only one matrix, or one expert's, is in memory at a time. */
bool calibration_run(const struct calibration *calibration, ud_error *error);

extern const char calibration_text[];
