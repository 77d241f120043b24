/* What this process may use of the machine, after affinity, cgroups and resource limits. */
#pragma once

#include <sched.h>
#include <stddef.h>

/* `root` is put before /proc and /sys. It is "" outside tests. */

/* Physical cores in the affinity mask, capped by the cgroup's quota. A core's second hardware thread adds
 * neither bandwidth nor arithmetic, and would slow its sibling when it spins. */
int machine_cores(const char *root);

struct machine_topology {
    cpu_set_t allowed;       /* the calling thread's affinity mask */
    short core[CPU_SETSIZE]; /* of each allowed processor, as the number of its first hardware thread */
    short node[CPU_SETSIZE]; /* its NUMA node */
    double quota;            /* the cgroup's, in cores; infinite if there is none */
};
void machine_read_topology(const char *root, struct machine_topology *topology);

/* The numbers of the nodes that have an allowed processor, in order. Returns how many there are. */
int machine_list_nodes(const struct machine_topology *topology, int nodes[CPU_SETSIZE]);

/* Bytes that can still be used without swapping or meeting a limit. */
size_t machine_free_memory(const char *root);
