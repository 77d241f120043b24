#include "comm/placement.h"

#include <math.h>

/* The NUMA nodes from `first` to `last`, by their numbers. */
struct node_range {
    int first, last;
};

static struct node_range nodes_of(const struct placement_request *request, int rank, const int *nodes,
                                  int node_count) {
    if (request->numa_nodes) return (struct node_range){request->numa_nodes[rank], request->numa_nodes[rank]};
    const int first = rank * node_count / request->ranks, end = (rank + 1) * node_count / request->ranks;
    return (struct node_range){nodes[first], nodes[MAX(first, end - 1)]};
}

static bool is_in(const struct machine_topology *topology, int cpu, struct node_range range) {
    return CPU_ISSET(cpu, &topology->allowed) && topology->node[cpu] >= range.first &&
           topology->node[cpu] <= range.last;
}

/* Numbers the range's cores from 0, and returns how many there are. */
static int number_cores(const struct machine_topology *topology, struct node_range range, int *numbers) {
    int count = 0;
    for (int core = 0; core < CPU_SETSIZE; core++) numbers[core] = -1;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (is_in(topology, cpu, range) && numbers[topology->core[cpu]] < 0)
            numbers[topology->core[cpu]] = count++;
    return count;
}

bool placement_choose(const struct machine_topology *topology, const struct placement_request *request,
                      struct placement *placement, ud_error *error) {
    int nodes[CPU_SETSIZE] = {0}, numbers[CPU_SETSIZE];
    const int node_count = machine_list_nodes(topology, nodes);
    const struct node_range range = nodes_of(request, request->index, nodes, node_count);
    const int cores = number_cores(topology, range, numbers);
    if (!cores)
        return FAIL(error, UD_ERR_INVALID, "--numa-node is %d, but this process may use no processor there",
                    range.first);

    int before = 0, sharing = 1;
    for (int rank = 0; rank < request->ranks; rank++) {
        if (rank == request->index || nodes_of(request, rank, nodes, node_count).first != range.first)
            continue;
        sharing++;
        before += rank < request->index;
    }
    int first = before * cores / sharing, end = (before + 1) * cores / sharing;
    const double quota = floor(topology->quota / request->host_ranks);
    placement->threads = request->threads ? request->threads : (int)fmax(1, fmin(end - first, quota));

    /* Where the cores do not go round, the kernel shares them out better than a fixed split would. */
    const bool short_of_cores = cores < sharing || placement->threads > end - first;
    if (short_of_cores) first = 0, end = cores;
    placement->crowded = short_of_cores || placement->threads > quota;
    CPU_ZERO(&placement->processors);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (is_in(topology, cpu, range) && numbers[topology->core[cpu]] >= first &&
            numbers[topology->core[cpu]] < end)
            CPU_SET(cpu, &placement->processors);
    return true;
}
