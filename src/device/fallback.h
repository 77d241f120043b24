/* Makes any device run any model. At start-up each of the model's cases is tried on the device. An operator
 * that spoils one is taken out of use, and what still fails runs on the CPU, through a device that wraps
 * both. */
#pragma once

#include "device/cases.h"

struct fallback;

/* Where a model's memory goes. */
struct memory_plan {
    const struct device *accelerator; /* NULL on the CPU */
    const struct device *host;
    double accelerator_bytes, host_bytes; /* of matrices, as each keeps them */
    bool cache_on_host, host_computes;
};

/* Runs the trials, unless `device` is the CPU, and logs what they find. `device` must hold nothing, have its
 * type set, and outlive the result; `options` are those that opened it. */
struct fallback *fallback_plan(struct device *device, const struct device_options *options,
                               const struct case_list *cases, const struct kv_layout *layout,
                               ud_error *error);
void fallback_free(struct fallback *fallback);

/* What to load the model on: the device itself, if it needs no help. */
struct device *fallback_device(const struct fallback *fallback);

const struct memory_plan *fallback_memory(const struct fallback *fallback);

/* Where one case runs. The strings last as long as the fallback. */
struct case_place {
    const struct op_case *op;
    const char *device; /* NULL for an optional one that is out of use */
    const char *remark; /* why it left the device, or its detour there; may be empty */
};

/* Once the model is loaded. False after the last case. */
bool fallback_place(const struct fallback *fallback, size_t index, struct case_place *place);

/* A trial's matrix is small, so a bare device may yet refuse the real one. After a load that failed with
 * `error`, says whether to load again; fallback_device is then empty, and puts what is refused on the CPU. */
bool fallback_after_refusal(struct fallback *fallback, ud_error *error);
