/* The rows of the device table, by the files that hold them. */
#pragma once

#include "device/cuda/module/gpu.h"

void gpu_add_rows(struct device_ops *ops);
void gpu_add_matrices(struct device_ops *ops);
void gpu_add_products(struct device_ops *ops);
void gpu_add_attention(struct device_ops *ops);
void gpu_add_experts(struct device_ops *ops);
void gpu_add_vision(struct device_ops *ops);
void gpu_add_steps(struct device_ops *ops);
void gpu_add_graphs(struct device_ops *ops);
void gpu_add_limits(struct device_ops *ops);
