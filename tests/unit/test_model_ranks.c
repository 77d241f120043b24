/* Whole tiny models over ranks, which are threads here. Every way of sharing one out must give the bits of
 * one rank, for the target and for its draft. */
#include <math.h>

#include "base/random.h"
#include "checkpoint/quantize/quantizer.h"
#include "device/fallback.h"
#include "device/int8_row.h"
#include "models/model.h"
#include "unit/faulty_device.h"
#include "unit/thread_ranks.h"

enum { VOCAB = 131, HIDDEN = 64, LAYERS = 5, SEQUENCES = 4, MAX_ROWS = 80, PAGE = 16, SEQUENCE_PAGES = 5 };
enum phase { TARGET, DRAFT, DEEPER_DRAFT, PHASES };

#define DENSE "\"intermediate_size\": 72, "
#define HEADS(heads, kv_heads) "\"num_attention_heads\": " #heads ", \"num_key_value_heads\": " #kv_heads ", "
#define NAMED(name) "\"architectures\": [\"" name "ForCausalLM\"]"
#define TIED "\"tie_word_embeddings\": true, "

static const char llama[] = DENSE HEADS(4, 2) "\"attention_bias\": true, \"mlp_bias\": true, " NAMED("Llama");
static const char many_heads[] = DENSE HEADS(32, 8) TIED "\"head_dim\": 4, " NAMED("Qwen3");
static const char one_head[] = "\"intermediate_size\": 3, " HEADS(1, 1) TIED NAMED("Llama");
static const char granite[] = "\"intermediate_size\": 48, " HEADS(4, 4) TIED
    "\"num_local_experts\": 4, \"num_experts_per_tok\": 2, \"embedding_multiplier\": 12, "
    "\"residual_multiplier\": 0.22, \"logits_scaling\": 6, " NAMED("GraniteMoe");
static const char shared_experts[] =
    DENSE HEADS(8, 2) "\"num_experts\": 7, \"num_experts_per_tok\": 3, \"moe_intermediate_size\": 24, "
                      "\"shared_expert_intermediate_size\": 40, " NAMED("Qwen2Moe");
static const char wide_experts[] =
    DENSE HEADS(4, 2) "\"num_experts\": 2, \"num_experts_per_tok\": 1, \"moe_intermediate_size\": 768, "
                      "\"head_dim\": 16, " NAMED("Qwen3Moe");
static const char sinks[] = "\"intermediate_size\": 24, " HEADS(
    8, 2) "\"head_dim\": 8, \"num_local_experts\": 6, \"num_experts_per_tok\": 2, \"sliding_window\": "
          "9, " NAMED("GptOss");
static const char latent[] = DENSE HEADS(
    4, 4) "\"n_routed_experts\": 12, \"n_group\": 3, \"topk_group\": 2, \"num_experts_per_tok\": 4, "
          "\"moe_intermediate_size\": 24, \"n_shared_experts\": 1, \"first_k_dense_replace\": 1, "
          "\"kv_lora_rank\": 16, "
          "\"q_lora_rank\": 24, \"qk_rope_head_dim\": 8, \"qk_nope_head_dim\": 8, \"v_head_dim\": 12, " NAMED(
              "DeepseekV3");

static const struct eagle_config first_eagle = {
    .taps = {1, {LAYERS}, true}, .tap_width = HIDDEN, .logit_count = VOCAB, .fusion_bias = true};
static const struct eagle_config third_eagle = {
    .third = true, .taps = {3, {0, 2, 4}}, .tap_width = HIDDEN, .logit_count = 50, .own_head = true};

struct subject {
    const char *family;
    const char *quantization;
    int block;         /* instead of the scheme's own, with rows that are rounded in blocks as for GGUF */
    const char *draft; /* a family */
    const struct eagle_config *eagle;
    bool sees; /* every third row of the first sequence is an image's, with features for three layers */
};

