/* A GGUF file's metadata on its way to a config.json. */
#pragma once

#include "checkpoint/config_readers.h"
#include "checkpoint/gguf/internal.h"

enum traits {
    PAIRS_ROWS = 1, /* the converter interleaves the halves of each query and key head */
    WINDOWS = 2,
    MULTIPLIERS = 4,
    LATENT = 8,
    LISTS_DENSE_LAYERS = 16,
};

struct gguf_architecture {
    const char *name;
    const char *dense_type, *sparse_type; /* model_type without experts, and with them */
    unsigned traits;
    int window_period; /* all but the last layer of each period slide; 0 is every layer */
    const char *keys;  /* what GGUF implies, where the class's defaults differ */
};

struct translation {
    const struct gguf *gguf;
    const struct gguf_architecture *architecture;
    json_t *own_keys;            /* those that start with the architecture's name, without it */
    struct config_fields fields; /* of those */
    struct gguf_layout layout;
    int rotary_size, value_size;
    json_t *config, *scaling; /* the second is part of the first */
    ud_error *error;
};

/* Given `gguf` and `error`, reads the architecture and the layout. translation_end is safe either way. */
bool translation_begin(struct translation *t);
void translation_end(struct translation *t);

/* Fails unless the key, which is given without the architecture's name, is a number above 0. */
bool translation_require(struct translation *t, const char *key);

static inline bool translation_int(struct translation *t, const char *key, int min, int max, int *value) {
    return config_int(&t->fields, key, min, max, value, t->error);
}
