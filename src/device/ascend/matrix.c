/* Loads a matrix: each group is packed on the host, by every thread, and then stored on the card. */
#include "device/ascend/matrix.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "checkpoint/tensor_read.h"

enum { ROWS_PER_TASK = 64 };

static const struct weight_form *const quantized_forms[] = {&int8_form, &int4_form, &mx_form,
                                                            &weight_only_form};

static const struct weight_form *choose_form(struct npu *npu, const struct device_matrix *matrix,
                                             const struct matrix_source *source) {
    const struct quant_format *format = NULL;
    const char *obstacle = source->use == MATRIX_TABLE ? "rows are looked up in it" : NULL;
    for (int part = 0; part < MAX_MATRIX_PARTS && source->weights[part]; part++) {
        const struct quantization *quantization = source->weights[part]->quantization;
        if (quantization) format = &quantization->format;
        if (!quantization) obstacle = "it is fused with floats";
        if (quantization && quantization->column_order) obstacle = "its columns are reordered";
    }
    if (!format) return &float_form;
    for (size_t i = 0; !obstacle && i < COUNT_OF(quantized_forms); i++)
        if (quantized_forms[i]->takes(npu, matrix, source)) return quantized_forms[i];
    if (format->codes >= CODES_E2M1 && npu->chip != CHIP_950) obstacle = "this chip has no FP8 or FP4";
    work_detour(&npu->notes, "the weights are expanded to %s, as %s", dtype_name(matrix->dtype),
                obstacle ? obstacle : "no operator here takes their format at this shape");
    return &float_form;
}

static struct device_matrix *new_matrix(struct npu *npu, const struct matrix_source *source) {
    struct device_matrix *matrix = npu_allocate_host(npu, 1, sizeof *matrix);
    if (!matrix) return NULL;
    *matrix = (struct device_matrix){.use = source->use,
                                     .activation = source->activation,
                                     .dtype = source->precise ? DTYPE_F32 : npu->dtype,
                                     .groups = source->group_count,
                                     .depth = (int)source->weights[0]->columns};
    for (int part = 0; part < MAX_MATRIX_PARTS && source->weights[part]; part++)
        matrix->outputs += (int)source->weights[part]->rows;
    matrix->form = choose_form(npu, matrix, source);
    matrix->form->allocate(npu, matrix, source);
    for (int i = 0; i < ARRAY_COUNT; i++)
        if (view_exists(matrix->arrays[i])) npu->notes.matrix_bytes += (double)view_bytes(matrix->arrays[i]);
    return matrix;
}

struct pack_job {
    const struct device_matrix *matrix;
    const struct matrix_source *source;
    void *arrays[ARRAY_COUNT];
    char *scratch; /* per thread: a task's rows as they are stored */
    size_t scratch_bytes;
    atomic_bool failed;
    ud_error *error;
};

static bool pack_run(const struct pack_job *job, const struct tensor *tensor, int first_row, int rows,
                     int first_output, void *scratch, ud_error *error) {
    const struct device_matrix *matrix = job->matrix;
    const struct quantization *quantization = tensor->quantization;
    if (!matrix->form->pack) {
        char *out = (char *)job->arrays[ARRAY_WEIGHTS] +
                    (size_t)first_output * matrix->depth * dtype_size(matrix->dtype);
        return tensor_read_finite(tensor, first_row, rows, matrix->dtype, out, scratch, error);
    }
    if (quantization->column_order)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "tensor %s has reordered columns, and the first expert's had none", tensor->name);
    if (!quantization->read_codes(tensor, first_row, rows, scratch, error)) return false;
    for (int row = 0; row < rows; row++)
        matrix->form->pack(
            &(struct row_to_pack){matrix, job->arrays, first_output + row, quantization,
                                  quant_row_at(&quantization->format, matrix->depth, scratch, row)});
    return true;
}

