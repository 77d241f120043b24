/* A field that holds one text or list of token ids, or a list of those. */
#pragma once

#include "engine/engine.h"

enum batch_kind { BATCH_TEXT = 1, BATCH_IDS = 2, BATCH_TEXT_OR_IDS = BATCH_TEXT | BATCH_IDS };

struct batch {
    const char *name;
    json_t *value;
    size_t count;
    bool is_list; /* given as a list of items, even if of one */
};

/* Checks the field's shape and length. */
bool batch_open(struct batch *batch, const json_t *body, const char *name, enum batch_kind kind,
                ud_error *error);

json_t *batch_item(const struct batch *batch, size_t index);

/* Appends an item's ids, tokenizing it if it is text. */
bool batch_tokens(const struct batch *batch, size_t index, const ud_engine *engine, bool add_special_tokens,
                  struct token_list *tokens, ud_error *error);

/* For a field that is given once, or as a list with a value for each item. `is_list` says which. */
bool batch_pick(const struct batch *batch, size_t index, const char *name, json_t **value, bool is_list,
                ud_error *error);
