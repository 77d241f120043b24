/* Which processors a rank runs on. */
#pragma once

#include "base/error.h"
#include "base/machine.h"

struct placement_request {
    int index, ranks;      /* among the ranks that may use these processors */
    int host_ranks;        /* all of which share the quota */
    int threads;           /* 0: its share of the cores */
    const int *numa_nodes; /* of each of `ranks`; NULL: an even spread */
};

struct placement {
    cpu_set_t processors;
    int threads;
    bool crowded;
};

/* Ranks are spread over the NUMA nodes in order, and those on one node split its cores. */
bool placement_choose(const struct machine_topology *topology, const struct placement_request *request,
                      struct placement *placement, ud_error *error);
