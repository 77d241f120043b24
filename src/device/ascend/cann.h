/* CANN, found and loaded at run time, so that building needs none of it. */
#pragma once

#include <limits.h>
#include <stdint.h>

#include "base/error.h"
#include "device/ascend/cann_api.h"

typedef int aclError, aclDataType, aclFormat, aclrtMemcpyKind, aclrtMemMallocPolicy, aclrtMemAttr,
    aclmdlRICaptureMode, aclSysParamOpt, aclrtStreamStatus, aclrtEventRecordedStatus, HcclResult,
    HcclDataType;
typedef int32_t aclnnStatus;
typedef void *aclrtContext, *aclrtStream, *aclrtEvent, *aclmdlRI, *aclrtTaskGrp, *HcclComm;
typedef struct aclTensor aclTensor;
typedef struct aclTensorList aclTensorList;
typedef struct aclScalar aclScalar;
typedef struct aclIntArray aclIntArray;
typedef struct aclOpExecutor aclOpExecutor;

typedef const aclTensor *cann_tensor;
typedef const aclTensorList *cann_list;
typedef const aclScalar *cann_scalar;
typedef const aclIntArray *cann_ints;

enum chip { CHIP_A2 = 1, CHIP_A3 = 2, CHIP_950 = 4 };
enum { ON_A2 = CHIP_A2, ON_A2_A3 = CHIP_A2 | CHIP_A3, ON_950 = CHIP_950, ON_ALL = ON_A2_A3 | ON_950 };

/* clang-format off */
#define X(name, value) name = (value),
enum { CANN_CONSTANTS(X) };
#undef X

typedef struct { char bytes[HCCL_ROOT_INFO_BYTES]; } HcclRootInfo;

#define X(name, chips, ...) OPERATOR_##name,
enum cann_operator { CANN_OPERATORS(X) OPERATOR_COUNT };
#undef X

#define X(name, chips, ...) typedef aclnnStatus prepare_##name(__VA_ARGS__, uint64_t *size, aclOpExecutor **executor);
CANN_OPERATORS(X)
#undef X

struct cann {
#define X(need, result, name, parameters) result (*name) parameters; /* NOLINT(bugprone-macro-parentheses) */
    CANN_FUNCTIONS(X)
#undef X
    /* clang-format on */

    struct {
        void (*prepare)(void); /* NULL if the release lacks either phase */
        aclnnStatus (*run)(void *workspace, uint64_t size, aclOpExecutor *executor, aclrtStream stream);
    } operators[OPERATOR_COUNT];

    const char *missing_for_graphs; /* a function's name, or NULL */
    char folder[PATH_MAX];
    char libraries[192], release[128]; /* for people */
    uint32_t cards;
};

struct operator_facts {
    const char *name;
    int chips;
};

extern const struct operator_facts cann_operators[OPERATOR_COUNT];

/* Loads and initializes CANN, for the life of the process. UD_ERR_NOT_FOUND means that it is not installed.
 * `home` may be NULL. */
bool cann_load(struct cann *cann, const char *home, ud_error *error);
/* After that, adds the functions of HCCL, which one rank does not need. */
bool cann_load_hccl(struct cann *cann, ud_error *error);

/* Says that `call` has just failed on this thread, in CANN's own words. */
void cann_explain(const struct cann *cann, const char *call, int code, ud_status status, ud_error *error);

/* Of the name that aclrtGetSocName gives; 0 for one that is not supported. */
enum chip cann_chip(const char *name);
