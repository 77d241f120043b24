#include "base/module.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#include "base/buffer.h"
#include "base/file.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#include <sanitizer/lsan_interface.h>

/* GCC 12's runtime guesses the size of a loaded module's thread-local storage, and its check for leaks then
 * crashes on a wrong guess. */
const char *__asan_default_options(void) {
    return "intercept_tls_get_addr=0:print_suppressions=0";
}

/* UCX, under MPI, loses a few blocks of its own. */
const char *__lsan_default_suppressions(void) {
    return "leak:libucs.so\nleak:libuct.so\n";
}
#endif

/* The loader has no name for the main program. */
static const char *own_file(void) {
    static const char marker = 0;
    Dl_info info, program_info;
    const void *program_headers = (const void *)getauxval(AT_PHDR); // NOLINT(performance-no-int-to-ptr)
    if (dladdr(&marker, &info) && dladdr(program_headers, &program_info) &&
        info.dli_fbase != program_info.dli_fbase)
        return info.dli_fname;
    return "/proc/self/exe";
}

static char *path_near(const char *folder, const char *name) {
    char *beside = path_join(folder, name);
    if (!beside || file_exists(beside)) return beside;
    char *installed = string_printf("%supdraft/%s", folder, name);
    if (installed && !file_exists(installed)) {
        free(installed);
        return beside;
    }
    free(beside);
    return installed;
}

char *module_path(const char *name, ud_error *error) {
    char *folder = realpath(own_file(), NULL);
    if (!folder) {
        error_set_errno(error, errno, "cannot find %s, since %s leads nowhere", name, own_file());
        return NULL;
    }
    strrchr(folder, '/')[1] = '\0';
    char *path = path_near(folder, name);
    free(folder);
    if (!path) error_set_memory(error, "a path");
    return path;
}

static const void *load(const char *path, const char *symbol, ud_error *error) {
    if (!file_exists(path)) {
        error_set(error, UD_ERR_NOT_FOUND, "there is no %s", path);
        return NULL;
    }
    void *handle = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    const void *address = handle ? dlsym(handle, symbol) : NULL;
    if (!address) error_set(error, UD_ERR_UNSUPPORTED, "cannot load %s: %s", path, dlerror());
    return address;
}

const void *module_load(const char *name, const char *symbol, ud_error *error) {
    char *path = module_path(name, error);
    const void *address = path ? load(path, symbol, error) : NULL;
    free(path);
    return address;
}
