#!/bin/sh
# Builds the CUDA module for this machine's card, and runs every check that needs one. It downloads nothing.
#
#     tests/cuda/run.sh [CMAKE FLAG ...]
#
# The operations' checks need only the CUDA toolkit, a C compiler and CMake. The models' checks also need the
# program, which is built here if its libraries are installed and otherwise taken from `make bundle`, and a
# Python with NumPy and pytest. Logs go to build/cuda/logs.
set -eu
cd "$(dirname "$0")/../.."
folder=$PWD/build/cuda
logs=$folder/logs
status=0

# The rest of the arguments are a command, whose output is shown if it fails.
stage() {
    name=$1
    shift
    if "$@" >"$logs/$name.log" 2>&1; then
        echo "$name: $(tail -n 1 "$logs/$name.log")"
    else
        grep -v ' ok$' "$logs/$name.log" | tail -n 40
        echo "$name: FAILED; see $logs/$name.log"
        return 1
    fi
}

devices_only=OFF
sh tools/setup.sh --check build 2>/dev/null || devices_only=ON
rm -rf "$logs"
mkdir -p "$logs"
stage configure cmake -B "$folder" -DUPDRAFT_CUDA=ON -DUPDRAFT_DEVICES_ONLY=$devices_only \
    -DCMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-native}" "$@"
stage build cmake --build "$folder" --parallel "$(nproc)"

stage operations "$folder/cuda_checker" || status=1

if command -v compute-sanitizer >/dev/null; then
    sanitize() { compute-sanitizer --error-exitcode 1 --tool "$@"; }
    stage memcheck sanitize memcheck --leak-check full "$folder/cuda_checker" bfloat16 &
    jobs=$!
    stage synccheck sanitize synccheck "$folder/cuda_checker" bfloat16 &
    jobs="$jobs $!"
    # The large cases reach cuBLASLt, inside whose own kernels it reports races.
    stage racecheck sanitize racecheck "$folder/cuda_checker" bfloat16 small &
    jobs="$jobs $!"
    for job in $jobs; do wait "$job" || status=1; done
else
    echo "compute-sanitizer: SKIPPED, since it is not on the PATH"
fi

if [ $devices_only = ON ] && [ -d build/bundle ]; then cp -R build/bundle/. "$folder"; fi
if [ ! -x "$folder/updraft" ]; then
    echo "models: SKIPPED, since the program's libraries are missing; bring build/bundle from make bundle"
elif ! ${PYTHON:=python3} -c 'import numpy, pytest' 2>/dev/null; then
    echo "models: SKIPPED, since $PYTHON lacks NumPy or pytest"
else
    workers=''
    if $PYTHON -c 'import xdist' 2>/dev/null; then workers='--numprocesses auto --maxprocesses 12'; fi
    # shellcheck disable=SC2086 # No words, or four.
    stage models env UPDRAFT_BUILD="$folder" PYTHONPATH=tests/e2e $PYTHON -m pytest -q -rPf $workers tests/cuda || status=1
fi
exit $status
