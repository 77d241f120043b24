/* What rank 0 tells the ranks of one attention group, once for each pass. They act on it in this order:
 *
 *     copies of KV -> a pass -> report an earlier pass's tokens -> report this one's tokens or logits
 *
 * On the wire it is the head and then the arrays, each padded to 8 bytes, in the sender's byte order. Rows,
 * outputs, pages and slots are numbered within the group. */
#pragma once

#include "base/arena.h"
#include "speculate/executor.h"

enum { TARGET, DRAFT, MODELS };

struct command_copy {
    int32_t model, from_slot, to_slot, count;
};

struct command_head {
    bool stops, runs_pass;
    bool encodes;         /* and nothing else; see vision/encoders.h */
    bool reports_earlier; /* the tokens of the pass before, which were left on the device */
    int model;
    enum yield report;   /* of this pass; with no pass, logits of no outputs are a way to await */
    bool picks;          /* tokens are to be chosen, whether or not they are reported yet */
    int outputs;         /* of the head that the group has a part in */
    int earlier_outputs; /* likewise */
    int copy_count;
};

struct command {
    struct command_head head;
    const struct command_copy *copies;
    const struct draw_rule *rules; /* one for each output of the head, or NULL */
    struct model_input input;
};

/* The part of a batch over all attention groups that is one group's, and how its numbers differ there. */
struct batch_cut {
    int first_sequence, sequences, first_row, rows, first_output, outputs;
    int first_page, first_feature_row;
};

/* What is fixed at load. */
struct command_format {
    int page_size, parts, feature_width;
};

/* Replaces the message. The command's input is the whole batch. The caller checks the buffer for failure. */
void command_write(struct buffer *message, const struct command *command, const struct batch_cut *cut,
                   const struct command_format *format);

/* The lists of pointers that an input needs besides the message. */
struct command_reader {
    struct command_format format;
    struct batch_sequence *sequences;
    const int32_t **paths;
    const float **features;
};

bool command_reader_init(struct command_reader *reader, const struct command_format *format, int sequences,
                         int rows, struct arena *arena, ud_error *error);

/* A message begins with its head. One that encodes has nothing more. */
static inline const struct command_head *command_head_of(const struct buffer *message) {
    return (const struct command_head *)message->data;
}

/* The result points into the message and the reader. */
struct command command_read(struct command_reader *reader, const struct buffer *message);
