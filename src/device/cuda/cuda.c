#include "device/cuda/cuda.h"

#include <dlfcn.h>

#include "base/module.h"
#include "device/cuda/entry.h"

#define MODULE "libupdraft_cuda.so"

/* The driver is looked for first: a machine without one should not load cuBLASLt, which is large. Neither is
 * ever unloaded. */
static const struct cuda_entry *load_module(ud_error *error) {
    static const struct build_mark own = CUDA_BUILD_MARK;
    if (!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL)) {
        error_set(
            error, UD_ERR_NOT_FOUND,
            "there is no NVIDIA driver (libcuda.so.1); install it and check nvidia-smi, or use --device cpu");
        return NULL;
    }
    const struct cuda_entry *entry = module_load(MODULE, "updraft_cuda_entry", error);
    if (!entry && error->status == UD_ERR_NOT_FOUND)
        error_set(error, UD_ERR_UNSUPPORTED,
                  "this Updraft was built without CUDA, so has no " MODULE
                  "; install the CUDA toolkit and run make again, or use --device cpu");
    if (!entry ||
        (strcmp(entry->mark.version, own.version) == 0 && entry->mark.table_bytes == own.table_bytes))
        return entry;
    error_set(error, UD_ERR_UNSUPPORTED, MODULE " is from another build of Updraft; build both again");
    return NULL;
}

struct device *cuda_open(const struct device_options *options, ud_error *error) {
    const struct cuda_entry *entry = load_module(error);
    return entry ? entry->open(options, error) : NULL;
}

void cuda_describe(const struct device_options *options, struct buffer *text) {
    (void)options;
    ud_error error;
    const struct cuda_entry *entry = load_module(&error);
    if (entry)
        entry->describe(text);
    else
        buffer_printf(text, "  %s\n", error.message);
}