/* Each sequence's new rows in a step, and how many of the last are outputs. */
static const struct {
    int rows, outputs;
} script[][SEQUENCES] = {
    {{19, 0}, {5, 0}},
    {{53, 53}, {3, 1}, {7, 0}, {1, 1}},
    {{1, 1}, {1, 1}, {1, 1}, {1, 1}},
    {{0, 0}, {0, 0}, {1, 1}},
};
enum { STEPS = COUNT_OF(script), DECODE = 2 };

enum hardware {
    CPU,
    CPU_WITH_COPIES,
    ACCELERATOR,
    MIXED,   /* the fallback wraps the second rank's accelerator */
    FAILING, /* one of that rank's reads fails, in the first step */
};

struct world {
    const struct subject *subject;
    struct model_config config, draft_config;
    struct model_ranks ranks;
    enum hardware hardware;

    float logits[STEPS][PHASES][MAX_ROWS][VOCAB]; /* in the order of the script */
    struct link_traffic traffic[STEPS];           /* of the first rank's target, without its logits */
    uint64_t rounds[MAX_THREAD_RANKS];            /* of each rank, without logits */
    double kept_bytes[MAX_THREAD_RANKS], whole_bytes;
    int kv_values[MAX_THREAD_RANKS], overlaps[MAX_THREAD_RANKS];
    bool picked[MAX_THREAD_RANKS];
    ud_error failures[MAX_THREAD_RANKS];
};

struct rank {
    struct world *world;
    int number;
    struct model_ranks place;
    struct comm_world *comm;
    struct thread_pool *pool;
    struct device *device;
    struct device_ops ops;
    struct fallback *fallback;
    struct quant_target target;
    struct checkpoint *checkpoints[2];
    struct model *model, *draft;
    ud_error error;
};

/* cmocka cannot fail a test from another thread. */
static void insist(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s\n", what);
    abort();
}

#define MUST(rank, call) insist((call), (rank)->error.message)

static void read_config(struct model_config *config, const char *family, int layers) {
    ud_error error;
    char *text = string_printf("{%s, \"hidden_size\": %d, \"num_hidden_layers\": %d, \"vocab_size\": %d}",
                               family, HIDDEN, layers, VOCAB);
    json_t *object = json_loads(text, 0, NULL);
    if (!model_config_read(config, object, NULL, "a test", NULL, NULL, &error)) fail_msg("%s", error.message);
    json_decref(object);
    free(text);
}

/* ---- A rank ---- */

/* Through copies, an exchange ends with a write. If combine follows that at once, the shared experts came
 * before. */
static _Thread_local struct {
    const struct device_ops *ops;
    bool just_written;
    int *overlaps;
} watch;

static void watch_write(struct device *device, struct device_buffer *buffer, int rows, const float *values) {
    watch.just_written = true;
    watch.ops->write_rows(device, buffer, rows, values);
}

static void watch_mlp(struct device *device, int rows, const struct mlp_op *op) {
    watch.just_written = false;
    watch.ops->mlp(device, rows, op);
}

static void watch_combine(struct device *device, int rows, const struct combine_op *op) {
    *watch.overlaps += watch.just_written;
    watch.ops->combine(device, rows, op);
}

static void open_device(struct rank *rank, const struct device_options *options) {
    const enum hardware hardware = rank->world->hardware;
    if (hardware >= ACCELERATOR) {
        struct faulty_device *faulty = faulty_open(options);
        if (hardware == MIXED && rank->number == 1) faulty_break(faulty, OP_EMBED, REFUSES);
        if (hardware == MIXED && rank->number == 1) faulty_break(faulty, OP_PERMUTE, SPOILS);
        rank->device = &faulty->base;
        return;
    }
    MUST(rank, rank->device = device_open(options, &rank->error));
    if (hardware == CPU) return;
    watch.ops = rank->device->ops;
    watch.overlaps = &rank->world->overlaps[rank->number];
    rank->ops = *watch.ops;
    rank->ops.host_rows = NULL;
    rank->ops.write_rows = watch_write, rank->ops.mlp = watch_mlp, rank->ops.combine = watch_combine;
    rank->device->ops = &rank->ops;
}

