// Compiles only if the lists in cann_api.h agree with CANN's headers, which are not valid C. See check.sh.
#include <cstdint>
#include <type_traits>

#include <acl/acl.h>
#include <aclnn/acl_meta.h>
#include <hccl/hccl.h>

struct absent {};
#include "release.h"

#include "device/ascend/cann_api.h"

// What cann.h makes of CANN's types.
using cann_tensor = const aclTensor *;
using cann_list = const aclTensorList *;
using cann_scalar = const aclScalar *;
using cann_ints = const aclIntArray *;
template <class... T> constexpr bool int_sized = ((sizeof(T) == sizeof(int)) && ...);
template <class... T> constexpr bool pointers = (std::is_pointer_v<T> && ...);
static_assert(int_sized<aclError, aclnnStatus, aclDataType, aclFormat, aclrtMemcpyKind, aclrtMemMallocPolicy,
                        aclrtMemAttr, aclmdlRICaptureMode, aclSysParamOpt, aclrtStreamStatus,
                        aclrtEventRecordedStatus, HcclResult, HcclDataType>);
static_assert(pointers<aclrtContext, aclrtStream, aclrtEvent, aclmdlRI, aclrtTaskGrp, HcclComm>);
static_assert(sizeof(HcclRootInfo) == HCCL_ROOT_INFO_BYTES);

// Releases differ in which pointers are to const, which makes no difference to a call.
template <class T> struct plain { using type = T; };
template <class T> using plain_t = typename plain<T>::type;
template <class T> struct plain<const T> : plain<T> {};
template <class T> struct plain<T *> { using type = plain_t<T> *; };
template <class R, class... P> struct plain<R(P...)> { using type = plain_t<R>(plain_t<P>...); };

template <class Theirs> constexpr bool is_absent = std::is_same_v<Theirs, const absent>;
template <class Theirs, class Ours>
constexpr bool agrees = is_absent<Theirs> || std::is_same_v<plain_t<Theirs>, plain_t<Ours>>;

constexpr bool equals(absent, int64_t) {
    return true;
}
constexpr bool equals(int64_t theirs, int64_t ours) {
    return theirs == ours;
}

enum need { ALWAYS, GRAPHS, PEERS, OPTIONAL };

#define CONSTANT(name, value) static_assert(equals(name, value), #name " has another value");
#define FUNCTION(need, result, name, parameters)                                                             \
    static_assert(need == GRAPHS || need == OPTIONAL || !is_absent<decltype(name)>, #name " is missing");                        \
    static_assert(agrees<decltype(name), result parameters>, #name " has another prototype");
#define OPERATOR(name, chips, ...)                                                                           \
    FUNCTION(OPTIONAL, aclnnStatus, aclnn##name##GetWorkspaceSize,                                           \
             (__VA_ARGS__, uint64_t *, aclOpExecutor **))                                                    \
    FUNCTION(OPTIONAL, aclnnStatus, aclnn##name, (void *, uint64_t, aclOpExecutor *, aclrtStream))

CANN_CONSTANTS(CONSTANT)
CANN_FUNCTIONS(FUNCTION)
CANN_OPERATORS(OPERATOR)
