#include "device/cpu/code_panel.h"
#include "device/cpu/matrix.h"
#include "device/cpu/panel.h"

struct embed_job {
    const struct cpu_device *cpu;
    float scale;
    const struct device_matrix *table;
    const int32_t *tokens;
    const struct device_buffer *out;
};

/* A tied head and the embedding are one packed matrix, so a token's row is picked out of its panel. */
static void embed_row(void *context, int row, int thread) {
    const struct embed_job *job = context;
    const struct device_matrix *table = job->table;
    const struct matrix_part *part = table->parts;
    int token = job->tokens[row];
    while (token >= part->rows) token -= part++->rows;

    const struct byte_range *stored = part_panel(table, part, 0, token / part->columns);
    const char *panel = stored->start;
    if (is_compact(part, stored)) {
        char *plain = cpu_thread_scratch(job->cpu, thread);
        part->floats->compact.multiply(
            &(struct tile){.panel = panel, .depth = table->depth, .expanded = plain}, 0);
        panel = plain;
    }
    float *out = buffer_row(job->out, row);
    if (part->floats)
        panel_read_column(&part->floats->layout, panel, token % part->columns, table->depth, out);
    else
        code_panel_read_column(&part->codes, panel, token % part->columns, part->inputs->sources, out);
    if (job->scale != 1) job->cpu->kernels.scale(out, out, job->scale, table->depth);
}

void cpu_embed(struct device *device, const struct batch *batch, const struct device_matrix *table,
               float scale, struct device_buffer *out) {
    struct embed_job job = {cpu_of(device), scale, table, batch->tokens, out};
    cpu_for_rows(cpu_of(device), batch->row_count, table->depth, embed_row, &job);
}
