/* On the host, blocks are packed end to end, go through one all-to-all, and are unpacked. Where a device's
 * buffers are in the host's memory, single rows need no packing, so a decode step copies nothing itself. */
#include "device/link.h"

#include <stdlib.h>

#include "base/arena.h"
#include "comm/comm.h"
#include "device/int8_row.h"

enum { VALUES_PER_TASK = 1 << 14 };

struct host_rows {
    float *values;
    size_t stride;
};

/* What is sent, or what is received. */
struct link_side {
    float *copy;          /* of the buffer, if that is not on the host */
    char *packed;         /* the blocks */
    struct block *blocks; /* for each rank, without rows that are known not to matter */
    struct comm_span *spans;
    struct host_rows rows;
    bool in_place;
};

struct link {
    struct comm_group *comm;
    int rank, size;
    struct device_peers *peers; /* NULL if the host does the work */
    struct link_traffic traffic;
    ud_error failure;

    struct arena arena;
    size_t capacity; /* in values */
    struct link_side from, to;
    struct comm_request *request;
    struct exchange_op open; /* the exchange that is under way, if `is_open` */
    bool is_open;
    struct comm_span *shares;
};

static bool join(struct link *link, struct device *device, const struct logger *logger, ud_error *error) {
    if (!device->ops->join || (link->peers = device->ops->join(device, link->comm, error))) return true;
    if (error->status != UD_ERR_UNSUPPORTED) return false;
    log_line(logger, LOG_WARNING, "%s: ranks exchange rows through the host: %s", device->name,
             error->message);
    return true;
}

struct link *link_open(struct device *device, struct comm_group *comm, const struct logger *logger,
                       ud_error *error) {
    struct link *link = allocate_zeroed(1, sizeof *link, "the ranks", error);
    if (!link) return NULL;
    *link = (struct link){.comm = comm, .rank = comm_rank(comm), .size = comm_size(comm)};
    struct arena *arena = &link->arena;
    struct comm_span *spans = arena_alloc(arena, link->size, 3 * sizeof *spans, "the ranks", error);
    struct block *blocks =
        spans ? arena_alloc(arena, link->size, 2 * sizeof *blocks, "the ranks", error) : NULL;
    if (blocks && (link->request = comm_request_new(comm, error)) && join(link, device, logger, error)) {
        link->from = (struct link_side){.blocks = blocks, .spans = spans};
        link->to = (struct link_side){.blocks = blocks + link->size, .spans = spans + link->size};
        link->shares = link->to.spans + link->size;
        return link;
    }
    link_close(link);
    return NULL;
}

void link_close(struct link *link) {
    if (link) arena_free(&link->arena);
    free(link);
}

static bool reserve_side(struct link *link, struct link_side *side, size_t values, ud_error *error) {
    return (side->copy = arena_alloc(&link->arena, values, sizeof(float), "rows between ranks", error)) &&
           (side->packed = arena_alloc(&link->arena, values, sizeof(float), "rows between ranks", error));
}

bool link_reserve(struct link *link, size_t values, ud_error *error) {
    if (link->peers || values <= link->capacity) return true;
    if (!reserve_side(link, &link->from, values, error) || !reserve_side(link, &link->to, values, error))
        return false;
    link->capacity = values;
    return true;
}

bool link_is_on_device(const struct link *link) {
    return link->peers != NULL;
}

void link_fail(struct link *link, const ud_error *error) {
    if (link->failure.status == UD_OK) link->failure = *error;
}

bool link_check(struct link *link, ud_error *error) {
    if (link->failure.status == UD_OK) return true;
    *error = link->failure;
    link->failure.status = UD_OK;
    return false;
}

struct link_traffic link_traffic(const struct link *link) {
    return link->traffic;
}

/* ---- Through the host ---- */

static size_t row_bytes(const struct exchange_op *op, struct block block) {
    return op->int8 ? int8_row_bytes(block.columns) : block.columns * sizeof(float);
}

static size_t block_bytes(const struct exchange_op *op, struct block block) {
    return block_is_empty(block) ? 0 : block.rows * row_bytes(op, block);
}

static float *block_start(struct host_rows rows, struct block block) {
    return rows.values + block.first_row * rows.stride + block.first_column;
}

static struct host_rows rows_of(const struct device *device, const struct device_buffer *buffer, int width,
                                float *copy) {
    struct host_rows rows = {copy, width};
    if (buffer && device->ops->host_rows) rows.values = device->ops->host_rows(buffer, &rows.stride);
    return rows;
}

