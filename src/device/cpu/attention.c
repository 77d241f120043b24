/* Spreads attention over the threads, and merges each query's blocks in the order of their indices.
 *
 * A task is usually a whole tile. A tile that is too large a share of the work to keep the threads even, as
 * in a long decode, is split: a task is then one of its blocks, whose result is kept, and whoever finishes
 * the last merges them. If the results would not all fit, the blocks run in waves. The arithmetic is the same
 * either way. */
#include <math.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "device/cpu/attention_block.h"

enum {
    TILE_QUERIES = 48,
    SHARES_PER_THREAD = 4, /* a tile with more than one such share of the work is split */
    KEPT_QUERIES_PER_THREAD = 2048,
    MEMORY_BOUND_QUERIES = 4, /* fewer cost as much, since reading the block is what takes the time */
};

struct thread_scratch {
    struct block_scratch block;
    struct attention_sums part, total;
    const struct query_tile *loaded; /* whose queries `block` holds */
    char separation[CACHE_LINE];
};

/* Its first kept result is the running total; the others are this wave's blocks. */
struct split_tile {
    alignas(CACHE_LINE) atomic_int blocks_left;
    const struct query_tile *tile;
    size_t first_kept;
    int first_task, blocks; /* of this wave */
};

struct attention_scratch {
    struct query_tile *tiles;
    struct thread_scratch *threads;
    struct split_tile *splits;
    struct attention_sums kept; /* a result for each query and block of the split tiles */
    size_t kept_capacity;
};

struct attention_job {
    struct attention_call call;
    const struct attention_scratch *scratch;
    int tile_count;
    double split_above; /* in cost */
    int split_count, split_tasks;
    int wave_start, wave_size; /* in blocks of each split tile */
};

static bool reserve_sums(struct arena *arena, size_t queries, int value_stride, struct attention_sums *sums,
                         ud_error *error) {
    return (sums->softmax = arena_alloc(arena, queries, sizeof *sums->softmax, "attention", error)) &&
           (sums->values = arena_alloc(arena, queries, value_stride * sizeof(float), "attention", error));
}

static bool reserve_thread(struct arena *arena, struct head_shape widest, struct thread_scratch *scratch,
                           ud_error *error) {
    struct strip_shape strip = strip_shape_of(widest, DTYPE_F32);
    size_t queries = MAX(TILE_QUERIES, widest.heads), key_bytes = widest.key_size * sizeof(float);
    struct block_scratch *block = &scratch->block;
    return (block->queries = arena_alloc(arena, queries, key_bytes, "attention", error)) &&
           (block->scores = arena_alloc(arena, queries, BLOCK * sizeof(float), "attention", error)) &&
           (block->strips =
                arena_alloc(arena, BLOCK_STRIPS, strip.key_bytes + strip.value_bytes, "attention", error)) &&
           reserve_sums(arena, queries, strip.value_stride, &scratch->part, error) &&
           reserve_sums(arena, queries, strip.value_stride, &scratch->total, error);
}

bool cpu_reserve_attention(struct cpu_device *cpu, int max_rows, struct head_shape widest, ud_error *error) {
    struct arena *arena = &cpu->scratch;
    size_t threads = thread_pool_size(cpu->pool), max_tiles = (size_t)max_rows * widest.kv_heads;
    struct attention_scratch *scratch = cpu->attention =
        arena_alloc(arena, 1, sizeof *scratch, "attention", error);
    if (!scratch) return false;
    /* At the least, a total and one block for every tile that can be split. */
    scratch->kept_capacity =
        threads * MAX(KEPT_QUERIES_PER_THREAD, 2 * SHARES_PER_THREAD * MAX(TILE_QUERIES, widest.heads));
    bool reserved =
        (scratch->tiles = arena_alloc(arena, max_tiles, sizeof *scratch->tiles, "attention", error)) &&
        (scratch->threads = arena_alloc(arena, threads, sizeof *scratch->threads, "attention", error)) &&
        (scratch->splits =
             arena_alloc(arena, threads * SHARES_PER_THREAD, sizeof *scratch->splits, "attention", error)) &&
        reserve_sums(arena, scratch->kept_capacity, ROUND_UP(widest.value_size, 16), &scratch->kept, error);
    for (size_t i = 0; reserved && i < threads; i++)
        reserved = reserve_thread(arena, widest, &scratch->threads[i], error);
    return reserved;
}

