/* What tests/e2e/test_safetensors.py cannot reach: dummies, threads, and files that change while open. */
#include "unit/unit.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "checkpoint/checkpoint.h"

struct scratch {
    char *folder, *path;
};

static int make_scratch(void **state) {
    static struct scratch scratch;
    scratch.folder = path_join(P_tmpdir, "updraft-checkpoint-XXXXXX");
    if (!scratch.folder || !mkdtemp(scratch.folder)) return -1;
    scratch.path = path_join(scratch.folder, "model.safetensors");
    *state = &scratch;
    return scratch.path ? 0 : -1;
}

static int remove_scratch(void **state) {
    struct scratch *scratch = *state;
    unlink(scratch->path);
    int result = rmdir(scratch->folder);
    free(scratch->path);
    free(scratch->folder);
    return result;
}

/* Opens `count` matrices named t0, t1 and so on, whose elements count up through the whole file. */
static struct checkpoint *open_counting(const struct scratch *scratch, size_t count, size_t rows,
                                        size_t columns) {
    struct buffer header = {0};
    size_t size = rows * columns * sizeof(float);
    for (size_t i = 0; i < count; i++)
        buffer_printf(&header,
                      "%c\"t%zu\":{\"dtype\":\"F32\",\"shape\":[%zu,%zu],\"data_offsets\":[%zu,%zu]}",
                      i ? ',' : '{', i, rows, columns, i * size, (i + 1) * size);
    buffer_append_byte(&header, '}');

    FILE *file = fopen(scratch->path, "wb");
    assert_non_null(file);
    fwrite(&(uint64_t){header.length}, sizeof(uint64_t), 1, file);
    fputs(buffer_string(&header), file);
    for (size_t i = 0; i < count * rows * columns; i++) fwrite(&(float){(float)i}, sizeof(float), 1, file);
    assert_int_equal(fclose(file), 0);
    buffer_free(&header);

    ud_error error;
    struct checkpoint *checkpoint = checkpoint_open(scratch->folder, &error);
    if (!checkpoint) fail_msg("%s", error.message);
    return checkpoint;
}

static void finds_each_of_many_tensors(void **state) {
    enum { COUNT = 100000, SKIPPED = 777 };
    struct checkpoint *checkpoint = open_counting(*state, COUNT, 1, 1);
    ud_error error;
    for (int i = 0; i < COUNT; i++) {
        char name[16];
        snprintf(name, sizeof name, "t%d", i);
        assert_true(checkpoint_has(checkpoint, name));
        if (i == SKIPPED) continue;
        const struct tensor *tensor = checkpoint_matrix(checkpoint, name, 1, 1, &error);
        float value;
        assert_true(tensor->read(tensor, 0, 1, &value, &error));
        assert_int_equal((int)value, i);
    }
    assert_false(checkpoint_has(checkpoint, "t"));
    size_t cursor = 0;
    assert_string_equal(checkpoint_next_unused(checkpoint, &cursor), "t777");
    assert_null(checkpoint_next_unused(checkpoint, &cursor));
    checkpoint_close(checkpoint);
}

enum { ROWS = 4096, COLUMNS = 13, PANEL = 16, THREADS = 4 };

/* Returns the tensor if all of it was right. */
static void *read_panels(void *argument) {
    const struct tensor *tensor = argument;
    for (size_t row = 0; row < ROWS; row += PANEL) {
        float panel[PANEL * COLUMNS];
        ud_error error;
        if (!tensor->read(tensor, row, PANEL, panel, &error)) return NULL;
        for (size_t i = 0; i < COUNT_OF(panel); i++)
            if (panel[i] != (float)(row * COLUMNS + i)) return NULL;
    }
    return argument;
}

static void threads_read_at_once(void **state) {
    struct checkpoint *checkpoint = open_counting(*state, 1, ROWS, COLUMNS);
    ud_error error;
    const struct tensor *tensor = checkpoint_matrix(checkpoint, "t0", ROWS, COLUMNS, &error);
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, read_panels, (void *)tensor), 0);
    for (size_t i = 0; i < THREADS; i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_ptr_equal(result, tensor);
    }
    checkpoint_close(checkpoint);
}

