// The counts that are written at exit, and the trace.
#pragma once

#include "runtime/api.h"

enum total {
    TOTAL_LAUNCHES,
    TOTAL_KERNELS,
    TOTAL_SYNCS,
    TOTAL_OVERLAPPED_SYNCS,
    TOTAL_BYTES_TO_DEVICE,
    TOTAL_BYTES_TO_HOST,
    TOTAL_COLLECTIVES,
    TOTAL_BYTES_TO_PEERS,
    TOTAL_VIOLATIONS,
    TOTALS
};

// Either path may be NULL.
void ledger_open(const char *counts_path, const char *trace_path);
void ledger_add(enum total total, int64_t amount);
void ledger_trace(const char *format, ...) PRINTF_LIKE(1);