static bool same_block(struct block a, struct block b) {
    return memcmp(&a, &b, sizeof a) == 0;
}

/* Gives each other rank's block its span. One that goes to a run of ranks is packed once. */
static void place_blocks(const struct link *link, struct link_side *side) {
    const struct exchange_op *op = &link->open;
    const struct block *blocks = side->blocks;
    side->in_place = !op->int8;
    for (int rank = 0; rank < link->size; rank++)
        side->in_place &= rank == link->rank || blocks[rank].rows <= 1;
    size_t offset = 0;
    struct block last = {0};
    for (int rank = 0; rank < link->size; rank++) {
        const struct block block = blocks[rank];
        side->spans[rank] = (struct comm_span){0};
        if (rank == link->rank || block_is_empty(block)) continue;
        if (side->in_place)
            offset = (block_start(side->rows, block) - side->rows.values) * sizeof(float);
        else if (!same_block(block, last))
            offset += block_bytes(op, last);
        side->spans[rank] = (struct comm_span){offset, block_bytes(op, block)};
        last = block;
    }
}

enum copy_kind { COPY_PLAIN, COPY_TO_INT8, COPY_FROM_INT8 };

struct copy_job {
    enum copy_kind kind;
    int rows, columns;
    const void *in;
    void *out;
    size_t in_stride, out_stride; /* in bytes */
};

static int rows_per_task(const struct copy_job *job) {
    return DIV_UP(VALUES_PER_TASK, job->columns);
}

static void copy_some_rows(void *context, int task, int thread) {
    (void)thread;
    const struct copy_job *job = context;
    for (int row = task * rows_per_task(job), end = MIN(job->rows, row + rows_per_task(job)); row < end;
         row++) {
        const void *in = (const char *)job->in + row * job->in_stride;
        void *out = (char *)job->out + row * job->out_stride;
        if (job->kind == COPY_TO_INT8)
            int8_row_pack(in, job->columns, out);
        else if (job->kind == COPY_FROM_INT8)
            int8_row_unpack(in, job->columns, out);
        else
            memcpy(out, in, job->columns * sizeof(float));
    }
}

/* On a rank of many threads, one of them would copy a prompt's rows for as long as all take to multiply them.
 */
static void copy_rows(const struct device *device, struct copy_job job) {
    const int tasks = DIV_UP(job.rows, rows_per_task(&job));
    if (device->host_pool)
        thread_pool_run(device->host_pool, tasks, copy_some_rows, &job);
    else
        for (int task = 0; task < tasks; task++) copy_some_rows(&job, task, 0);
}

static void pack_blocks(const struct link *link, const struct device *device) {
    const struct exchange_op *op = &link->open;
    const struct link_side *from = &link->from;
    size_t done = 0;
    for (int rank = 0; rank < link->size; rank++) {
        const struct block block = from->blocks[rank];
        if (from->spans[rank].bytes == 0 || from->spans[rank].offset < done) continue;
        copy_rows(device, (struct copy_job){op->int8 ? COPY_TO_INT8 : COPY_PLAIN, block.rows, block.columns,
                                            block_start(from->rows, block), from->packed + done,
                                            from->rows.stride * sizeof(float), row_bytes(op, block)});
        done += from->spans[rank].bytes;
    }
}

static void unpack_blocks(const struct link *link, const struct device *device) {
    const struct exchange_op *op = &link->open;
    const struct link_side *to = &link->to;
    for (int rank = 0; rank < link->size; rank++) {
        const struct block block = to->blocks[rank];
        if (to->spans[rank].bytes == 0) continue;
        copy_rows(device, (struct copy_job){op->int8 ? COPY_FROM_INT8 : COPY_PLAIN, block.rows, block.columns,
                                            to->packed + to->spans[rank].offset, block_start(to->rows, block),
                                            row_bytes(op, block), to->rows.stride * sizeof(float)});
    }
}

static void copy_own_block(const struct link *link, const struct device *device) {
    const struct link_side *from = &link->from, *to = &link->to;
    const struct block own = from->blocks[link->rank];
    if (block_is_empty(own)) return;
    copy_rows(device, (struct copy_job){COPY_PLAIN, own.rows, own.columns, block_start(from->rows, own),
                                        block_start(to->rows, to->blocks[link->rank]),
                                        from->rows.stride * sizeof(float), to->rows.stride * sizeof(float)});
}

