#include "settings/flag.h"

#include <string.h>

enum { MAX_CANDIDATES_SHOWN = 6 };

ud_text flag_next_word(const char **list, const char *separators) {
    if (!*list) return (ud_text){0};
    const char *start = *list + strspn(*list, separators);
    size_t length = strcspn(start, separators);
    *list = start + length;
    return (ud_text){start, length};
}

/* Insertions, deletions, replacements and swaps of neighbours. */
static size_t edit_distance(ud_text a, ud_text b) {
    uint8_t cost[FLAG_MAX_NAME_LENGTH + 1][FLAG_MAX_NAME_LENGTH + 1];
    for (size_t i = 0; i <= a.length; i++) {
        for (size_t j = 0; j <= b.length; j++) {
            size_t least = i + j;
            if (i && j) {
                least = MIN(cost[i - 1][j], cost[i][j - 1]) + 1;
                least = MIN(least, (size_t)cost[i - 1][j - 1] + (a.data[i - 1] != b.data[j - 1]));
            }
            if (i > 1 && j > 1 && a.data[i - 1] == b.data[j - 2] && a.data[i - 2] == b.data[j - 1])
                least = MIN(least, (size_t)cost[i - 2][j - 2] + 1);
            cost[i][j] = least;
        }
    }
    return cost[a.length][b.length];
}

void suggestion_offer(struct suggestion *suggestion, ud_text candidate) {
    if (MAX(suggestion->typed.length, candidate.length) > FLAG_MAX_NAME_LENGTH) return;
    size_t distance = edit_distance(suggestion->typed, candidate);
    if (distance > MIN(1 + suggestion->typed.length / 6, 4)) return;
    if (suggestion->best.length && distance >= suggestion->distance) return;
    suggestion->best = candidate;
    suggestion->distance = distance;
}

enum likeness { UNLIKE, PREFIX, EXACT };

static ud_text name_of(const struct flag *flag) {
    return (ud_text){flag->name, strlen(flag->name)};
}

static enum likeness likeness(const struct flag *flag, ud_text typed) {
    enum likeness best = UNLIKE;
    const char *aliases = flag->aliases;
    for (ud_text name = name_of(flag); name.length; name = flag_next_word(&aliases, " ")) {
        if (!typed.length || name.length < typed.length || memcmp(name.data, typed.data, typed.length) != 0)
            continue;
        if (name.length == typed.length) return EXACT;
        best = PREFIX;
    }
    return best;
}

static bool fail_unknown(const struct flag_set *sets, size_t set_count, ud_text typed, ud_error *error) {
    struct suggestion suggestion = {.typed = typed};
    for (const struct flag_set *set = sets; set < sets + set_count; set++) {
        for (size_t i = 0; i < set->count; i++) {
            const char *aliases = set->flags[i].aliases;
            for (ud_text name = name_of(&set->flags[i]); name.length; name = flag_next_word(&aliases, " "))
                suggestion_offer(&suggestion, name);
        }
    }
    if (!suggestion.best.length)
        return FAIL(error, UD_ERR_INVALID, "--%s is not a supported flag; --help lists them", typed.data);
    return FAIL(error, UD_ERR_INVALID, "--%s is not a supported flag; did you mean --%.*s?", typed.data,
                (int)suggestion.best.length, suggestion.best.data);
}

static bool fail_ambiguous(const struct flag_set *sets, size_t set_count, ud_text typed, ud_error *error) {
    struct buffer names = {0};
    size_t found = 0;
    for (const struct flag_set *set = sets; set < sets + set_count; set++)
        for (size_t i = 0; i < set->count; i++)
            if (likeness(&set->flags[i], typed) == PREFIX && found++ < MAX_CANDIDATES_SHOWN)
                buffer_printf(&names, "%s--%s", found > 1 ? ", " : "", set->flags[i].name);
    if (found > MAX_CANDIDATES_SHOWN) buffer_printf(&names, " and %zu more", found - MAX_CANDIDATES_SHOWN);
    error_set(error, UD_ERR_INVALID, "--%s is ambiguous; it could be %s", typed.data, buffer_string(&names));
    buffer_free(&names);
    return false;
}

bool flag_find(const struct flag_set *sets, size_t set_count, const char *name, size_t length,
               struct flag_match *match, ud_error *error) {
    /* A value that is stuck to a name may be a key, so no message repeats it. */
    size_t name_length = strcspn(name, " \t\n:=");
    char spelling[FLAG_MAX_NAME_LENGTH + 1] = {0};
    ud_text typed = {spelling, MIN(MIN(length, name_length), FLAG_MAX_NAME_LENGTH)};
    for (size_t i = 0; i < typed.length; i++) spelling[i] = name[i] == '_' ? '-' : name[i];
    if (name_length < length)
        return FAIL(error, UD_ERR_INVALID, "--%s is followed by '%c' where its name should end", spelling,
                    name[name_length]);

    size_t prefixed = 0;
    for (const struct flag_set *set = sets; set < sets + set_count; set++) {
        for (size_t i = 0; i < set->count; i++) {
            enum likeness found = likeness(&set->flags[i], typed);
            if (found == UNLIKE) continue;
            *match = (struct flag_match){set, &set->flags[i]};
            if (found == EXACT) return true;
            prefixed++;
        }
    }
    if (prefixed == 1) return true;
    return (prefixed ? fail_ambiguous : fail_unknown)(sets, set_count, typed, error);
}
