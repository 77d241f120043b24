#include "checkpoint/hub/wanted.h"

#include <string.h>

#include "checkpoint/gguf/file_names.h"
#include "checkpoint/hub.h"
#include "checkpoint/shards.h"

static bool has_safetensors(json_t *present) {
    for (void *at = json_object_iter(present); at; at = json_object_iter_next(present, at)) {
        const char *name = json_object_iter_key(at);
        if (!strchr(name, '/') && name_ends_with(name, ".safetensors")) return true;
    }
    return json_object_get(present, SHARDS_INDEX) != NULL;
}

bool wanted_is_gguf(const struct wanted *wanted, json_t *present) {
    const unsigned files = wanted->files;
    if (wanted->tag || (files & HUB_ONLY_GGUF)) return true;
    if ((files & HUB_NO_GGUF) || !gguf_any_model(present)) return false;
    return ((files & HUB_CONFIG) && !json_object_get(present, "config.json")) ||
           ((files & HUB_TOKENIZER) && !json_object_get(present, "tokenizer.json")) ||
           ((files & (HUB_WEIGHTS | HUB_WEIGHTS_LATER)) && !has_safetensors(present));
}
