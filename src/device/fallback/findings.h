/* What the trials found, from which it follows where each operation runs. */
#pragma once

#include "device/fallback.h"
#include "device/trial.h"

struct finding {
    struct op_case op;
    bool tried; /* not if the device would never be asked, nor since an operator that it used was avoided */
    struct trial_result result;
};

struct findings {
    struct finding *items;
    size_t count;
};

/* Tries every case that matters, and takes the operators that spoil them out of use. */
bool findings_gather(struct findings *findings, const struct trial_bench *bench, const struct logger *logger,
                     ud_error *error);

/* Whether the device is not to do this kind at all. Products are placed one by one instead. */
bool findings_rule_out(const struct findings *findings, enum op_kind kind);

/* The first finding about products with this matrix that failed, or else the first, or NULL. */
const struct finding *findings_about_matrix(const struct findings *findings,
                                            const struct matrix_case *matrix);

/* Whether the device does a case itself. */
bool findings_keep(const struct findings *findings, const struct finding *finding);

/* Whether the device does them all. */
bool findings_all_kept(const struct findings *findings);

/* report.c */
void findings_count_memory(const struct findings *findings, struct memory_plan *memory,
                           const struct logger *logger);
void findings_log(const struct findings *findings, const struct device *device, const struct logger *logger,
                  double seconds);
