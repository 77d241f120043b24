/* The functions that libFuzzer calls. It leaves arguments that start with two dashes to us. */
#include <stdio.h>
#include <time.h>

#include "fuzz/fuzz.h"
#include "fuzz/mutate.h"

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t capacity, unsigned seed);

static double seconds; /* of processor time, since libFuzzer counts only the clock on the wall */
static size_t runs;

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    (void)argc;
    harness_start(*argv);
    mutate_load_words(harness_option(*argv, "--words"));
    seconds = strtod(harness_option(*argv, "--seconds"), NULL);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    ud_error error;
    runs++;
    harness_run(bytes, size, &error);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t capacity, unsigned seed) {
    if (runs % 16 == 0 && (double)clock() > seconds * CLOCKS_PER_SEC) {
        fprintf(stderr, "stat::number_of_executed_units: %zu\n", runs);
        exit(0);
    }
    const size_t mutated = mutate_input(bytes, size, capacity, seed);
    return mutated ? mutated : LLVMFuzzerMutate(bytes, size, capacity);
}
