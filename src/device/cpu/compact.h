/* bfloat16 panels in about 12 bits a weight, without loss, so that a decode reads a quarter less.
 *
 * A weight's high byte is its sign and most of its exponent. In one panel, nearly all of those are among the
 * 8 largest magnitudes of either sign, which span a factor of 65,536, so a code of 4 bits stands for one. The
 * few smaller weights are exceptions, which are put right before they are multiplied. Every sum therefore has
 * the bits that the plain panel would give. A panel with too many exceptions stays plain. */
#pragma once

#include "device/cpu/code_kernels.h"

struct byte_range {
    char *start;
    size_t size;
};

struct compact_kernel {
    /* Returns a part of `scratch`, which has the plain panel's size, or nothing if too little would be saved.
     */
    struct byte_range (*pack)(const void *plain, int depth, char *scratch);

    /* It also writes the plain panel to the tile's `expanded`, if there is one, and may then take no rows. */
    tile_function *multiply;
};
