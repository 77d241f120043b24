// How an operator is written. It lists its parameters once, in CANN's order and under CANN's names:
//
//     #define SILU(X) X(TENSOR, self, FLOATS, VIEW) X(TENSOR, out, FLOATS, VIEW | OUT)
//     ARGUMENTS(silu, SILU);
//     OPERATOR(Silu, silu, SILU, check_silu, run_silu)
//
// From that come a struct of the arguments, both exported functions, and the checks that a row can express:
// NULL, type, contiguity, emptiness, extent and overlap. `check` holds the other rules and runs in the first
// phase; `run` is the kernel. Both see private copies of the descriptors. Operators can share a struct that
// has the parameters of them all.
#pragma once

#include "nnopbase/tensor.h"
#include "runtime/settings.h"

enum parameter_kind { KIND_TENSOR, KIND_LIST, KIND_ARRAY, KIND_SCALAR, KIND_TEXT, KIND_VALUE };

enum parameter_flag {
    OPTIONAL = 1 << 0,
    ABSENT = 1 << 1, // must be NULL: CANN reserves it, or the double does not model it
    STRIDED = 1 << 2,
    TRANSPOSED = 1 << 3, // contiguous, or so with the last two axes swapped
    EMPTY = 1 << 4,
    OUT = 1 << 5,
    IN_OUT = 1 << 6,
    MAY_BE_OUT = 1 << 7, // the page has an in-place form, so the output may be this very view
    VIEW = STRIDED | EMPTY,
};

struct parameter {
    const char *name;
    size_t offset;
    uint64_t types;
    unsigned flags;
    enum parameter_kind kind;
};

struct operation {
    struct symbol launcher;
    void (*check)(const void *arguments);
    void (*run)(const void *arguments);
    int version;
    enum chip absent_from;
    bool tiled;           // a broken limit is found by tiling, and so is 561002
    bool needs_workspace; // whatever its arguments' strides
    int64_t runs;
};

// For `check` and `run`.
int operator_version(void);
// For `check`: makes the workspace larger.
void operator_add_workspace(int64_t bytes);
// For `check`: whether this is GetMaxWorkspaceSize, which does not look at the values in arrays.
bool operator_is_sizing(void);
enum status operator_limit_status(void);
_Noreturn void kernel_fault(const char *format, ...) PRINTF_LIKE(1);

// A rule about shapes and attributes, for `check`.
#define expect(condition, ...) require(condition, operator_limit_status(), __VA_ARGS__)
// A rule about the values in device memory, for `run`.
#define expect_of_data(condition, ...) ((condition) ? (void)0 : kernel_fault(__VA_ARGS__))

struct first_phase {
    struct symbol symbol;
    struct operation *operation;
    bool sizing;
};

int operator_plan(struct first_phase *phase, const struct parameter *parameters, const void *arguments,
                  size_t bytes, uint64_t *workspace_bytes, const void **executor);
int operator_launch(struct operation *operation, void *workspace, uint64_t workspace_bytes,
                    const void *executor, const void *stream);

// Each kind of parameter: its C type, and what is done with it. A list is replaced by its only tensor.
typedef const struct tensor *TENSOR_type, *LIST_type;
typedef const struct array *ARRAY_type;
typedef const struct scalar *SCALAR_type;
typedef const char *TEXT_type;
typedef int64_t INT64_type;
typedef int32_t INT32_type;
typedef int8_t INT8_type;
typedef bool FLAG_type;
typedef double REAL_type;
#define KIND_INT64 KIND_VALUE
#define KIND_INT32 KIND_VALUE
#define KIND_INT8 KIND_VALUE
#define KIND_FLAG KIND_VALUE
#define KIND_REAL KIND_VALUE

#define AS_FIELD(sort, title, ...) sort##_type title;
#define AS_PARAMETER(sort, title, ...) sort##_type title,
#define AS_INITIALIZER(sort, title, ...) .title = (title),
#define AS_ROW(sort, title, ...)                                                                             \
    {.name = #title, .kind = KIND_##sort, .offset = offsetof(bound, title), __VA_ARGS__},

#define ARGUMENTS(tag, PARAMETERS)                                                                           \
    struct tag {                                                                                             \
        PARAMETERS(AS_FIELD)                                                                                 \
    }

#define FIRST_PHASE(title, exported, tag, PARAMETERS, is_sizing)                                             \
    static int exported(PARAMETERS(AS_PARAMETER) uint64_t *workspace_bytes, const void **executor);          \
    static struct first_phase exported##_phase = {{.name = #exported,                                        \
                                                   (exported_function)(exported),                            \
                                                   NN_TILING,                                                \
                                                   .launcher = &title##_operator.launcher},                  \
                                                  &title##_operator,                                         \
                                                  is_sizing};                                                \
    static __attribute__((constructor)) void register_##exported(void) {                                     \
        symbol_register(&exported##_phase.symbol);                                                           \
    }                                                                                                        \
    static int exported(PARAMETERS(AS_PARAMETER) uint64_t *workspace_bytes, const void **executor) {         \
        typedef struct tag bound;                                                                            \
        static const struct parameter parameters[] = {PARAMETERS(AS_ROW){0}};                                \
        return operator_plan(&exported##_phase, parameters, &(bound){PARAMETERS(AS_INITIALIZER)},            \
                             sizeof(bound), workspace_bytes, executor);                                      \
    }

#define RECENT .launcher.recent = true

// After `runner` come any more fields of the operator, and RECENT if CANN 8.1 lacks it.
#define OPERATOR(title, tag, PARAMETERS, checker, runner, ...)                                               \
    static struct operation title##_operator;                                                                \
    static void title##_check(const void *arguments) {                                                       \
        checker(arguments);                                                                                  \
    }                                                                                                        \
    static void title##_run(const void *arguments) {                                                         \
        runner(arguments);                                                                                   \
    }                                                                                                        \
    static int aclnn##title(void *workspace, uint64_t bytes, const void *executor, const void *stream) {     \
        return operator_launch(&title##_operator, workspace, bytes, executor, stream);                       \
    }                                                                                                        \
    static struct operation title##_operator = {.launcher.name = "aclnn" #title,                             \
                                                .launcher.function = (exported_function)aclnn##title,        \
                                                .launcher.launcher = &title##_operator.launcher,             \
                                                .check = title##_check,                                      \
                                                .run = title##_run,                                          \
                                                __VA_ARGS__};                                                \
    static __attribute__((constructor)) void register_##title(void) {                                        \
        symbol_register(&title##_operator.launcher);                                                         \
    }                                                                                                        \
    FIRST_PHASE(title, aclnn##title##GetWorkspaceSize, tag, PARAMETERS, false)

#define MAX_WORKSPACE_SIZE(title, tag, PARAMETERS)                                                           \
    FIRST_PHASE(title, aclnn##title##GetMaxWorkspaceSize, tag, PARAMETERS, true)
