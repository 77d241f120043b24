/* Runs a case on a device and on a reference, with the same seeded inputs, and compares what they give. There
 * is no asking a device what it supports: trying is the query. */
#pragma once

#include "device/cases.h"

/* Neither device may hold anything: each trial ends by clearing both. */
struct trial_bench {
    struct device *device, *reference;
    enum dtype kv_dtype;
    int page_size; /* that both take */
    int max_graph_rows;
};

/* With the cache's type, and its page size unless that is large. */
struct trial_bench trial_bench_of(struct device *device, struct device *reference,
                                  const struct kv_layout *layout, const struct device_options *options);

enum verdict {
    VERDICT_AGREES,
    VERDICT_ABSENT, /* an optional operation that the device lacks */
    VERDICT_REFUSED,
    VERDICT_DISAGREES,
};

struct trial_result {
    enum verdict verdict;
    double error;            /* the largest difference in any row, over that row's largest magnitude */
    double seconds;          /* on the device, with transfers and without loading */
    char reason[400];        /* why it failed */
    struct work_report work; /* with matrix_bytes scaled to the case's own rows and groups */
};

static inline bool trial_failed(const struct trial_result *result) {
    return result->verdict >= VERDICT_REFUSED;
}

/* A refusal is a verdict. A fault, or a lack of memory, is an error. */
bool trial_run(const struct trial_bench *bench, const struct op_case *op, struct trial_result *result,
               ud_error *error);

/* Tries a failed case again without each of its operators in turn. The first without which it passes is
 * `*culprit`, and stays avoided; `cured` is then that trial. With none, `*culprit` is NULL. */
bool trial_find_culprit(const struct trial_bench *bench, const struct op_case *op,
                        const struct trial_result *failed, const char **culprit, struct trial_result *cured,
                        ud_error *error);
