/* What the loader hands to a device of quantized tensors: codes where the device can keep them, or floats. */
#include "layers/loader.h"
#include "layers/moe/runner.h"
#include "unit/unit.h"

enum { EXPERTS = 2, HIDDEN = 8, INNER = 4, MAX_LOADS = 2 * EXPERTS };

/* Row r has a scale of r + 1, and in column c the level c. */
static bool read_codes(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                       ud_error *error) {
    const struct quant_format *format = &tensor->quantization->format;
    for (size_t i = 0; i < row_count; i++) {
        const struct quant_row row = quant_row_at(format, tensor->columns, out, i);
        row.scales[0] = (float)(first_row + i + 1);
        for (size_t column = 0; column < tensor->columns; column++)
            row.codes[column] = (uint8_t)(format->zero + column);
    }
    return tensor_check_rows(tensor, first_row, row_count, error);
}

static const int32_t reversed[HIDDEN] = {7, 6, 5, 4, 3, 2, 1, 0};
static const struct quantization int8 = {.format = {.name = "INT8", .bits = 8, .zero = 128},
                                         .read_codes = read_codes};
static const struct quantization int4 = {.format = {.name = "INT4", .bits = 4, .zero = 8},
                                         .read_codes = read_codes};
static const struct quantization reordered = {
    .format = {.name = "INT4", .bits = 4, .zero = 8}, .read_codes = read_codes, .column_order = reversed};

static struct tensor quantized(const struct quantization *quantization, size_t rows, size_t columns) {
    return (struct tensor){"weight", DTYPE_F32, rows, columns, quant_read_weights, quantization};
}

/* Notes, of each load's first part, the type, the last weight, and the last row's scale or else 0. */
struct recorder {
    struct device device;
    struct {
        enum dtype dtype;
        float weight, scale;
    } loads[MAX_LOADS];
    int count;
};

static bool record(struct device *device, const struct matrix_source *source, struct device_matrix **matrix,
                   ud_error *error) {
    (void)matrix;
    struct recorder *recorder = (struct recorder *)device;
    const struct tensor *tensor = source->weights[0];
    float weights[HIDDEN], codes[HIDDEN] = {0};
    assert_true(tensor->read(tensor, tensor->rows - 1, 1, weights, error));
    if (tensor->quantization)
        assert_true(tensor->quantization->read_codes(tensor, tensor->rows - 1, 1, codes, error));
    recorder->loads[recorder->count].dtype = source->dtype;
    recorder->loads[recorder->count].weight = weights[tensor->columns - 1];
    recorder->loads[recorder->count++].scale = codes[0];
    return true;
}

static struct recorder run(struct loader *loader) {
    static const struct device_ops ops = {.load_matrix = record};
    struct recorder recorder = {.device.ops = &ops};
    ud_error error;
    loader->error = &error;
    assert_true(loader_run(loader, &recorder.device));
    loader_free(loader);
    return recorder;
}

static void add(struct loader *loader, const struct tensor *first, const struct tensor *second,
                struct matrix_role role) {
    loader_add_sliced(
        loader, &(struct sliced_spec){.weights = {slice_whole(first), slice_whole(second)}, .role = role},
        NULL);
}

static const struct expert_shape shape = {
    .experts = EXPERTS, .top_k = 1, .hidden_size = HIDDEN, .expert_size = INNER};

static void interleaved_experts_keep_their_codes(void **state) {
    (void)state;
    const struct tensor gate_up = quantized(&int8, (size_t)EXPERTS * 2 * INNER, HIDDEN),
                        down = quantized(&int4, (size_t)EXPERTS * HIDDEN, INNER);
    struct loader loader = {.dtype = DTYPE_COUNT};
    struct expert_weights weights;
    experts_wire_fused(&weights, &loader, &shape,
                       &(struct fused_experts){.gate_up = &gate_up, .down = &down, .interleaved = true});
    assert_true(loader.bytes == 16 * (HIDDEN + 4) + 16 * (INNER / 2.0 + 4) &&
                loader.expert_bytes == loader.bytes);
    const struct recorder recorder = run(&loader);
    assert_true(recorder.loads[1].scale == 15 && recorder.loads[1].weight == 15 * 7);
    assert_true(recorder.loads[3].scale == 16 && recorder.loads[3].weight == 16 * 3);
}