static void plan(struct rank *rank) {
    const struct world *world = rank->world;
    const struct subject *subject = world->subject;
    for (int i = 0; i < 2; i++) rank->checkpoints[i] = checkpoint_open_dummy(DTYPE_BF16, &rank->error);
    if (subject->quantization) {
        rank->target = *quant_target_find(subject->quantization);
        if (subject->block) rank->target.format.block = subject->block, rank->target.format.input = INPUT_ANY;
        rank->checkpoints[0] =
            quantizer_open(rank->checkpoints[0], &rank->target, &world->config, &rank->error);
    }
    const struct model_source source = {&world->config, rank->checkpoints[0], NULL, DTYPE_COUNT},
                              draft = {&world->draft_config, rank->checkpoints[1], NULL, DTYPE_COUNT};
    MUST(rank, rank->model = model_plan_share(&source, &rank->place, &rank->error));
    MUST(rank, !subject->draft ||
                   (rank->draft = model_plan_draft(&draft, subject->eagle, rank->model, &rank->error)));
}

static void load(struct rank *rank) {
    static const struct logger quiet = {.level = LOG_ERROR};
    const struct device_options options = {.name = "cpu",
                                           .pool = rank->pool =
                                               thread_pool_new(1 + rank->number % 2, &rank->error),
                                           .logger = &quiet};
    open_device(rank, &options);
    plan(rank);
    const struct model_facts *facts = model_facts(rank->model);
    const struct kv_layout layout = {facts->kv_layers, facts->kv_shape, DTYPE_F16, PAGE};
    struct case_list cases = {0};
    MUST(rank, model_connect(rank->model, rank->device, comm_along(rank->comm, AXIS_TENSOR),
                             comm_along(rank->comm, AXIS_STAGE), &rank->error) &&
                   model_list_cases(rank->model, &cases, &rank->error) &&
                   (rank->fallback = fallback_plan(rank->device, &options, &cases, &layout, &rank->error)) &&
                   model_load(rank->model, fallback_device(rank->fallback), MAX_ROWS, &layout,
                              SEQUENCES * SEQUENCE_PAGES, &rank->error));
    case_list_free(&cases);
    MUST(rank, comm_ready(rank->comm, &rank->error));
    rank->world->kept_bytes[rank->number] = facts->weight_bytes;
    rank->world->kv_values[rank->number] =
        facts->kv_layers * facts->kv_shape.kv_heads * facts->kv_shape.key_size;
    if (rank->number == 0) rank->world->whole_bytes = facts->whole_weight_bytes;
}

/* One attention group's part of a pass. Sequences are dealt to the groups in turn. */
struct pass_input {
    struct model_input input;
    struct batch_sequence sequences[SEQUENCES];
    int32_t pages[SEQUENCES][SEQUENCE_PAGES];
    int32_t tokens[MAX_ROWS], indices[MAX_ROWS], slots[MAX_ROWS], output_rows[MAX_ROWS],
        feature_rows[MAX_ROWS];
    int32_t group_rows[MAX_THREAD_RANKS], group_outputs[MAX_THREAD_RANKS];
    const float *features[MAX_ROWS];
    int places[MAX_ROWS]; /* of the outputs that this rank's head gives, in the order of the script */
    int place_count;
};

static float features[4 * HIDDEN + MAX_ROWS];

static void add_rows(struct pass_input *pass, int sequence, int first_index, int rows, int outputs,
                     int first_feature) {
    struct batch *batch = &pass->input.batch;
    for (int i = 0; i < SEQUENCE_PAGES; i++) pass->pages[sequence][i] = i * SEQUENCES + sequence;
    pass->sequences[batch->sequence_count++] =
        (struct batch_sequence){batch->row_count, rows, .pages = pass->pages[sequence]};
    for (int i = 0; i < rows; i++) {
        const int row = batch->row_count++, index = pass->indices[row] = first_index + i;
        pass->tokens[row] = (37 * index + 65 * sequence) % VOCAB;
        pass->slots[row] = slot_in_pages(pass->pages[sequence], PAGE, index);
        pass->feature_rows[row] = first_feature + i;
        if (sequence == 0 && index % 3 == 0) pass->features[row] = features + index;
        if (i >= rows - outputs) pass->output_rows[pass->input.output_count++] = row;
    }
}

