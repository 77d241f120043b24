#include "engine/vision/features.h"

#include <stdlib.h>

#include "models/vision/given_rows.h"
#include "models/vision/views.h"

/* Entries are found by a walk. */
enum { MAX_CACHED_PICTURES = 1024 };

static void release(struct features *features) {
    if (!features || atomic_fetch_sub(&features->references, 1) > 1) return;
    free(features->values);
    free(features);
}

void features_release_all(struct features **features, size_t count) {
    for (size_t i = 0; features && i < count; i++) release(features[i]);
    free((void *)features);
}

void feature_cache_init(struct feature_cache *cache, size_t max_bytes) {
    *cache = (struct feature_cache){.max_bytes = max_bytes};
    TAILQ_INIT(&cache->entries);
}

static void shrink(struct feature_cache *cache, size_t count, size_t bytes) {
    for (struct features *oldest = TAILQ_FIRST(&cache->entries), *next;
         oldest && (cache->count > count || cache->bytes > bytes); oldest = next) {
        next = TAILQ_NEXT(oldest, link);
        TAILQ_REMOVE(&cache->entries, oldest, link);
        cache->count--;
        cache->bytes -= oldest->bytes;
        release(oldest);
    }
}

void feature_cache_clear(struct feature_cache *cache) {
    shrink(cache, 0, 0);
}

static struct features *new_features(const struct model_config *config, const struct cache_scope *scope,
                                     const struct placed_picture *placed, ud_error *error) {
    const struct picture_plan *plan = &placed->picture->plan;
    struct features *features = allocate_zeroed(1, sizeof *features, "an image's features", error);
    if (!features) return NULL;
    features->scope = *scope;
    memcpy(features->digest, placed->digest, sizeof features->digest);
    features->all_views = (1U << picture_view_count(plan)) - 1;
    features->bytes =
        sizeof(float) * picture_feature_rows(&config->vision, plan) * config_feature_width(config);
    atomic_init(&features->references, 1);
    if ((features->values = allocate_zeroed(features->bytes, 1, "an image's features", error)))
        return features;
    free(features);
    return NULL;
}

struct features *feature_cache_take(struct feature_cache *cache, const struct model_config *config,
                                    const struct cache_scope *scope, const struct placed_picture *placed,
                                    ud_error *error) {
    struct features *features = TAILQ_FIRST(&cache->entries);
    while (features &&
           (memcmp(features->digest, placed->digest, sizeof features->digest) != 0 ||
            memcmp(&features->scope, scope, sizeof *scope) != 0 || features->failure.status != UD_OK))
        features = TAILQ_NEXT(features, link);
    if (features) {
        TAILQ_REMOVE(&cache->entries, features, link);
    } else {
        features = new_features(config, scope, placed, error);
        if (!features || features->bytes > cache->max_bytes) return features;
        shrink(cache, MAX_CACHED_PICTURES - 1, cache->max_bytes - features->bytes);
        cache->count++;
        cache->bytes += features->bytes;
    }
    TAILQ_INSERT_TAIL(&cache->entries, features, link);
    atomic_fetch_add(&features->references, 1);
    return features;
}
