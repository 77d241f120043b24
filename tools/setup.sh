#!/bin/sh
# Installs the system packages that are missing, with apt-get. On other systems it names them.
#
#     tools/setup.sh [--check] build|wheel|deb|test|install-test|fuzz|lint|ci
#
# Each purpose includes build, and ci all but fuzz. --check installs nothing, and fails if something is missing.
# shellcheck disable=SC2317 # The probes are called by name.
set -euf

# A row is missing when its probe fails, however it was installed. The tests of other processors' kernels
# use the "cross" rows, on x86-64, and those of more than one rank the "ranks" rows. They skip without them,
# as those of installation do without the "users" rows, and those of the web page without the "page" row.
# A dash means that there is no such package.
PACKAGES='
#for  probe                             Debian,Ubuntu         Fedora,openEuler   Arch            Alpine
build compiler:cc                       gcc                   gcc                gcc             gcc
build header:stdio.h                    libc6-dev             glibc-devel        glibc           musl-dev
build program:cmake                     cmake                 cmake              cmake           cmake
build program:ninja                     ninja-build           ninja-build        ninja           samurai
build program:pkg-config                pkg-config            pkgconf            pkgconf         pkgconf
build program:xargs                     findutils             findutils          findutils       findutils
build library:jansson                   libjansson-dev        jansson-devel      jansson         jansson-dev
build library:libpcre2-8                libpcre2-dev          pcre2-devel        pcre2           pcre2-dev
build library:libutf8proc               libutf8proc-dev       utf8proc-devel     libutf8proc     utf8proc-dev
build library:libcurl                   libcurl4-openssl-dev  libcurl-devel      curl            curl-dev
build library:libcrypto                 libssl-dev            openssl-devel      openssl         openssl-dev
build library:yaml-0.1                  libyaml-dev           libyaml-devel      libyaml         yaml-dev
build library:libevent_pthreads         libevent-dev          libevent-devel     libevent        libevent-dev
build library:libjpeg                   libjpeg-dev           libjpeg-turbo-devel libjpeg-turbo  libjpeg-turbo-dev
build library:libpng                    libpng-dev            libpng-devel       libpng          libpng-dev
build library:libwebpdemux              libwebp-dev           libwebp-devel      libwebp         libwebp-dev
build certificates:system               ca-certificates       ca-certificates    ca-certificates ca-certificates
test  library:cmocka                    libcmocka-dev         libcmocka-devel    cmocka          cmocka-dev
venv  python:ensurepip                  python3-venv          python3            python          python3
test  program:c++                       g++                   gcc-c++            gcc             g++
test  program:openssl                   openssl               openssl            openssl         openssl
test  program:pdftoppm                  poppler-utils         poppler-utils      poppler         poppler-utils
ranks mpich:mpicc                       libmpich-dev          mpich-devel        -               mpich-dev
ranks mpich:mpiexec.hydra               mpich                 mpich              -               mpich
ranks program:ip                        iproute2              iproute            iproute2        iproute2
page  program:chromium                  chromium              -                  chromium        chromium
cross header:simde/simde-common.h       libsimde-dev          simde-devel        simde           -
cross program:aarch64-linux-gnu-gcc     gcc-aarch64-linux-gnu -                  aarch64-linux-gnu-gcc   -
cross arm_header:stdio.h                libc6-dev-arm64-cross -                  aarch64-linux-gnu-glibc -
cross program:qemu-aarch64              qemu-user             qemu-user          qemu-user       qemu-aarch64
deb   program:dpkg-shlibdeps            dpkg-dev              -                  -               -
deb   program:file                      file                  file               file            file
users program:git                       git                   git                git             git
users program:man                       man-db                man-db             man-db          man-db
users program:zsh                       zsh                   zsh                zsh             zsh
users program:fish                      fish                  fish               fish            fish
users program:lintian                   lintian               -                  -               -
fuzz  program:clang                     clang                 clang              clang           clang
fuzz  clang_runtime:fuzzer              libclang-rt-dev       compiler-rt        compiler-rt     compiler-rt
fuzz  program:llvm-symbolizer           llvm                  llvm               llvm            llvm
lint  program:clang-format-14           clang-format-14       -                  -               -
lint  program:clang-tidy-14             clang-tidy-14         -                  -               -
ci    program:ccache                    ccache                ccache             ccache          ccache
'

