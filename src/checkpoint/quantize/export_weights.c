/* Every size is known beforehand, so each thread writes the rows that it quantizes straight to their places.
 */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/json_text.h"
#include "checkpoint/quantize/export.h"
#include "checkpoint/quantize/quantizer.h"
#include "checkpoint/quantize/rounding.h"
#include "checkpoint/tensor_read.h"

enum { VALUES, SCALES, SHAPE, PLANES };
enum { WEIGHTS_PER_TASK = 1 << 15, WIDEST_ELEMENT = 8 };

/* One tensor of the file. */
struct plane {
    const char *suffix, *type; /* no type if there is no such plane */
    size_t element_size, rank, rows, columns;
    uint64_t offset;
};

/* One tensor of the model. */
struct entry {
    const struct tensor *tensor;
    const struct stored_tensor *kept; /* if it is copied as it is, or NULL */
    struct plane planes[PLANES];
    uint64_t bytes;
    int shard;
};

struct writer {
    const struct export_job *job;
    struct entry *entries;
    size_t count, capacity;
    int shard_count;
    uint64_t bytes, bytes_done, shard_bytes;
    json_t *weight_map;
};

static size_t row_bytes(const struct plane *plane) {
    return plane->columns * plane->element_size;
}

/* ---- Planning ---- */

static struct entry plan_entry(const struct quant_target *target, const struct tensor *tensor, size_t rank) {
    static const char *const float_types[] = {
        [DTYPE_F32] = "F32", [DTYPE_F16] = "F16", [DTYPE_BF16] = "BF16"};
    const struct quant_format *format = &target->format;
    const size_t rows = tensor->rows, columns = tensor->columns, bits = target->stored.bits_per_element;
    const size_t blocks = DIV_UP(columns, quant_block_size(format, columns));
    struct entry entry = {.tensor = tensor};
    if (!tensor->quantization) {
        entry.planes[VALUES] =
            (struct plane){"", float_types[tensor->dtype], dtype_size(tensor->dtype), rank, rows, columns, 0};
    } else {
        entry.planes[VALUES] = (struct plane){target->stored.suffix,
                                              target->stored.type,
                                              bits / 8,
                                              2,
                                              rows,
                                              DIV_UP(columns * format->bits, bits),
                                              0};
        entry.planes[SCALES] = format->scales == SCALES_E8M0
                                   ? (struct plane){"_scale", "U8", 1, 2, rows, blocks, 0}
                                   : (struct plane){"_scale", "BF16", 2, 2, rows, blocks, 0};
        if (bits > 8) entry.planes[SHAPE] = (struct plane){"_shape", "I64", sizeof(int64_t), 1, 1, 2, 0};
    }
    for (int i = 0; i < PLANES; i++) entry.bytes += entry.planes[i].rows * row_bytes(&entry.planes[i]);
    return entry;
}

static bool add_entry(struct writer *writer, struct entry entry, ud_error *error) {
    if (!ARRAY_RESERVE(writer->entries, writer->capacity, writer->count + 1))
        return FAIL_MEMORY(error, "the list of tensors");
    if (writer->shard_bytes == 0 || writer->shard_bytes + entry.bytes > writer->job->shard_bytes) {
        writer->shard_count++;
        writer->shard_bytes = 0;
    }
    entry.shard = writer->shard_count;
    writer->entries[writer->count++] = entry;
    writer->shard_bytes += entry.bytes;
    writer->bytes += entry.bytes;
    return true;
}

static bool plan_entries(struct writer *writer, ud_error *error) {
    const struct checkpoint *quantizer = writer->job->quantizer;
    const struct tensor *tensor;
    const struct stored_tensor *kept;
    for (size_t rank; (tensor = quantizer_tensor(quantizer, writer->count, &rank));)
        if (!add_entry(writer, plan_entry(quantizer_target(quantizer), tensor, rank), error)) return false;
    for (size_t cursor = 0; (kept = quantizer_next_kept(quantizer, &cursor));) {
        const size_t size = dtype_size(kept->type->dtype);
        const struct plane values = {"", kept->type->name, size, kept->rank, 1, kept->size / size, 0};
        if (!add_entry(writer, (struct entry){&kept->tensor, kept, {values}, kept->size, 0}, error))
            return false;
    }
    return true;
}

static json_t *list_shape(const struct entry *entry, const struct plane *plane) {
    const uint64_t own[] = {plane->rows, plane->columns};
    const uint64_t *sizes = entry->kept ? entry->kept->shape : own + COUNT_OF(own) - plane->rank;
    json_t *shape = json_array();
    for (size_t i = 0; i < plane->rank; i++) {
        if (json_array_append_new(shape, json_integer((json_int_t)sizes[i])) == 0) continue;
        json_decref(shape);
        return NULL;
    }
    return shape;
}

