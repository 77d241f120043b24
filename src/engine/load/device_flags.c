#include "engine/load/device_flags.h"

#include "base/machine.h"

enum dtype dtype_setting(const char *name) {
    if (strcmp(name, dtype_name(DTYPE_E4M3)) == 0) return DTYPE_E4M3;
    enum dtype dtype = 0;
    while (dtype < DTYPE_COUNT && strcmp(name, dtype_name(dtype)) != 0) dtype++;
    return dtype;
}

int threads_setting(const struct settings *settings) {
    return settings->threads ? (int)settings->threads : machine_cores("");
}

struct device_options device_options_of(const struct settings *settings, struct thread_pool *pool,
                                        const struct logger *logger) {
    return (struct device_options){
        .name = settings->device,
        .cpu_level = settings->cpu_level,
        .pool = pool,
        .logger = logger,
        .card = (int)settings->base_gpu_id,
        .max_graph_rows = settings->disable_cuda_graph ? 0 : (int)settings->cuda_graph_max_bs,
        .toolkit_home = settings->ascend_home,
    };
}
