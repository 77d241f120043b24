// Capture, replay and task update.
#pragma once

#include "runtime/queue.h"

// Queues the task, or captures it, or makes it an update, as the stream's state says.
void stream_submit(struct stream *stream, const struct task *task);

// No two captures have the same.
int64_t capture_number(const struct graph *graph);

// Each of these invalidates a capture that it offends.
void capture_forbid_sync(const struct card *card);
void capture_forbid_default_stream(const struct card *card);
void capture_forbid_blocking_call(void);
