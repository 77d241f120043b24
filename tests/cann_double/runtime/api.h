// What every exported function has in common. One call runs at a time, under one lock, and a call that fails
// leaves by longjmp. So rules read as a plain list of `require`s, and must come before any change of state.
#pragma once

#include "exports.h"

#include <inttypes.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(at) __attribute__((format(printf, at, (at) + 1)))

enum status {
    HCCL_BAD_PARAMETER = 1,
    HCCL_NULL = 2,
    HCCL_NO_MEMORY = 3,
    HCCL_INTERNAL = 4,
    HCCL_UNSUPPORTED = 5,
    HCCL_TIMEOUT = 9,
    HCCL_IN_USE = 20,
    ACL_BAD_PARAMETER = 100000,
    ACL_NOT_INITIALIZED = 100001,
    ACL_REPEATED_INIT = 100002,
    ACL_REPEATED_FINALIZE = 100037,
    RT_BAD_PARAMETER = 107000,
    RT_BAD_DEVICE = 107001,
    RT_NO_CONTEXT = 107002,
    RT_OTHER_CONTEXT = 107003,
    RT_STREAM_CAPTURED = 107027,
    RT_STREAM_NOT_CAPTURED = 107029,
    RT_CAPTURE_MODE = 107030,
    RT_TASK_GROUP = 107033,
    RT_CAPTURE_THREAD = 107038,
    RT_UNSUPPORTED = 207000,
    RT_OUT_OF_MEMORY = 207001,
    RT_NO_DEVICE = 207004,
    RT_NO_EVENTS = 207007,
    RT_NO_STREAMS = 207008,
    RT_TASK_TYPE = 507009,
    RT_KERNEL_FAULT = 507015,
    RT_SYNC_TIMEOUT = 507046,
    RT_EVENT_SYNC_TIMEOUT = 507047,
    RT_PEER_TIMEOUT = 507048,
    RT_DRIVER = 507899,
    RT_CAPTURE_INVALIDATED = 507903,
    NN_NULL = 161001,
    NN_INVALID = 161002,
    NN_RUNTIME = 361001,
    NN_INTERNAL = 561000,
    NN_TILING = 561002,
    NN_NO_KERNEL = 561003,
};

enum injection { INJECT_REFUSE, INJECT_REFUSE_ONCE, INJECT_FAULT, INJECT_WRONG, INJECTIONS };

struct symbol {
    const char *name;
    exported_function function;
    enum status refusal;     // what an injected refusal returns
    bool refuses_itself;     // after it has closed what it was called to close
    struct symbol *launcher; // for either phase of an operator: its second phase
    bool recent;             // absent from CANN 8.1
    bool hidden;
    int64_t calls;
    int64_t inject_from[INJECTIONS]; // the first call that each acts on; 0 for never
    struct symbol *next;
};

void symbol_register(struct symbol *symbol);
struct symbol *symbol_first(void);
struct symbol *symbol_named(const char *name);
bool symbol_injects(const struct symbol *symbol, enum injection injection, int64_t call);

enum precondition { ANY_TIME, AFTER_INIT, ON_A_CARD };

extern jmp_buf api_escape;
void api_enter(struct symbol *symbol);
void api_admit(enum precondition precondition);
int api_leave(void);
bool api_refusal_is_due(void);
void api_refuse_if_due(void);

// Ends the call with an error that is not the caller's doing.
_Noreturn void fail(enum status status, const char *format, ...) PRINTF_LIKE(2);
// Ends the call because the caller broke a rule.
_Noreturn void violate(enum status status, const char *format, ...) PRINTF_LIKE(2);
#define require(condition, ...) ((condition) ? (void)0 : violate(__VA_ARGS__))

// Ends the process: the double itself is set up wrongly, or the host has no memory left.
_Noreturn void give_up(const char *format, ...) PRINTF_LIKE(1);
void *allocate(size_t bytes); // zeroed
// Returns `items` with room for one more after the first `count`.
void *grow(void *items, size_t count, size_t *capacity, size_t item_bytes);

// Zeroed memory that lasts until the call or the running kernel ends.
void *scratch(size_t count, size_t item_bytes);
// Makes the caller the owner of all the scratch memory so far.
struct scratch_chain *scratch_take(void);
void scratch_free(struct scratch_chain *chain);

#define REGISTER(variable)                                                                                   \
    static __attribute__((constructor)) void register_##variable(void) {                                     \
        symbol_register(&(variable));                                                                        \
    }

// Defines an exported function that returns a status; its body follows. After the arguments come any more
// fields of its symbol.
#define API(title, precondition, parameters, arguments, ...)                                                 \
    static int title parameters;                                                                             \
    static __attribute__((noinline)) void title##_body parameters;                                           \
    static struct symbol title##_symbol = {                                                                  \
        .name = #title, .function = (exported_function)(title), __VA_ARGS__};                                \
    REGISTER(title##_symbol)                                                                                 \
    static int title parameters {                                                                            \
        api_enter(&title##_symbol);                                                                          \
        if (setjmp(api_escape) == 0) {                                                                       \
            api_admit(precondition);                                                                         \
            title##_body arguments;                                                                          \
        }                                                                                                    \
        return api_leave();                                                                                  \
    }                                                                                                        \
    static void title##_body parameters

// The same for a function that returns a pointer, which is NULL on failure.
#define POINTER_API(title, precondition, parameters, arguments)                                              \
    static const void *title parameters;                                                                     \
    static __attribute__((noinline)) const void *title##_body parameters;                                    \
    static struct symbol title##_symbol = {.name = #title, .function = (exported_function)(title)};          \
    REGISTER(title##_symbol)                                                                                 \
    static const void *title parameters {                                                                    \
        const void *volatile result = NULL;                                                                  \
        api_enter(&title##_symbol);                                                                          \
        if (setjmp(api_escape) == 0) {                                                                       \
            api_admit(precondition);                                                                         \
            result = title##_body arguments;                                                                 \
        }                                                                                                    \
        api_leave();                                                                                         \
        return result;                                                                                       \
    }                                                                                                        \
    static const void *title##_body parameters