static void what_a_device_cannot_keep_is_expanded(void **state) {
    (void)state;
    const struct tensor wide = quantized(&int8, INNER, HIDDEN), narrow = quantized(&int4, INNER, HIDDEN);
    struct loader loader = {.dtype = DTYPE_COUNT};
    add(&loader, &wide, NULL, (struct matrix_role){.precise = true});
    add(&loader, &wide, NULL, (struct matrix_role){.use = MATRIX_HEADS});
    add(&loader, &wide, NULL, expert_role(&shape, 0, false));
    add(&loader, &narrow, NULL, expert_role(&shape, 1, false));
    assert_true(loader.bytes == INNER * HIDDEN * (4 + 2 + 2 + 2));
    const struct recorder recorder = run(&loader);
    for (int i = 0; i < MAX_LOADS; i++) {
        assert_int_equal(recorder.loads[i].dtype, i ? DTYPE_BF16 : DTYPE_F32);
        assert_true(recorder.loads[i].scale == 0 && recorder.loads[i].weight == 4 * 7);
    }
}

static void a_transposed_slice_gives_floats(void **state) {
    (void)state;
    const struct tensor tensor = quantized(&int8, INNER, HIDDEN);
    struct loader loader = {.dtype = DTYPE_F16};
    loader_add_sliced(&loader, &(struct sliced_spec){.weights = {slice_rows(&tensor, 1, 2, true)}}, NULL);
    const struct recorder recorder = run(&loader);
    assert_int_equal(recorder.loads[0].dtype, DTYPE_F16);
    assert_true(recorder.loads[0].scale == 0 && recorder.loads[0].weight == 3 * 7);
}

static bool keep_case(void *cursor_address, const struct matrix_case *matrix) {
    struct matrix_case **cursor = (struct matrix_case **)cursor_address;
    *(*cursor)++ = *matrix;
    return true;
}

static void each_matrix_is_described_once(void **state) {
    (void)state;
    const struct tensor large = quantized(&int8, 100, HIDDEN), plain = quantized(&int4, INNER, HIDDEN),
                        sorted = quantized(&reordered, INNER, HIDDEN);
    const struct tensor floats = {.name = "floats", .dtype = DTYPE_F16, .rows = 20, .columns = HIDDEN};
    struct loader loader = {.dtype = DTYPE_COUNT};
    add(&loader, &plain, NULL, expert_role(&shape, 0, false));
    add(&loader, &sorted, NULL, expert_role(&shape, 1, false));
    add(&loader, &large, &floats, (struct matrix_role){0});
    add(&loader, &floats, NULL, (struct matrix_role){.precise = true});

    struct matrix_case cases[MAX_LOADS], *end = cases;
    assert_true(loader_each_matrix(&loader, keep_case, (void *)&end));
    assert_int_equal(end - cases, 3);
    assert_true(cases[0].use == MATRIX_EXPERTS && cases[0].group_count == EXPERTS && cases[0].reordered);
    assert_true(cases[1].formats[0].bits == 8 && !cases[1].formats[1].name && !cases[1].reordered);
    assert_true(cases[1].dtype == DTYPE_F16 && cases[1].part_rows[1] == 20 && cases[1].columns == HIDDEN);
    assert_true(cases[2].precise && cases[2].dtype == DTYPE_F32);

    char names[64];
    loader_name_formats(&loader, names, sizeof names);
    assert_string_equal(names, "INT8, float16 and INT4");
    loader_free(&loader);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(interleaved_experts_keep_their_codes),
        cmocka_unit_test(what_a_device_cannot_keep_is_expanded),
        cmocka_unit_test(a_transposed_slice_gives_floats),
        cmocka_unit_test(each_matrix_is_described_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
