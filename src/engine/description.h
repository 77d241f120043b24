/* An engine as JSON, in SGLang's names. Nothing here waits for a step, and NULL means that memory ran out. */
#pragma once

#include "engine/engine.h"

/* What /model_info gives. */
json_t *describe_model(const ud_engine *engine);

/* What /server_info gives: the flags, with the engine's choices in place of those that were left open. */
json_t *describe_server(ud_engine *engine);

/* What /v1/loads lists, for each dp rank. */
json_t *describe_loads(ud_engine *engine);

typedef json_t *load_describer(const struct engine_info *info, int dp_rank, const struct engine_load *load);
json_t *describe_each_dp_rank(ud_engine *engine, load_describer *describe);

struct member {
    const char *key;
    json_t *value;
};

/* Takes every reference. NULL if the object or any value is. */
json_t *with_members(json_t *object, const struct member *members, size_t count);