has_program() { command -v "$1"; }
has_library() { "${PKG_CONFIG:-pkg-config}" --exists "$1"; }
# Fedora and openEuler keep MPICH out of the usual paths.
has_mpich() {
    [ -e "/usr/lib64/mpich/bin/$1" ] && return
    if [ "$1" = mpicc ]; then has_library mpich; else has_program "$1"; fi
}
has_python() { python3 -c "import $1"; }
has_clang_runtime() { find "$(clang -print-resource-dir)/lib" -name "libclang_rt.$1*.a" | grep .; }
has_arm_header() { echo "#include <$1>" | aarch64-linux-gnu-gcc -E -; }
# shellcheck disable=SC2086 # CC may hold several words.
has_compiler() { ${CC:-$1} --version; }
# shellcheck disable=SC2086
has_header() { echo "#include <$1>" | ${CC:-cc} -E -; }
has_certificates() {
    [ -s /etc/ssl/certs/ca-certificates.crt ] || [ -s /etc/pki/tls/certs/ca-bundle.crt ] ||
        [ -s /etc/ssl/cert.pem ] || [ -s /etc/ssl/ca-bundle.pem ]
}

say() { printf '%s\n' "$*" >&2; }
fail() {
    say "$@"
    exit 1
}

# Sets `required` and `optional` to the missing packages, by this system's names for them.
find_missing() {
    required='' optional=''
    while read -r group probe debian fedora arch alpine; do
        case " $groups " in *" ${group:-blank} "*) ;; *) continue ;; esac
        if "has_${probe%%:*}" "${probe#*:}" </dev/null >/dev/null 2>&1; then continue; fi
        case $manager in
        apt-get) name=$debian ;;
        dnf | yum) name=$fedora ;;
        pacman) name=$arch ;;
        apk) name=$alpine ;;
        *) name=- ;;
        esac
        case $group,$name in
        cross,- | ranks,- | page,- | users,-) ;;
        cross,* | ranks,* | page,* | users,*) optional="$optional $name" ;;
        *,-) required="$required ${probe#*:}" ;;
        *) required="$required $name" ;;
        esac
    done <<TABLE
$PACKAGES
TABLE
}

install_command() {
    case $manager in
    pacman) echo "pacman -S" ;;
    apk) echo "apk add" ;;
    *) echo "$manager install" ;;
    esac
}

apt_get() {
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300 "$@"
}

# The package lists are fetched only if those at hand do not serve: they are absent, or out of date.
apt_install() {
    say "Installing $*"
    set -- install --yes --no-install-recommends --no-remove "$@"
    if apt-get --simulate "$@" >/dev/null 2>&1 && apt_get "$@"; then return; fi
    apt_get update || say "apt-get update failed; trying the package lists at hand"
    apt_get "$@"
}

# Sets `as_root` to the prefix that gives root's rights, if there is one.
can_be_root() {
    as_root=''
    [ "$(id -u)" = 0 ] && return
    as_root=sudo
    has_program sudo >/dev/null && sudo true
}

check_only=false
if [ "${1-}" = --check ]; then
    check_only=true
    shift
fi

cross=''
if [ "$(uname -m)" = x86_64 ]; then cross=cross; fi
case ${1-} in
build) groups="build" ;;
wheel) groups="build venv" ;;
deb) groups="build deb" ;;
test) groups="build venv test ranks page $cross" ;;
install-test) groups="build venv test ranks users" ;;
fuzz) groups="build venv test fuzz" ;;
lint) groups="build venv test ranks page $cross lint" ;;
ci) groups="build venv test ranks page $cross users lint ci" ;;
*) fail "Cannot set up for '${1-}'; choose build, wheel, deb, test, install-test, fuzz, lint or ci" ;;
esac

manager=''
for candidate in apt-get dnf yum pacman apk; do
    if has_program $candidate >/dev/null; then
        manager=$candidate
        break
    fi
done

find_missing
[ -n "$required$optional" ] || exit 0

if $check_only; then
    [ -z "$required" ] || fail "Missing:$required; run make setup${manager:+, or as root: $(install_command)$required}"
    exit 0
fi

if [ "$manager" = apt-get ] && can_be_root; then
    # shellcheck disable=SC2086 # One word for each package.
    apt_install $required $optional || say "apt-get could not install the packages"
    find_missing
fi

[ -z "$optional" ] || say "Some tests will be skipped. For them, run as root: $(install_command)$optional"
[ -n "$required" ] || exit 0
[ -n "$manager" ] || fail "Missing:$required; install them, with their development files"
fail "Packages are missing. Run as root: $(install_command)$required"
