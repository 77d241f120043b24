/* Messages that the sender does not wait for. Every poll of the world moves them along. */
#include <stdlib.h>

#include "comm/internal.h"

static struct post *take_post(struct comm_world *world, ud_error *error) {
    pthread_mutex_lock(&world->mutex);
    struct post *post = world->spare_posts;
    if (post) world->spare_posts = post->next;
    pthread_mutex_unlock(&world->mutex);
    return post ? post : allocate_zeroed(1, sizeof *post, "a message to another rank", error);
}

static bool send_locked(struct comm_world *world, struct post *post, ud_error *error) {
    post->next = world->posts;
    world->posts = post;
    if (atomic_load(&world->failed)) return true;
    if (post->bytes.failed) return FAIL_MEMORY(error, "a message to another rank");
    return transfer_start_locked(world, &post->transfers[0], &post->length, error) &&
           (!post->length || transfer_start_locked(world, &post->transfers[1], post->bytes.data, error)) &&
           posts_test_locked(world, error);
}

bool comm_post_message(struct comm_group *group, int peer, const void *data, size_t bytes, ud_error *error) {
    struct comm_world *world = group->world;
    struct post *post = take_post(world, error);
    bool sent = false;
    if (post) {
        buffer_truncate(&post->bytes, 0);
        if (bytes) buffer_append(&post->bytes, data, bytes);
        post->length = bytes;
        post->transfers[0] = message_transfer(group, peer, sizeof post->length, true);
        post->transfers[1] = message_transfer(group, peer, bytes, true);
        group_count_message(group, sizeof post->length + bytes);
        pthread_mutex_lock(&world->mutex);
        sent = send_locked(world, post, error);
        pthread_mutex_unlock(&world->mutex);
    }
    if (!sent) comm_fail(world, error);
    return comm_is_sound(world, error);
}

bool posts_test_locked(struct comm_world *world, ud_error *error) {
    for (struct post **link = &world->posts, *post; (post = *link);) {
        if (!transfer_test_locked(world, &post->transfers[0], error) ||
            !transfer_test_locked(world, &post->transfers[1], error))
            return false;
        if (post->transfers[0].pending || post->transfers[1].pending) {
            link = &post->next;
            continue;
        }
        *link = post->next;
        post->next = world->spare_posts;
        world->spare_posts = post;
    }
    return true;
}

bool posts_await(struct comm_world *world, struct wait_rule rule, ud_error *error) {
    while (world->posts)
        if (!transfers_await(world, world->posts->transfers, COUNT_OF(world->posts->transfers), rule, error))
            return false;
    return true;
}

static void free_list(struct post *post) {
    for (struct post *next; post; post = next) {
        next = post->next;
        buffer_free(&post->bytes);
        free(post);
    }
}

void posts_free(struct comm_world *world) {
    free_list(world->posts);
    free_list(world->spare_posts);
}
