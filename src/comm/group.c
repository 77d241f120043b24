#include <stdlib.h>

#include "comm/internal.h"

struct comm_request *comm_request_new(struct comm_group *group, ud_error *error) {
    const int capacity = 2 * group->size;
    struct comm_request *request = allocate_zeroed(1, sizeof *request + capacity * sizeof(struct transfer),
                                                   "an exchange between ranks", error);
    if (!request) return NULL;
    request->group = group;
    request->capacity = capacity;
    pthread_mutex_lock(&group->world->mutex);
    request->next = group->requests;
    group->requests = request;
    pthread_mutex_unlock(&group->world->mutex);
    return request;
}

/* The caller fills in the members. Groups with no member in common may share a tag. */
static struct comm_group *group_new(struct comm_world *world, int size, int tag, ud_error *error) {
    if (tag + TAGS_PER_GROUP > MAX_TAG) {
        error_set(error, UD_ERR_UNSUPPORTED, "cannot make more than %d groups of ranks",
                  MAX_TAG / TAGS_PER_GROUP);
        return NULL;
    }
    struct comm_group *group =
        allocate_zeroed(1, sizeof *group + (size_t)size * sizeof(int), "a group of ranks", error);
    if (!group) return NULL;
    group->world = world;
    group->size = size;
    group->tag = tag;
    pthread_mutex_lock(&world->mutex);
    group->next = world->groups;
    world->groups = group;
    world->next_tag = tag + TAGS_PER_GROUP;
    pthread_mutex_unlock(&world->mutex);
    group->own = comm_request_new(group, error);
    return group->own ? group : NULL;
}

bool groups_make_axes(struct comm_world *world, ud_error *error) {
    for (int axis = 0; axis < AXIS_COUNT; axis++) {
        const struct rank_position position = world->place.along[axis];
        struct comm_group *group =
            group_new(world, position.size, FIRST_GROUP_TAG + axis * TAGS_PER_GROUP, error);
        if (!group) return false;
        group->rank = position.index;
        for (int i = 0; i < position.size; i++) group->members[i] = rank_neighbour(&world->place, axis, i);
        world->along[axis] = group;
    }
    return true;
}

void groups_free(struct comm_world *world) {
    for (struct comm_group *group; (group = world->groups); free(group)) {
        world->groups = group->next;
        for (struct comm_request *request; (request = group->requests); free(request))
            group->requests = request->next;
    }
}

struct comm_group *comm_along(struct comm_world *world, enum rank_axis axis) {
    return world->along[axis];
}

struct offer {
    int colour, free_tag;
};

static struct comm_group *group_of_colour(const struct comm_group *parent, const struct offer *offers,
                                          ud_error *error) {
    const int colour = offers[parent->rank].colour;
    int size = 0, tag = 0;
    for (int i = 0; i < parent->size; i++) {
        size += offers[i].colour == colour;
        tag = MAX(tag, offers[i].free_tag);
    }
    struct comm_group *group = group_new(parent->world, size, tag, error);
    for (int i = 0, count = 0; group && i < parent->size; i++) {
        if (i == parent->rank) group->rank = count;
        if (offers[i].colour == colour) group->members[count++] = parent->members[i];
    }
    return group;
}

struct comm_group *comm_split(struct comm_group *parent, int colour, ud_error *error) {
    const struct offer mine = {colour, parent->world->next_tag};
    struct offer *offers = allocate_zeroed(parent->size, sizeof *offers, "a group of ranks", error);
    struct comm_group *group = offers && comm_all_gather_even(parent, &mine, offers, sizeof mine, error)
                                   ? group_of_colour(parent, offers, error)
                                   : NULL;
    free(offers);
    return group;
}

struct comm_world *comm_world_of(const struct comm_group *group) {
    return group->world;
}

int comm_rank(const struct comm_group *group) {
    return group->rank;
}

int comm_size(const struct comm_group *group) {
    return group->size;
}

int comm_world_rank(const struct comm_group *group, int member) {
    return group->members[member];
}