static bool list_plane(struct writer *writer, json_t *header, const struct entry *entry,
                       const struct plane *plane, const char *file_name) {
    const json_int_t start = (json_int_t)plane->offset,
                     end = start + (json_int_t)(plane->rows * row_bytes(plane));
    json_t *fields = json_pack("{ss so s[II]}", "dtype", plane->type, "shape", list_shape(entry, plane),
                               "data_offsets", start, end);
    char stem[MAX_STORED_NAME];
    quantizer_stored_name(writer->job->quantizer, entry->tensor, stem);
    char *name = string_printf("%s%s", stem, plane->suffix);
    const bool listed = json_object_set_new(header, name, fields) == 0 &&
                        json_object_set_new(writer->weight_map, name, json_string(file_name)) == 0;
    free(name);
    return listed;
}

/* Gives each plane its offset, wide elements first so that all are aligned, and returns the header's text. */
static char *lay_out(struct writer *writer, struct entry *first, const struct entry *end,
                     const char *file_name) {
    json_t *header = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    uint64_t offset = 0;
    bool listed = true;
    for (size_t size = WIDEST_ELEMENT; size > 0; size /= 2) {
        for (struct entry *entry = first; entry < end; entry++) {
            for (struct plane *plane = entry->planes; plane < entry->planes + PLANES; plane++) {
                if (plane->element_size != size) continue;
                plane->offset = offset;
                offset += plane->rows * row_bytes(plane);
                listed = listed && list_plane(writer, header, entry, plane, file_name);
            }
        }
    }
    char *text = listed ? json_print(header, JSON_COMPACT) : NULL;
    json_decref(header);
    return text;
}

/* ---- Rows ---- */

struct entry_job {
    const struct entry *entry;
    const struct new_file *file;
    uint64_t data_start;
    size_t task_rows;
    atomic_bool failed;
    ud_error *error;
};

static bool write_plane(const struct entry_job *job, int which, size_t first_row, size_t rows,
                        const void *bytes, ud_error *error) {
    const struct plane *plane = &job->entry->planes[which];
    return new_file_write(job->file, job->data_start + plane->offset + first_row * row_bytes(plane), bytes,
                          rows * row_bytes(plane), error);
}

/* Bytes are two's complement, but nibbles are kept as codes, the first in the low bits. `values` comes
 * zeroed. */
static void pack_row(const struct entry *entry, struct quant_row row, uint8_t *values, uint8_t *scales) {
    const struct quant_format *format = &entry->tensor->quantization->format;
    const size_t columns = entry->tensor->columns;
    if (format->bits == 8)
        for (size_t i = 0; i < columns; i++) values[i] = (uint8_t)(row.codes[i] - format->zero);
    else
        for (size_t i = 0; i < columns; i++) values[i / 2] |= (uint8_t)(row.codes[i] << i % 2 * 4);
    for (size_t i = 0; i < entry->planes[SCALES].columns; i++) {
        const uint16_t narrow = f32_to_bf16(row.scales[i]);
        if (format->scales == SCALES_E8M0)
            scales[i] = (uint8_t)(f32_to_bits(row.scales[i]) >> 23);
        else
            memcpy(scales + i * sizeof narrow, &narrow, sizeof narrow);
    }
}

static bool write_codes(const struct entry_job *job, size_t first_row, size_t rows, ud_error *error) {
    const struct tensor *tensor = job->entry->tensor;
    const struct quant_format *format = &tensor->quantization->format;
    const size_t code_bytes = quant_row_bytes(format, tensor->columns);
    const size_t value_bytes = row_bytes(&job->entry->planes[VALUES]),
                 scale_bytes = row_bytes(&job->entry->planes[SCALES]);
    uint8_t *codes = allocate_zeroed(rows, code_bytes + value_bytes + scale_bytes, tensor->name, error);
    if (!codes) return false;
    uint8_t *values = codes + rows * code_bytes, *scales = values + rows * value_bytes;
    bool written = tensor->quantization->read_codes(tensor, first_row, rows, codes, error);
    for (size_t row = 0; written && row < rows; row++)
        pack_row(job->entry, quant_row_at(format, tensor->columns, codes, row), values + row * value_bytes,
                 scales + row * scale_bytes);
    written = written && write_plane(job, VALUES, first_row, rows, values, error) &&
              write_plane(job, SCALES, first_row, rows, scales, error);
    free(codes);
    return written;
}

