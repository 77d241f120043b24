/* What this process may use of the machine, after affinity, cgroups and resource limits. */
#pragma once

#include <stddef.h>

/* `root` is put before /proc and /sys. It is "" outside tests. */

/* Physical cores in the affinity mask, capped by the cgroup's quota. A core's second hardware thread adds
 * neither bandwidth nor arithmetic, and would slow its sibling when it spins. */
int machine_cores(const char *root);

/* Bytes that can still be used without swapping or meeting a limit. */
size_t machine_free_memory(const char *root);
