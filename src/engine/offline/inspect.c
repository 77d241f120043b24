#include "engine/offline/inspect.h"

#include "engine/load/device_flags.h"
#include "engine/load/quantizing.h"

bool model_inspect(struct model_inspection *inspection, const struct settings *settings,
                   const struct logger *logger, ud_error *error) {
    *inspection = (struct model_inspection){0};
    if (!quantizing_check_name(settings->quantization, error) ||
        !model_files_open(&inspection->files, settings, logger, &inspection->config, error))
        return false;
    struct checkpoint *stored = model_files_open_checkpoint(&inspection->files, &inspection->config, error);
    inspection->checkpoint = quantizing_open(settings->quantization, &inspection->config, stored, error);
    const struct model_source source = {&inspection->config, inspection->checkpoint, logger,
                                        dtype_setting(settings->dtype)};
    return source.checkpoint && (inspection->model = model_plan(&source, error)) &&
           model_list_cases(inspection->model, &inspection->cases, error);
}

void model_inspection_free(struct model_inspection *inspection) {
    case_list_free(&inspection->cases);
    model_free(inspection->model);
    checkpoint_close(inspection->checkpoint);
    model_files_close(&inspection->files);
    model_config_free(&inspection->config);
}
