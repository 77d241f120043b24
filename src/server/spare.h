/* Spare memory for libevent, whose HTTP server crashes if an allocation fails while it accepts a connection,
 * and blames the client if one fails while it reads a request.
 *
 * When the heap has nothing, a block comes from a fixed store. Buffers may fill only a part of it, since
 * their failure just closes a connection. The lobby admits nobody while the store is low, which keeps the
 * rest for what must not fail. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* For the whole process. What libevent has allocated before stays valid. */
void spare_back_libevent(void);

/* A block from the store leaves ENOMEM in errno. */
void *spare_allocate(size_t size);

/* Also for what libevent hands over, such as a decoded path. */
void spare_free(void *block);

bool spare_is_low(void);
