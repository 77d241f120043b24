#!/bin/sh
# The last step of `make run`: becomes PROGRAM, serving $MODEL on $PORT with the flags in $ARGS.
#
#     tools/serve.sh PROGRAM
set -euf

set -- "$1" serve --model-path "$MODEL" --port "$PORT"

# xargs splits at spaces and honours quotes, but expands and runs nothing. The = keeps an empty word.
if ! words=$(printf '%s\n' "$ARGS" | xargs -r printf '=%s\n' 2>/dev/null); then
    echo "ARGS has a quote that is not closed; close it, or put a backslash before it" >&2
    exit 2
fi
IFS='
'
for word in $words; do
    set -- "$@" "${word#=}"
done
exec "$@"
