/* What the findings mean for people, and for memory. */
#include "device/fallback/findings.h"

enum { CASES_NAMED = 3 }; /* in one line */

/* More than padding and wider scales explain. */
static const double EXPANDED_RATIO = 1.25;

static bool is_optional(const struct finding *finding) {
    return finding->op.kind >= OP_FUSED_MLP;
}

/* What there is to say of a case, or NULL. An optional one would only repeat the detours of its parts. */
static const char *remark_on(const struct findings *findings, const struct finding *finding) {
    const struct trial_result *result = &finding->result;
    if (!finding->tried) return NULL;
    if (trial_failed(result)) return result->reason;
    return *result->work.detour && !is_optional(finding) && findings_keep(findings, finding)
               ? result->work.detour
               : NULL;
}

static const char *fate_of(const struct finding *finding) {
    return !trial_failed(&finding->result) ? "" : is_optional(finding) ? "out of use: " : "on the CPU: ";
}

/* Disagreements of one kind are alike whatever their sizes. */
static bool alike(const struct findings *findings, const struct finding *a, const struct finding *b) {
    const char *first = remark_on(findings, a), *second = remark_on(findings, b);
    if (!first || !second || a->result.verdict != b->result.verdict || is_optional(a) != is_optional(b))
        return false;
    return a->result.verdict == VERDICT_DISAGREES ? a->op.kind == b->op.kind : strcmp(first, second) == 0;
}

/* One line for this case and all that are like it, unless an earlier one had that line. */
static void log_remark(const struct findings *findings, const struct finding *finding,
                       const struct device *device, const struct logger *logger) {
    struct buffer names = {0};
    const struct finding *worst = finding;
    int count = 0;
    for (const struct finding *other = findings->items; other < findings->items + findings->count; other++) {
        if (!alike(findings, finding, other)) continue;
        if (other < finding) break;
        if (other->result.error > worst->result.error) worst = other;
        char text[CASE_TEXT_SIZE];
        case_describe(&other->op, text);
        if (count++ < CASES_NAMED) buffer_printf(&names, "%s%s", count > 1 ? "; " : "", text);
    }
    if (count > CASES_NAMED) buffer_printf(&names, "; and %d more", count - CASES_NAMED);
    if (count)
        log_line(logger, *fate_of(finding) ? LOG_WARNING : LOG_INFO, "%s: %s%s: %s", device->name,
                 fate_of(finding), buffer_string(&names), remark_on(findings, worst));
    buffer_free(&names);
}

void findings_log(const struct findings *findings, const struct device *device, const struct logger *logger,
                  double seconds) {
    int needed = 0, kept = 0, detours = 0;
    for (const struct finding *item = findings->items; item < findings->items + findings->count; item++) {
        log_remark(findings, item, device, logger);
        if (is_optional(item)) continue;
        needed++;
        kept += findings_keep(findings, item);
        detours += findings_keep(findings, item) && remark_on(findings, item);
    }
    if (findings_rule_out(findings, OP_ATTENTION))
        log_line(logger, LOG_WARNING, "%s: on the CPU: the KV cache, and so all that reads or writes it",
                 device->name);
    log_line(logger, LOG_INFO,
             "%s: the self-test took %.2f s; %d of %d cases run on the device, %d of them by a detour%s",
             device->name, seconds, kept, needed, detours,
             findings_all_kept(findings) ? "" : "; steps are not replayed");
}

void findings_count_memory(const struct findings *findings, struct memory_plan *memory,
                           const struct logger *logger) {
    double expanded_from = 0, expanded_to = 0;
    for (const struct finding *item = findings->items; item < findings->items + findings->count; item++) {
        const struct matrix_case *matrix = &item->op.matrix;
        const bool kept = findings_keep(findings, item);
        /* A table is loaded once, unless its two uses are placed apart. */
        if (item->op.kind == OP_LINEAR && matrix->use == MATRIX_TABLE &&
            kept != findings_rule_out(findings, OP_EMBED))
            continue;
        const double stored = item->op.instances * matrix_case_bytes(matrix);
        const double reported = item->op.instances * item->result.work.matrix_bytes;
        *(kept ? &memory->accelerator_bytes : &memory->host_bytes) +=
            kept && reported > 0 ? reported : stored;
        if (!kept || !matrix_case_is_quantized(matrix) || reported <= EXPANDED_RATIO * stored) continue;
        expanded_from += stored;
        expanded_to += reported;
    }
    memory->cache_on_host = findings_rule_out(findings, OP_ATTENTION);
    memory->host_computes = !findings_all_kept(findings);
    if (expanded_to > 0)
        log_line(logger, LOG_WARNING,
                 "%s: %.1f MB of quantized weights are expanded at load, and take %.1f MB",
                 memory->accelerator->name, expanded_from / 1e6, expanded_to / 1e6);
}
