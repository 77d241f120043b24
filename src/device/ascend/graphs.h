/* Decode steps as graphs, one for each batch size.
 *
 * A size runs plainly the first time, which grows the working memory to fit it, and is captured the second
 * time. Attention takes its lengths from the host, so a graph would freeze them. Each attention launch is
 * therefore a task group, which is launched again on a second stream before every replay; the graph waits for
 * that at an external event.
 *
 * Whatever goes wrong with a graph, short of a fault, its work is launched plainly instead. */
#pragma once

#include "device/ascend/attention.h"

void graphs_reserve(struct npu *npu, int max_rows);
/* Once the device is idle. */
void graphs_free(struct npu *npu);

bool npu_begin_repeat(struct device *device, const struct batch *batch);
bool npu_end_repeat(struct device *device);

void graphs_capture_attention(struct npu *npu, const struct attention_task *task, struct attention_plan plan);
