/* Turns a batch into attention calls, with their lengths, page tables and masks. */
#include "device/ascend/attention.h"

enum {
    CAUSAL_MASK_SIDE = 2048, /* CANN takes this one mask for any length */
    MAX_LATENT_ROWS = 16,
    KEPT_PLANS = 4,
};

/* Consecutive rows of one sequence, and the run of its indices that they may see. */
struct piece {
    const struct batch_sequence *sequence;
    int first_row, rows;
    int first_index; /* the start of a page */
    int keys, pages;
};

struct kept_plan {
    struct attention_plan plan;
    int64_t *lengths; /* two for each piece */

    /* What it is for. */
    enum attention_way way;
    const struct device_kv *cache;
    int window, heads;
};

struct attention_plans {
    struct piece *pieces;
    struct kept_plan kept[KEPT_PLANS];
    int made; /* in this step */
};

struct planner {
    struct npu *npu;
    const struct batch *batch;
    const struct attention_op *op;
    enum attention_way way;
};

bool attention_has_tree(const struct batch *batch) {
    for (int i = 0; i < batch->sequence_count; i++)
        if (batch->sequences[i].paths) return true;
    return false;
}

struct view attention_new_causal_mask(struct npu *npu) {
    enum { BAND_ROWS = 128 };
    const struct view mask = npu_allocate(npu, ACL_INT8, SHAPE(CAUSAL_MASK_SIDE, CAUSAL_MASK_SIDE));
    char(*band)[CAUSAL_MASK_SIDE] = npu_allocate_host(npu, BAND_ROWS, sizeof *band);
    for (int first = 0; band && first < CAUSAL_MASK_SIDE; first += BAND_ROWS) {
        memset(band, 1, BAND_ROWS * sizeof *band);
        for (int row = 0; row < BAND_ROWS; row++) memset(band[row], 0, first + row + 1);
        npu_store(npu, view_narrow(mask, 0, first, BAND_ROWS), band);
    }
    return mask;
}

void attention_reserve(struct npu *npu, int max_rows) {
    struct attention_plans *plans = npu->plans = npu_allocate_host(npu, 1, sizeof *plans);
    if (!plans) return;
    plans->pieces = npu_allocate_host(npu, max_rows, sizeof *plans->pieces);
    for (int i = 0; i < KEPT_PLANS; i++) {
        plans->kept[i].plan.calls = npu_allocate_host(npu, max_rows, sizeof(struct attention_call));
        plans->kept[i].lengths = npu_allocate_host(npu, max_rows, 2 * sizeof(int64_t));
    }
}

void attention_forget_plans(struct npu *npu) {
    npu->inputs.used = 0;
    if (npu->plans) npu->plans->made = 0;
}

static int first_seen(const struct planner *planner, int row) {
    return planner->op->window ? MAX(planner->batch->indices[row] + 1 - planner->op->window, 0) : 0;
}

static int end_seen(const struct planner *planner, int row) {
    return planner->batch->indices[row] + 1;
}

/* The place of a page in a list, searched from its end; -1 if it is not there. */
static int find_page(const int32_t *pages, int count, int32_t page) {
    while (count > 0 && pages[count - 1] != page) count--;
    return count - 1;
}

/* Returns how many there are. A tree's table goes on with the pages that its nodes lie in. */
static int list_pages(const struct planner *planner, const struct piece *piece, int32_t *pages) {
    const struct batch_sequence *sequence = piece->sequence;
    int count = DIV_UP(sequence->paths ? sequence->tree_start : piece->keys, PAGE_SIZE_TOKENS);
    memcpy(pages, sequence->pages + piece->first_index / PAGE_SIZE_TOKENS, count * sizeof *pages);
    for (int row = piece->first_row; sequence->paths && row < piece->first_row + piece->rows; row++) {
        for (int depth = 0; depth <= planner->batch->indices[row] - sequence->tree_start; depth++) {
            const int32_t page = sequence->paths[row - sequence->first_row][depth] / PAGE_SIZE_TOKENS;
            if (find_page(pages, count, page) < 0) pages[count++] = page;
        }
    }
    return count;
}

static int rows_at_once(const struct planner *planner, const struct batch_sequence *sequence) {
    const int keys = end_seen(planner, sequence->first_row + sequence->row_count - 1);
    return planner->way == WAY_LATENT     ? MAX_LATENT_ROWS
           : planner->way == WAY_COMPOSED ? MAX(MAX_COMPOSED_SCORES / planner->op->shape.heads / keys, 1)
                                          : sequence->row_count;
}

static int cut_pieces(const struct planner *planner, struct piece *pieces) {
    const struct device_kv *cache = planner->op->kv.cache;
    int count = 0;
    for (int i = 0; i < planner->batch->sequence_count; i++) {
        const struct batch_sequence *sequence = &planner->batch->sequences[i];
        for (int row = sequence->first_row, end = row + sequence->row_count; row < end;
             row += pieces[count++].rows) {
            struct piece *piece = &pieces[count];
            *piece = (struct piece){.sequence = sequence,
                                    .first_row = row,
                                    .rows = MIN(rows_at_once(planner, sequence), end - row)};
            if (!sequence->paths)
                piece->first_index = first_seen(planner, row) / PAGE_SIZE_TOKENS * PAGE_SIZE_TOKENS;
            piece->keys = end_seen(planner, row + piece->rows - 1) - piece->first_index;
            piece->pages = sequence->paths ? list_pages(planner, piece, cache->page_list)
                                           : DIV_UP(piece->keys, PAGE_SIZE_TOKENS);
            if (sequence->paths) piece->keys = piece->pages * PAGE_SIZE_TOKENS;
        }
    }
    return count;
}

