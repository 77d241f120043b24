/* Whole tiny models on a faulty accelerator. Both of its sides are the CPU, so right means the same bits. */
#include "engine/load/sizing.h"
#include "unit/faulty_device.h"
#include "unit/tiny_engine.h"

enum { DENSE, EXPERTS, LATENT, FAMILIES };
enum { MAX_ROWS = 32, PAGE = 16, PAGES = 4, SEQUENCES = 2, PROMPT = 19, SHARED = 5, STEPS = 5 };

static const char *const families[FAMILIES] = {
    "\"architectures\": [\"Qwen3ForCausalLM\"], \"head_dim\": 16, \"tie_word_embeddings\": true",
    "\"architectures\": [\"Qwen2MoeForCausalLM\"], \"num_experts\": 7, \"num_experts_per_tok\": 3, "
    "\"moe_intermediate_size\": 24, \"shared_expert_intermediate_size\": 40",
    "\"architectures\": [\"DeepseekV3ForCausalLM\"], \"n_routed_experts\": 12, \"n_group\": 3, "
    "\"topk_group\": 2, "
    "\"num_experts_per_tok\": 4, \"moe_intermediate_size\": 24, \"n_shared_experts\": 1, "
    "\"first_k_dense_replace\": 1, \"kv_lora_rank\": 16, \"q_lora_rank\": 24, \"qk_rope_head_dim\": 8, "
    "\"qk_nope_head_dim\": 8, \"v_head_dim\": 12",
};

struct outcome {
    float logits[STEPS][SEQUENCES][TINY_VOCAB];
    int32_t picks[STEPS][SEQUENCES];
};

static struct {
    struct logger logger;
    struct device_options options;
    char *folders[FAMILIES];
    struct model_config configs[FAMILIES];
    struct outcome expected[FAMILIES];
} world;

struct rig {
    const struct model_config *config;
    struct faulty_device *faulty;
    struct checkpoint *checkpoint;
    struct model *model;
    struct fallback *fallback;
    struct kv_layout layout;
    const struct op_case *extra_case;
    struct buffer log;
    ud_error error;
};

static struct rig rig_new(int family) {
    struct rig rig = {.config = &world.configs[family], .faulty = faulty_open(&world.options)};
    rig.checkpoint = checkpoint_open_dummy(DTYPE_BF16, &rig.error);
    rig.model = model_plan(&(struct model_source){rig.config, rig.checkpoint, NULL, DTYPE_COUNT}, &rig.error);
    assert_non_null(rig.model);
    rig.layout =
        (struct kv_layout){rig.config->layer_count, model_facts(rig.model)->kv_shape, DTYPE_F16, PAGE};
    return rig;
}

/* As an engine does it, with the log kept. */
static bool rig_load(struct rig *rig, struct device *device) {
    struct case_list cases = {0};
    assert_true(!rig->extra_case || case_list_add(&cases, rig->extra_case, &rig->error));
    FILE *log = tmpfile();
    const int saved = dup(STDERR_FILENO);
    dup2(fileno(log), STDERR_FILENO);
    bool loaded = model_list_cases(rig->model, &cases, &rig->error) &&
                  (rig->fallback = fallback_plan(device, &world.options, &cases, &rig->layout, &rig->error));
    case_list_free(&cases);
    while (loaded && !model_load(rig->model, fallback_device(rig->fallback), MAX_ROWS, &rig->layout, PAGES,
                                 &rig->error))
        loaded = fallback_after_refusal(rig->fallback, &rig->error);
    dup2(saved, STDERR_FILENO);
    close(saved);
    assert_int_equal(fseek(log, 0, SEEK_SET), 0);
    assert_true(stream_read_text(log, "the log", 1 << 20, &rig->log, &(ud_error){0}));
    fclose(log);
    memset(rig->faulty->calls, 0, sizeof rig->faulty->calls);
    return loaded;
}

static void rig_start(struct rig *rig) {
    if (!rig_load(rig, &rig->faulty->base)) fail_msg("%s", rig->error.message);
}

static void rig_free(struct rig *rig) {
    model_free(rig->model);
    fallback_free(rig->fallback);
    device_close(&rig->faulty->base);
    checkpoint_close(rig->checkpoint);
    buffer_free(&rig->log);
}

