#!/bin/sh
# Cross-builds the server and the CANN double for aarch64, on Debian or Ubuntu.
#
#     tools/build_arm.sh FOLDER [CMAKE FLAG ...]
#
# The arm64 libraries are unpacked into FOLDER/root, and nothing is installed. FOLDER/emulated stands in for a
# build folder: its `updraft` runs under qemu.
set -eu

PACKAGES='libjansson-dev libpcre2-dev libutf8proc-dev libcurl4-openssl-dev libssl-dev libyaml-dev libevent-dev
          libjpeg-dev libpng-dev libwebp-dev libcmocka-dev'

for program in apt-get dpkg-deb aarch64-linux-gnu-gcc qemu-aarch64; do
    command -v $program >/dev/null || {
        echo "$program is missing; this needs Debian or Ubuntu on x86-64, and make setup FOR=test" >&2
        exit 1
    }
done

mkdir -p "$1"
folder=$(cd "$1" && pwd)
root=$folder/root
shift

# With lists and a package database of its own, in which nothing is installed.
private_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$folder/apt" \
        -o Dir::State::status=/dev/null -o Dir::Cache="$folder/apt" -o Debug::NoLocking=true \
        -o APT::Sandbox::User="$(id -un)" -c "$folder/apt/no-hooks.conf" "$@"
}

fetch_libraries() {
    rm -rf "$folder/apt" "$root"
    mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial" "$root"
    printf '#clear %s;\n' APT::Update::Post-Invoke APT::Update::Post-Invoke-Success >"$folder/apt/no-hooks.conf"
    private_apt update
    # shellcheck disable=SC2086 # One word for each package.
    private_apt install --yes --download-only --no-install-recommends $PACKAGES
    for package in "$folder"/apt/archives/*.deb; do
        # The cross compiler has C headers and start files of its own.
        case ${package##*/} in libc6-dev_* | linux-libc-dev_*) ;; *) dpkg-deb --extract "$package" "$root" ;; esac
    done
    [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
    rm -rf "$folder/apt"
    echo "$PACKAGES" >"$root/packages"
}

[ "$(cat "$root/packages" 2>/dev/null)" = "$PACKAGES" ] || fetch_libraries

libraries=$root/usr/lib/aarch64-linux-gnu
PKG_CONFIG_SYSROOT_DIR=$root PKG_CONFIG_LIBDIR=$libraries/pkgconfig \
    cmake -G Ninja --log-level=WARNING -B "$folder" -DUPDRAFT_TESTS=ON -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
    -DCMAKE_C_FLAGS="-idirafter '$root/usr/include' -idirafter '$root/usr/include/aarch64-linux-gnu'" \
    -DCMAKE_EXE_LINKER_FLAGS="'-Wl,-rpath-link,$libraries:$root/lib/aarch64-linux-gnu'" "$@"
cmake --build "$folder" --target updraft cann_double

mkdir -p "$folder/emulated"
ln -sfn ../cann-double "$folder/emulated/cann-double"
cat >"$folder/emulated/updraft" <<'SCRIPT'
#!/bin/sh
folder=$(dirname "$0")/..
exec qemu-aarch64 -L "$folder/root" "$folder/updraft" "$@"
SCRIPT
chmod +x "$folder/emulated/updraft"
