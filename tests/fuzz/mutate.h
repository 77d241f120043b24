/* Changes an input one part at a time, and a part that is JSON as a tree. Few changes of bytes leave JSON
 * whole, and it is what lies behind the JSON parser that is ours. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A file with a word on each line, to try as keys and strings. */
void mutate_load_words(const char *path);

/* Writes over `bytes` and returns the new size, which is 0 if nothing came of it. */
size_t mutate_input(uint8_t *bytes, size_t size, size_t capacity, unsigned seed);

/* libFuzzer's own, for plain bytes. */
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t capacity);