static void pack_rows(void *context, int task, int thread) {
    struct pack_job *job = context;
    for (int part = 0, start = 0; part < MAX_MATRIX_PARTS && job->source->weights[part]; part++) {
        const struct tensor *tensor = job->source->weights[part];
        const int from = MAX(task * ROWS_PER_TASK, start),
                  to = MIN((task + 1) * ROWS_PER_TASK, start + (int)tensor->rows);
        ud_error error;
        if (from < to && !atomic_load(&job->failed) &&
            !pack_run(job, tensor, from - start, to - from, from, job->scratch + thread * job->scratch_bytes,
                      &error) &&
            !atomic_exchange(&job->failed, true))
            *job->error = error;
        start += (int)tensor->rows;
    }
}

static size_t group_bytes(struct view array) {
    return view_exists(array) ? ROUND_UP(view_bytes(view_at(array, 0, 0)), CACHE_LINE) : 0;
}

static void load_weights(struct npu *npu, const struct device_matrix *matrix,
                         const struct matrix_source *source) {
    struct pack_job job = {.matrix = matrix, .source = source, .error = &npu->notes.failure};
    size_t row_bytes = matrix->depth * sizeof(float), bytes = 0;
    for (int part = 0; part < MAX_MATRIX_PARTS && source->weights[part]; part++)
        if (source->weights[part]->quantization)
            row_bytes =
                MAX(row_bytes, quant_row_bytes(&source->weights[part]->quantization->format, matrix->depth));
    job.scratch_bytes = ROWS_PER_TASK * row_bytes;
    for (int i = 0; i < ARRAY_COUNT; i++) bytes += group_bytes(matrix->arrays[i]);
    if (!buffer_reserve(&npu->packing, bytes + job.scratch_bytes * thread_pool_size(npu->pool))) {
        buffer_free(&npu->packing);
        error_set_memory(&npu->notes.failure, "packing a matrix");
        return;
    }
    job.scratch = npu->packing.data;
    if (matrix->form->pack) memset(job.scratch, 0, bytes);
    for (int i = 0; i < ARRAY_COUNT; job.scratch += group_bytes(matrix->arrays[i++]))
        job.arrays[i] = job.scratch;

    thread_pool_run(npu->pool, DIV_UP(matrix->outputs, ROWS_PER_TASK), pack_rows, &job);
    for (int i = 0; i < ARRAY_COUNT; i++)
        if (view_exists(matrix->arrays[i]))
            npu_store(npu, view_at(matrix->arrays[i], 0, source->group), job.arrays[i]);
}

/* CANN's grouped product wants float32 beside bfloat16. */
static void load_bias(struct npu *npu, struct device_matrix *matrix, const struct matrix_source *source) {
    const bool wide =
        matrix->use == MATRIX_EXPERTS && matrix->form == &float_form && matrix->dtype == DTYPE_BF16;
    const enum dtype dtype = wide ? DTYPE_F32 : matrix->dtype;
    float *values = allocate_zeroed(matrix->outputs, 2 * sizeof *values, "a bias", &npu->notes.failure);
    if (!values) return;
    for (size_t part = 0, start = 0; part < MAX_MATRIX_PARTS && source->weights[part];
         start += source->weights[part++]->rows)
        if (source->biases[part] && !npu_failed(npu))
            tensor_read_floats(source->biases[part], values + start, &npu->notes.failure);
    dtype_convert(values + matrix->outputs, dtype, values, DTYPE_F32, matrix->outputs);
    if (source->group == 0)
        matrix->bias = npu_allocate(npu, type_of_dtype(dtype), SHAPE(matrix->groups, matrix->outputs));
    npu_store(npu, view_at(matrix->bias, 0, source->group), values + matrix->outputs);
    free(values);
}

bool npu_load_matrix(struct device *device, const struct matrix_source *source, struct device_matrix **matrix,
                     ud_error *error) {
    struct npu *npu = npu_of(device);
    bool biased = false;
    for (int part = 0; part < MAX_MATRIX_PARTS; part++) biased |= source->biases[part] != NULL;
    if (source->group == 0) *matrix = new_matrix(npu, source);
    if (*matrix && !npu_failed(npu)) load_weights(npu, *matrix, source);
    if (*matrix && !npu_failed(npu) && biased) load_bias(npu, *matrix, source);
    return npu_take_failure(npu, error);
}