/* The deeper pass has one row after each sequence's last output. */
static void add_group(struct pass_input *pass, const struct model_ranks *place, int group, int step,
                      bool deeper) {
    const bool own = group == place->rank / (place->size / place->attention_groups);
    for (int sequence = 0, first_place = 0, earlier_outputs = 0; sequence < SEQUENCES; sequence++) {
        int rows = script[step][sequence].rows, outputs = script[step][sequence].outputs, first_index = 0;
        for (int earlier = 0; earlier < step + deeper; earlier++)
            first_index += script[earlier][sequence].rows;
        if (deeper) rows = outputs = outputs > 0;
        first_place += outputs;
        if (sequence % place->attention_groups != group || rows == 0) continue;
        earlier_outputs += script[step][sequence].outputs;
        if (own)
            add_rows(pass, sequence, first_index, rows, outputs,
                     deeper ? earlier_outputs - 1 : pass->group_rows[group]);
        pass->group_rows[group] += rows;
        pass->group_outputs[group] += outputs;
        for (int i = outputs; i > 0 && (own || !place->head_by_group); i--)
            pass->places[pass->place_count++] = first_place - i;
    }
}

static void make_input(struct pass_input *pass, const struct model_ranks *place, int step, bool deeper) {
    *pass = (struct pass_input){
        .input = {.batch = {0, 0, pass->sequences, pass->tokens, pass->indices, pass->slots, NULL},
                  .positions = pass->indices,
                  .output_rows = pass->output_rows,
                  .feature_rows = pass->feature_rows,
                  .own_features = deeper,
                  .group_rows = place->attention_groups > 1 ? pass->group_rows : NULL,
                  .group_outputs = place->attention_groups > 1 ? pass->group_outputs : NULL}};
    for (int group = 0; group < place->attention_groups; group++) add_group(pass, place, group, step, deeper);
}

static void read_logits(struct rank *rank, struct model *model, const struct pass_input *pass,
                        float (*out)[VOCAB]) {
    const struct model_ranks *place = &rank->place;
    const int team = place->size / (place->head_by_group ? place->attention_groups : 1);
    const bool gets = place->stage == place->stages - 1 && place->rank % team == 0;
    const size_t width = model_facts(model)->logit_count;
    float slice[LOGIT_SLICE_ROWS * VOCAB];
    for (int first = 0; first == 0 || first < pass->place_count; first += LOGIT_SLICE_ROWS) {
        const int count = MIN(LOGIT_SLICE_ROWS, pass->place_count - first);
        MUST(rank, model_read_logits(model, first, count, gets ? slice : NULL, &rank->error));
        for (int i = 0; gets && i < count; i++)
            memcpy(out[pass->places[first + i]], slice + i * width, width * sizeof *slice);
    }
}

static struct world expected;

static void check_picks(struct rank *rank, const struct pass_input *pass, int step) {
    struct device_picks *picks = model_pick(rank->model, pass->place_count, NULL);
    int32_t tokens[MAX_ROWS];
    rank->world->picked[rank->number] = picks != NULL;
    MUST(rank, !picks || model_read_picks(rank->model, picks, tokens, &rank->error));
    for (int i = 0; picks && i < pass->place_count * VOCAB; i++) {
        const float *logits = expected.logits[step][TARGET][pass->places[i / VOCAB]];
        insist(logits[i % VOCAB] <= logits[tokens[i / VOCAB]], "a rank picked another token");
    }
}

static void run_step(struct rank *rank, int step) {
    struct world *world = rank->world;
    struct pass_input pass;
    for (enum phase phase = TARGET; phase < (rank->draft ? PHASES : DRAFT); phase++) {
        struct model *model = phase == TARGET ? rank->model : rank->draft;
        const struct link_traffic before = model_traffic(model);
        make_input(&pass, &rank->place, step, phase == DEEPER_DRAFT);
        if (world->subject->sees && phase == TARGET && pass.features[0]) pass.input.features = pass.features;
        model_forward(model, &pass.input);
        const struct link_traffic after = model_traffic(model);
        if (rank->place.stages == 1) world->rounds[rank->number] += after.collectives - before.collectives;
        if (rank->number == 0 && phase == TARGET)
            world->traffic[step] =
                (struct link_traffic){after.collectives - before.collectives, after.bytes - before.bytes};
        read_logits(rank, model, &pass, world->logits[step][phase]);
        if (phase == TARGET && step == DECODE) check_picks(rank, &pass, step);
    }
}

