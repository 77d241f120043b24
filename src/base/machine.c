#include "base/machine.h"

#include <dirent.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/file.h"

static bool read_system_file(const char *folder, const char *name, struct buffer *text) {
    char path[PATH_MAX];
    ud_error ignored;
    return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path &&
           file_read_text(path, 1 << 20, text, &ignored);
}

/* The number after the first `key` in a file. NAN if there is none, as where a limit reads "max". */
static double read_number(const char *folder, const char *name, const char *key) {
    struct buffer text = {0};
    double number = NAN;
    const char *found = read_system_file(folder, name, &text) ? strstr(text.data, key) : NULL;
    if (found) {
        char *end;
        number = strtod(found + strlen(key), &end);
        if (end == found + strlen(key)) number = NAN;
    }
    buffer_free(&text);
    return number;
}

/* One group's limit, under either version of cgroups, or NAN. */
typedef double group_limit(const char *folder);

static double cores_of_group(const char *folder) {
    double quota =
        fmin(read_number(folder, "cpu.max", "") / read_number(folder, "cpu.max", " "),
             read_number(folder, "cpu.cfs_quota_us", "") / read_number(folder, "cpu.cfs_period_us", ""));
    return quota > 0 ? quota : NAN;
}

/* Usage includes the page cache, which gives way on demand. */
static double room_in_group(const char *folder, const char *limit, const char *usage,
                            const char *active_cache, const char *inactive_cache) {
    double cache =
        read_number(folder, "memory.stat", active_cache) + read_number(folder, "memory.stat", inactive_cache);
    return read_number(folder, limit, "") - fmax(read_number(folder, usage, "") - fmax(cache, 0), 0);
}

static double memory_of_group(const char *folder) {
    return fmin(room_in_group(folder, "memory.max", "memory.current", "\nactive_file ", "\ninactive_file "),
                room_in_group(folder, "memory.limit_in_bytes", "memory.usage_in_bytes",
                              "\ntotal_active_file ", "\ntotal_inactive_file "));
}

/* The tightest limit on any group that the process is in, or on a parent of one. */
static double tightest_limit(const char *root, group_limit *limit) {
    struct buffer groups = {0};
    double tightest = INFINITY;
    if (!read_system_file(root, "proc/self/cgroup", &groups)) return tightest;
    for (char *rest = groups.data, *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":"); /* empty in version 2 */
        if (!line) continue;
        for (char *slash = line + strlen(line); slash; slash = strrchr(line, '/')) {
            *slash = '\0';
            char folder[PATH_MAX];
            snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controllers, line);
            tightest = fmin(tightest, limit(folder));
        }
    }
    buffer_free(&groups);
    return tightest;
}

static short core_of(const char *root, int cpu) {
    char name[96];
    snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    const double first_sibling = read_number(root, name, "");
    return (short)(first_sibling >= 0 && first_sibling < CPU_SETSIZE ? first_sibling : cpu);
}

/* A processor's folder has a link named after its node. */
static short node_of(const char *root, int cpu) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/sys/devices/system/cpu/cpu%d", root, cpu);
    DIR *folder = opendir(path);
    long node = 0;
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        if (strncmp(entry->d_name, "node", 4) == 0) node = strtol(entry->d_name + 4, NULL, 10);
    if (folder) closedir(folder);
    return (short)(node >= 0 && node < CPU_SETSIZE ? node : 0);
}

void machine_read_topology(const char *root, struct machine_topology *topology) {
    *topology = (struct machine_topology){.quota = tightest_limit(root, cores_of_group)};
    if (sched_getaffinity(0, sizeof topology->allowed, &topology->allowed) != 0)
        memset(&topology->allowed, 0xFF, sizeof topology->allowed);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &topology->allowed)) continue;
        topology->core[cpu] = core_of(root, cpu);
        topology->node[cpu] = node_of(root, cpu);
    }
}

int machine_list_nodes(const struct machine_topology *topology, int nodes[CPU_SETSIZE]) {
    cpu_set_t seen;
    CPU_ZERO(&seen);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &topology->allowed)) CPU_SET(topology->node[cpu], &seen);
    int count = 0;
    for (int node = 0; node < CPU_SETSIZE; node++)
        if (CPU_ISSET(node, &seen)) nodes[count++] = node;
    return count;
}

int machine_cores(const char *root) {
    struct machine_topology topology;
    machine_read_topology(root, &topology);
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &topology.allowed)) CPU_SET(topology.core[cpu], &cores);
    /* Rounding a quota up would get every thread throttled in each period. */
    return (int)fmax(1, floor(fmin(CPU_COUNT(&cores), topology.quota)));
}

static double room_under_limit(const char *root, int resource, const char *usage_key) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return NAN;
    return (double)limit.rlim_cur - 1024 * fmax(read_number(root, "proc/self/status", usage_key), 0);
}

size_t machine_free_memory(const char *root) {
    double bytes = 1024 * read_number(root, "proc/meminfo", "MemAvailable:");
    bytes = fmin(bytes, tightest_limit(root, memory_of_group));
    bytes = fmin(bytes, room_under_limit(root, RLIMIT_AS, "VmSize:"));
    bytes = fmin(bytes, room_under_limit(root, RLIMIT_DATA, "VmData:"));
    return (size_t)fmin(fmax(bytes, 0), 0x1p46);
}