/* CANN ignores a window when there is one row. */
static bool needs_mask(const struct planner *planner, const struct piece *piece) {
    return planner->way == WAY_COMPOSED || piece->sequence->paths ||
           (planner->op->window && piece->rows == 1 && planner->way != WAY_RAGGED);
}

/* How many pieces go into one call. CANN wants no more pages listed than the cache has, which shared prefixes
 * could break. */
static int count_joined(const struct planner *planner, const struct piece *pieces, int count) {
    const struct device_kv *cache = planner->op->kv.cache;
    int joined = 1;
    for (int pages = pieces->pages; planner->way != WAY_COMPOSED && joined < MIN(count, MAX_PIECES_PER_CALL);
         joined++) {
        const struct piece *next = &pieces[joined];
        const bool alike =
            next->rows == pieces->rows && needs_mask(planner, next) == needs_mask(planner, pieces);
        if ((planner->way != WAY_RAGGED && !alike) || (pages += next->pages) > cache->pages) break;
    }
    return joined;
}

static void uncover_row(const struct planner *planner, const struct piece *piece, int row,
                        const int32_t *pages, char *hidden) {
    const struct batch_sequence *sequence = piece->sequence;
    const int first = first_seen(planner, row),
              end = sequence->paths ? sequence->tree_start : end_seen(planner, row);
    if (first < end) memset(hidden + first - piece->first_index, 0, end - first);
    for (int index = MAX(first, end); sequence->paths && index <= planner->batch->indices[row]; index++) {
        const int32_t slot = sequence->paths[row - sequence->first_row][index - sequence->tree_start];
        hidden[find_page(pages, piece->pages, slot / PAGE_SIZE_TOKENS) * PAGE_SIZE_TOKENS +
               slot % PAGE_SIZE_TOKENS] = 0;
    }
}

/* While a graph is captured nothing is sent: its attention is launched again, from a new plan, before it
 * runs. */
static void send_inputs(const struct planner *planner, const struct piece *pieces,
                        struct attention_call *call) {
    struct npu *npu = planner->npu;
    int columns = 0;
    for (int i = 0; i < call->pieces; i++) columns = MAX(columns, pieces[i].pages);
    const int64_t keys = (int64_t)columns * PAGE_SIZE_TOKENS;
    call->page_table = npu_take(npu, &npu->inputs, ACL_INT32, SHAPE(call->pieces, columns));
    if (needs_mask(planner, pieces))
        call->mask = npu_take(npu, &npu->inputs, ACL_INT8, SHAPE(call->pieces, 1, pieces->rows, keys));
    int32_t *table = npu_stage(npu, call->page_table);
    char *hidden = view_exists(call->mask) ? npu_stage(npu, call->mask) : NULL;
    if (npu->capturing || npu_failed(npu)) return;

    memset(table, 0, view_bytes(call->page_table));
    if (hidden) memset(hidden, 1, view_bytes(call->mask));
    for (int i = 0; i < call->pieces; i++) {
        int32_t *pages = table + (size_t)i * columns;
        list_pages(planner, &pieces[i], pages);
        for (int row = pieces[i].first_row; hidden && row < pieces[i].first_row + pieces[i].rows; row++)
            uncover_row(planner, &pieces[i], row, pages, hidden + (row - call->first_row) * keys);
    }
    npu_send(npu, call->page_table, table);
    if (hidden) npu_send(npu, call->mask, hidden);
}

static void make_plan(const struct planner *planner, struct kept_plan *kept) {
    struct piece *pieces = planner->npu->plans->pieces;
    const int count = cut_pieces(planner, pieces);
    int64_t *query_lengths = kept->lengths, *key_lengths = kept->lengths + count;
    kept->plan.call_count = 0;
    for (int first = 0; first < count;) {
        struct attention_call *call = &kept->plan.calls[kept->plan.call_count++];
        *call = (struct attention_call){
            .first_row = pieces[first].first_row,
            .pieces = count_joined(planner, pieces + first, count - first),
            .query_lengths = query_lengths + first,
            .key_lengths = key_lengths + first,
        };
        send_inputs(planner, pieces + first, call);
        for (const int end = first + call->pieces; first < end; first++) {
            call->rows += pieces[first].rows;
            query_lengths[first] = planner->way == WAY_RAGGED ? call->rows : pieces[first].rows;
            key_lengths[first] = pieces[first].keys;
        }
    }
}

struct attention_plan attention_plan(struct npu *npu, const struct batch *batch,
                                     const struct attention_op *op, enum attention_way way) {
    struct attention_plans *plans = npu->plans;
    for (int i = 0; i < MIN(plans->made, KEPT_PLANS); i++) {
        const struct kept_plan *kept = &plans->kept[i];
        if (kept->way == way && kept->cache == op->kv.cache && kept->window == op->window &&
            kept->heads == op->shape.heads)
            return kept->plan;
    }
    if (npu->capturing && plans->made >= KEPT_PLANS)
        work_refuse(&npu->notes, "the layers have more than %d kinds of attention", KEPT_PLANS);
    struct kept_plan *kept = &plans->kept[plans->made++ % KEPT_PLANS];
    *kept = (struct kept_plan){kept->plan, kept->lengths, way, op->kv.cache, op->window, op->shape.heads};
    make_plan(&(struct planner){npu, batch, op, way}, kept);
    return kept->plan;
}