static void bad_reads_are_errors(void **state) {
    const struct scratch *scratch = *state;
    struct checkpoint *checkpoint = open_counting(scratch, 2, ROWS, COLUMNS);
    ud_error error;
    const struct tensor *tensor = checkpoint_matrix(checkpoint, "t0", ROWS, COLUMNS, &error);
    float rows[2 * COLUMNS];
    assert_false(tensor->read(tensor, ROWS - 1, 2, rows, &error));
    assert_false(tensor->read(tensor, SIZE_MAX, 2, rows, &error));
    assert_int_equal(error.status, UD_ERR_INTERNAL);

    assert_int_equal(truncate(scratch->path, 1000), 0);
    assert_true(tensor->read(tensor, 0, 2, rows, &error));
    assert_false(tensor->read(tensor, ROWS - 2, 2, rows, &error));
    assert_int_equal(error.status, UD_ERR_CORRUPT);
    assert_contains(error.message, "model.safetensors was truncated");
    checkpoint_close(checkpoint);
}

enum { DUMMY_ROWS = 50, DUMMY_COLUMNS = 203, DUMMY_ELEMENTS = DUMMY_ROWS * DUMMY_COLUMNS };

/* Reads a dummy matrix, or with one row a vector, `step` rows at a time and from a checkpoint of its own. */
static void read_dummy(const char *name, enum dtype dtype, size_t rows, size_t step, float *values) {
    ud_error error;
    struct checkpoint *checkpoint = checkpoint_open_dummy(dtype, &error);
    const struct tensor *tensor = rows == 1
                                      ? checkpoint_vector(checkpoint, name, DUMMY_COLUMNS, &error)
                                      : checkpoint_matrix(checkpoint, name, rows, DUMMY_COLUMNS, &error);
    assert_string_equal(tensor->name, name);
    assert_int_equal(tensor->dtype, dtype);
    for (size_t row = 0; row < rows; row += step) {
        size_t count = MIN(step, rows - row);
        void *stored = malloc(count * DUMMY_COLUMNS * dtype_size(dtype));
        assert_true(tensor->read(tensor, row, count, stored, &error));
        dtype_convert(values + row * DUMMY_COLUMNS, DTYPE_F32, stored, dtype, count * DUMMY_COLUMNS);
        free(stored);
    }
    size_t cursor = 0;
    assert_false(checkpoint_has(checkpoint, name));
    assert_null(checkpoint_next_unused(checkpoint, &cursor));
    checkpoint_close(checkpoint);
}

static double mean_product(const float *a, const float *b, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum / (double)count;
}

static void dummy_matrices_are_repeatable_noise(void **state) {
    (void)state;
    static float whole[DUMMY_ELEMENTS], pieces[DUMMY_ELEMENTS], other[DUMMY_ELEMENTS];
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        read_dummy("layers.12.weight", dtype, DUMMY_ROWS, DUMMY_ROWS, whole);
        read_dummy("layers.12.weight", dtype, DUMMY_ROWS, 7, pieces);
        read_dummy("layers.21.weight", dtype, DUMMY_ROWS, 7, other);
        assert_memory_equal(whole, pieces, sizeof whole);

        /* Each estimate has a standard deviation of about 0.01. */
        size_t count = DUMMY_ELEMENTS - DUMMY_COLUMNS;
        assert_true(fabs(DUMMY_COLUMNS * mean_product(whole, whole, count) - 1) < 0.05);
        assert_true(fabs(DUMMY_COLUMNS * mean_product(whole, other, count)) < 0.05);
        assert_true(fabs(DUMMY_COLUMNS * mean_product(whole, whole + 1, count)) < 0.05);
        assert_true(fabs(DUMMY_COLUMNS * mean_product(whole, whole + DUMMY_COLUMNS, count)) < 0.05);
    }
}

static void dummy_norms_are_near_one_and_biases_near_zero(void **state) {
    (void)state;
    float norm[DUMMY_COLUMNS], bias[DUMMY_COLUMNS];
    read_dummy("model.norm.weight", DTYPE_BF16, 1, 1, norm);
    read_dummy("q_proj.bias", DTYPE_BF16, 1, 1, bias);
    for (size_t i = 0; i < DUMMY_COLUMNS; i++) {
        assert_true(fabsf(norm[i] - 1) < 0.11f);
        assert_true(bias[i] != 0 && fabsf(bias[i]) < 0.03f);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(finds_each_of_many_tensors),
        cmocka_unit_test(threads_read_at_once),
        cmocka_unit_test(bad_reads_are_errors),
        cmocka_unit_test(dummy_matrices_are_repeatable_noise),
        cmocka_unit_test(dummy_norms_are_near_one_and_biases_near_zero),
    };
    return cmocka_run_group_tests(tests, make_scratch, remove_scratch);
}