static int lines_with(const struct rig *rig, const char *words) {
    int count = 0;
    for (const char *at = buffer_string(&rig->log); (at = strstr(at, words)); at++) count++;
    return count;
}

static bool is_bare(const struct rig *rig) {
    return fallback_device(rig->fallback) == &rig->faulty->base;
}

/* A prompt, and then decodes beside a second sequence that starts from a copy of its first tokens. */
static void forward(struct rig *rig, int step, const struct device_picks *earlier) {
    static const int32_t pages[SEQUENCES][2] = {{2, 0}, {3}};
    int32_t tokens[MAX_ROWS], indices[MAX_ROWS], slots[MAX_ROWS];
    const int rows = step ? SEQUENCES : PROMPT;
    const int32_t outputs[SEQUENCES] = {step ? 0 : SHARED, rows - 1};
    const struct batch_sequence sequences[] = {{0, step ? 1 : rows, .pages = pages[0]},
                                               {1, 1, .pages = pages[1]}};
    for (int row = 0; row < rows; row++) {
        indices[row] = step ? (row ? SHARED : PROMPT) + step - 1 : row;
        slots[row] = pages[step ? row : 0][indices[row] / PAGE] * PAGE + indices[row] % PAGE;
        tokens[row] = earlier ? -1 - row
                      : step  ? world.expected[rig->config - world.configs].picks[step - 1][row]
                              : 13 * row;
    }
    if (step == 1) model_copy_kv(rig->model, pages[0][0] * PAGE, pages[1][0] * PAGE, SHARED);
    const struct batch batch = {rows, step ? SEQUENCES : 1, sequences, tokens, indices, slots, earlier};
    model_forward(rig->model, &(struct model_input){.batch = batch,
                                                    .positions = indices,
                                                    .output_rows = outputs,
                                                    .output_count = SEQUENCES});
}

/* Steps until one fails, and returns how many did not. Whatever is read must be right. */
static int read_steps(struct rig *rig) {
    const struct outcome *expected = &world.expected[rig->config - world.configs];
    for (int step = 0; step < STEPS; step++) {
        float logits[SEQUENCES][TINY_VOCAB];
        forward(rig, step, NULL);
        if (!model_read_logits(rig->model, 0, SEQUENCES, logits[0], &rig->error)) return step;
        assert_memory_equal(logits, expected->logits[step], sizeof logits);
    }
    return STEPS;
}

/* The same with each step queued before the last is read. */
static int pick_steps(struct rig *rig) {
    const struct outcome *expected = &world.expected[rig->config - world.configs];
    forward(rig, 0, NULL);
    struct device_picks *picks = model_pick(rig->model, SEQUENCES, NULL), *next = NULL;
    for (int step = 0; step < STEPS; step++, picks = next) {
        int32_t tokens[SEQUENCES];
        if (step + 1 < STEPS) {
            forward(rig, step + 1, picks);
            next = model_pick(rig->model, SEQUENCES, NULL);
        }
        if (!model_read_picks(rig->model, picks, tokens, &rig->error)) {
            if (step + 1 < STEPS) model_read_picks(rig->model, next, tokens, &(ud_error){0});
            return step;
        }
        assert_memory_equal(tokens, expected->picks[step], sizeof tokens);
    }
    return STEPS;
}

static void assert_right(struct rig *rig) {
    assert_int_equal(read_steps(rig), STEPS);
    if (fallback_device(rig->fallback)->ops->new_picks) assert_int_equal(pick_steps(rig), STEPS);
}

static void expect(int family) {
    struct outcome *expected = &world.expected[family];
    struct rig rig = rig_new(family);
    assert_true(rig_load(&rig, rig.faulty->cpu));
    assert_int_equal(rig.log.length, 0); /* nothing is tried on the CPU */
    for (int step = 0; step < STEPS; step++) {
        forward(&rig, step, NULL);
        assert_true(model_read_logits(rig.model, 0, SEQUENCES, expected->logits[step][0], &rig.error));
        for (int i = 0; i < SEQUENCES * TINY_VOCAB; i++) {
            const float *logits = expected->logits[step][i / TINY_VOCAB];
            int32_t *best = &expected->picks[step][i / TINY_VOCAB];
            if (logits[i % TINY_VOCAB] > logits[*best]) *best = i % TINY_VOCAB;
        }
    }
    rig_free(&rig);
}