static bool write_floats(const struct entry_job *job, size_t first_row, size_t rows, ud_error *error) {
    const struct tensor *tensor = job->entry->tensor;
    void *values = allocate_zeroed(rows, row_bytes(&job->entry->planes[VALUES]), tensor->name, error);
    const bool written = values &&
                         tensor_read_finite(tensor, first_row, rows, tensor->dtype, values, NULL, error) &&
                         write_plane(job, VALUES, first_row, rows, values, error);
    free(values);
    return written;
}

static void write_rows(void *context, int task, int thread) {
    (void)thread;
    struct entry_job *job = context;
    const struct tensor *tensor = job->entry->tensor;
    const size_t first_row = task * job->task_rows, rows = MIN(job->task_rows, tensor->rows - first_row);
    ud_error error;
    if (atomic_load(&job->failed) ||
        (tensor->quantization ? write_codes : write_floats)(job, first_row, rows, &error))
        return;
    if (!atomic_exchange(&job->failed, true)) *job->error = error;
}

static bool copy_kept(const struct entry_job *job) {
    const struct stored_tensor *kept = job->entry->kept;
    void *bytes = allocate_zeroed(kept->size + 1, 1, kept->tensor.name, job->error);
    const bool copied = bytes && weight_file_read(kept->file, kept->offset, kept->size, bytes, job->error) &&
                        write_plane(job, VALUES, 0, 1, bytes, job->error);
    free(bytes);
    return copied;
}

static bool write_entry(struct writer *writer, const struct entry *entry, const struct new_file *file,
                        uint64_t data_start, ud_error *error) {
    const struct export_job *export = writer->job;
    const struct tensor *tensor = entry->tensor;
    const int64_t shape[] = {(int64_t)tensor->rows, (int64_t)tensor->columns};
    struct entry_job job = {entry, file, data_start, 0, false, error};
    reporter_update(export->progress, writer->bytes_done, writer->bytes);
    if (*export->stop)
        return FAIL(error, UD_ERR_INVALID, "interrupted; %s was not written", export->folder->path);
    writer->bytes_done += entry->bytes;
    if (entry->kept) return copy_kept(&job);
    job.task_rows = ROUND_UP(DIV_UP(WEIGHTS_PER_TASK, tensor->columns), ROUNDED_ROWS);
    thread_pool_run(export->pool, (int)DIV_UP(tensor->rows, job.task_rows), write_rows, &job);
    return !atomic_load(&job.failed) &&
           (!entry->planes[SHAPE].type || write_plane(&job, SHAPE, 0, 1, shape, error));
}

/* ---- Files ---- */

static bool write_shard(struct writer *writer, struct entry *first, const struct entry *end,
                        ud_error *error) {
    char name[64] = "model.safetensors";
    if (writer->shard_count > 1)
        snprintf(name, sizeof name, "model-%05d-of-%05d.safetensors", first->shard, writer->shard_count);
    char *header = lay_out(writer, first, end, name);
    if (!header) return FAIL_MEMORY(error, name);
    const uint64_t length = strlen(header), padded = ROUND_UP(length, WIDEST_ELEMENT);
    struct new_file file;
    bool written = new_file_open(&file, writer->job->folder, name, error);
    for (const struct entry *entry = first; written && entry < end; entry++)
        written = write_entry(writer, entry, &file, sizeof padded + padded, error);
    /* With the header last, a file that was cut off does not open. */
    written = written && new_file_write(&file, sizeof padded, header, length, error) &&
              new_file_write(&file, sizeof padded + length, "       ", padded - length, error) &&
              new_file_write(&file, 0, &padded, sizeof padded, error);
    free(header);
    return new_file_close(&file, written, error);
}

static bool write_index(const struct writer *writer, ud_error *error) {
    static const char name[] = "model.safetensors.index.json";
    json_t *index = json_pack("{s{sI} sO}", "metadata", "total_size", (json_int_t)writer->bytes, "weight_map",
                              writer->weight_map);
    char *text = json_print(index, JSON_INDENT(2) | JSON_SORT_KEYS);
    const bool written = text ? new_folder_put(writer->job->folder, name, text, strlen(text), error)
                              : FAIL_MEMORY(error, name);
    free(text);
    json_decref(index);
    return written;
}

bool export_weights(const struct export_job *job, ud_error *error) {
    struct writer writer = {.job = job, .weight_map = json_object()};
    bool written = plan_entries(&writer, error);
    for (size_t first = 0, end = 0; written && first < writer.count; first = end) {
        while (end < writer.count && writer.entries[end].shard == writer.entries[first].shard) end++;
        written = write_shard(&writer, writer.entries + first, writer.entries + end, error);
    }
    written = written && (writer.shard_count == 1 || write_index(&writer, error));
    json_decref(writer.weight_map);
    free(writer.entries);
    return written;
}
