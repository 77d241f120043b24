/* Describes this machine, and tries a device's operations against the CPU, for pasting into a bug report. */
#include <stdio.h>
#include <sys/utsname.h>

#include "base/file.h"
#include "base/machine.h"
#include "cli/command.h"
#include "device/host.h"
#include "device/trial.h"
#include "engine/load/sizing.h"
#include "engine/offline/inspect.h"

enum { MAX_CPUINFO_BYTES = 16 << 20 };

struct doctor {
    struct settings settings; /* borrowed */
    struct device_options options;
    struct device *device, *reference;
    int counts[VERDICT_DISAGREES + 1];
};

/* On Arm, /proc/cpuinfo has no model name, but says who made the core and which it is. */
static void print_processor(void) {
    static const struct {
        const char *key, *label;
    } facts[] = {{"model name", ""}, {"CPU implementer", "implementer "}, {"CPU part", "part "}};
    struct utsname system = {0};
    struct buffer text = {0};
    uname(&system);
    printf("system:    %s %s\nprocessor: %s", system.sysname, system.release, system.machine);
    file_read_text("/proc/cpuinfo", MAX_CPUINFO_BYTES, &text, &(ud_error){0});
    for (size_t i = 0; i < COUNT_OF(facts); i++) {
        const char *line = strstr(buffer_string(&text), facts[i].key),
                   *value = line ? strstr(line, ": ") : NULL;
        if (value) printf(", %s%.*s", facts[i].label, (int)strcspn(value + 2, "\n"), value + 2);
    }
    putchar('\n');
    buffer_free(&text);
}

/* The processor has those of --cpu-level's choices at which the CPU device opens. */
static void print_levels(struct doctor *doctor) {
    const struct flag_set set = settings_flags(&doctor->settings);
    const struct flag *flag = set.flags;
    while (strcmp(flag->name, "cpu-level") != 0) flag++;
    const char *choices = flag->choices;
    fputs("levels:   ", stdout);
    for (ud_text word; (word = flag_next_word(&choices, " ")).length;) {
        char level[32];
        snprintf(level, sizeof level, "%.*s", (int)word.length, word.data);
        const struct device_options options = {
            .name = HOST_DEVICE, .cpu_level = level, .pool = doctor->options.pool};
        struct device *device = device_open(&options, &(ud_error){0});
        if (device) printf(" %s", level);
        device_close(device);
    }
    putchar('\n');
}

static bool print_machine(struct doctor *doctor, ud_error *error) {
    struct buffer back_ends = {0};
    printf("updraft %s\n", ud_version());
    print_processor();
    print_levels(doctor);
    printf("cores:     %d\nmemory:    %.1f GB available\n", machine_cores(""),
           (double)machine_free_memory("") / 1e9);
    fflush(stdout); /* a vendor's library may crash */
    device_describe_all(&doctor->options, &back_ends);
    fputs(buffer_string(&back_ends), stdout);
    const bool described = !back_ends.failed || FAIL_MEMORY(error, "the report");
    buffer_free(&back_ends);
    return described;
}

static void print_result(const struct trial_result *result) {
    static const char *const verdicts[] = {[VERDICT_AGREES] = "ok",
                                           [VERDICT_ABSENT] = "absent",
                                           [VERDICT_REFUSED] = "refused",
                                           [VERDICT_DISAGREES] = "WRONG"};
    const bool compared = result->verdict == VERDICT_AGREES || result->verdict == VERDICT_DISAGREES;
    if (compared)
        printf("  %7.1e  %8.2f  ", result->error, result->seconds * 1e3);
    else
        printf("  %7s  %8s  ", "-", "-");
    printf("%-*s", result->work.operator_count ? 8 : 0, verdicts[result->verdict]);
    for (int i = 0; i < result->work.operator_count; i++) printf(" %s", result->work.operators[i]);
    putchar('\n');
    if (*result->work.detour && compared) printf("    %s\n", result->work.detour);
    if (trial_failed(result)) printf("    %s\n", result->reason);
}

/* Every case meets the device with all its operators, so that each line stands alone. */
static bool try_case(struct doctor *doctor, const struct trial_bench *bench, const struct op_case *op,
                     ud_error *error) {
    struct trial_result result, cured;
    const char *culprit = NULL;
    if (!trial_run(bench, op, &result, error)) {
        puts("  failed");
        return false;
    }
    doctor->counts[result.verdict]++;
    print_result(&result);
    if (!trial_failed(&result) || device_is_host(doctor->device)) return true;
    if (!trial_find_culprit(bench, op, &result, &culprit, &cured, error)) return false;
    if (culprit) {
        printf("    it passes without %s, which a server would take out of use\n", culprit);
        doctor->device->ops->avoid_operator(doctor->device, culprit, false);
    } else {
        printf("    a server would %s\n", op->kind >= OP_FUSED_MLP ? "do without it" : "run it on the CPU");
    }
    return true;
}

