/* Follows a pickle's instructions, and records what they would build. Nothing is called and nothing recurses:
 * a value is a few numbers, and a tuple, a call or a container's member is a run of values in one growing
 * list. Each instruction adds a bounded amount, so work and memory are linear in the pickle's size. */
#pragma once

#include "checkpoint/catalog.h"

enum value_kind {
    VALUE_NONE,
    VALUE_INTEGER,
    VALUE_TEXT,      /* `count` bytes of the pickle, from `number` */
    VALUE_TUPLE,     /* `count` items, from `number` */
    VALUE_STORAGE,   /* likewise: a persistent id */
    VALUE_TENSOR,    /* likewise: the arguments that would rebuild it */
    VALUE_CONTAINER, /* a dict or a list, which `number` tells from the others */
    VALUE_GLOBAL,    /* a row of the table of those that are known */
    VALUE_OTHER,     /* plain data of no interest */
    VALUE_MARK,
};

struct value {
    enum value_kind kind;
    uint32_t count;
    int64_t number;
};

struct values {
    struct value *values;
    size_t count, capacity;
};

/* Start with the first two set. */
struct machine {
    const unsigned char *bytes;
    size_t size, at;
    bool overran; /* a pickle went on beyond `size` */
    struct values stack, memo, items;
    struct values members; /* by threes: container, key and value; a list's keys are None */
};

/* Reads one pickle from `at`, which then follows it. What earlier ones built stays valid. */
bool machine_run(struct machine *machine, struct value *result, ud_error *error);
void machine_free(struct machine *machine);

/* None, if there is no such item. */
struct value machine_item(const struct machine *machine, struct value tuple, size_t index);

/* Goes through a container's members. Start with `*cursor` at 0. */
bool machine_next_member(const struct machine *machine, struct value container, size_t *cursor,
                         struct value *key, struct value *value);

/* False if it is not text, has a NUL or does not fit. */
bool machine_text(const struct machine *machine, struct value value, char *text, size_t size);

/* Of a global such as torch.HalfStorage; NULL for any other value. */
const struct stored_type *value_storage_type(struct value value);
