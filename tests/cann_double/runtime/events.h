#pragma once

#include "runtime/queue.h"

void event_run_record(const struct task *record);
bool event_lets_pass(const struct task *wait);
