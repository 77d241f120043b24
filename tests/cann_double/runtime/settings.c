#include "runtime/settings.h"

#include "runtime/api.h"
#include "runtime/ledger.h"

#include <errno.h>
#include <fnmatch.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct settings settings;

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static int64_t number_in(const char *name, const char *text, int64_t least, int64_t most) {
    char *end;
    errno = 0;
    int64_t value = strtoll(text, &end, 10);
    if (errno || end == text || *end || value < least || value > most)
        give_up("%s: '%s' is not a whole number from %" PRId64 " to %" PRId64, name, text, least, most);
    return value;
}

static int64_t number(const char *name, int64_t otherwise, int64_t least, int64_t most) {
    const char *text = variable(name);
    return text ? number_in(name, text, least, most) : otherwise;
}

static char *copy_of(const char *text) {
    size_t bytes = strlen(text) + 1;
    return memcpy(allocate(bytes), text, bytes);
}

static void for_each_item(const char *name, void (*take)(char *item)) {
    const char *text = variable(name);
    if (!text) return;
    char *items = copy_of(text), *rest = items;
    while (rest) take(strsep(&rest, ","));
    free(items);
}

static void read_chip(void) {
    static const struct {
        const char *nickname, *usual_name, *pattern;
        enum chip chip;
    } chips[] = {
        {"A2", "Ascend910B3", "Ascend910B[1-4]*", CHIP_A2},
        {"A3", "Ascend910_9392", "Ascend910_93*", CHIP_A3},
        {"950", "Ascend950PR_9599", "Ascend950*", CHIP_950},
    };
    const char *name = variable("CANN_DOUBLE_CHIP");
    if (!name) name = "A2";
    for (size_t i = 0; i < COUNT_OF(chips); i++) {
        if (strcmp(name, chips[i].nickname) == 0) name = chips[i].usual_name;
        if (fnmatch(chips[i].pattern, name, 0) == 0) settings.chip = chips[i].chip;
    }
    if (fnmatch("Ascend[0-9]*", name, 0) != 0)
        give_up("CANN_DOUBLE_CHIP: '%s' is not A2, A3, 950 or a name such as Ascend310P3", name);
    settings.soc_name = copy_of(name);
}

// CANN takes the listed cards up to the first that does not exist.
static int visible_cards(int cards) {
    const char *text = variable("ASCEND_RT_VISIBLE_DEVICES");
    for (int id = 0; id < cards; id++) settings.physical_cards[id] = id;
    if (!text) return cards;
    int visible = 0;
    for (char *end; visible < cards; text = end + 1) {
        long id = strtol(text, &end, 10);
        if (end == text || id < 0 || id >= cards) break;
        settings.physical_cards[visible++] = (int)id;
        if (*end != ',') break;
    }
    return visible;
}

static struct symbol *known_symbol(const char *variable_name, const char *name) {
    struct symbol *symbol = symbol_named(name);
    if (!symbol) give_up("%s: '%s' is not a symbol of the double", variable_name, name);
    return symbol;
}

static void hide(char *name) {
    bool starred = strcmp(name, "starred") == 0;
    const struct symbol *named = starred ? NULL : known_symbol("CANN_DOUBLE_HIDE", name);
    settings.old_release |= starred;
    for (struct symbol *symbol = symbol_first(); symbol; symbol = symbol->next) {
        const struct symbol *owner = symbol->launcher ? symbol->launcher : symbol;
        symbol->hidden |= starred ? owner->recent : symbol == named || owner == named;
    }
}

static void inject(char *item) {
    static const char *const kinds[INJECTIONS] = {"refuse", "refuse-once", "fault", "wrong"};
    struct symbol *named = known_symbol("CANN_DOUBLE_FAULT", strsep(&item, ":"));
    const char *kind_name = item ? strsep(&item, ":") : "";
    int64_t from = item ? number_in("CANN_DOUBLE_FAULT", item, 1, INT64_MAX) : 1;
    int kind = 0;
    while (kind < INJECTIONS && strcmp(kind_name, kinds[kind]) != 0) kind++;
    if (kind == INJECTIONS)
        give_up("CANN_DOUBLE_FAULT: '%s' is not refuse, refuse-once, fault or wrong", kind_name);
    if (kind == INJECT_WRONG && !named->launcher)
        give_up("CANN_DOUBLE_FAULT: only an operator can be wrong, and %s is none", named->name);

    if (named->launcher && kind >= INJECT_FAULT) {
        named->launcher->inject_from[kind] = from;
    } else if (named->launcher == named) { // an operator refuses in its first phase
        for (struct symbol *symbol = symbol_first(); symbol; symbol = symbol->next)
            if (symbol->launcher == named && symbol != named) symbol->inject_from[kind] = from;
    } else {
        named->inject_from[kind] = from;
    }
}

static void refuse_misspelt_variables(void) {
    static const char prefix[] = "CANN_DOUBLE_";
    static const char *const known[] = {
        "CHIP=", "CARDS=", "MEMORY=", "HIDE=", "FAULT=", "FAULTY_CARD=", "COUNTS=", "TRACE=", "SKIP_MATH="};
    for (char **entry = environ; *entry; entry++) {
        if (strncmp(*entry, prefix, strlen(prefix)) != 0) continue;
        size_t i = 0;
        while (i < COUNT_OF(known) && strncmp(*entry + strlen(prefix), known[i], strlen(known[i])) != 0) i++;
        if (i == COUNT_OF(known)) give_up("%s: there is no such variable", *entry);
    }
}

static void read_hccl_variables(void) {
    const char *mode = variable("HCCL_OP_EXPANSION_MODE");
    settings.vector_collectives = mode && strcmp(mode, "AIV") == 0;
    settings.communicator_bytes = 2 * number("HCCL_BUFFSIZE", 200, 1, INT32_MAX) << 20;
    settings.connect_seconds = (int)number("HCCL_CONNECT_TIMEOUT", 120, 1, 7200);
    settings.collective_seconds = (int)number("HCCL_EXEC_TIMEOUT", 1836, 0, INT32_MAX);
}

static void read_variables(void) {
    refuse_misspelt_variables();
    read_chip();
    settings.cards = visible_cards((int)number("CANN_DOUBLE_CARDS", 8, 0, MAX_CARDS));
    settings.memory = number("CANN_DOUBLE_MEMORY", INT64_C(2) << 30, 1, INT64_C(1) << 40);
    settings.skip_math_from = number("CANN_DOUBLE_SKIP_MATH", 0, 0, INT64_MAX);
    settings.skip_math = settings.skip_math_from == 1;
    settings.faulty_card = (int)number("CANN_DOUBLE_FAULTY_CARD", -1, 0, MAX_CARDS - 1);
    read_hccl_variables();
    for_each_item("CANN_DOUBLE_HIDE", hide);
    for_each_item("CANN_DOUBLE_FAULT", inject);
    ledger_open(variable("CANN_DOUBLE_COUNTS"), variable("CANN_DOUBLE_TRACE"));
}

void settings_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_variables);
}
