#include "engine/ranks/command.h"

enum { ALIGNMENT = 8 };

struct wire_head {
    struct command_head head;
    bool has_rules;
};

struct wire_input {
    int32_t sequences, rows, outputs;
    bool own_features, has_grid_positions, has_features;
};

/* Its pages follow it, and then, in a tree, each row's path. */
struct wire_sequence {
    int32_t rows, pages;
    int32_t tree_start; /* -1 if it is no tree */
};

static int path_length(const struct batch *batch, const struct batch_sequence *sequence, int row) {
    return batch->indices[sequence->first_row + row] - sequence->tree_start + 1;
}

/* ---- Writing ---- */

/* Returns where the bytes lie, until the next call, or NULL if the buffer has failed. */
static void *put(struct buffer *message, const void *bytes, size_t length) {
    static const char padding[ALIGNMENT];
    const size_t start = message->length;
    if (length == 0) return NULL;
    buffer_append(message, bytes, length);
    buffer_append(message, padding, ROUND_UP(length, ALIGNMENT) - length);
    return message->failed ? NULL : message->data + start;
}

static void put_numbers(struct buffer *message, const int32_t *numbers, int count, int less) {
    int32_t *copy = put(message, numbers, count * sizeof *numbers);
    for (int i = 0; copy && less && i < count; i++) copy[i] -= less;
}

/* A table may run ahead of the rows. */
static int pages_in_use(const struct batch *batch, const struct batch_sequence *sequence, int page_size) {
    int end = 0;
    for (int row = 0; row < sequence->row_count; row++)
        end = MAX(end, batch->indices[sequence->first_row + row] + 1);
    return DIV_UP(end, page_size);
}

static void put_sequence(struct buffer *message, const struct batch *batch,
                         const struct batch_sequence *sequence, int first_page, int page_size) {
    const struct wire_sequence wire = {sequence->row_count, pages_in_use(batch, sequence, page_size),
                                       sequence->paths ? sequence->tree_start : -1};
    put(message, &wire, sizeof wire);
    put_numbers(message, sequence->pages, wire.pages, first_page);
    for (int row = 0; sequence->paths && row < sequence->row_count; row++)
        put_numbers(message, sequence->paths[row], path_length(batch, sequence, row), first_page * page_size);
}

static void put_features(struct buffer *message, const float *const *features, int rows, int width) {
    for (int row = 0; row < rows; row++) {
        put(message, &(bool){features[row] != NULL}, sizeof(bool));
        if (features[row]) put(message, features[row], width * sizeof(float));
    }
}

static void put_input(struct buffer *message, const struct command *command, const struct batch_cut *cut,
                      const struct command_format *format) {
    const struct model_input *input = &command->input;
    const struct batch *batch = &input->batch;
    const int first = cut->first_row, rows = cut->rows;
    const struct wire_input wire = {
        cut->sequences,         rows, cut->outputs, input->own_features, input->grid_positions != NULL,
        input->features != NULL};
    put(message, &wire, sizeof wire);
    put_numbers(message, batch->tokens + first, rows, 0);
    put_numbers(message, batch->indices + first, rows, 0);
    put_numbers(message, batch->slots + first, rows, cut->first_page * format->page_size);
    put_numbers(message, input->positions + first, rows, 0);
    put_numbers(message, input->output_rows + cut->first_output, cut->outputs, first);
    if (command->head.model == DRAFT)
        put_numbers(message, input->feature_rows + first, rows, cut->first_feature_row);
    if (format->parts > 1) {
        put_numbers(message, input->group_rows, format->parts, 0);
        put_numbers(message, input->group_outputs, format->parts, 0);
    }
    if (input->grid_positions) put_numbers(message, input->grid_positions + 2 * (size_t)first, 2 * rows, 0);
    if (input->features) put_features(message, input->features + first, rows, format->feature_width);
    for (int i = 0; i < cut->sequences; i++)
        put_sequence(message, batch, &batch->sequences[cut->first_sequence + i], cut->first_page,
                     format->page_size);
}

