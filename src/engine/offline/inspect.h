/* What a model would ask of a device, found without reading its weights. */
#pragma once

#include "engine/load/model_files.h"
#include "models/model.h"

struct model_inspection {
    struct case_list cases;
    struct model *model;

    /* What those two borrow from. */
    struct model_files files;
    struct model_config config;
    struct checkpoint *checkpoint;
};

/* model_inspection_free is safe either way. */
bool model_inspect(struct model_inspection *inspection, const struct settings *settings,
                   const struct logger *logger, ud_error *error);
void model_inspection_free(struct model_inspection *inspection);
