/* The Ascend device's state, its memory, and how operators are launched. */
#pragma once

#include "device/ascend/view.h"
#include "device/work_notes.h"

enum { PAGE_SIZE_TOKENS = 128, MAX_DESCRIPTORS = 24, STAGING_TURNS = 3 };

/* Hands out consecutive pieces. One that runs out moves to a larger block, and leaves the old one in place
 * for the work and the graphs that still use it. */
struct region {
    char *memory;
    size_t size, used;
};

/* Pinned host memory, which must stay as it is until the copies through it have run. */
struct staging {
    struct region region;
    bool in_flight;
};

enum owned_kind { OWNED_DEVICE, OWNED_PINNED, OWNED_HEAP, OWNED_EVENT };
enum descriptor_kind { DESCRIPTOR_TENSOR, DESCRIPTOR_LIST, DESCRIPTOR_SCALAR, DESCRIPTOR_INTS };

struct npu {
    struct device base;
    struct cann cann;
    enum chip chip;
    int card;
    aclrtContext context;
    aclrtStream stream;
    struct thread_pool *pool;
    const struct logger *logger;

    enum dtype dtype; /* of activations, float weights and the cache */
    aclDataType type; /* the same */

    struct work_notes notes;
    bool avoided[OPERATOR_COUNT], used[OPERATOR_COUNT];

    struct owned {
        enum owned_kind kind;
        void *handle;
    } * owned;
    size_t owned_count, owned_capacity;
    size_t lasting_count; /* the first of them, which clearing leaves */

    struct buffer packing;   /* on the host, while loading */
    struct region workspace; /* of one operator */
    struct region scratch;   /* of one operation of the table */
    struct region inputs;    /* of one step */
    struct region parcels;   /* of one exchange */
    struct staging staging[STAGING_TURNS];
    int turn;

    struct descriptor {
        enum descriptor_kind kind;
        const void *handle;
    } descriptors[MAX_DESCRIPTORS]; /* of the launch at hand */
    int descriptor_count;

    struct view tokens, slots; /* of the step, where a graph finds them */
    struct rotation {
        const struct device_buffer *angles; /* that the tables were made from; NULL for none */
        bool interleaved;
        struct region memory;
        struct view cosines, sines;
    } rotation;
    struct view causal_mask;
    struct attention_plans *plans;
    struct graphs *graphs; /* or NULL */
    int max_graph_rows;
    ud_error graph_obstacle; /* the last that was logged; it outlasts the self-test */
    bool capturing;

    struct device_peers *peers; /* a list, or NULL */
    struct side_lane *side;     /* with them */
};

static inline struct npu *npu_of(struct device *device) {
    return (struct npu *)device;
}

static inline bool npu_failed(const struct npu *npu) {
    return work_failed(&npu->notes);
}

static inline bool npu_take_failure(struct npu *npu, ud_error *error) {
    return work_take_failure(&npu->notes, error);
}

/* ---- launch.c ---- */

/* Whether there is no failure. Makes the card this thread's. */
bool npu_ready(struct npu *npu);
/* Whether a call of CANN's runtime succeeded. */
bool npu_check(struct npu *npu, const char *call, int code);
#define CALL(npu, name, ...) (npu_ready(npu) && npu_check(npu, #name, (npu)->cann.name(__VA_ARGS__)))

bool npu_has(const struct npu *npu, enum cann_operator which);
/* The same, and if not, notes why and what is done `instead`. */
bool npu_prefers(struct npu *npu, enum cann_operator which, const char *instead);

/* Arguments of one launch, which destroys them. No view gives NULL. */
cann_tensor npu_tensor(struct npu *npu, struct view view);
cann_list npu_list(struct npu *npu, struct view view);
cann_scalar npu_scalar(struct npu *npu, aclDataType type,
                       double value); /* to go with a tensor of that type */
cann_ints npu_ints(struct npu *npu, const int64_t *values, int count);

bool npu_begin_launch(struct npu *npu, enum cann_operator which);
void npu_end_launch(struct npu *npu, enum cann_operator which, aclnnStatus prepared, uint64_t size,
                    aclOpExecutor *executor);

/* Both phases of an operator. T(view) and its like are for its arguments. */
#define LAUNCH(npu, name, ...)                                                                               \
    do {                                                                                                     \
        if (!npu_begin_launch(npu, OPERATOR_##name)) break;                                                  \
        uint64_t size_ = 0;                                                                                  \
        aclOpExecutor *executor_ = NULL;                                                                     \
        prepare_##name *prepare_ = (prepare_##name *)(npu)->cann.operators[OPERATOR_##name].prepare;         \
        const aclnnStatus prepared_ = prepare_(__VA_ARGS__, &size_, &executor_);                             \
        npu_end_launch(npu, OPERATOR_##name, prepared_, size_, executor_);                                   \
    } while (0)
#define T(view) npu_tensor(npu, view)
#define LIST(view) npu_list(npu, view)
#define REAL(value) npu_scalar(npu, ACL_FLOAT, value)
#define INTS(...) npu_ints(npu, (const int64_t[]){__VA_ARGS__}, COUNT_OF(((int64_t[]){__VA_ARGS__})))

/* ---- memory.c ---- */

/* These last until the device is cleared. After a failure they give NULL, or a view of no memory. */
struct view npu_allocate(struct npu *npu, aclDataType type, struct shape shape);
void *npu_allocate_host(struct npu *npu, size_t count, size_t item_size); /* zeroed */
void *npu_allocate_pinned(struct npu *npu, size_t bytes);
aclrtEvent npu_new_event(struct npu *npu, uint32_t flags);
void npu_release_all(struct npu *npu);
aclrtStream npu_new_stream(struct npu *npu);
/* Awaits its work, unless the card is broken, when that might never end. It may be NULL, and becomes so. */
void npu_destroy_stream(struct npu *npu, aclrtStream *stream);

struct view npu_take(struct npu *npu, struct region *region, aclDataType type, struct shape shape);

/* For each operation of the table, whose temporaries last until the next. */
struct npu *npu_begin_operation(struct device *device);
struct view npu_temporary(struct npu *npu, aclDataType type, struct shape shape);

/* Transfers of dense views. This one waits, and is for loading. */
void npu_store(struct npu *npu, struct view to, const void *from);
/* Queues a copy, and gives the host memory that it reads, to be filled before npu_send; NULL after a failure.
 */
void *npu_stage(struct npu *npu, struct view to);
void npu_send(struct npu *npu, struct view to, const void *staged);
void npu_upload(struct npu *npu, struct view to, const void *from);
/* Queues a copy to pinned memory. */
void npu_receive(struct npu *npu, void *to, struct view from);
/* Awaits. The result lasts until the next transfer; NULL after a failure. */
const void *npu_download(struct npu *npu, struct view from);
void npu_zero(struct npu *npu, struct view view);

/* Both wait even after a failure, so that nothing still reads the host's memory. */
void npu_await_all(struct npu *npu);
void npu_await_event(struct npu *npu, aclrtEvent event);

/* Leaves the staging memory to the work queued so far, and returns its turn. */
int npu_end_turn(struct npu *npu);
