/* From settings to a world: MPI, the other ranks, and this rank's share of its host. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "comm/internal.h"
#include "comm/launcher.h"
#include "comm/mpi_start.h"
#include "comm/placement.h"
#include "settings/packing.h"

/* mpiexec kills every rank as soon as one leaves, and rank 0 has its requests to end first. */
enum { SECONDS_TO_OUTLAST_RANK_0 = 5 };

struct startup {
    struct world_owner owner;
    const struct mpi_module *module;
    struct launcher *launcher; /* NULL unless this process starts ranks */
    struct transport *transport;
    bool lingers;

    bool to_unbind;
    pid_t bound_thread;
    struct machine_topology topology; /* as it was before the binding */
};

static void unbind(struct world_owner *owner) {
    struct startup *startup = (struct startup *)owner;
    if (startup->to_unbind)
        sched_setaffinity(startup->bound_thread, sizeof(cpu_set_t), &startup->topology.allowed);
    startup->to_unbind = false;
}

static void stop_guarding(struct world_owner *owner) {
    struct startup *startup = (struct startup *)owner;
    if (startup->launcher) launcher_guard(startup->launcher, NULL);
}

static void finish(struct world_owner *owner, bool orderly) {
    struct startup *startup = (struct startup *)owner;
    unbind(owner);
    stop_guarding(owner);
    if (orderly && startup->transport) mpi_finish(startup->module, startup->transport, startup->launcher);
    launcher_stop(startup->launcher, orderly);
    if (!orderly && startup->lingers) sleep(SECONDS_TO_OUTLAST_RANK_0);
    free(startup);
}

static bool check_launch(const struct settings *settings, ud_error *error) {
    const struct parallel_settings *given = &settings->parallel;
    if (given->launched_size != parallel_world_size(settings))
        return FAIL(
            error, UD_ERR_INVALID,
            "the launcher has started %d processes, but --tp-size, --pp-size and --dp-size come to %d "
            "ranks",
            given->launched_size, parallel_world_size(settings));
    return true;
}

static void announce_wait(const struct settings *settings) {
    const struct parallel_settings *given = &settings->parallel;
    const struct logger logger = settings_logger(settings);
    if (given->nodes > 1)
        log_line(&logger, LOG_INFO, "host %d of %d is waiting for the others at %s", (int)given->node_rank,
                 (int)given->nodes, given->address);
}

static bool join(struct startup *startup, const struct settings *settings, ud_error *error) {
    const bool launched = parallel_is_launched(settings);
    startup->lingers = launched && parallel_is_follower(settings);
    if ((launched && !check_launch(settings, error)) || !(startup->module = mpi_load(settings, error)))
        return false;
    if (!launched && !settings->parallel.spawned) {
        announce_wait(settings);
        if (!(startup->launcher = launcher_start(settings, startup->module->programs, error))) return false;
    }
    if (!(startup->transport = mpi_start(startup->module, settings, startup->launcher, error))) return false;
    return startup->transport->size == parallel_world_size(settings) ||
           FAIL(error, UD_ERR_UNSUPPORTED,
                "MPICH sees %d of the %d ranks, so it does not know this launcher; use mpiexec.hydra or srun "
                "--mpi=pmi2",
                startup->transport->size, parallel_world_size(settings));
}

static bool broadcast_settings(struct comm_group *all, const struct settings *settings, struct buffer *bytes,
                               ud_error *error) {
    if (all->rank == 0 && !settings_pack(settings, false, bytes, error)) return false;
    size_t length = bytes->length;
    if (!comm_broadcast(all, 0, &length, sizeof length, error)) return false;
    if (!buffer_resize(bytes, length)) return FAIL_MEMORY(error, "the settings");
    return comm_broadcast(all, 0, bytes->data, length, error);
}

static bool check_same_flags(struct comm_world *world, const struct settings *settings, ud_error *error) {
    struct settings first;
    struct buffer bytes = {0};
    const bool same = settings_init(&first, error) &&
                      broadcast_settings(comm_along(world, AXIS_WORLD), settings, &bytes, error) &&
                      settings_unpack(&first, &bytes, error) &&
                      parallel_check_agreement(settings, &first, error);
    buffer_free(&bytes);
    settings_free(&first);
    return same;
}

