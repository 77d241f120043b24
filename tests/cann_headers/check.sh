#!/bin/sh
# Compares the lists in src/device/ascend/cann_api.h with CANN's own headers.
#
#     tests/cann_headers/check.sh INCLUDE_FOLDER
set -eu

include=${1-}
here=$(dirname "$0")
if [ -z "$include" ]; then
    echo "Skipped: name CANN's headers, as in make check-cann-headers CANN_INCLUDE=\$ASCEND_HOME_PATH/include"
    exit 0
fi
if [ ! -f "$include/acl/acl_rt.h" ] || [ ! -d "$include/aclnnop" ] || [ ! -f "$include/hccl/hccl.h" ]; then
    echo "$include is not CANN's include folder: it lacks acl/acl_rt.h, aclnnop/ or hccl/hccl.h" >&2
    exit 1
fi

# shellcheck disable=SC2086 # CXX may hold several words.
compile() { ${CXX:-c++} -std=c++17 -I "$here/../../src" "$@"; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

compile -E -P -x c++ - >"$work/names" <<'NAMES'
#include "device/ascend/cann_api.h"
#define CONSTANT(name, value) name
#define FUNCTION(need, result, name, parameters) name
#define OPERATOR(name, ...) aclnn##name aclnn##name##GetWorkspaceSize
CANN_CONSTANTS(CONSTANT) CANN_FUNCTIONS(FUNCTION) CANN_OPERATORS(OPERATOR)
NAMES

# release.h includes the header of each operator, and declares as absent each name that no header has.
compared=0 absent=''
# shellcheck disable=SC2013 # One word for each name.
for name in $(cat "$work/names"); do
    case $name in
    aclnn*) header=$(cd "$include" && grep -lE "\b$name *\(" aclnnop/*.h | head -n 1) ;;
    *) header=$(if grep -Rqw "$name" "$include/acl" "$include/aclnn" "$include/hccl"; then echo acl/acl.h; fi) ;;
    esac
    if [ -n "$header" ]; then
        echo "#include <$header>"
        compared=$((compared + 1))
    else
        echo "constexpr absent $name;"
        case $name in *GetWorkspaceSize) ;; *) absent="$absent $name" ;; esac
    fi
done >"$work/release.h"

compile -fsyntax-only -Wno-deprecated-declarations -I "$work" -isystem "$include" "$here/prototypes.cpp"
echo "$compared prototypes and constants agree with $include"
echo "Not in this release:${absent:- nothing}"