void command_write(struct buffer *message, const struct command *command, const struct batch_cut *cut,
                   const struct command_format *format) {
    const struct command_head *head = &command->head;
    buffer_truncate(message, 0);
    put(message, &(struct wire_head){*head, command->rules != NULL}, sizeof(struct wire_head));
    put(message, command->copies, head->copy_count * sizeof *command->copies);
    if (command->rules) put(message, command->rules, head->outputs * sizeof *command->rules);
    if (head->runs_pass) put_input(message, command, cut, format);
}

/* ---- Reading ---- */

bool command_reader_init(struct command_reader *reader, const struct command_format *format, int sequences,
                         int rows, struct arena *arena, ud_error *error) {
    reader->format = *format;
    return (reader->sequences = arena_alloc(arena, sequences, sizeof *reader->sequences, "a step", error)) &&
           (reader->paths = arena_alloc(arena, rows, sizeof *reader->paths, "a step", error)) &&
           (reader->features = arena_alloc(arena, rows, sizeof *reader->features, "a step", error));
}

static const void *take(const char **cursor, size_t length) {
    const void *bytes = *cursor;
    *cursor += ROUND_UP(length, ALIGNMENT);
    return bytes;
}

static const int32_t *take_numbers(const char **cursor, int count) {
    return take(cursor, count * sizeof(int32_t));
}

static void take_sequences(struct command_reader *reader, const char **cursor, const struct batch *batch) {
    for (int i = 0, first_row = 0; i < batch->sequence_count; i++) {
        const struct wire_sequence *wire = take(cursor, sizeof *wire);
        struct batch_sequence *sequence = &reader->sequences[i];
        *sequence =
            (struct batch_sequence){first_row, wire->rows, .pages = take_numbers(cursor, wire->pages)};
        if (wire->tree_start >= 0) {
            sequence->paths = reader->paths + first_row;
            sequence->tree_start = wire->tree_start;
        }
        for (int row = 0; sequence->paths && row < wire->rows; row++)
            reader->paths[first_row + row] = take_numbers(cursor, path_length(batch, sequence, row));
        first_row += wire->rows;
    }
}

/* NULL if none of this group's rows has any. */
static const float *const *take_features(struct command_reader *reader, const char **cursor, int rows) {
    bool any = false;
    for (int row = 0; row < rows; row++) {
        const bool has = *(const bool *)take(cursor, sizeof(bool));
        reader->features[row] = has ? take(cursor, reader->format.feature_width * sizeof(float)) : NULL;
        any |= has;
    }
    return any ? reader->features : NULL;
}

static struct model_input take_input(struct command_reader *reader, const char **cursor, int model) {
    const struct wire_input *wire = take(cursor, sizeof *wire);
    const int rows = wire->rows, parts = reader->format.parts;
    struct model_input input = {
        .batch = {.row_count = rows, .sequence_count = wire->sequences, .sequences = reader->sequences},
        .output_count = wire->outputs,
        .own_features = wire->own_features,
    };
    input.batch.tokens = take_numbers(cursor, rows);
    input.batch.indices = take_numbers(cursor, rows);
    input.batch.slots = take_numbers(cursor, rows);
    input.positions = take_numbers(cursor, rows);
    input.output_rows = take_numbers(cursor, wire->outputs);
    if (model == DRAFT) input.feature_rows = take_numbers(cursor, rows);
    if (parts > 1) {
        input.group_rows = take_numbers(cursor, parts);
        input.group_outputs = take_numbers(cursor, parts);
    }
    if (wire->has_grid_positions) input.grid_positions = take_numbers(cursor, 2 * rows);
    if (wire->has_features) input.features = take_features(reader, cursor, rows);
    take_sequences(reader, cursor, &input.batch);
    return input;
}

struct command command_read(struct command_reader *reader, const struct buffer *message) {
    const char *cursor = message->data;
    const struct wire_head *wire = take(&cursor, sizeof *wire);
    struct command command = {.head = wire->head};
    command.copies = take(&cursor, wire->head.copy_count * sizeof *command.copies);
    if (wire->has_rules) command.rules = take(&cursor, wire->head.outputs * sizeof *command.rules);
    if (wire->head.runs_pass) command.input = take_input(reader, &cursor, wire->head.model);
    return command;
}
