#include "device/fallback.h"

#include <stdlib.h>

#include "base/clock.h"
#include "device/fallback/pair.h"
#include "device/host.h"

struct fallback {
    struct device *device;
    struct device *host; /* NULL if the device is the CPU */
    struct device *pair; /* NULL while the device needs no help */
    const struct logger *logger;
    struct findings findings;
    struct memory_plan memory;
};

static bool wrap(struct fallback *fallback, ud_error *error) {
    fallback->pair =
        pair_open(fallback->device, fallback->host, &fallback->findings, fallback->logger, error);
    return fallback->pair != NULL;
}

static bool note_cases(struct findings *findings, const struct case_list *cases, ud_error *error) {
    findings->items = allocate_zeroed(cases->count, sizeof *findings->items, "the self-test", error);
    if (!findings->items) return false;
    for (; findings->count < cases->count; findings->count++)
        findings->items[findings->count].op = cases->cases[findings->count];
    return true;
}

static bool plan(struct fallback *fallback, const struct device_options *options,
                 const struct kv_layout *layout, ud_error *error) {
    const double start = clock_seconds();
    struct findings *findings = &fallback->findings;
    struct device_options host_options = *options;
    host_options.name = HOST_DEVICE;
    if (!(fallback->host = device_open(&host_options, error))) return false;

    const struct trial_bench bench = trial_bench_of(fallback->device, fallback->host, layout, options);
    if (!findings_gather(findings, &bench, fallback->logger, error)) return false;
    fallback->memory = (struct memory_plan){.accelerator = fallback->device, .host = fallback->host};
    findings_log(findings, fallback->device, fallback->logger, clock_seconds() - start);
    findings_count_memory(findings, &fallback->memory, fallback->logger);
    return findings_all_kept(findings) || wrap(fallback, error);
}

struct fallback *fallback_plan(struct device *device, const struct device_options *options,
                               const struct case_list *cases, const struct kv_layout *layout,
                               ud_error *error) {
    struct fallback *fallback = allocate_zeroed(1, sizeof *fallback, "the self-test", error);
    if (!fallback) return NULL;
    *fallback = (struct fallback){.device = device,
                                  .logger = options->logger,
                                  .memory = {.host = device, .cache_on_host = true, .host_computes = true}};
    if (note_cases(&fallback->findings, cases, error) &&
        (device_is_host(device) || plan(fallback, options, layout, error)))
        return fallback;
    fallback_free(fallback);
    return NULL;
}

void fallback_free(struct fallback *fallback) {
    if (!fallback) return;
    device_close(fallback->pair);
    device_close(fallback->host);
    free(fallback->findings.items);
    free(fallback);
}

struct device *fallback_device(const struct fallback *fallback) {
    return fallback->pair ? fallback->pair : fallback->device;
}

const struct memory_plan *fallback_memory(const struct fallback *fallback) {
    return &fallback->memory;
}

static bool was_refused(const struct fallback *fallback, const struct op_case *op) {
    for (const struct refusal *at = fallback->pair ? pair_of(fallback->pair)->refusals : NULL; at;
         at = at->next)
        if (matrix_cases_alike(&at->matrix, &op->matrix)) return true;
    return false;
}

bool fallback_place(const struct fallback *fallback, size_t index, struct case_place *place) {
    if (index >= fallback->findings.count) return false;
    const struct finding *finding = &fallback->findings.items[index];
    const enum op_kind kind = finding->op.kind;
    const struct device_ops *ops = fallback_device(fallback)->ops;
    const bool refused = was_refused(fallback, &finding->op);
    const bool absent = finding->result.verdict == VERDICT_ABSENT || (kind == OP_FUSED_MLP && !ops->mlp) ||
                        (kind == OP_REPLAY && !ops->begin_repeat) ||
                        (kind == OP_PICK_TOKENS && !ops->pick_tokens);
    *place = (struct case_place){&finding->op, fallback->device->name, finding->result.work.detour};
    if (!refused && !absent && findings_keep(&fallback->findings, finding)) return true;
    place->device = kind >= OP_FUSED_MLP ? NULL : HOST_DEVICE;
    place->remark = refused                          ? "the device refused it at its full size"
                    : trial_failed(&finding->result) ? finding->result.reason
                                                     : "";
    return true;
}

bool fallback_after_refusal(struct fallback *fallback, ud_error *error) {
    if (!fallback->host || fallback->pair || error->status != UD_ERR_UNSUPPORTED) return false;
    log_line(fallback->logger, LOG_INFO, "%s: loading again with the CPU's help, so steps are not replayed",
             fallback->device->name);
    fallback->device->ops->clear(fallback->device);
    return wrap(fallback, error);
}