/* Rescales a softmax in progress to take in `part`, and gives the factors for the two sides' values. */
static void merge_softmax(struct softmax_sum *total, struct softmax_sum part, float *total_scale,
                          float *part_scale) {
    bool part_leads = part.max > total->max;
    float shrink = expf(-fabsf(part.max - total->max));
    *total_scale = part_leads ? shrink : 1;
    *part_scale = part_leads ? 1 : shrink;
    *total = (struct softmax_sum){part_leads ? part.max : total->max,
                                  total->sum * *total_scale + part.sum * *part_scale};
}

static void merge(const struct attention_call *call, int queries, struct attention_sums total,
                  struct attention_sums part) {
    const size_t stride = call->strip.value_stride;
    for (int query = 0; query < queries; query++) {
        float *total_values = total.values + query * stride, *part_values = part.values + query * stride;
        if (part.softmax[query].sum == 0) continue;
        if (total.softmax[query].sum == 0) {
            total.softmax[query] = part.softmax[query];
            memcpy(total_values, part_values, stride * sizeof(float));
            continue;
        }
        float total_scale, part_scale;
        merge_softmax(&total.softmax[query], part.softmax[query], &total_scale, &part_scale);
        call->kernels->blend(total_values, total_scale, part_values, part_scale, (int)stride);
    }
}

static void write_output(const struct attention_call *call, const struct query_tile *tile,
                         struct attention_sums total) {
    const struct attention_op *op = call->op;
    for (int query = 0; query < tile->row_count * call->group; query++) {
        size_t head = (size_t)tile->kv_head * call->group + query % call->group;
        struct softmax_sum softmax = total.softmax[query];
        float scale = 1, unused;
        if (op->sinks)
            merge_softmax(&softmax, (struct softmax_sum){op->sinks->values[head], 1}, &scale, &unused);
        call->kernels->scale(buffer_row(op->out, tile->first_row + query / call->group) +
                                 head * op->shape.value_size,
                             total.values + (size_t)query * call->strip.value_stride, scale / softmax.sum,
                             op->shape.value_size);
    }
}

static void run_block(const struct attention_job *job, const struct query_tile *tile, int block,
                      struct thread_scratch *scratch, struct attention_sums out) {
    if (scratch->loaded != tile) attention_load_queries(&job->call, tile, &scratch->block);
    scratch->loaded = tile;
    const struct query_tile *next = tile;
    int next_block = block + 1;
    if (next_block == tile->first_block + tile->block_count) {
        next = tile + 1 < job->scratch->tiles + job->tile_count ? tile + 1 : NULL;
        next_block = next ? next->first_block : 0;
    }
    attention_block(&job->call, tile, block, next, next_block, &scratch->block, out);
}

static int tile_queries(const struct attention_job *job, const struct query_tile *tile) {
    return tile->row_count * job->call.group;
}

static void run_whole_tile(const struct attention_job *job, const struct query_tile *tile,
                           struct thread_scratch *scratch) {
    run_block(job, tile, tile->first_block, scratch, scratch->total);
    for (int i = 1; i < tile->block_count; i++) {
        run_block(job, tile, tile->first_block + i, scratch, scratch->part);
        merge(&job->call, tile_queries(job, tile), scratch->total, scratch->part);
    }
    write_output(&job->call, tile, scratch->total);
}

/* Where a block's result is kept. The tile's first block starts its total. */
static struct attention_sums kept_sums(const struct attention_job *job, const struct split_tile *split,
                                       int block) {
    const size_t place = block == 0 ? 0 : 1 + block - job->wave_start;
    const size_t first = split->first_kept + place * tile_queries(job, split->tile);
    const struct attention_sums kept = job->scratch->kept;
    return (struct attention_sums){kept.softmax + first, kept.values + first * job->call.strip.value_stride};
}

static void run_split_block(const struct attention_job *job, int task, struct thread_scratch *scratch) {
    int index = 0;
    for (int end = job->split_count; end - index > 1;) {
        int middle = (index + end) / 2;
        *(job->scratch->splits[middle].first_task <= task ? &index : &end) = middle;
    }
    struct split_tile *split = &job->scratch->splits[index];
    const struct query_tile *tile = split->tile;
    const int block = job->wave_start + task - split->first_task, end = job->wave_start + split->blocks;
    run_block(job, tile, tile->first_block + block, scratch, kept_sums(job, split, block));
    if (atomic_fetch_sub(&split->blocks_left, 1) > 1) return;

    const struct attention_sums total = kept_sums(job, split, 0);
    for (int i = MAX(job->wave_start, 1); i < end; i++)
        merge(&job->call, tile_queries(job, tile), total, kept_sums(job, split, i));
    if (end == tile->block_count) write_output(&job->call, tile, total);
}

