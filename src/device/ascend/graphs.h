/* Decode steps as graphs, one for each batch size.
 *
 * A size runs plainly the first time, which grows the working memory to fit it, and is captured the second
 * time. Attention takes its lengths from the host, so a graph would freeze them. Each attention launch is
 * therefore a task group, which is launched again on a second stream before every replay; the graph waits for
 * that at an external event.
 *
 * Whatever goes wrong with a graph, short of a fault, its work is launched plainly instead.
 *
 * A graph that holds collectives can meet only graphs of the same capture. So ranks agree on the host before
 * each capture, after it, and before each replay, and what one cannot do, none does. */
#pragma once

#include "device/ascend/attention.h"
#include "device/ascend/peers.h"

void graphs_reserve(struct npu *npu, int max_rows);
/* Once the device is idle. */
void graphs_free(struct npu *npu);

bool npu_begin_repeat(struct device *device, const struct batch *batch);
bool npu_end_repeat(struct device *device);

/* For each exchange: the widest group that a step uses is the one that must agree. */
void graphs_note_peers(struct npu *npu, struct device_peers *peers);
void graphs_capture_attention(struct npu *npu, const struct attention_task *task, struct attention_plan plan);
