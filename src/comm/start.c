#include "base/machine.h"
#include "comm/internal.h"

struct comm_world *comm_open(const struct settings *settings, ud_error *error) {
    if (parallel_world_size(settings) > 1) {
        error_set(error, UD_ERR_UNSUPPORTED, "more than one rank needs the MPI module");
        return NULL;
    }
    const struct host_share share = {.ranks = 1,
                                     .threads =
                                         settings->threads ? (int)settings->threads : machine_cores(""),
                                     .card = (int)settings->base_gpu_id,
                                     .memory = 1};
    return comm_open_on(NULL, settings, &share, error);
}