static int failing_read;

static void run_failing_step(struct rank *rank) {
    struct pass_input pass;
    if (rank->number == 1) ((struct faulty_device *)rank->device)->failing_read = failing_read;
    make_input(&pass, &rank->place, 0, false);
    model_forward(rank->model, &pass.input);
    model_read_logits(rank->model, 0, 0, NULL, &rank->world->failures[rank->number]);
}

static void run_rank(struct comm_world *comm, void *context) {
    struct world *world = context;
    const struct rank_position *along = comm_place(comm)->along;
    struct rank *rank = &(struct rank){world, along[AXIS_WORLD].index, world->ranks, .comm = comm};
    rank->place.rank = along[AXIS_TENSOR].index;
    rank->place.stage = along[AXIS_STAGE].index;
    load(rank);
    if (rank->world->hardware == FAILING) run_failing_step(rank);
    for (int step = 0; step < STEPS; step++) run_step(rank, step);
    model_free(rank->draft);
    model_free(rank->model);
    fallback_free(rank->fallback);
    device_close(rank->device);
    thread_pool_free(rank->pool);
    for (int i = 0; i < 2; i++) checkpoint_close(rank->checkpoints[i]);
}

/* ---- Worlds ---- */

static void run_world(struct world *world, const struct subject *subject, struct model_ranks ranks,
                      enum hardware hardware) {
    struct settings settings;
    assert_true(settings_init(&settings, &(ud_error){0}));
    ranks.size = MAX(ranks.size, 1);
    ranks.stages = MAX(ranks.stages, 1);
    ranks.attention_groups = MAX(ranks.attention_groups, 1);
    memset(world, 0, sizeof *world);
    world->subject = subject, world->ranks = ranks, world->hardware = hardware;
    read_config(&world->config, subject->family, LAYERS);
    if (subject->sees)
        world->config.vision = (struct vision_config){.kind = VISION_QWEN3_VL, .deepstack_count = 3};
    if (subject->draft)
        read_config(&world->draft_config, subject->draft, subject->eagle == &third_eagle ? 1 : 2);
    settings.parallel.tp_size = ranks.size;
    settings.parallel.pp_size = ranks.stages;
    thread_ranks_run(&settings, run_rank, world);
    settings_free(&settings);
    /* A device's own collectives need every rank, even one with nothing to send. */
    for (int i = 0; i < ranks.size * ranks.stages; i++)
        assert_int_equal(world->rounds[i], world->rounds[i - i % ranks.size]);
    model_config_free(&world->config);
    model_config_free(&world->draft_config);
}

static void expect(const struct subject *subject) {
    run_world(&expected, subject, (struct model_ranks){0}, CPU);
    assert_true(expected.logits[STEPS - 1][subject->draft ? DEEPER_DRAFT : TARGET][0][0] != 0);
}

static const struct world *assert_same(struct model_ranks ranks, enum hardware hardware) {
    static struct world world;
    run_world(&world, expected.subject, ranks, hardware);
    const char *a = (const char *)world.logits, *b = (const char *)expected.logits;
    if (memcmp(a, b, sizeof world.logits) != 0)
        fail_msg(
            "%s differs on %d stages of %d ranks, in %d groups of attention and %d of experts, dispatch %d",
            world.subject->family, ranks.stages, ranks.size, ranks.attention_groups, ranks.expert_groups,
            ranks.dispatch);
    assert_true(world.whole_bytes == expected.whole_bytes);
    return &world;
}

