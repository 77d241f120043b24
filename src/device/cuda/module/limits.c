/* Measures how fast the card reads its memory, and how fast cuBLASLt multiplies two large squares. */
#include "base/clock.h"
#include "device/cuda/module/operations.h"

enum { SIDE = 8192, ROUNDS = 10 };
enum probe { PROBE_READ, PROBE_FLOATS, PROBE_INTEGERS };

/* Far more than any cache holds, and enough for the three matrices. */
static const size_t PROBE_BYTES = (size_t)16 * SIDE * SIDE;

static double seconds_for(struct gpu *gpu, enum probe probe, char *memory) {
    struct card_rows squares[3];
    for (size_t i = 0; i < COUNT_OF(squares); i++)
        squares[i] = (struct card_rows){memory + i * PROBE_BYTES / 4, SIDE, SIDE, gpu->dtype};
    double start = 0;
    for (int round = -1; round < ROUNDS; round++) {
        if (probe == PROBE_READ)
            LAUNCH(gpu, read_all, memory, PROBE_BYTES);
        else
            blas_multiply(gpu, SIDE, squares[0], squares[1], squares[2], probe == PROBE_INTEGERS);
        if (round >= 0) continue;
        gpu_await(gpu); /* the first round loads the kernel */
        start = clock_seconds();
    }
    gpu_await(gpu);
    return (clock_seconds() - start) / ROUNDS;
}

static bool measure_limits(struct device *device, enum dtype weights, struct device_limits *limits,
                           ud_error *error) {
    (void)weights;
    struct gpu *gpu = gpu_of(device);
    const double operations = 2.0 * SIDE * SIDE * SIDE;
    char *memory = gpu_room_in(gpu, &gpu->scratch, PROBE_BYTES);
    if (!memory) return gpu_take_failure(gpu, error);
    LAUNCH(gpu, fill_noise, memory, gpu->dtype, PROBE_BYTES / dtype_size(gpu->dtype));
    limits->bytes_per_second = (double)PROBE_BYTES / seconds_for(gpu, PROBE_READ, memory);
    limits->flops = operations / seconds_for(gpu, PROBE_FLOATS, memory);
    if (!gpu_take_failure(gpu, error)) return false;
    const double seconds = seconds_for(gpu, PROBE_INTEGERS, memory);
    limits->int8_operations = gpu_take_failure(gpu, error) ? operations / seconds : 0;
    return !gpu->notes.broken;
}

void gpu_add_limits(struct device_ops *ops) {
    ops->measure_limits = measure_limits;
}
