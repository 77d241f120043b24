#include "runtime/api.h"

#include "runtime/cards.h"
#include "runtime/ledger.h"
#include "runtime/settings.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sysexits.h>

enum { MESSAGE_BYTES = 1024 };

struct scratch_chain {
    struct scratch_chain *next;
    max_align_t data[];
};

jmp_buf api_escape;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct symbol *symbols;
static struct symbol *entered;
static int outcome;
static struct scratch_chain *scratches;
static _Thread_local char recent_message[MESSAGE_BYTES];

void symbol_register(struct symbol *symbol) {
    symbol->next = symbols;
    symbols = symbol;
}

struct symbol *symbol_first(void) {
    return symbols;
}

struct symbol *symbol_named(const char *name) {
    struct symbol *symbol = symbols;
    while (symbol && strcmp(symbol->name, name) != 0) symbol = symbol->next;
    return symbol;
}

bool symbol_injects(const struct symbol *symbol, enum injection injection, int64_t call) {
    int64_t from = card_takes_faults() ? symbol->inject_from[injection] : 0;
    return injection == INJECT_REFUSE_ONCE ? from && call == from : from && call >= from;
}

exported_function cann_double_resolve(const char *name) {
    settings_load();
    const struct symbol *symbol = symbol_named(name);
    if (!symbol) give_up("symbols.def lists %s, which nothing defines", name);
    return symbol->hidden ? NULL : symbol->function;
}

void api_enter(struct symbol *symbol) {
    pthread_mutex_lock(&lock);
    entered = symbol;
    outcome = 0;
    symbol->calls++;
}

bool api_refusal_is_due(void) {
    return symbol_injects(entered, INJECT_REFUSE, entered->calls) ||
           symbol_injects(entered, INJECT_REFUSE_ONCE, entered->calls);
}

void api_refuse_if_due(void) {
    if (api_refusal_is_due())
        fail(entered->refusal ? entered->refusal : RT_DRIVER, "refused, as CANN_DOUBLE_FAULT asks");
}

void api_admit(enum precondition precondition) {
    if (precondition >= AFTER_INIT)
        require(cards_initialized(), ACL_NOT_INITIALIZED, "aclInit must come first, and aclFinalize last");
    if (precondition >= ON_A_CARD) card_current();
    if (!entered->refuses_itself) api_refuse_if_due();
    if (!entered->launcher && symbol_injects(entered, INJECT_FAULT, entered->calls))
        card_set_fault(card_current(), RT_KERNEL_FAULT, "the AI Core faulted, as CANN_DOUBLE_FAULT asks");
}

int api_leave(void) {
    int status = outcome;
    scratch_free(scratch_take());
    pthread_mutex_unlock(&lock);
    return status;
}

static void set_outcome(enum status status, const char *format, va_list arguments) {
    int used = snprintf(recent_message, MESSAGE_BYTES, "E%d: %s: ", status, entered->name);
    vsnprintf(recent_message + used, MESSAGE_BYTES - used, format, arguments);
    outcome = status;
}

void fail(enum status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    set_outcome(status, format, arguments);
    va_end(arguments);
    longjmp(api_escape, 1);
}

void violate(enum status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    set_outcome(status, format, arguments);
    va_end(arguments);
    ledger_add(TOTAL_VIOLATIONS, 1);
    ledger_trace("violation %s", recent_message);
    longjmp(api_escape, 1);
}

POINTER_API(aclGetRecentErrMsg, ANY_TIME, (void), ()) {
    static _Thread_local char given[MESSAGE_BYTES];
    memcpy(given, recent_message, MESSAGE_BYTES);
    recent_message[0] = 0;
    return given[0] ? given : NULL;
}

void give_up(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("CANN double: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _Exit(EX_CONFIG);
}

void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) give_up("the host has no room for %zu bytes", bytes);
    return memory;
}

void *grow(void *items, size_t count, size_t *capacity, size_t item_bytes) {
    if (count < *capacity) return items;
    *capacity = 2 * count + 16;
    items = realloc(items, *capacity * item_bytes);
    if (!items) give_up("the host has no room for %zu items", *capacity);
    return items;
}

void *scratch(size_t count, size_t item_bytes) {
    struct scratch_chain *link = allocate(sizeof *link + count * item_bytes);
    link->next = scratches;
    scratches = link;
    return link->data;
}

struct scratch_chain *scratch_take(void) {
    struct scratch_chain *chain = scratches;
    scratches = NULL;
    return chain;
}

void scratch_free(struct scratch_chain *chain) {
    while (chain) {
        struct scratch_chain *next = chain->next;
        free(chain);
        chain = next;
    }
}
