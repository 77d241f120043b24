/* What a model file provides: the wiring of the blocks between the embedding and the final norm. */
#pragma once

#include "layers/loader.h"
#include "layers/pass.h"

struct architecture {
    bool (*serves)(const struct model_config *config);

    size_t block_size; /* of the struct that holds one block's weights */
    void (*wire_block)(void *block, struct loader *loader, const struct model_config *config, int index);

    /* A block runs in two halves. `attend` leaves pass->attended; after it, rows no longer affect each other.
     * `finish` leaves its output in pass->delta. */
    void (*attend)(const void *block, struct pass *pass);
    void (*finish)(const void *block, struct pass *pass);
};

extern const struct architecture llama_architecture, deepseek_architecture;