static void assert_same_in_every_mode(const struct subject *subject) {
    static const struct model_ranks mixtures[] = {
        {.size = 4, .attention_groups = 2, .expert_groups = 2},
        {.size = 6, .attention_groups = 2, .expert_groups = 3, .head_by_group = true},
        {.size = 4, .stages = 2, .attention_groups = 2, .dispatch = DISPATCH_AUTO, .overlap_shared = true},
        {.size = 3, .stages = 3, .whole_embedding = true},
    };
    expect(subject);
    for (int n = 2; n <= 5; n += n - 1) {
        assert_same((struct model_ranks){.size = n}, CPU);
        assert_same((struct model_ranks){.stages = n}, CPU);
        assert_same((struct model_ranks){.size = n, .attention_groups = n, .head_by_group = n == 3}, CPU);
        if (strstr(subject->family, "experts") == NULL) continue;
        assert_same((struct model_ranks){.size = n, .expert_groups = n}, CPU);
        for (enum dispatch_mode mode = DISPATCH_NORMAL; mode <= DISPATCH_LOW_LATENCY; mode++) {
            assert_same((struct model_ranks){.size = n, .dispatch = mode, .overlap_shared = n != 3}, CPU);
            assert_same(
                (struct model_ranks){
                    .size = n, .attention_groups = n, .dispatch = mode, .head_by_group = n != 3},
                CPU);
        }
    }
    for (size_t i = 0; i < COUNT_OF(mixtures); i++) assert_same(mixtures[i], i % 2 ? CPU : CPU_WITH_COPIES);
}

/* ---- Tests ---- */

static void dense_models_give_the_bits_of_one_rank(void **state) {
    (void)state;
    assert_same_in_every_mode(&(struct subject){.family = llama, .draft = llama, .eagle = &third_eagle});
    assert_same_in_every_mode(&(struct subject){
        .family = many_heads, .quantization = "mxfp4", .draft = llama, .eagle = &first_eagle});
    assert_same_in_every_mode(&(struct subject){.family = one_head, .draft = many_heads});
}

static void mixtures_give_the_bits_of_one_rank(void **state) {
    (void)state;
    assert_same_in_every_mode(&(struct subject){.family = granite, .draft = llama, .eagle = &third_eagle});
    assert_same_in_every_mode(&(struct subject){.family = shared_experts, .quantization = "w8a8_int8"});
    assert_same_in_every_mode(&(struct subject){.family = sinks});
    assert_same_in_every_mode(
        &(struct subject){.family = latent, .quantization = "w4a8_int8", .draft = granite});
}

static void an_images_rows_pass_through_every_mode(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(features); i++) features[i] = sinf((float)i);
    expect(&(struct subject){.family = wide_experts});
    const float blind = expected.logits[1][TARGET][0][0];
    assert_same_in_every_mode(
        &(struct subject){.family = wide_experts, .draft = llama, .eagle = &third_eagle, .sees = true});
    assert_true(expected.logits[1][TARGET][0][0] != blind);
}

static void neither_heads_nor_blocks_need_divide(void **state) {
    (void)state;
    expect(&(struct subject){.family = many_heads});
    for (int size = 6; size <= 12; size++) assert_same((struct model_ranks){.size = size}, CPU);
    expect(&(struct subject){.family = wide_experts, .quantization = "w4a8_int8", .block = 128});
    assert_same((struct model_ranks){.size = 4}, CPU);
    assert_same((struct model_ranks){.size = 7}, CPU);
}

static void a_rank_keeps_only_its_share(void **state) {
    (void)state;
    expect(&(struct subject){.family = granite});
    const struct model_ranks halves[] = {{.size = 2}, {.size = 2, .dispatch = DISPATCH_NORMAL}};
    for (size_t i = 0; i < COUNT_OF(halves); i++) {
        const struct world *world = assert_same(halves[i], CPU);
        for (int rank = 0; rank < 2; rank++) {
            assert_true(world->kept_bytes[rank] <= 0.53 * expected.kept_bytes[0]);
            assert_int_equal(2 * world->kv_values[rank], expected.kv_values[0]);
        }
    }
    const struct world *world = assert_same((struct model_ranks){.stages = LAYERS}, CPU);
    assert_true(world->kept_bytes[1] == (expected.kept_bytes[0] - 2 * VOCAB * HIDDEN) / LAYERS);
    assert_int_equal(LAYERS * world->kv_values[1], expected.kv_values[0]);
}