static void fetch_input(struct link *link, struct device *device) {
    int rows = 0;
    for (const struct block *block = link->from.blocks; block < link->from.blocks + link->size; block++)
        if (!block_is_empty(*block)) rows = MAX(rows, block->first_row + block->rows);
    ud_error error;
    if (rows && !device->ops->read_rows(device, link->open.in, rows, link->from.copy, &error))
        link_fail(link, &error);
}

/* A rank that has made room waits for something to come, so a block that is not filled at all goes as a byte.
 */
static void mark_unfilled(const struct link *link) {
    for (int rank = 0; rank < link->size; rank++)
        if (rank != link->rank && !block_is_empty(link->open.sent[rank]) && link->from.spans[rank].bytes == 0)
            link->from.spans[rank].bytes = 1;
}

static void start_transfer(struct link *link) {
    const struct link_side *from = &link->from, *to = &link->to;
    const char *sent = from->in_place ? (char *)from->rows.values : from->packed;
    char *received = to->in_place ? (char *)to->rows.values : to->packed;
    if (link->open.kind != EXCHANGE_PAIR) {
        comm_start_all_to_all(link->request, sent, from->spans, received, to->spans);
        return;
    }
    for (int rank = 0; rank < link->size; rank++)
        if (from->spans[rank].bytes)
            comm_start_send(link->request, rank, sent + from->spans[rank].offset, from->spans[rank].bytes);
        else if (to->spans[rank].bytes)
            comm_start_receive(link->request, rank, received + to->spans[rank].offset, to->spans[rank].bytes);
}

static void start_on_host(struct link *link, struct device *device) {
    const struct exchange_op *op = &link->open;
    if (!device->ops->host_rows) fetch_input(link, device);
    link->from.rows = rows_of(device, op->in, op->in_width, link->from.copy);
    link->to.rows = rows_of(device, op->out, op->out_width, link->to.copy);
    place_blocks(link, &link->from);
    place_blocks(link, &link->to);
    if (!link->from.in_place) pack_blocks(link, device);
    mark_unfilled(link);
    start_transfer(link);
    copy_own_block(link, device);
}

static void finish_on_host(struct link *link, struct device *device) {
    const struct exchange_op *op = &link->open;
    ud_error error;
    if (!comm_finish(link->request, COMM_PROMPT, &error)) link_fail(link, &error);
    if (!link->to.in_place) unpack_blocks(link, device);
    if (op->out && !device->ops->host_rows)
        device->ops->write_rows(device, op->out, op->out_rows, link->to.copy);
}

/* ---- Either way ---- */

void link_exchange(struct link *link, struct device *device, const struct exchange_op *op) {
    link->open = *op;
    link->open.int8 &= int8_row_bytes(op->in_width) < op->in_width * sizeof(float);
    link->is_open = op->deferred;
    link->traffic.collectives++;
    for (int rank = 0; rank < link->size; rank++) {
        link->from.blocks[rank] = op->sent[rank];
        link->to.blocks[rank] = op->received[rank];
        if (op->filled && !link->peers) link->from.blocks[rank].rows = op->filled[rank];
        if (rank != link->rank) link->traffic.bytes += block_bytes(&link->open, link->from.blocks[rank]);
    }
    if (link->peers) {
        device->ops->exchange(device, link->peers, op);
        return;
    }
    start_on_host(link, device);
    if (!op->deferred) finish_on_host(link, device);
}

void link_trim(struct link *link, int rank, int rows) {
    link->to.blocks[rank].rows = rows;
}

void link_finish(struct link *link, struct device *device) {
    if (!link->is_open) return;
    link->is_open = false;
    if (link->peers)
        device->ops->finish_exchange(device, link->peers);
    else
        finish_on_host(link, device);
}

void link_share(struct link *link, int32_t *numbers, const int *edges) {
    for (int rank = 0; rank < link->size; rank++)
        link->shares[rank] = (struct comm_span){edges[rank] * sizeof *numbers,
                                                (edges[rank + 1] - edges[rank]) * sizeof *numbers};
    link->traffic.collectives += !link->is_open;
    link->traffic.bytes += link->shares[link->rank].bytes * (link->size - 1);
    ud_error error;
    if (!comm_all_gather(link->comm, numbers + edges[link->rank], numbers, link->shares, &error))
        link_fail(link, &error);
}
