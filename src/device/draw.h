/* A draw that needs nothing but a row of logits, so that a device can make it. */
#pragma once

#include <stdint.h>

/* The filters are those of sample/cutoff.h. The token is the first, by id, at which the running weight of
 * those that they keep passes `fraction` of it all. */
struct draw_rule {
    float temperature; /* 0 takes the largest logit */
    int32_t top_k;     /* -1 is all */
    float top_p, min_p;
    double fraction;
};
