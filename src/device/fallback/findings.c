#include "device/fallback/findings.h"

static bool failed(const struct finding *finding) {
    return finding->tried && trial_failed(&finding->result);
}

static bool any_failed(const struct findings *findings, enum op_kind kind) {
    for (size_t i = 0; i < findings->count; i++)
        if (findings->items[i].op.kind == kind && failed(&findings->items[i])) return true;
    return false;
}

static bool cache_is_on_host(const struct findings *findings) {
    return any_failed(findings, OP_ATTENTION) || any_failed(findings, OP_SPLIT_LATENT) ||
           any_failed(findings, OP_COPY_KV);
}

bool findings_rule_out(const struct findings *findings, enum op_kind kind) {
    switch (kind) {
    case OP_LINEAR: return false;
    case OP_ATTENTION:
    case OP_SPLIT_QKV:
    case OP_SPLIT_LATENT:
    case OP_COPY_KV: return any_failed(findings, kind) || cache_is_on_host(findings);
    case OP_PICK_TOKENS: return any_failed(findings, kind) || any_failed(findings, OP_EMBED);
    case OP_REPLAY:
        for (size_t i = 0; i < findings->count; i++)
            if (failed(&findings->items[i])) return true;
        return false;
    default: return any_failed(findings, kind);
    }
}

const struct finding *findings_about_matrix(const struct findings *findings,
                                            const struct matrix_case *matrix) {
    const struct finding *found = NULL;
    for (const struct finding *item = findings->items; item < findings->items + findings->count; item++)
        if (item->op.kind == OP_LINEAR && matrix_cases_alike(&item->op.matrix, matrix) &&
            (!found || (failed(item) && !failed(found))))
            found = item;
    return found;
}

bool findings_keep(const struct findings *findings, const struct finding *finding) {
    const enum op_kind kind = finding->op.kind;
    const struct finding *product = kind == OP_LINEAR || kind == OP_FUSED_MLP
                                        ? findings_about_matrix(findings, &finding->op.matrix)
                                        : NULL;
    return !findings_rule_out(findings, kind) && !(product && failed(product));
}

bool findings_all_kept(const struct findings *findings) {
    return !findings_rule_out(findings, OP_REPLAY); /* which is what replay needs */
}

static bool used(const struct finding *finding, const char *name) {
    const struct work_report *work = &finding->result.work;
    for (int i = 0; i < work->operator_count; i++)
        if (strcmp(work->operators[i], name) == 0) return true;
    return false;
}

static bool examine(struct findings *findings, struct finding *finding, const struct trial_bench *bench,
                    const struct logger *logger, ud_error *error) {
    struct trial_result cured;
    const char *culprit = NULL;
    finding->tried = true;
    if (!trial_run(bench, &finding->op, &finding->result, error) ||
        (failed(finding) &&
         !trial_find_culprit(bench, &finding->op, &finding->result, &culprit, &cured, error)))
        return false;
    if (!culprit) return true;

    char text[CASE_TEXT_SIZE];
    case_describe(&finding->op, text);
    log_line(logger, LOG_WARNING, "%s: %s is out of use: with it, %s fails: %s", bench->device->name, culprit,
             text, finding->result.reason);
    for (struct finding *item = findings->items; item < findings->items + findings->count; item++)
        item->tried &= item == finding || !used(item, culprit);
    finding->result = cured;
    return true;
}

/* Cases come in the order of their kinds, so one that looks through another operation is tried after it.
 * Going back takes a newly avoided operator, so it ends. */
bool findings_gather(struct findings *findings, const struct trial_bench *bench, const struct logger *logger,
                     ud_error *error) {
    for (size_t i = 0; i < findings->count;) {
        struct finding *finding = &findings->items[i++];
        if (finding->tried || !findings_keep(findings, finding)) continue;
        if (!examine(findings, finding, bench, logger, error)) return false;
        i = 0;
    }
    return true;
}
