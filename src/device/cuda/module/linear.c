/* The operations that read a matrix, and the choice of kernel for a product. */
#include "device/cuda/module/matrix.h"
#include "device/cuda/module/operations.h"

/* In rows. Below the first two, wide tiles are too few to fill the card: a router has the fewest outputs. */
enum { WIDE_FROM = 49, WIDE_ROUTER_FROM = 513, EXPANDED_FROM = 512 };

enum { SCRATCH_ALIGNMENT = 256 };

static void embed(struct device *device, const struct batch *batch, const struct device_matrix *table,
                  float scale, struct device_buffer *out) {
    (void)batch;
    const struct packed_matrix *packed = &table->packed;
    const struct card_rows rows = {packed->weights, table->depth, padded_depth(packed), packed->dtype};
    LAUNCH(gpu_of(device), embed, &gpu_of(device)->step, rows, packed->outputs, scale, out->rows);
}

/* What a product needs of the scratch memory, of which any part may be empty. */
enum { INPUTS, ROW_SCALES, EXPANDED, SUMS, PARTS };

struct product {
    const struct device_matrix *matrix;
    struct product_call call;
    bool by_library;
    size_t bytes[PARTS];
    char *scratch[PARTS];
};

/* The kernels read whole chunks from aligned addresses, and count on zeros beyond the depth. */
static bool inputs_fit(const struct product *product) {
    const struct device_matrix *matrix = product->matrix;
    const int width = product->call.in.width, part = width / product->call.heads;
    if (matrix->order || matrix->packed.form == FORM_INT8) return false;
    return width == matrix->depth || (matrix->depth % CHUNK_VALUES == 0 && part % 8 == 0);
}

static bool library_writes_outputs(const struct packed_matrix *matrix) {
    return !matrix->paired && !matrix->bias && matrix->form != FORM_INT8 && matrix->outputs % 8 == 0;
}

static bool take_scratch(struct gpu *gpu, struct product *product) {
    const struct packed_matrix *matrix = &product->call.matrix;
    const size_t rows = product->call.rows, row_bytes = (size_t)matrix->chunks * CHUNK_BYTES,
                 outputs = (size_t)matrix->panels * PANEL;
    const bool integers = matrix->form == FORM_INT8;
    size_t *bytes = product->bytes, total = 0;
    if (!inputs_fit(product)) bytes[INPUTS] = rows * product->call.heads * row_bytes;
    if (integers) bytes[ROW_SCALES] = rows * sizeof(float);
    if (product->by_library && form_is_coded(matrix->form)) bytes[EXPANDED] = outputs * row_bytes;
    if (product->by_library && !library_writes_outputs(matrix))
        bytes[SUMS] = rows * outputs * (integers ? 4 : 2);
    for (int i = 0; i < PARTS; i++) total += ROUND_UP(bytes[i], SCRATCH_ALIGNMENT);
    char *at = gpu_room_in(gpu, &gpu->scratch, total);
    for (int i = 0; at && i < PARTS; at += ROUND_UP(bytes[i], SCRATCH_ALIGNMENT), i++)
        product->scratch[i] = bytes[i] ? at : NULL;
    return !gpu_failed(gpu);
}

static void prepare_inputs(struct gpu *gpu, struct product *product) {
    struct product_call *call = &product->call;
    const struct card_rows given = call->in;
    const int padded = padded_depth(&call->matrix);
    if (!product->scratch[INPUTS]) return;
    call->in =
        (struct card_rows){product->scratch[INPUTS], call->heads * padded, call->heads * padded, given.dtype};
    if (call->in_part) call->in_part = padded;
    call->row_scales = (float *)product->scratch[ROW_SCALES];
    if (call->row_scales)
        LAUNCH(gpu, round_to_int8, call->rows, given, call->matrix.rounding, call->in.data, padded,
               (float *)product->scratch[ROW_SCALES]);
    else
        LAUNCH(gpu, arrange, call->rows, given, call->heads, product->matrix->depth, product->matrix->order,
               call->in);
}

static void multiply_by_library(struct gpu *gpu, const struct product *product) {
    const struct product_call *call = &product->call;
    const struct packed_matrix *matrix = &call->matrix;
    struct card_rows weights = {matrix->weights, padded_depth(matrix), padded_depth(matrix), matrix->dtype},
                     out = call->out;
    if (product->scratch[EXPANDED]) {
        weights.data = product->scratch[EXPANDED];
        LAUNCH(gpu, expand, matrix, weights.data);
    }
    out.width = matrix->outputs;
    if (product->scratch[SUMS])
        out = (struct card_rows){product->scratch[SUMS], matrix->panels * PANEL, matrix->panels * PANEL,
                                 matrix->dtype};
    blas_multiply(gpu, call->rows, call->in, weights, out, matrix->form == FORM_INT8);
    if (product->scratch[SUMS]) LAUNCH(gpu, finish, call, out);
}

static void multiply(struct gpu *gpu, struct product *product) {
    if (product->call.rows == 0 || !take_scratch(gpu, product)) return;
    prepare_inputs(gpu, product);
    if (product->by_library)
        multiply_by_library(gpu, product);
    else
        LAUNCH(gpu, product, &product->call);
}

static void linear(struct device *device, int rows, const struct device_buffer *in,
                   const struct device_matrix *matrix, struct device_buffer *out) {
    const bool coded = form_is_coded(matrix->packed.form), plain = matrix->groups == 1 && !matrix->precise;
    const int tile_rows = rows <= THIN_ROWS                                         ? THIN_ROWS
                          : rows < (matrix->precise ? WIDE_ROUTER_FROM : WIDE_FROM) ? MEDIUM_ROWS
                                                                                    : WIDE_ROWS;
    multiply(gpu_of(device),
             &(struct product){matrix,
                               {.matrix = matrix->packed,
                                .in = in->rows,
                                .out = out->rows,
                                .rows = rows,
                                .tile_rows = tile_rows,
                                .tile_count = DIV_UP(rows, tile_rows),
                                .heads = matrix->groups,
                                .in_part = in->rows.width / matrix->groups,
                                .out_part = out->rows.width / matrix->groups},
                               .by_library = plain && (coded ? rows >= EXPANDED_FROM : rows > MEDIUM_ROWS)});
}

static void grouped_linear(struct device *device, const struct device_groups *groups,
                           const struct device_buffer *in, const struct device_matrix *matrix,
                           struct device_buffer *out) {
    multiply(gpu_of(device), &(struct product){matrix, .call = {.matrix = matrix->packed,
                                                                .in = in->rows,
                                                                .out = out->rows,
                                                                .rows = groups->rows,
                                                                .tile_rows = groups->card.tile_rows,
                                                                .tile_count = groups->card.tile_count,
                                                                .tiles = groups->card.tiles,
                                                                .heads = 1}});
}

void gpu_add_products(struct device_ops *ops) {
    ops->embed = embed;
    ops->linear = linear;
    ops->grouped_linear = grouped_linear;
}
