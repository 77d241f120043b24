/* Rotary position embedding. Every kind of scaling comes down to a list of frequencies and one factor. */
#pragma once

#include <stdbool.h>

struct rope_config {
    int rotary_size;    /* leading values of each head that rotate; even */
    bool interleaved;   /* pair value 2i with 2i + 1, rather than i with i + rotary_size / 2 */
    float *frequencies; /* [rotary_size / 2] radians per position, rounded as transformers rounds them */
    float scale;        /* multiplies both cosine and sine */
};
