/* Filters, tests, methods and global functions. Each is a row in the table of its file. */
#pragma once

#include "text/jinja/value.h"

enum { MAX_PARAMETERS = 4 };

struct call {
    struct run *run;
    struct value self;                /* what is filtered or tested, or whose method this is */
    struct value arg[MAX_PARAMETERS]; /* in the order of the row's parameters; absent if not given */
    const struct arguments *given;    /* as they came, for BUILTIN_VARIADIC */
    int variant;
};

enum {
    BUILTIN_VARIADIC = 1,
    BUILTIN_MUTATES = 2, /* the sandbox hides it, so it reads as undefined */
};

struct builtin {
    const char *name; /* NULL ends a table */
    struct value (*function)(
        const struct call *call); /* NULL if Python has it and we refuse it when called */
    const char *parameters[MAX_PARAMETERS];
    int required; /* how many of the parameters */
    int variant;  /* tells apart the rows that share a function */
    int flags;
};

extern const struct builtin jinja_value_filters[], jinja_sequence_filters[], jinja_tests[], jinja_globals[];
extern const struct builtin jinja_string_methods[], jinja_list_methods[], jinja_dict_methods[],
    jinja_loop_methods[];

enum builtin_family { FAMILY_FILTER, FAMILY_TEST, FAMILY_GLOBAL };

/* NULL if there is none of that name. */
const struct builtin *jinja_find_builtin(enum builtin_family family, struct value name);
const struct builtin *jinja_find_method(struct value object, struct value name);

const struct builtin *jinja_require_builtin(struct run *run, enum builtin_family family, struct value name);
bool jinja_method_mutates(struct value name);

struct value jinja_call_builtin(struct run *run, const struct builtin *builtin, struct value self,
                                const struct arguments *arguments);

/* An integer argument, or `fallback` if it is absent or none. */
int64_t jinja_integer_argument(const struct call *call, int index, int64_t fallback);

/* transformers keeps names that start with an underscore out of namespaces. */
void jinja_check_attribute_name(struct run *run, struct value name);
