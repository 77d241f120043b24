#pragma once

#include <stdint.h>

struct string_format {
    const char *name;
    const char *regex;   /* for the whole string; NULL if the format is only an annotation */
    uint32_t max_length; /* 0 if the regex is the only limit */
};

/* NULL if the name is not known. */
const struct string_format *string_format_find(const char *name);
