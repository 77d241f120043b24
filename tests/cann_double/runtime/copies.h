#pragma once

#include "runtime/queue.h"

// Lets copy_run tell whether the host touched the source in the meantime.
void copy_remember_source(struct task *copy);
// Makes a destination on the host useless until the copy has run.
void copy_spoil_destination(const struct task *copy);
void copy_run(const struct task *copy);
