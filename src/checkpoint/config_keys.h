/* The keys of config.json that are inert or refused. docs/models.md lists the same. */
#pragma once

#include "checkpoint/config_fields.h"

/* Fails on a key for mathematics that Updraft does not have. */
bool config_refuse_features(struct config_fields *top, ud_error *error);

/* Marks as read the keys that transformers may write into any config, and others that change nothing. */
void config_screen_inert(struct config_fields *fields);

/* After the class has read its keys: fails on one for mathematics that only other classes have, and marks the
 * inert keys as read. */
bool config_screen_rest(struct config_fields *top, ud_error *error);
