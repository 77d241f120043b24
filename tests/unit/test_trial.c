/* Trials pass a device that is right, and notice each kind of small mistake. */
#include "device/trial.h"
#include "unit/faulty_device.h"

struct fixture {
    struct device_options options;
    struct faulty_device *faulty;
    struct trial_bench bench;
    struct case_list survey;
};

static int set_up(void **state) {
    struct fixture *fixture = *state = calloc(1, sizeof *fixture);
    ud_error error;
    assert_non_null(fixture);
    fixture->options =
        (struct device_options){.name = "cpu", .pool = thread_pool_new(1, &error), .max_graph_rows = 8};
    fixture->faulty = faulty_open(&fixture->options);
    const struct kv_layout layout = {.dtype = DTYPE_BF16, .page_size = 32};
    fixture->bench = trial_bench_of(&fixture->faulty->base, device_open(&fixture->options, &error), &layout,
                                    &fixture->options);
    assert_true(case_list_add_survey(&fixture->survey, DTYPE_BF16, &error));
    return 0;
}

static int tear_down(void **state) {
    struct fixture *fixture = *state;
    device_close(fixture->bench.device);
    device_close(fixture->bench.reference);
    thread_pool_free(fixture->options.pool);
    case_list_free(&fixture->survey);
    free(fixture);
    return 0;
}

static struct trial_result try_case(const struct fixture *fixture, const struct op_case *op) {
    struct trial_result result;
    ud_error error;
    if (!trial_run(&fixture->bench, op, &result, &error)) fail_msg("%s", error.message);
    return result;
}

static void a_right_device_agrees_exactly(void **state) {
    const struct fixture *fixture = *state;
    bool met[OP_KIND_COUNT] = {0};
    for (size_t i = 0; i < fixture->survey.count; i++) {
        const struct op_case *op = &fixture->survey.cases[i];
        if (op->kind == OP_FUSED_MLP && matrix_case_is_quantized(&op->matrix))
            continue; /* slow, and no different */
        const struct trial_result result = try_case(fixture, op);
        const bool lacked = op->kind == OP_VISION;
        assert_int_equal(result.verdict, lacked || op->kind == OP_REPLAY ? VERDICT_ABSENT : VERDICT_AGREES);
        assert_true(result.error == 0);
        assert_true(lacked || fixture->faulty->calls[op->kind] > 0);
        met[op->kind] = true;
    }
    for (int kind = 0; kind < OP_KIND_COUNT; kind++) assert_true(met[kind]);
}

static void small_mistakes_are_noticed(void **state) {
    /* In every case whose description has the words. */
    static const struct {
        enum op_kind kind;
        enum slip slip;
        const char *words;
    } mistakes[] = {
        {OP_EMBED, SLIP_SCALE, ""},
        {OP_GATHER_ROWS, SLIP_SCALE, ""},
        {OP_COPY_COLUMNS, SLIP_SCALE, ""},
        {OP_ADD_NORM, SLIP_SCALE, ""},
        {OP_ADD_NORM, SLIP_NO_EXTRA, "bias"},
        {OP_ADD_NORM, SLIP_ORDER, "scaled"},
        {OP_LINEAR, SLIP_SCALE, ""},
        {OP_LINEAR, SLIP_NO_EXTRA, "bias"},
        {OP_LINEAR, SLIP_WINDOW, "clamped"},
        {OP_LINEAR, SLIP_WINDOW, "OAI"},
        {OP_LINEAR, SLIP_ORDER, "GeGLU"},
        {OP_LINEAR, SLIP_ORDER, "SiTU"},
        {OP_ATTENTION, SLIP_SCALE, ""},
        {OP_ATTENTION, SLIP_WINDOW, "window"},
        {OP_ATTENTION, SLIP_NO_EXTRA, "sinks"},
        {OP_SPLIT_QKV, SLIP_ORDER, ""},
        {OP_SPLIT_QKV, SLIP_NO_EXTRA, "norms"},
        {OP_SPLIT_LATENT, SLIP_ORDER, ""},
        {OP_COPY_KV, SLIP_WINDOW, ""},
        {OP_ROUTE, SLIP_SCALE, ""},
        {OP_ROUTE, SLIP_NO_EXTRA, "bias"},
        {OP_ROUTE, SLIP_MASK, "groups"},
        {OP_PERMUTE, SLIP_SCALE, ""},
        {OP_PERMUTE, SLIP_NO_EXTRA, "gated"},
        {OP_PICK_TOKENS, SLIP_WINDOW, ""},
        {OP_FUSED_MLP, SLIP_SCALE, "bfloat16"},
        {OP_REPLAY, SLIP_SCALE, ""},
    };
    const struct fixture *fixture = *state;
    for (size_t i = 0; i < COUNT_OF(mistakes); i++) {
        int tried = 0;
        fixture->faulty->slip = mistakes[i].slip;
        faulty_break(fixture->faulty, mistakes[i].kind, SPOILS);
        for (size_t k = 0; k < fixture->survey.count; k++) {
            char text[CASE_TEXT_SIZE];
            case_describe(&fixture->survey.cases[k], text);
            if (fixture->survey.cases[k].kind != mistakes[i].kind || !strstr(text, mistakes[i].words))
                continue;
            const struct trial_result result = try_case(fixture, &fixture->survey.cases[k]);
            if (result.verdict != VERDICT_DISAGREES)
                fail_msg("mistake %zu passes %s with %g", i, text, result.error);
            tried++;
        }
        assert_true(tried > 0);
        faulty_break(fixture->faulty, mistakes[i].kind, WORKS);
    }
}

static void a_refusal_is_a_verdict_and_a_fault_an_error(void **state) {
    const struct fixture *fixture = *state;
    const struct op_case op = {OP_ADD_NORM, .width = 40};
    faulty_break(fixture->faulty, OP_ADD_NORM, REFUSES);
    struct trial_result result = try_case(fixture, &op);
    assert_int_equal(result.verdict, VERDICT_REFUSED);
    assert_string_equal(result.reason, "fast_norm says no");

    ud_error error;
    faulty_break(fixture->faulty, OP_ADD_NORM, FAULTS);
    assert_false(trial_run(&fixture->bench, &op, &result, &error));
    assert_string_equal(error.message, "the self-test of add_norm, width 40 on faulty: fast_norm says no");
}

static void a_small_matrix_tells_the_size_of_the_real_one(void **state) {
    const struct op_case op = {OP_LINEAR, .matrix = {.use = MATRIX_EXPERTS,
                                                     .part_rows = {1536, 1536},
                                                     .columns = 128,
                                                     .group_count = 128,
                                                     .dtype = DTYPE_BF16,
                                                     .activation = {ACTIVATION_SWIGLU}}};
    assert_float_equal(try_case(*state, &op).work.matrix_bytes / (4.0 * 128 * 3072 * 128), 1, 1e-6);
}

int main(void) {
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(a_right_device_agrees_exactly),
        TEST(small_mistakes_are_noticed),
        TEST(a_refusal_is_a_verdict_and_a_fault_an_error),
        TEST(a_small_matrix_tells_the_size_of_the_real_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
