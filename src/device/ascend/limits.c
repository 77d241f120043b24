/* Measures the card's bandwidth with a copy, and its arithmetic with a square product. Each grows until it
 * takes long enough to time. */
#include "base/clock.h"
#include "device/ascend/operations.h"

enum { LEAST_SIDE = 256, MOST_SIDE = 8192, ROUNDS = 4 };

static const double ENOUGH_SECONDS = 0.02;

static double seconds_for(struct npu *npu, bool product, int64_t side) {
    npu_begin_operation(&npu->base);
    const struct view in = npu_temporary(npu, npu->type, SHAPE(side, side)),
                      out = npu_temporary(npu, npu->type, in.shape);
    npu_zero(npu, in);
    double start = 0;
    for (int round = -1; round < ROUNDS; round++) {
        if (product)
            LAUNCH(npu, Matmul, T(in), T(view_swap(in, 0, 1)), T(out), 0);
        else
            npu_copy(npu, out, in);
        if (round >= 0) continue;
        npu_await_all(npu); /* the first round loads the kernel */
        start = clock_seconds();
    }
    npu_await_all(npu);
    return (clock_seconds() - start) / ROUNDS;
}

static double best_rate(struct npu *npu, bool product) {
    double rate = 0, seconds = 0;
    for (int64_t side = LEAST_SIDE; side <= MOST_SIDE && seconds < ENOUGH_SECONDS; side *= 2) {
        seconds = seconds_for(npu, product, side);
        rate = 2.0 * (double)(side * side * (product ? side : (int64_t)dtype_size(npu->dtype))) / seconds;
    }
    return rate;
}

bool npu_measure_limits(struct device *device, enum dtype weights, struct device_limits *limits,
                        ud_error *error) {
    (void)weights;
    limits->bytes_per_second = best_rate(npu_of(device), false);
    limits->flops = best_rate(npu_of(device), true);
    return npu_take_failure(npu_of(device), error);
}
