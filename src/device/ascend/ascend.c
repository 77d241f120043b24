/* Opening and closing a card, and the table of its operations. */
#include "device/ascend/ascend.h"

#include <stdio.h>
#include <stdlib.h>

#include "device/ascend/graphs.h"

enum { STEP_ROWS = 4096 };

/* The rest is for workspaces and graphs, whose sizes CANN tells only when they are used. */
static const double POOL_SHARE = 0.85;

static void clear(struct device *device) {
    struct npu *npu = npu_of(device);
    if (npu->context) npu_await_all(npu);
    if (npu->notes.broken) { /* they may still hold work that uses what is freed here */
        npu_destroy_stream(npu, &npu->stream);
        if (npu->side) npu_destroy_stream(npu, &npu->side->stream);
    }
    graphs_free(npu);
    npu_release_all(npu);
    buffer_free(&npu->packing);
    npu->rotation = (struct rotation){0};
    npu->plans = NULL;
    memset(npu->used, 0, sizeof npu->used);
    work_clear(&npu->notes);
}

static void close_device(struct device *device) {
    struct npu *npu = npu_of(device);
    npu->lasting_count = 0;
    clear(device);
    npu_destroy_stream(npu, &npu->stream);
    peers_leave_all(npu);
    if (npu->chip) npu->cann.aclrtResetDevice(npu->card);
    free(npu->owned);
    free(npu);
}

static bool set_dtype(struct device *device, enum dtype dtype, bool chosen, ud_error *error) {
    struct npu *npu = npu_of(device);
    if (dtype == DTYPE_F32 && chosen)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "--dtype float32 is not offered on --device npu; use bfloat16 or float16");
    device->kv_dtype = npu->dtype = dtype == DTYPE_F16 ? DTYPE_F16 : DTYPE_BF16;
    npu->type = type_of_dtype(npu->dtype);
    return true;
}

static bool reserve(struct device *device, int max_rows, struct head_shape widest, ud_error *error) {
    struct npu *npu = npu_of(device);
    buffer_free(&npu->packing);
    npu->tokens = npu_allocate(npu, ACL_INT32, SHAPE(max_rows));
    npu->slots = npu_allocate(npu, ACL_INT32, SHAPE(max_rows));
    if (widest.heads) attention_reserve(npu, max_rows);
    graphs_reserve(npu, max_rows);
    npu_await_all(npu);
    return npu_take_failure(npu, error);
}

static void report_work(const struct device *device, struct work_report *report) {
    const struct npu *npu = (const struct npu *)device;
    *report = work_report_of(&npu->notes);
    for (int i = 0; i < OPERATOR_COUNT && report->operator_count < MAX_REPORTED_OPERATORS; i++)
        if (npu->used[i]) report->operators[report->operator_count++] = cann_operators[i].name;
}

static void avoid_operator(struct device *device, const char *name, bool avoid) {
    for (int i = 0; i < OPERATOR_COUNT; i++)
        if (strcmp(name, cann_operators[i].name) == 0) npu_of(device)->avoided[i] = avoid;
}

static const struct vision_ops vision_ops = {
    .layer_norm = npu_layer_norm,
    .gelu = npu_gelu,
    .rotate_patches = npu_rotate_patches,
    .place_rows = npu_place_rows,
    .attend_patches = npu_attend_patches,
};

static const struct device_ops ops = {
    .close = close_device,
    .clear = clear,
    .measure_limits = npu_measure_limits,
    .set_dtype = set_dtype,
    .report_work = report_work,
    .avoid_operator = avoid_operator,
    .load_vector = npu_load_vector,
    .load_matrix = npu_load_matrix,
    .new_buffer = npu_new_buffer,
    .new_routes = npu_new_routes,
    .new_groups = npu_new_groups,
    .page_bytes = npu_page_bytes,
    .new_kv = npu_new_kv,
    .reserve = reserve,
    .write_rows = npu_write_rows,
    .read_rows = npu_read_rows,
    .write_routes = npu_write_routes,
    .write_groups = npu_write_groups,
    .read_routes = npu_read_routes,
    .read_groups = npu_read_groups,
    .begin_step = npu_begin_step,
    .begin_repeat = npu_begin_repeat,
    .end_repeat = npu_end_repeat,
    .embed = npu_embed,
    .gather_rows = npu_gather_rows,
    .copy_columns = npu_copy_columns,
    .add_norm = npu_add_norm,
    .linear = npu_linear,
    .split_qkv = npu_split_qkv,
    .split_latent = npu_split_latent,
    .attention = npu_attention,
    .copy_kv = npu_copy_kv,
    .route = npu_route,
    .permute = npu_permute,
    .grouped_linear = npu_grouped_linear,
    .combine = npu_combine,
    .mlp = npu_mlp,
    .vision = &vision_ops,
    .join = npu_join,
    .exchange = npu_exchange,
    .finish_exchange = npu_finish_exchange,
    .new_picks = npu_new_picks,
    .pick_tokens = npu_pick_tokens,
    .send_picks = npu_send_picks,
    .read_picks = npu_read_picks,
};

struct card {
    char name[48];
    size_t free_memory, memory;
};

