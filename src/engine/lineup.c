#include "engine/lineup.h"

#include "base/random.h"
#include "engine/generation.h"

static bool precedes(enum lineup_kind kind, const struct sequence *a, const struct sequence *b) {
    if (a->places[kind].standing != b->places[kind].standing)
        return a->places[kind].standing > b->places[kind].standing;
    return a->generation == b->generation ? a->sample < b->sample
                                          : a->generation->arrival < b->generation->arrival;
}

static uint64_t weight_of(const struct sequence *sequence) {
    return random_at(random_at(0, sequence->generation->arrival), (uint64_t)sequence->sample);
}

/* The link that holds the sequence, or under which it belongs by weight. */
static struct sequence **find_link(struct lineup *lineup, const struct sequence *sequence) {
    const uint64_t weight = weight_of(sequence);
    struct sequence **link = &lineup->top;
    while (*link && *link != sequence && weight_of(*link) >= weight) {
        struct lineup_place *place = &(*link)->places[lineup->kind];
        link = precedes(lineup->kind, sequence, *link) ? &place->before : &place->after;
    }
    return link;
}

void lineup_add(struct lineup *lineup, struct sequence *sequence, int64_t standing) {
    const enum lineup_kind kind = lineup->kind;
    struct lineup_place *own = &sequence->places[kind];
    if (own->taken) return;
    *own = (struct lineup_place){.standing = standing, .taken = true};

    /* What hung from the link is parted into the newcomer's two sides. */
    struct sequence **link = find_link(lineup, sequence), **before = &own->before, **after = &own->after;
    for (struct sequence *rest = *link; rest;) {
        if (precedes(kind, sequence, rest)) {
            *after = rest;
            after = &rest->places[kind].before;
            rest = *after;
        } else {
            *before = rest;
            before = &rest->places[kind].after;
            rest = *before;
        }
    }
    *before = *after = NULL;
    *link = sequence;
}

void lineup_remove(struct lineup *lineup, struct sequence *sequence) {
    const enum lineup_kind kind = lineup->kind;
    struct lineup_place *own = &sequence->places[kind];
    if (!own->taken) return;
    own->taken = false;

    struct sequence **link = find_link(lineup, sequence), *before = own->before, *after = own->after;
    while (before && after) {
        if (weight_of(before) > weight_of(after)) {
            *link = before;
            link = &before->places[kind].after;
            before = *link;
        } else {
            *link = after;
            link = &after->places[kind].before;
            after = *link;
        }
    }
    *link = before ? before : after;
}

struct sequence *lineup_next(const struct lineup *lineup, const struct sequence *previous) {
    struct sequence *next = NULL;
    for (struct sequence *at = lineup->top; at;) {
        const bool follows = !previous || precedes(lineup->kind, previous, at);
        if (follows) next = at;
        at = follows ? at->places[lineup->kind].before : at->places[lineup->kind].after;
    }
    return next;
}
