#pragma once

typedef void (*exported_function)(void);

// The function behind one of CANN's symbols, or NULL if CANN_DOUBLE_HIDE hides it.
__attribute__((visibility("default"))) exported_function cann_double_resolve(const char *name);
