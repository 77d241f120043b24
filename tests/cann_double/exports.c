// The whole of each library that has one of CANN's names. Every symbol is an indirect function, so dlsym
// returns what its resolver does, NULL included. Nothing links against these symbols: a resolver runs only
// inside dlsym, after relocation and constructors, where it may call anything.
#include "exports.h"

#define SYMBOL(name)                                                                                         \
    static __attribute__((used)) exported_function resolve_##name(void) {                                    \
        return cann_double_resolve(#name);                                                                   \
    }                                                                                                        \
    __attribute__((visibility("default"), ifunc("resolve_" #name))) void name(void);

#define OPERATOR(name) SYMBOL(aclnn##name##GetWorkspaceSize) SYMBOL(aclnn##name)

#include "symbols.def"