static int set_up(void **state) {
    ud_error error;
    (void)state;
    world.logger.level = LOG_INFO;
    world.options = (struct device_options){
        .name = "cpu", .pool = thread_pool_new(1, &error), .logger = &world.logger, .max_graph_rows = 8};
    for (int family = 0; family < FAMILIES; family++) {
        world.folders[family] = tiny_model_new(families[family]);
        if (!model_config_load(&world.configs[family], world.folders[family], NULL, NULL, &error))
            fail_msg("%s", error.message);
        expect(family);
    }
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    for (int family = 0; family < FAMILIES; family++) {
        model_config_free(&world.configs[family]);
        scratch_free(world.folders[family]);
    }
    thread_pool_free(world.options.pool);
    return 0;
}

static bool needs(int family, enum op_kind kind) {
    if (kind == OP_COPY_COLUMNS || kind == OP_VISION) return false; /* only drafts and encoders do */
    return kind == OP_SPLIT_QKV                     ? family != LATENT
           : kind == OP_SPLIT_LATENT                ? family == LATENT
           : kind == OP_ROUTE || kind == OP_PERMUTE ? family != DENSE
                                                    : true;
}

static bool touches_cache(enum op_kind kind) {
    return kind >= OP_ATTENTION && kind <= OP_COPY_KV;
}

/* Whether one kind's failure takes another off the accelerator. */
static bool takes_along(enum op_kind broken, enum op_kind other) {
    return other == broken || other == OP_REPLAY || (broken == OP_EMBED && other == OP_PICK_TOKENS) ||
           (broken == OP_LINEAR && other == OP_FUSED_MLP) ||
           (touches_cache(broken) && broken != OP_SPLIT_QKV && touches_cache(other));
}

static void a_sound_device_is_used_bare(void **state) {
    (void)state;
    for (int family = 0; family < FAMILIES; family++) {
        struct rig rig = rig_new(family);
        rig_start(&rig);
        assert_true(is_bare(&rig));
        assert_int_equal(lines_with(&rig, "\n"), 1);
        assert_right(&rig);
        rig_free(&rig);
    }
}

static void each_operation_runs_on_the_cpu_in_turn(void **state) {
    (void)state;
    for (int i = 0; i < FAMILIES * OP_KIND_COUNT; i++) {
        const int family = i / OP_KIND_COUNT;
        const enum op_kind broken = i % OP_KIND_COUNT;
        if (!needs(family, broken)) continue;
        struct rig rig = rig_new(family);
        faulty_break(rig.faulty, broken, (family + broken) % 2 ? REFUSES : SPOILS);
        rig_start(&rig);
        assert_right(&rig);
        for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
            if ((rig.faulty->calls[kind] > 0) != (needs(family, kind) && !takes_along(broken, kind)))
                fail_msg("model %d, with %s broken, called %s %d times", family,
                         faulty_operators[broken][FAST], faulty_operators[kind][FAST],
                         rig.faulty->calls[kind]);
        assert_int_equal(lines_with(&rig, "on the CPU:") > 0, broken < OP_FUSED_MLP);
        assert_int_equal(lines_with(&rig, "is out of use"), 0);
        assert_memory_equal(rig.faulty->avoided, (bool[OP_KIND_COUNT][2]){0}, sizeof rig.faulty->avoided);
        assert_int_equal(fallback_memory(rig.fallback)->cache_on_host, takes_along(broken, OP_ATTENTION));
        rig_free(&rig);
    }
}

static bool is_table(const struct matrix_case *matrix) {
    return matrix->use == MATRIX_TABLE;
}

static bool is_gated(const struct matrix_case *matrix) {
    return matrix->activation.kind != ACTIVATION_NONE;
}

static bool is_by_heads(const struct matrix_case *matrix) {
    return matrix->use == MATRIX_HEADS;
}