static double tile_cost(const struct attention_job *job, const struct query_tile *tile) {
    return (double)tile->block_count * MAX(tile_queries(job, tile), MEMORY_BOUND_QUERIES);
}

/* The blocks of split tiles come first, and then a task for each tile. */
static void run_task(void *context, int task, int thread) {
    const struct attention_job *job = context;
    struct thread_scratch *scratch = &job->scratch->threads[thread];
    if (task < job->split_tasks) {
        run_split_block(job, task, scratch);
        return;
    }
    const struct query_tile *tile = &job->scratch->tiles[task - job->split_tasks];
    if (tile_cost(job, tile) <= job->split_above) run_whole_tile(job, tile, scratch);
}

static struct query_tile make_tile(const struct attention_call *call, const struct batch_sequence *sequence,
                                   int first_row, int row_count, int kv_head) {
    struct span all = attention_span(call, first_row);
    for (int row = first_row + 1; row < first_row + row_count; row++) {
        struct span span = attention_span(call, row);
        all = (struct span){MIN(all.begin, span.begin), MAX(all.end, span.end)};
    }
    int first_block = all.begin / BLOCK;
    return (struct query_tile){sequence, first_row,   row_count,
                               kv_head,  first_block, DIV_UP(all.end, BLOCK) - first_block};
}

/* Tiles of one head come together, so that a thread finds its keys still in its cache. */
static int make_tiles(const struct attention_call *call, struct query_tile *tiles) {
    const int tile_rows = MAX(1, TILE_QUERIES / call->group);
    int count = 0;
    for (int i = 0; i < call->batch->sequence_count; i++) {
        const struct batch_sequence *sequence = &call->batch->sequences[i];
        const int end = sequence->first_row + sequence->row_count;
        for (int head = 0; head < call->op->shape.kv_heads; head++)
            for (int row = sequence->first_row; row < end; row += tile_rows)
                tiles[count++] = make_tile(call, sequence, row, MIN(tile_rows, end - row), head);
    }
    return count;
}

static void choose_splits(struct attention_job *job, int threads) {
    const struct attention_scratch *scratch = job->scratch;
    double total = 0;
    for (int i = 0; i < job->tile_count; i++) total += tile_cost(job, &scratch->tiles[i]);
    job->split_above = threads == 1 ? total : total / (threads * SHARES_PER_THREAD);

    size_t queries = 0;
    for (const struct query_tile *tile = scratch->tiles; tile < scratch->tiles + job->tile_count; tile++) {
        if (tile_cost(job, tile) <= job->split_above) continue;
        scratch->splits[job->split_count++].tile = tile;
        queries += tile_queries(job, tile);
    }
    job->wave_size = queries ? (int)(scratch->kept_capacity / queries) - 1 : 0;

    size_t kept = 0;
    for (struct split_tile *split = scratch->splits; split < scratch->splits + job->split_count; split++) {
        split->first_kept = kept;
        kept += (size_t)tile_queries(job, split->tile) * (1 + MIN(job->wave_size, split->tile->block_count));
    }
}

/* Returns the wave's tasks. The first wave also has the tiles that are not split. */
static int plan_wave(struct attention_job *job) {
    job->split_tasks = 0;
    for (struct split_tile *split = job->scratch->splits; split < job->scratch->splits + job->split_count;
         split++) {
        split->blocks = MIN(MAX(split->tile->block_count - job->wave_start, 0), job->wave_size);
        split->first_task = job->split_tasks;
        atomic_store_explicit(&split->blocks_left, split->blocks, memory_order_relaxed);
        job->split_tasks += split->blocks;
    }
    return job->split_tasks +
           (job->wave_start == 0 && job->split_count < job->tile_count ? job->tile_count : 0);
}

void cpu_attention(struct device *device, const struct batch *batch, const struct attention_op *op) {
    struct cpu_device *cpu = cpu_of(device);
    struct attention_job job = {
        .call = {&cpu->kernels, batch, op, op->kv.cache->strip, op->shape.heads / op->shape.kv_heads},
        .scratch = cpu->attention};
    int threads = thread_pool_size(cpu->pool);
    for (int i = 0; i < threads; i++) cpu->attention->threads[i].loaded = NULL;
    job.tile_count = make_tiles(&job.call, cpu->attention->tiles);
    choose_splits(&job, threads);
    for (int tasks; (tasks = plan_wave(&job)); job.wave_start += MAX(job.wave_size, 1))
        thread_pool_run(cpu->pool, tasks, run_task, &job);
}
