/* Measures how fast the pool's threads can read memory and multiply, as the best of a few runs. */
#include <stdatomic.h>

#include "base/clock.h"
#include "base/machine.h"
#include "device/cpu/internal.h"

enum { RUNS = 15, TASKS_PER_THREAD = 64, PEAK_ITERATIONS = 50000 };

/* Far more than any last-level cache holds. */
static const size_t BYTES_PER_THREAD = (size_t)512 << 20, MAX_BYTES = (size_t)8 << 30;

struct probe {
    const struct cpu_kernels *kernels;
    double (*run_at_peak)(int iterations);
    char *memory;
    size_t task_bytes;
    _Atomic uint64_t amount; /* of bytes or operations */
};

static void touch(void *context, int task, int thread) {
    (void)thread;
    struct probe *probe = context;
    memset(probe->memory + task * probe->task_bytes, 0x3F, probe->task_bytes);
}

static void read_memory(void *context, int task, int thread) {
    (void)thread;
    struct probe *probe = context;
    if (probe->kernels->read_stream(probe->memory + task * probe->task_bytes, probe->task_bytes) > 0)
        atomic_fetch_add(&probe->amount, probe->task_bytes);
}

static void multiply(void *context, int task, int thread) {
    (void)task, (void)thread;
    struct probe *probe = context;
    atomic_fetch_add(&probe->amount, (uint64_t)probe->run_at_peak(PEAK_ITERATIONS));
}

struct rates {
    double best, mean;
};

static struct rates measure(struct thread_pool *pool, int tasks, task_function *function,
                            struct probe *probe) {
    double best = 0, all_seconds = 0, all_amount = 0;
    for (int run = 0; run < RUNS; run++) {
        atomic_store(&probe->amount, 0);
        const double start = clock_seconds();
        thread_pool_run(pool, tasks, function, probe);
        const double seconds = clock_seconds() - start, amount = (double)atomic_load(&probe->amount);
        best = MAX(best, amount / seconds);
        all_seconds += seconds;
        all_amount += amount;
    }
    return (struct rates){best, all_amount / all_seconds};
}

bool cpu_measure_limits(struct device *device, enum dtype weights, struct device_limits *limits,
                        ud_error *error) {
    struct cpu_device *cpu = cpu_of(device);
    int threads = thread_pool_size(cpu->pool), tasks = threads * TASKS_PER_THREAD;
    size_t spare = machine_free_memory("") / 2,
           bytes = MIN(MIN(threads * BYTES_PER_THREAD, MAX_BYTES), spare);
    struct arena arena = {.huge_pages = true};
    struct probe probe = {.kernels = &cpu->kernels,
                          .run_at_peak = cpu->kernels.matmul[weights].run_at_peak,
                          .task_bytes = ROUND_UP(bytes / tasks + 1, 4096)};
    probe.memory = arena_alloc(&arena, tasks, probe.task_bytes, "the bandwidth measurement", error);
    if (!probe.memory) return false;
    thread_pool_run(cpu->pool, tasks, touch, &probe);
    const struct rates reading = measure(cpu->pool, tasks, read_memory, &probe);
    limits->bytes_per_second = reading.best;
    limits->sustained_bytes = reading.mean;
    limits->flops = measure(cpu->pool, tasks, multiply, &probe).best;
    probe.run_at_peak = cpu->kernels.run_int8_at_peak;
    limits->int8_operations = measure(cpu->pool, tasks, multiply, &probe).best;
    arena_free(&arena);
    return true;
}