static bool is_router(const struct matrix_case *matrix) {
    return matrix->precise;
}

static void products_are_placed_by_matrix(void **state) {
    static const struct {
        int family;
        bool (*chooses)(const struct matrix_case *matrix);
        double host_bytes;
    } choices[] = {
        {DENSE, is_table, 2.0 * TINY_VOCAB * 32},
        {EXPERTS, is_gated, 2.0 * 2 * (7 * 48 + 80) * 32},
        {EXPERTS, is_router, 4.0 * 2 * 7 * 32},
        {LATENT, is_by_heads, 2.0 * 2 * 2 * (8 + 12) * 16},
    };
    (void)state;
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        struct rig rig = rig_new(choices[i].family);
        rig.faulty->chooses = choices[i].chooses;
        faulty_break(rig.faulty, OP_LINEAR, REFUSES);
        rig_start(&rig);
        assert_right(&rig);
        assert_int_equal(rig.faulty->calls[OP_LINEAR], 0);
        assert_int_equal(lines_with(&rig, "on the CPU: linear"), 1);
        assert_float_equal(fallback_memory(rig.fallback)->host_bytes, choices[i].host_bytes, 0);
        assert_float_equal(fallback_memory(rig.fallback)->accelerator_bytes, rig.faulty->work.matrix_bytes,
                           1);
        rig_free(&rig);
    }
}

static void a_matrix_refused_at_its_real_size_goes_to_the_cpu(void **state) {
    (void)state;
    for (int family = DENSE; family <= EXPERTS; family++) {
        struct rig rig = rig_new(family);
        rig.faulty->max_matrix_rows = 200;
        rig_start(&rig);
        assert_contains(buffer_string(&rig.log), "on the CPU: embed, 257 x 32 bfloat16: it is too tall");
        assert_int_equal(lines_with(&rig, "on the CPU: linear, 7 experts, 48 x 32"), family == EXPERTS);
        assert_null(fallback_device(rig.fallback)->ops->new_picks);
        assert_right(&rig);
        assert_true(rig.faulty->calls[OP_LINEAR] > 0 && rig.faulty->calls[OP_ATTENTION] > 0);
        rig_free(&rig);
    }
}

static void a_wrong_operator_is_taken_out_of_use(void **state) {
    struct rig rig = rig_new(LATENT);
    (void)state;
    rig.faulty->behaviours[OP_ATTENTION][FAST] = SPOILS;
    rig_start(&rig);
    assert_true(is_bare(&rig));
    assert_contains(buffer_string(&rig.log),
                    "fast_attention is out of use: with it, attention, 2/1 heads of 24/16");
    assert_contains(buffer_string(&rig.log), "heads of 24/16: composed from plain_attention");
    assert_int_equal(lines_with(&rig, "is out of use"), 1); /* not the split's, which was tried first */
    assert_int_equal(lines_with(&rig, "on the CPU:"), 0);
    assert_right(&rig);
    rig_free(&rig);
}

static void cases_that_used_that_operator_are_tried_again(void **state) {
    struct rig rig = rig_new(DENSE);
    (void)state;
    rig.faulty->shares_operator = true;
    rig.faulty->behaviours[OP_ADD_NORM][FAST] = rig.faulty->behaviours[OP_GATHER_ROWS][PLAIN] = SPOILS;
    rig_start(&rig);
    assert_contains(buffer_string(&rig.log), "fast_norm is out of use");
    assert_contains(buffer_string(&rig.log), "on the CPU: gather_rows");
    assert_right(&rig);
    rig_free(&rig);
}

static void a_fault_in_a_trial_is_an_error(void **state) {
    struct rig rig = rig_new(DENSE);
    (void)state;
    faulty_break(rig.faulty, OP_ATTENTION, FAULTS);
    assert_false(rig_load(&rig, &rig.faulty->base));
    assert_contains(rig.error.message, "fast_attention says no");
    rig_free(&rig);
}

