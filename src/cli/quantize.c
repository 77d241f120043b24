/* Writes a quantized checkpoint. */
#include <stdio.h>

#include "checkpoint/quantize/targets.h"
#include "cli/command.h"
#include "cli/meter.h"
#include "engine/offline/saving.h"

struct quantize_options {
    char *output;
    int64_t max_shard_size;
};

#define OPTION(field) FLAG_FIELD(struct quantize_options, field)

/* clang-format off */
static const struct flag flags[] = {
    {"output", "Output", FLAG_TEXT, OPTION(output), .value_name = "FOLDER",
     .help = "Where to write the checkpoint: a new or an empty folder. Required."},
    {"max-shard-size", "Output", FLAG_INTEGER, OPTION(max_shard_size), .initial = "5G", .min = 1, .max = INT64_MAX,
     .value_name = "BYTES", .help = "Weights beyond this size are split among files."},
};
/* clang-format on */

static volatile sig_atomic_t stopped;

static bool check(const struct invocation *invocation, ud_error *error) {
    const struct quantize_options *options = invocation->options;
    const char *scheme = invocation->settings.quantization;
    if (!scheme) return FAIL(error, UD_ERR_INVALID, "--quantization is required: give " QUANT_TARGET_NAMES);
    if (!quant_target_find(scheme))
        return FAIL(error, UD_ERR_INVALID,
                    "--quantization '%.60s' cannot be written; give " QUANT_TARGET_NAMES, scheme);
    if (!options->output)
        return FAIL(error, UD_ERR_INVALID, "--output is required: give a new or an empty folder");
    if (json_object_size(invocation->settings.json_model_override_args))
        return FAIL(error, UD_ERR_INVALID,
                    "--json-model-override-args would not be saved; change the model's config.json instead");
    return true;
}

static void note_stop(int number) {
    (void)number;
    stopped = 1;
}

/* Until writing starts there is nothing to remove, so a signal may end the process at once. One that the
 * caller ignores, as nohup does, stays ignored. */
static void report_writing(void *meter, uint64_t done, uint64_t total) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    const struct sigaction action = {.sa_handler = note_stop, .sa_flags = SA_RESTART};
    for (size_t i = 0; done == 0 && i < COUNT_OF(signals); i++) {
        struct sigaction before;
        if (sigaction(signals[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(signals[i], &action, NULL);
    }
    meter_update(meter, done, total);
}

static bool run(const struct invocation *invocation, ud_error *error) {
    const struct quantize_options *options = invocation->options;
    const struct logger logger = settings_logger(&invocation->settings);
    struct meter calibrating = {.logger = logger, .activity = "calibrating"};
    struct meter writing = {.logger = logger, .activity = "writing"};
    const struct save_request request = {options->output, (uint64_t)options->max_shard_size,
                                         &(struct reporter){meter_update, &calibrating},
                                         &(struct reporter){report_writing, &writing}, &stopped};
    const bool saved = engine_save_quantized(&invocation->settings, &request, error);
    meter_erase(&calibrating);
    meter_erase(&writing);
    return saved;
}

const struct command quantize_command = {
    .name = "quantize",
    .summary = "Save a quantized copy of a model, as compressed-tensors.",
    .usage = "[MODEL] --quantization SCHEME --output FOLDER [FLAGS]",
    .flags = flags,
    .flag_count = COUNT_OF(flags),
    .options_size = sizeof(struct quantize_options),
    .one_rank = true,
    .check = check,
    .run = run,
};
