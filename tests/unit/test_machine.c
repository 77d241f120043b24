/* Limits read from /proc and /sys trees in a temporary root. */
#include <sched.h>
#include <sys/resource.h>

#include "base/machine.h"
#include "unit/scratch.h"

enum { MIB = 1 << 20 };

/* The affinity mask is this one's, in place of the C library's, so that any machine can be described. */
static int allowed_cpus;

int sched_getaffinity(pid_t pid, size_t cpusetsize, cpu_set_t *cpuset) {
    (void)pid;
    CPU_ZERO_S(cpusetsize, cpuset);
    for (int cpu = 0; cpu < allowed_cpus; cpu++) CPU_SET_S(cpu, cpusetsize, cpuset);
    return 0;
}

static int describe_host(void **state) {
    scratch_setup(state);
    scratch_write(*state, "proc/meminfo", "MemTotal: 4194304 kB\nMemFree: 1 kB\nMemAvailable:  1048576 kB\n");
    allowed_cpus = 16;
    return 0;
}

static void counts_the_physical_cores_in_the_mask(void **state) {
    assert_int_equal(machine_cores(*state), 16);
    for (int cpu = 0; cpu < 16; cpu++) {
        char name[96], siblings[16];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
        snprintf(siblings, sizeof siblings, "%d,%d\n", cpu % 8, cpu % 8 + 8);
        scratch_write(*state, name, siblings);
    }
    assert_int_equal(machine_cores(*state), 8);
    allowed_cpus = 5;
    assert_int_equal(machine_cores(*state), 5);
}

static void takes_the_tightest_of_nested_v2_groups(void **state) {
    scratch_write(*state, "proc/self/cgroup", "0::/pods/one\n");
    scratch_write(*state, "sys/fs/cgroup/pods/one/cpu.max", "max 100000\n");
    scratch_write(*state, "sys/fs/cgroup/pods/one/memory.max", "max\n");
    assert_int_equal(machine_cores(*state), 16);
    assert_int_equal(machine_free_memory(*state), 1024 * MIB);

    scratch_write(*state, "sys/fs/cgroup/pods/cpu.max", "175000 50000\n");
    scratch_write(*state, "sys/fs/cgroup/pods/memory.max", "1000000\n");
    scratch_write(*state, "sys/fs/cgroup/pods/memory.current", "700000\n");
    scratch_write(*state, "sys/fs/cgroup/pods/memory.stat",
                  "anon 1\ninactive_file 20000\nactive_file 3000\n");
    assert_int_equal(machine_cores(*state), 3);
    assert_int_equal(machine_free_memory(*state), 323000);

    scratch_write(*state, "sys/fs/cgroup/pods/one/cpu.max", "10000 100000\n");
    scratch_write(*state, "sys/fs/cgroup/pods/memory.current", "2000000\n");
    assert_int_equal(machine_cores(*state), 1);
    assert_int_equal(machine_free_memory(*state), 0);
}

/* In a container, the group's own folder is mounted at the top, though /proc gives its path on the host. */
static void reads_v1_groups_as_a_container_mounts_them(void **state) {
    scratch_write(*state, "proc/self/cgroup",
                  "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n");
    scratch_write(*state, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    scratch_write(*state, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    scratch_write(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    assert_int_equal(machine_cores(*state), 16);
    assert_int_equal(machine_free_memory(*state), 1024 * MIB);

    scratch_write(*state, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "600000\n");
    scratch_write(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "1000000\n");
    scratch_write(*state, "sys/fs/cgroup/memory/memory.usage_in_bytes", "500000\n");
    scratch_write(*state, "sys/fs/cgroup/memory/memory.stat",
                  "cache 9\nactive_file 9\ntotal_inactive_file 40000\ntotal_active_file 2000\n");
    assert_int_equal(machine_cores(*state), 6);
    assert_int_equal(machine_free_memory(*state), 542000);
}

/* The limit is far above anything real, even under a sanitizer, and the use is said to be just below it. */
static void leaves_room_under_a_resource_limit(void **state) {
    struct rlimit before;
    assert_int_equal(getrlimit(RLIMIT_AS, &before), 0);
    if (before.rlim_max != RLIM_INFINITY) skip();
    scratch_write(*state, "proc/self/status", "VmPeak:\t1 kB\nVmSize:\t1099511626752 kB\n");
    assert_int_equal(setrlimit(RLIMIT_AS, &(struct rlimit){(rlim_t)1 << 50, RLIM_INFINITY}), 0);
    const size_t room = machine_free_memory(*state);
    assert_int_equal(setrlimit(RLIMIT_AS, &before), 0);
    assert_int_equal(room, MIB);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, describe_host, scratch_teardown)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(counts_the_physical_cores_in_the_mask),
        TEST(takes_the_tightest_of_nested_v2_groups),
        TEST(reads_v1_groups_as_a_container_mounts_them),
        TEST(leaves_room_under_a_resource_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
