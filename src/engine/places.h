/* What runs on which device, for people. Over ranks, this is what the first one does. */
#pragma once

#include <stdbool.h>

#include "updraft/updraft.h"

struct operation_place {
    const char *operation; /* with its shape */
    const char *device;    /* NULL for one that only saves time, and failed its trial */
    const char *remark;    /* why it left the device, or its detour there; may be empty */
};

typedef bool place_visitor(void *context, const struct operation_place *place);

/* Visits the operations of the model and its draft, then the image encoder. False as soon as a visit is. */
bool engine_list_places(const ud_engine *engine, place_visitor *visit, void *context);