/* A launcher may have given each rank processors of its own. Ranks split those that they have in common. */
static bool find_neighbours(struct comm_world *world, const cpu_set_t *allowed, const json_t *numa_nodes,
                            int *chosen_nodes, struct placement_request *request, ud_error *error) {
    struct comm_group *all = comm_along(world, AXIS_WORLD);
    cpu_set_t *masks = allocate_zeroed(all->size, sizeof *masks, "the ranks' processors", error);
    const bool gathered = masks && comm_all_gather_even(all, allowed, masks, sizeof *masks, error);
    for (int rank = 0; gathered && rank < all->size; rank++) {
        if (world->transport && !world->transport->bells[rank]) continue;
        if (rank == all->rank) {
            world->share.index = request->host_ranks;
            request->index = request->ranks;
        }
        const char *node = json_string_value(json_array_get(numa_nodes, request->host_ranks++));
        if (CPU_EQUAL(&masks[rank], allowed))
            chosen_nodes[request->ranks++] = node ? (int)strtol(node, NULL, 10) : 0;
    }
    free(masks);
    if (!gathered) return false;
    return !numa_nodes || json_array_size(numa_nodes) >= (size_t)request->host_ranks ||
           FAIL(error, UD_ERR_INVALID,
                "--numa-node needs a node for each of this host's %d ranks, but has %zu", request->host_ranks,
                json_array_size(numa_nodes));
}

static bool take_share(struct comm_world *world, struct startup *startup, const struct settings *settings,
                       ud_error *error) {
    const struct parallel_settings *given = &settings->parallel;
    int nodes[MAX_RANKS];
    struct placement_request request = {.threads = (int)settings->threads,
                                        .numa_nodes = given->numa_nodes ? nodes : NULL};
    struct placement placement;
    machine_read_topology("", &startup->topology);
    if (!find_neighbours(world, &startup->topology.allowed, given->numa_nodes, nodes, &request, error) ||
        !placement_choose(&startup->topology, &request, &placement, error))
        return false;
    struct host_share *share = &world->share;
    share->ranks = request.host_ranks;
    share->threads = placement.threads;
    share->card = (int)(settings->base_gpu_id + share->index * given->card_step);
    share->memory = 1.0 / share->ranks;
    share->crowded = placement.crowded;

    if (given->unbound || CPU_EQUAL(&placement.processors, &startup->topology.allowed)) return true;
    startup->bound_thread = gettid();
    startup->to_unbind = world_rank_of(world) == 0;
    return sched_setaffinity(0, sizeof placement.processors, &placement.processors) == 0 ||
           FAIL_ERRNO(error, errno, "cannot bind this rank to its cores");
}

static void describe(const struct comm_world *world, const struct settings *settings) {
    const struct logger logger = settings_logger(settings);
    const struct host_share *share = &world->share;
    if (!world->transport) {
        if (settings->parallel.launched_size > 1)
            log_line(&logger, LOG_WARNING,
                     "this is one of %d processes that run apart; for them to be ranks, give --tp-size %d",
                     settings->parallel.launched_size, settings->parallel.launched_size);
    } else if (world_rank_of(world) == 0) {
        log_line(&logger, LOG_INFO, "%d ranks have joined, %d on this host with %d thread%s each%s",
                 world->transport->size, share->ranks, share->threads, share->threads == 1 ? "" : "s",
                 share->crowded ? "; they have too few cores, and will be slow" : "");
    }
}

struct comm_world *comm_open(const struct settings *settings, ud_error *error) {
    struct startup *startup = allocate_zeroed(1, sizeof *startup, "the ranks", error);
    if (!startup) return NULL;
    startup->owner = (struct world_owner){unbind, stop_guarding, finish};
    struct comm_world *world = NULL;
    if (parallel_world_size(settings) == 1 || join(startup, settings, error))
        world = comm_open_on(startup->transport, settings, &(struct host_share){.crowded = true}, error);
    if (!world) {
        finish(&startup->owner, false);
        return NULL;
    }
    world->owner = &startup->owner;
    if (startup->launcher) launcher_guard(startup->launcher, world);

    /* Meeting first makes the connections on which a reason can leave while its receiver is busy. */
    if (world_meet(world, error) && (!world->transport || check_same_flags(world, settings, error)) &&
        take_share(world, startup, settings, error)) {
        describe(world, settings);
        return world;
    }
    comm_fail(world, error);
    comm_close(world);
    return NULL;
}
