/* The functions that libFuzzer calls. It leaves arguments that start with two dashes to us. */
#include "fuzz/fuzz.h"
#include "fuzz/mutate.h"

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t capacity, unsigned seed);

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    (void)argc;
    harness_start(*argv);
    mutate_load_words(harness_option(*argv, "--words"));
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    ud_error error;
    harness_run(bytes, size, &error);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t capacity, unsigned seed) {
    const size_t mutated = mutate_input(bytes, size, capacity, seed);
    return mutated ? mutated : LLVMFuzzerMutate(bytes, size, capacity);
}
