#include "engine/load/quantizing.h"

#include <strings.h>

#include "base/clock.h"
#include "checkpoint/quantize/quantizer.h"
#include "engine/internal.h"

#define PACKED "compressed-tensors"

enum { MAX_METHODS = 3 };

/* SGLang's names, and the methods that a checkpoint so named may declare. */
static const struct flag_name {
    const char *name, *methods[MAX_METHODS];
} flag_names[] = {
    {"w8a8_int8", {PACKED, "modelslim"}},
    {"w4a8_int8", {PACKED, "modelslim"}},
    {"mxfp8", {PACKED, "modelslim"}},
    {"mxfp4", {PACKED, "modelslim", "mxfp4"}},
    {"awq", {"awq"}},
    {"awq_marlin", {"awq"}},
    {"gptq", {"gptq"}},
    {"gptq_marlin", {"gptq"}},
    {"moe_wna16", {"awq", "gptq"}},
    {"fp8", {"fp8"}},
    {"w8a8_fp8", {PACKED, "fp8"}},
    {PACKED, {PACKED}},
    {"compressed_tensors", {PACKED}},
    {"modelslim", {"modelslim"}},
    {"ascend", {"modelslim"}},
    {"gguf", {"gguf"}},
};

static const struct flag_name *find_name(const char *name) {
    for (size_t i = 0; i < COUNT_OF(flag_names); i++)
        if (strcasecmp(name, flag_names[i].name) == 0) return &flag_names[i];
    return NULL;
}

bool quantizing_check_name(const char *name, ud_error *error) {
    if (!name || find_name(name)) return true;
    struct buffer others = {0};
    for (size_t i = 0; i < COUNT_OF(flag_names); i++)
        if (!quant_target_find(flag_names[i].name))
            buffer_printf(&others, "%s%s", others.length ? ", " : "", flag_names[i].name);
    error_set(error, UD_ERR_UNSUPPORTED,
              "--quantization '%.60s' is not supported; give " QUANT_TARGET_NAMES
              " to quantize at load, or what the checkpoint already is: %s",
              name, buffer_string(&others));
    buffer_free(&others);
    return false;
}

static bool names_method(const char *name, const char *method) {
    const struct flag_name *row = find_name(name);
    for (int i = 0; row && i < MAX_METHODS && row->methods[i]; i++)
        if (strcmp(row->methods[i], method) == 0) return true;
    return false;
}

struct checkpoint *quantizing_open(const char *name, const struct model_config *config,
                                   struct checkpoint *stored, ud_error *error) {
    if (!stored || !name || (stored->method && names_method(name, stored->method))) return stored;
    /* A GGUF file may hold floats, which only its tensors tell. */
    const struct quant_target *target = quant_target_find(name);
    if (target && (!stored->method || names_method("gguf", stored->method)))
        return quantizer_open(stored, target, config, error);
    if (stored->method)
        error_set(error, UD_ERR_INVALID,
                  "--quantization is %s, but the checkpoint is already %s; leave the flag out", name,
                  stored->method);
    else
        error_set(error, UD_ERR_INVALID,
                  "--quantization is %s, but the weights are not quantized; leave the flag out, or "
                  "give " QUANT_TARGET_NAMES " to quantize them at load",
                  name);
    checkpoint_close(stored);
    return NULL;
}

/* Precision may differ by layer, so one matrix with the target's codes is enough. */
static bool check_formats(const ud_engine *engine, const struct quant_format *named, ud_error *error) {
    struct case_list cases = {0};
    const bool listed = model_list_cases(engine->model, &cases, error);
    bool found = false;
    for (size_t i = 0; i < cases.count * MAX_MATRIX_PARTS; i++) {
        const struct quant_format *format =
            &cases.cases[i / MAX_MATRIX_PARTS].matrix.formats[i % MAX_MATRIX_PARTS];
        found |= format->codes == named->codes && format->bits == named->bits &&
                 (format->scales == SCALES_E8M0) == (named->scales == SCALES_E8M0);
    }
    case_list_free(&cases);
    return listed &&
           (found || FAIL(error, UD_ERR_INVALID,
                          "--quantization is %s, but the checkpoint is already %s; leave the flag out",
                          named->name, model_facts(engine->model)->formats));
}

bool quantizing_prepare(ud_engine *engine, struct checkpoint *checkpoint, const struct reporter *progress,
                        ud_error *error) {
    const struct settings *settings = &engine->settings;
    const struct quant_target *target =
        settings->quantization ? quant_target_find(settings->quantization) : NULL;
    if (!target) return true;
    if (!quantizer_target(checkpoint)) return check_formats(engine, &target->format, error);
    /* Made-up weights have nothing to lose, and may have no tokenizer. */
    if (!target->calibration_tokens || strcmp(settings->load_format, "dummy") == 0) return true;

    const double start = clock_seconds();
    log_line(&engine->logger, LOG_INFO, "calibrating for %s", target->format.name);
    model_text_await(&engine->text);
    const struct calibration calibration = {
        checkpoint,          &engine->config, engine_tokenizer(engine, error),
        settings->cpu_level, engine->pool,    progress};
    if (!calibration.tokenizer || !calibration_run(&calibration, error)) return false;
    log_line(&engine->logger, LOG_INFO, "calibrated in %.2f s", clock_seconds() - start);
    return true;
}