static bool try_cases(struct doctor *doctor, const struct case_list *cases, const struct model_facts *facts,
                      ud_error *error) {
    struct kv_layout layout;
    if (!sizes_choose_types(&layout, &doctor->settings, facts, doctor->device, error)) return false;
    const struct trial_bench bench =
        trial_bench_of(doctor->device, doctor->reference, &layout, &doctor->options);
    char text[CASE_TEXT_SIZE];
    int width = 0;
    for (size_t i = 0; i < cases->count; i++) {
        case_describe(&cases->cases[i], text);
        width = MAX(width, (int)strlen(text));
    }
    printf("\n%s (%s) against cpu (%s), with weights in %s and a cache in %s\n", doctor->device->name,
           doctor->device->details, doctor->reference->details, dtype_name(facts->dtype),
           dtype_name(layout.dtype));
    printf("%-*s  %7s  %8s  %-8s %s\n", width, "case", "error", "ms", "verdict", "operators");
    for (size_t i = 0; i < cases->count; i++) {
        case_describe(&cases->cases[i], text);
        printf("%-*s", width, text);
        fflush(stdout); /* so that a crash or a hang shows its case */
        if (!try_case(doctor, &bench, &cases->cases[i], error)) return false;
    }
    return true;
}

static bool try_survey(struct doctor *doctor, enum dtype dtype, ud_error *error) {
    struct case_list cases = {0};
    const bool tried = case_list_add_survey(&cases, dtype, error) &&
                       try_cases(doctor, &cases, &(struct model_facts){.dtype = dtype}, error);
    case_list_free(&cases);
    return tried;
}

static bool try_model(struct doctor *doctor, ud_error *error) {
    struct model_inspection model;
    const bool tried = model_inspect(&model, &doctor->settings, doctor->options.logger, error) &&
                       try_cases(doctor, &model.cases, model_facts(model.model), error);
    model_inspection_free(&model);
    return tried;
}

/* The CPU is compared with its own portable level. */
static bool open_devices(struct doctor *doctor, ud_error *error) {
    struct device_options options = doctor->options;
    if (!(doctor->device = device_open(&options, error))) return false;
    options.name = HOST_DEVICE;
    if (device_is_host(doctor->device)) options.cpu_level = "portable";
    return (doctor->reference = device_open(&options, error)) != NULL;
}

static bool try_device(struct doctor *doctor, ud_error *error) {
    const enum dtype dtype = dtype_setting(doctor->settings.dtype);
    const int *counts = doctor->counts;
    const bool tried = open_devices(doctor, error) &&
                       (doctor->settings.model_path ? try_model(doctor, error)
                        : dtype != DTYPE_COUNT
                            ? try_survey(doctor, dtype, error)
                            : try_survey(doctor, DTYPE_BF16, error) && try_survey(doctor, DTYPE_F16, error));
    if (!tried) return false;
    printf("\n%d ok, %d absent, %d refused, %d wrong\n", counts[VERDICT_AGREES], counts[VERDICT_ABSENT],
           counts[VERDICT_REFUSED], counts[VERDICT_DISAGREES]);
    return counts[VERDICT_DISAGREES] == 0 ||
           FAIL(error, UD_ERR_INTERNAL,
                "%s gives wrong results in %d of the cases; please report this, with the table",
                doctor->device->name, counts[VERDICT_DISAGREES]);
}

static bool run(const struct invocation *invocation, ud_error *error) {
    const struct settings *settings = &invocation->settings;
    const struct logger logger = settings_logger(settings);
    struct thread_pool *pool = thread_pool_new(threads_setting(settings), error);
    struct doctor doctor = {.settings = *settings, .options = device_options_of(settings, pool, &logger)};
    const bool well = pool && print_machine(&doctor, error) &&
                      (!(settings->device || settings->model_path) || try_device(&doctor, error));
    fflush(stdout); /* before any error */
    device_close(doctor.reference);
    device_close(doctor.device);
    thread_pool_free(pool);
    return well;
}

const struct command doctor_command = {
    .name = "doctor",
    .summary = "Describe this machine, and test a device against the CPU.",
    .usage = "[MODEL] [FLAGS]",
    .model_optional = true,
    .one_rank = true,
    .run = run,
};
