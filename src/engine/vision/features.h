/* What the encoder makes of a picture, on the host. A request keeps its pictures' features until it is gone,
 * and a small cache keeps the latest for requests to come. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "cache/page_tree.h"
#include "engine/media.h"

struct features {
    atomic_int references;
    float *values; /* rows as views.h lays them out; the runner writes each view's before it is done */

    /* The engine thread's. */
    struct cache_scope scope;
    uint8_t digest[PICTURE_DIGEST_BYTES];
    unsigned all_views, begun, done; /* a bit for each */
    ud_error failure;
    size_t bytes;
    TAILQ_ENTRY(features) link;
};

struct feature_cache {
    TAILQ_HEAD(, features) entries; /* least recently used first */
    size_t count, bytes, max_bytes;
};

void feature_cache_init(struct feature_cache *cache, size_t max_bytes);
void feature_cache_clear(struct feature_cache *cache);

/* A reference to the picture's features: those of an equal picture, finished or not, or else new ones. */
struct features *feature_cache_take(struct feature_cache *cache, const struct model_config *config,
                                    const struct cache_scope *scope, const struct placed_picture *placed,
                                    ud_error *error);

/* From any thread. It frees a request's array too, and both it and its entries may be NULL. */
void features_release_all(struct features **features, size_t count);

static inline bool features_are_done(const struct features *features) {
    return features && features->done == features->all_views;
}