/* The accelerator tells of a failure once, to whichever read comes next. That may be a fetch. */
static void a_failure_anywhere_reaches_a_read(void **state) {
    static const enum op_kind on_cpu[] = {OP_ROUTE, OP_PERMUTE, OP_LINEAR, OP_SPLIT_QKV};
    (void)state;
    for (size_t i = 0; i < 2 * COUNT_OF(on_cpu); i++) {
        int (*const steps)(struct rig *) = i % 2 ? pick_steps : read_steps;
        struct rig rig = rig_new(EXPERTS);
        faulty_break(rig.faulty, on_cpu[i / 2], REFUSES);
        rig_start(&rig);
        rig.faulty->reads = 0;
        assert_int_equal(steps(&rig), STEPS);
        for (int read = rig.faulty->reads * 2 / STEPS; read > 0; read--) {
            rig.faulty->failing_read = read;
            assert_true(steps(&rig) < STEPS);
            assert_string_equal(rig.error.message, "a core fell over");
        }
        assert_int_equal(steps(&rig), STEPS);
        rig_free(&rig);
    }
}

static void wild_routes_and_groups_are_an_error(void **state) {
    (void)state;
    for (int i = 0; i < 2; i++) {
        struct rig rig = rig_new(EXPERTS);
        faulty_break(rig.faulty, i ? OP_PERMUTE : OP_LINEAR, REFUSES);
        rig_start(&rig);
        rig.faulty->routes_wildly = true;
        assert_int_equal(read_steps(&rig), 0);
        assert_contains(rig.error.message, "1073741824");
        rig_free(&rig);
    }
}

static void the_pool_is_sized_where_the_cache_is(void **state) {
    struct settings settings;
    (void)state;
    assert_true(settings_init(&settings, &(ud_error){0}));
    for (int on_host = 0; on_host < 2; on_host++) {
        struct rig rig = rig_new(DENSE);
        struct sizes sizes = {.kv = rig.layout};
        faulty_break(rig.faulty, OP_COPY_KV, on_host ? REFUSES : WORKS);
        rig.faulty->base.free_memory = 4 << 20;
        rig_start(&rig);
        assert_true(
            sizes_choose(&sizes, &settings, rig.config, model_facts(rig.model), rig.fallback, 1, &rig.error));
        assert_int_equal(sizes.pages * sizes.page_bytes > rig.faulty->base.free_memory, on_host);
        assert_float_equal(sizes.weight_bytes, 2 * model_facts(rig.model)->weight_bytes, 1);

        rig.faulty->base.free_memory = (size_t)sizes.weight_bytes;
        assert_false(
            sizes_choose(&sizes, &settings, rig.config, model_facts(rig.model), rig.fallback, 1, &rig.error));
        assert_int_equal(rig.error.status, UD_ERR_MEMORY);
        rig_free(&rig);
    }
    settings_free(&settings);
}

static void the_cost_of_expanding_weights_is_logged(void **state) {
    const struct quant_format format = {"Q4_0", CODES_LINEAR, 4,           8,        32,
                                        0,      SCALES_F16,   OFFSET_NONE, INPUT_ANY};
    struct rig rig = rig_new(DENSE);
    (void)state;
    rig.extra_case = &(struct op_case){
        OP_LINEAR, 10,
        .matrix = {.formats = {format}, .part_rows = {10000}, .columns = 320, .group_count = 1}};
    rig_start(&rig);
    assert_contains(buffer_string(&rig.log),
                    "18.0 MB of quantized weights are expanded at load, and take 128.0 MB");
    rig_free(&rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sound_device_is_used_bare),
        cmocka_unit_test(each_operation_runs_on_the_cpu_in_turn),
        cmocka_unit_test(products_are_placed_by_matrix),
        cmocka_unit_test(a_matrix_refused_at_its_real_size_goes_to_the_cpu),
        cmocka_unit_test(a_wrong_operator_is_taken_out_of_use),
        cmocka_unit_test(cases_that_used_that_operator_are_tried_again),
        cmocka_unit_test(a_fault_in_a_trial_is_an_error),
        cmocka_unit_test(a_failure_anywhere_reaches_a_read),
        cmocka_unit_test(wild_routes_and_groups_are_an_error),
        cmocka_unit_test(the_pool_is_sized_where_the_cache_is),
        cmocka_unit_test(the_cost_of_expanding_weights_is_logged),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