/* On success the caller resets the card. */
static bool take_card(const struct cann *cann, int number, struct card *card, ud_error *error) {
    int code = cann->aclrtSetDevice(number);
    if (code != 0) {
        cann_explain(cann, "aclrtSetDevice", code, UD_ERR_IO, error);
        return FAIL_IN(error, "cannot use card %d", number);
    }
    const char *name = cann->aclrtGetSocName();
    snprintf(card->name, sizeof card->name, "%s", name ? name : "an unnamed chip");
    code = cann->aclrtGetMemInfo(ACL_HBM_MEM, &card->free_memory, &card->memory);
    if (!cann_chip(card->name))
        error_set(error, UD_ERR_UNSUPPORTED,
                  "card %d is %s, but Updraft runs on Ascend910B1 to B4, Ascend910_93 and Ascend950; use "
                  "--device cpu",
                  number, card->name);
    else if (code != 0)
        cann_explain(cann, "aclrtGetMemInfo", code, UD_ERR_IO, error);
    else
        return true;
    cann->aclrtResetDevice(number);
    return false;
}

static bool open_card(struct npu *npu, const struct device_options *options, ud_error *error) {
    const struct cann *cann = &npu->cann;
    struct card card;
    if (!cann_load(&npu->cann, options->toolkit_home, error)) return false;
    if (cann->cards == 0)
        return FAIL(error, UD_ERR_IO, "CANN sees no card; check npu-smi info and ASCEND_RT_VISIBLE_DEVICES");
    if ((uint32_t)npu->card >= cann->cards)
        return FAIL(error, UD_ERR_INVALID,
                    "card %d is asked for, but the visible cards are 0 to %u; each rank on a host takes one, "
                    "from --base-gpu-id on",
                    npu->card, cann->cards - 1);
    if (!take_card(cann, npu->card, &card, error)) return false;
    npu->chip = cann_chip(card.name);
    npu->base.free_memory = card.free_memory;
    snprintf(npu->base.details, sizeof npu->base.details, "%s, card %d, CANN %.20s", card.name, npu->card,
             cann->release);

    npu_check(npu, "aclrtGetCurrentContext", cann->aclrtGetCurrentContext(&npu->context));
    /* Without this a row's product depends on its place in the batch. Releases before 8.5 refuse it. */
    if (cann->aclrtCtxSetSysParamOpt && cann->aclrtCtxSetSysParamOpt(ACL_OPT_STRONG_CONSISTENCY, 1) != 0 &&
        cann->aclGetRecentErrMsg)
        cann->aclGetRecentErrMsg();
    npu->stream = npu_new_stream(npu);
    npu->causal_mask = attention_new_causal_mask(npu);
    npu->lasting_count = npu->owned_count;
    return npu_take_failure(npu, error) && set_dtype(&npu->base, DTYPE_BF16, false, error);
}

struct device *ascend_open(const struct device_options *options, ud_error *error) {
    struct npu *npu = allocate_zeroed(1, sizeof *npu, "the Ascend device", error);
    if (!npu) return NULL;
    npu->base = (struct device){.ops = &ops,
                                .name = "npu",
                                .pool_share = POOL_SHARE,
                                .page_multiple = PAGE_SIZE_TOKENS,
                                .max_page_size = PAGE_SIZE_TOKENS,
                                .step_rows = STEP_ROWS};
    npu->card = options->card;
    npu->pool = options->pool;
    npu->logger = options->logger;
    npu->max_graph_rows = options->max_graph_rows;
    if (open_card(npu, options, error)) return &npu->base;
    close_device(&npu->base);
    return NULL;
}

static void describe_cards(const struct cann *cann, struct buffer *text) {
    if (cann->cards == 0) buffer_append_string(text, "  cards: none\n");
    for (int number = 0; (uint32_t)number < cann->cards; number++) {
        struct card card;
        ud_error error;
        if (!take_card(cann, number, &card, &error)) {
            buffer_printf(text, "  card %d: %s\n", number, error.message);
            continue;
        }
        buffer_printf(text, "  card %d: %s, %.1f of %.1f GB free\n", number, card.name,
                      (double)card.free_memory / 1e9, (double)card.memory / 1e9);
        cann->aclrtResetDevice(number);
    }
}

void ascend_describe(const struct device_options *options, struct buffer *text) {
    struct cann cann;
    ud_error error;
    if (!cann_load(&cann, options->toolkit_home, &error)) {
        buffer_printf(text, "  %s\n", error.message);
        return;
    }
    buffer_printf(text, "  CANN release: %s\n  libraries: %s, in %s\n  missing:", cann.release,
                  cann.libraries, cann.folder);
    const size_t before = text->length;
    for (int i = 0; i < OPERATOR_COUNT; i++)
        if (!cann.operators[i].prepare) buffer_printf(text, " %s", cann_operators[i].name);
    if (cann.missing_for_graphs) buffer_printf(text, " %s", cann.missing_for_graphs);
    if (!cann_load_hccl(&cann, &error)) buffer_append_string(text, " HCCL");
    buffer_append_string(text, text->length == before ? " nothing\n" : "\n");
    describe_cards(&cann, text);
}