static void rounds_and_bytes_are_as_documented(void **state) {
    enum { HALF_ROW = HIDDEN / 2 * sizeof(float), INNER_ROW = 24 * sizeof(float), TOP_K = 2 };
    (void)state;
    expect(&(struct subject){.family = granite});
    struct model_ranks ranks = {.size = 2, .whole_embedding = true};
    const struct link_traffic *traffic = assert_same(ranks, CPU)->traffic;
    assert_int_equal(traffic[DECODE].collectives, 4 * LAYERS);
    assert_int_equal(traffic[DECODE].bytes, SEQUENCES * LAYERS * (3 * HALF_ROW + TOP_K * INNER_ROW));

    traffic = assert_same((struct model_ranks){.stages = 2}, CPU)->traffic;
    assert_int_equal(traffic[DECODE].collectives, 1);
    assert_int_equal(traffic[DECODE].bytes, SEQUENCES * 2 * HALF_ROW);

    /* In the prefill, and in the decode. */
    const int rounds[][2] = {
        [DISPATCH_NORMAL] = {3, 3}, [DISPATCH_LOW_LATENCY] = {2, 2}, [DISPATCH_AUTO] = {3, 2}};
    ranks.attention_groups = 2;
    ranks.head_by_group = true;
    for (ranks.dispatch = DISPATCH_NORMAL; ranks.dispatch <= DISPATCH_AUTO; ranks.dispatch++) {
        traffic = assert_same(ranks, CPU)->traffic;
        assert_int_equal(traffic[1].collectives, rounds[ranks.dispatch][0] * LAYERS);
        assert_int_equal(traffic[DECODE].collectives, rounds[ranks.dispatch][1] * LAYERS);
    }
    ranks.dispatch = DISPATCH_AUTO;
    ranks.dispatch_capacity = 1;
    assert_int_equal(assert_same(ranks, CPU)->traffic[DECODE].collectives, 3 * LAYERS);
}

/* The first rank has the last step's one token, and sends its row in the layers where it chooses the second
 * expert. It is sent no rows, so it returns none. */
static void rows_go_as_int8_only_to_experts_that_take_it(void **state) {
    (void)state;
    const char *const schemes[] = {"w8a8_int8", "mxfp8"};
    for (int i = 0; i < 2; i++) {
        expect(&(struct subject){.family = wide_experts, .quantization = schemes[i]});
        for (enum dispatch_mode mode = DISPATCH_NORMAL; mode <= DISPATCH_LOW_LATENCY; mode++) {
            const struct model_ranks ranks = {
                .size = 2, .attention_groups = 2, .dispatch = mode, .head_by_group = true};
            const size_t row = i ? HIDDEN * sizeof(float) : int8_row_bytes(HIDDEN);
            const size_t numbers = LAYERS * sizeof(int32_t) * (mode == DISPATCH_NORMAL ? 2 : 1);
            const size_t rows = assert_same(ranks, CPU)->traffic[STEPS - 1].bytes - numbers;
            assert_true(rows % row == 0 && rows > 0 && rows < LAYERS * row);
        }
    }
}

static void shared_experts_run_while_outputs_return_only_if_asked(void **state) {
    (void)state;
    struct model_ranks ranks = {.size = 2, .dispatch = DISPATCH_AUTO};
    expect(&(struct subject){.family = shared_experts});
    assert_int_equal(assert_same(ranks, CPU_WITH_COPIES)->overlaps[0], 0);
    ranks.overlap_shared = true;
    /* The first step has no outputs, and so no last layer. */
    assert_int_equal(assert_same(ranks, CPU_WITH_COPIES)->overlaps[0], STEPS * LAYERS - 1);
}

