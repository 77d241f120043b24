/* Writes what a quantizer gives as a compressed-tensors checkpoint. */
#pragma once

#include <signal.h>

#include "base/new_folder.h"
#include "base/reporter.h"
#include "base/thread_pool.h"
#include "checkpoint/checkpoint.h"

struct export_job {
    const struct checkpoint *quantizer; /* wired, and calibrated */
    const struct new_folder *folder;
    const char *model_folder, *tokenizer_folder; /* whose other files are carried over */
    uint64_t shard_bytes;                        /* a larger tensor has a shard to itself */
    struct thread_pool *pool;
    const volatile sig_atomic_t *stop; /* once it is set, the job fails */
    const struct reporter *progress;   /* counts bytes written; or NULL */
};

bool export_weights(const struct export_job *job, ud_error *error);

/* config.json comes last, so that a folder without all its files is not a model. */
bool export_other_files(const struct export_job *job, ud_error *error);
