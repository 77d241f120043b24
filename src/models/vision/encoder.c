#include <stdlib.h>

#include "models/vision/internal.h"

struct planned_buffer {
    struct device_buffer **target;
    int rows, width;
    bool precise;
    struct planned_buffer *next;
};

static const struct encoder_kind *kind_of(const struct model_config *config) {
    return config->vision.kind == VISION_QWEN3_VL ? &qwen3_vl_encoder : &deepseek_ocr_encoder;
}

/* ---- Loading ---- */

void wire_buffer(struct encoder *encoder, int rows, int width, bool precise, struct device_buffer **target) {
    struct planned_buffer *buffer = wire_memory(encoder, 1, sizeof *buffer);
    if (!buffer) return;
    *buffer = (struct planned_buffer){target, rows, width, precise, encoder->buffers};
    encoder->buffers = buffer;
    encoder->facts.buffer_values += (double)rows * width;
    encoder->staging_width = MAX(encoder->staging_width, (size_t)width);
}

static bool note_dtype(void *context, const struct matrix_case *matrix) {
    *(enum dtype *)context = matrix->dtype;
    return false;
}

struct encoder *encoder_plan(const struct model_source *source, int max_tokens, ud_error *error) {
    const struct encoder_kind *kind = kind_of(source->config);
    struct encoder *encoder = allocate_zeroed(1, kind->size, "the image encoder", error);
    if (!encoder) return NULL;
    encoder->config = source->config;
    encoder->loader = (struct loader){
        .checkpoint = source->checkpoint, .logger = source->logger, .dtype = source->dtype, .error = error};
    kind->wire(encoder, max_tokens);
    encoder->staging = wire_memory(encoder, CHUNK_ROWS, encoder->staging_width * sizeof(float));
    encoder->facts.weight_bytes = encoder->loader.bytes;
    if (loader_check(&encoder->loader, 0, 0)) {
        loader_each_matrix(&encoder->loader, note_dtype, &encoder->facts.dtype);
        return encoder;
    }
    encoder_free(encoder);
    return NULL;
}

void encoder_free(struct encoder *encoder) {
    if (!encoder) return;
    loader_free(&encoder->loader);
    case_list_free(&encoder->cases);
    arena_free(&encoder->arena);
    free(encoder);
}

const struct encoder_facts *encoder_facts(const struct encoder *encoder) {
    return &encoder->facts;
}

struct listing {
    struct case_list *cases;
    ud_error *error;
};

static bool list_matrix(void *context, const struct matrix_case *matrix) {
    const struct listing *listing = context;
    return case_list_add(listing->cases, &(struct op_case){OP_LINEAR, 1, .matrix = *matrix}, listing->error);
}

bool encoder_list_cases(const struct encoder *encoder, struct case_list *cases, ud_error *error) {
    for (size_t i = 0; i < encoder->cases.count; i++)
        if (!case_list_add(cases, &encoder->cases.cases[i], error)) return false;
    return loader_each_matrix(&encoder->loader, list_matrix, &(struct listing){cases, error});
}

bool encoder_load(struct encoder *encoder, struct device *device, ud_error *error) {
    encoder->device = device;
    encoder->loader.error = error;
    encoder->loader.failed = false;
    if (device->ops->vision->dedicate)
        device->ops->vision->dedicate(device, encoder->facts.dtype != DTYPE_F32);
    if (!loader_run(&encoder->loader, device)) return false;
    for (const struct planned_buffer *buffer = encoder->buffers; buffer; buffer = buffer->next)
        if (!(*buffer->target =
                  device->ops->new_buffer(device, buffer->rows, buffer->width, buffer->precise, error)))
            return false;
    if (!device->ops->reserve(device, CHUNK_ROWS, (struct head_shape){0}, error)) return false;
    loader_free(&encoder->loader);
    return true;
}

/* ---- Slices ---- */

static int rows_of(const struct program *program, struct stage stage) {
    const struct phase *phase = &program->phases[stage.phase];
    return MIN(phase->chunk_rows, phase->rows - stage.chunk * phase->chunk_rows);
}

static struct stage stage_after(const struct program *program, struct stage stage) {
    const struct phase *phase = &program->phases[stage.phase];
    return ++stage.chunk * phase->chunk_rows < phase->rows ? stage : (struct stage){stage.phase + 1, 0};
}

void encoder_next_slice(const struct model_config *config, double flops, struct encoder_slice *slice) {
    struct program program = {0};
    kind_of(config)->list_phases(config, &slice->view, &program);
    slice->first = slice->end;
    for (bool first = true; slice->end.phase < program.count; first = false) {
        flops -= rows_of(&program, slice->end) * program.phases[slice->end.phase].row_flops;
        if (flops < 0 && !first) break;
        slice->end = stage_after(&program, slice->end);
    }
    slice->last = slice->end.phase == program.count;
}

bool encoder_run(struct encoder *encoder, const struct encoder_slice *slice, const uint8_t *pixels,
                 float *features, ud_error *error) {
    struct program program = {0};
    struct chunk chunk = {encoder, encoder->device, &slice->view, pixels, features, 0, 0, 0, 0};
    kind_of(encoder->config)->list_phases(encoder->config, &slice->view, &program);
    encoder->failure.status = UD_OK;
    for (struct stage stage = slice->first;
         stage.phase != slice->end.phase || stage.chunk != slice->end.chunk;
         stage = stage_after(&program, stage)) {
        const struct phase *phase = &program.phases[stage.phase];
        chunk.index = phase->index;
        chunk.first = stage.chunk * phase->chunk_rows;
        chunk.rows = rows_of(&program, stage);
        chunk.all_rows = phase->rows;
        phase->run(&chunk);
    }
    chunk.rows = 0;
    chunk_read(&chunk, *encoder->buffers->target, encoder->staging);
    if (encoder->failure.status == UD_OK) return true;
    *error = encoder->failure;
    return FAIL_IN(error, "the image encoder");
}
