#!/bin/sh
# Gathers the program and the libraries that it needs, for a machine that can install nothing. That machine's C
# library must be no older than this one's.
#
#     tools/bundle.sh PROGRAM FOLDER
set -eu

rm -rf "$2"
mkdir -p "$2/lib"
strip -o "$2/updraft.bin" "$1"
ldd "$1" | sed -n 's|.* => \(/.*\) (0x.*|\1|p' | grep -Ev '/lib(c|m|dl|rt|pthread|resolv)\.so' |
    while read -r library; do cp -L "$library" "$2/lib"; done
cat >"$2/updraft" <<'SCRIPT'
#!/bin/sh
folder=$(dirname "$0")
LD_LIBRARY_PATH=$folder/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} exec "$folder/updraft.bin" "$@"
SCRIPT
chmod +x "$2/updraft"
