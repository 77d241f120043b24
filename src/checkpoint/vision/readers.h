/* The parts of a model's config files that describe its image encoder. */
#pragma once

#include "checkpoint/config_readers.h"

/* Moves the decoder's keys, which such a model nests in an object of their own, to the top. */
bool vision_config_flatten(json_t *root, ud_error *error);

/* After the decoder's sizes. Unknown keys of nested objects are added to `unknown`. */
bool vision_config_read(struct model_config *config, struct config_fields *top, struct buffer *unknown,
                        ud_error *error);

/* Reads the processor's files, where the folder has them. Without them, the released models' values hold. */
bool vision_config_load_processor(struct vision_config *vision, const char *folder,
                                  const struct logger *logger, ud_error *error);

/* ---- Shared by the two ---- */

/* Opens the object under `key`, which may be missing. config_fields_close is safe either way. */
bool config_open_nested(struct config_fields *outer, const char *key, struct config_fields *inner,
                        ud_error *error);

/* A size that the file repeats, and that must agree with the one from `source`. */
bool config_check_size(struct config_fields *fields, const char *key, int wanted, const char *source,
                       ud_error *error);

/* Keys of which Updraft has one value only, given as JSON; or, with NULL, that are inert. */
struct fixed_key {
    const char *key, *value;
};

/* Checks those, and then lists the keys that nothing has read. The list ends with a NULL key. */
bool config_finish_nested(struct config_fields *fields, const struct fixed_key *keys, struct buffer *unknown,
                          ud_error *error);
