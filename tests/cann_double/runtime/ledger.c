#include "runtime/ledger.h"

#include "runtime/handles.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static FILE *counts, *trace;
static int64_t totals[TOTALS];

static FILE *open_to_append(const char *variable, const char *path) {
    if (!path) return NULL;
    FILE *file = fopen(path, "ae");
    if (!file) give_up("%s: cannot open %s: %s", variable, path, strerror(errno));
    return file;
}

void ledger_open(const char *counts_path, const char *trace_path) {
    // Large enough for one write, so that the lines of processes that share the file do not mix.
    static char buffer[1 << 16];
    counts = open_to_append("CANN_DOUBLE_COUNTS", counts_path);
    if (counts) setvbuf(counts, buffer, _IOFBF, sizeof buffer);
    trace = open_to_append("CANN_DOUBLE_TRACE", trace_path);
}

void ledger_add(enum total total, int64_t amount) {
    totals[total] += amount;
}

void ledger_trace(const char *format, ...) {
    if (!trace) return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(trace, format, arguments);
    va_end(arguments);
    fputc('\n', trace);
    fflush(trace);
}

static __attribute__((destructor)) void write_counts(void) {
    static const char *const names[TOTALS] = {"launches",         "kernels",         "syncs",
                                              "overlapped_syncs", "bytes_to_device", "bytes_to_host",
                                              "collectives",      "bytes_to_peers",  "violations"};
    if (!counts) return;
    for (const struct symbol *symbol = symbol_first(); symbol; symbol = symbol->next)
        if (symbol->calls) fprintf(counts, "%s %" PRId64 "\n", symbol->name, symbol->calls);
    for (int total = 0; total < TOTALS; total++)
        fprintf(counts, "%s %" PRId64 "\n", names[total], totals[total]);
    for (enum handle_kind kind = 0; kind < HANDLE_KINDS; kind++)
        if (handle_leak_name(kind))
            fprintf(counts, "leaked_%s %" PRId64 "\n", handle_leak_name(kind), handle_count(kind));
    fflush(counts);
}
