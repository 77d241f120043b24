#include "device/device.h"

void device_close(struct device *device) {
    if (device) device->ops->close(device);
}

void device_mlp(struct device *device, int rows, const struct mlp_op *op) {
    if (device->ops->mlp) {
        device->ops->mlp(device, rows, op);
    } else if (op->groups) {
        device->ops->grouped_linear(device, op->groups, op->in, op->gate_up, op->gated);
        device->ops->grouped_linear(device, op->groups, op->gated, op->down, op->out);
    } else {
        device->ops->linear(device, rows, op->in, op->gate_up, op->gated);
        device->ops->linear(device, rows, op->gated, op->down, op->out);
    }
}