static void an_int8_row_rounds_as_it_did_before_it_was_packed(void **state) {
    enum { WIDTH = 37 };
    (void)state;
    const float magnitudes[] = {0, 1e-44f, 1e-37f, 2e-36f, 1, 3e38f, INFINITY, NAN};
    for (uint64_t seed = 0; seed < 4000; seed++) {
        float values[WIDTH], unpacked[WIDTH];
        char packed[2][WIDTH + sizeof(float)];
        const float magnitude = magnitudes[seed % COUNT_OF(magnitudes)];
        for (int i = 0; i < WIDTH; i++)
            values[i] = magnitude * ((float)(random_at(seed, i) % 20001) / 10000 - 1);
        int8_row_pack(values, WIDTH, packed[0]);
        int8_row_unpack(packed[0], WIDTH, unpacked);
        int8_row_pack(unpacked, WIDTH, packed[1]);
        assert_int_equal(isfinite(unpacked[0]) != 0, isfinite(magnitude) != 0);
        if (magnitude > 1e-35f && isfinite(magnitude))
            assert_memory_equal(packed[0], packed[1], sizeof(float));
        assert_memory_equal(packed[0] + sizeof(float), packed[1] + sizeof(float), WIDTH);
    }
}

static void accelerators_pick_together_or_not_at_all(void **state) {
    (void)state;
    const struct model_ranks modes[] = {
        {.size = 3},
        {.size = 4,
         .attention_groups = 2,
         .dispatch = DISPATCH_AUTO,
         .head_by_group = true,
         .overlap_shared = true},
    };
    expect(&(struct subject){.family = shared_experts});
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        for (enum hardware hardware = ACCELERATOR; hardware <= MIXED; hardware++) {
            const struct world *world = assert_same(modes[i], hardware);
            for (int rank = 0; rank < modes[i].size; rank++)
                assert_int_equal(world->picked[rank], hardware == ACCELERATOR);
        }
    }
}

static void a_failed_rank_says_so_and_keeps_no_other_waiting(void **state) {
    (void)state;
    const struct model_ranks modes[] = {{.size = 2, .expert_groups = 2},
                                        {.size = 2, .dispatch = DISPATCH_NORMAL},
                                        {.size = 2, .dispatch = DISPATCH_LOW_LATENCY}};
    expect(&(struct subject){.family = granite});
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        for (failing_read = 1; failing_read <= 7; failing_read++) { /* each of a layer's */
            const struct world *world = assert_same(modes[i], FAILING);
            assert_int_equal(world->failures[0].status, UD_OK);
            assert_string_equal(world->failures[1].message, "a core fell over");
        }
    }
}

static void impossible_places_are_refused(void **state) {
    (void)state;
    const struct {
        struct model_ranks ranks;
        const char *words;
    } cases[] = {
        {{.stages = LAYERS + 1}, "--pp-size is 6, but each stage needs a layer and the model has 5"},
        {{.size = MAX_STAGE_RANKS + 1}, "--tp-size is 257"},
        {{.size = 4, .attention_groups = 3}, "3 groups of attention"},
        {{.size = 4, .expert_groups = 3}, "3 groups of experts"},
    };
    struct model_config config;
    read_config(&config, llama, LAYERS);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ud_error error;
        assert_null(model_plan_share(&(struct model_source){.config = &config}, &cases[i].ranks, &error));
        assert_non_null(strstr(error.message, cases[i].words));
    }
    model_config_free(&config);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dense_models_give_the_bits_of_one_rank),
        cmocka_unit_test(mixtures_give_the_bits_of_one_rank),
        cmocka_unit_test(an_images_rows_pass_through_every_mode),
        cmocka_unit_test(neither_heads_nor_blocks_need_divide),
        cmocka_unit_test(a_rank_keeps_only_its_share),
        cmocka_unit_test(rounds_and_bytes_are_as_documented),
        cmocka_unit_test(rows_go_as_int8_only_to_experts_that_take_it),
        cmocka_unit_test(shared_experts_run_while_outputs_return_only_if_asked),
        cmocka_unit_test(an_int8_row_rounds_as_it_did_before_it_was_packed),
        cmocka_unit_test(accelerators_pick_together_or_not_at_all),
        cmocka_unit_test(a_failed_rank_says_so_and_keeps_no_other_waiting),
        cmocka_unit_test(impossible_places_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
