/* A GGUF model as a checkpoint. Each tensor that is asked for is a view of a stored one: all of it, one
 * expert of a stack, or one part of a fused projection, with the rows of queries and keys back in their
 * order. */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/gguf/internal.h"

enum { SCRATCH_BYTES = 64 << 10 };

/* ---- Names ---- */

enum part { WHOLE, QUERIES, KEYS, VALUES, GATE, UP };

/* A # stands for a number: the layer's, and then the expert's. A * stands for "weight" or "bias". The first
 * row whose stored tensor exists is used. If that lacks the expert's number, it is a stack of all experts. */
static const struct tensor_name {
    const char *asked, *stored;
    enum part part;
    bool fused; /* the stored tensor has the other parts too */
} names[] = {
#define TOP(asked, stored)                                                                                   \
    { asked, stored, WHOLE, false }
#define PART(asked, stored, part, fused)                                                                     \
    { "model.layers.#." asked, "blk.#." stored, part, fused }
#define LAYER(asked, stored) PART(asked, stored, WHOLE, false)
    TOP("model.embed_tokens.*", "token_embd.*"),
    TOP("model.norm.*", "output_norm.*"),
    TOP("lm_head.*", "output.*"),
    LAYER("input_layernorm.*", "attn_norm.*"),
    LAYER("post_attention_layernorm.*", "ffn_norm.*"),
    LAYER("post_attention_layernorm.*", "post_attention_norm.*"),

    PART("self_attn.q_proj.*", "attn_q.*", QUERIES, false),
    PART("self_attn.k_proj.*", "attn_k.*", KEYS, false),
    PART("self_attn.v_proj.*", "attn_v.*", VALUES, false),
    PART("self_attn.q_proj.*", "attn_qkv.*", QUERIES, true),
    PART("self_attn.k_proj.*", "attn_qkv.*", KEYS, true),
    PART("self_attn.v_proj.*", "attn_qkv.*", VALUES, true),
    LAYER("self_attn.o_proj.*", "attn_output.*"),
    LAYER("self_attn.q_norm.*", "attn_q_norm.*"),
    LAYER("self_attn.k_norm.*", "attn_k_norm.*"),
    LAYER("self_attn.sinks", "attn_sinks.weight"),

    LAYER("self_attn.q_a_proj.*", "attn_q_a.*"),
    LAYER("self_attn.q_a_layernorm.*", "attn_q_a_norm.*"),
    LAYER("self_attn.q_b_proj.*", "attn_q_b.*"),
    LAYER("self_attn.kv_a_proj_with_mqa.*", "attn_kv_a_mqa.*"),
    LAYER("self_attn.kv_a_layernorm.*", "attn_kv_a_norm.*"),
    LAYER("self_attn.kv_b_proj.*", "attn_kv_b.*"),
    LAYER("self_attn.k_b_proj.*", "attn_k_b.*"),
    LAYER("self_attn.v_b_proj.*", "attn_v_b.*"),

    LAYER("mlp.gate_proj.*", "ffn_gate.*"),
    LAYER("mlp.up_proj.*", "ffn_up.*"),
    LAYER("mlp.down_proj.*", "ffn_down.*"),

    LAYER("mlp.gate.*", "ffn_gate_inp.*"),
    LAYER("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    LAYER("mlp.experts.#.gate_proj.*", "ffn_gate_exps.*"),
    LAYER("mlp.experts.#.up_proj.*", "ffn_up_exps.*"),
    LAYER("mlp.experts.#.down_proj.*", "ffn_down_exps.*"),
    PART("mlp.experts.#.gate_proj.*", "ffn_gate_up_exps.*", GATE, true),
    PART("mlp.experts.#.up_proj.*", "ffn_gate_up_exps.*", UP, true),
    LAYER("mlp.experts.#.gate_proj.*", "ffn_gate.#.*"),
    LAYER("mlp.experts.#.up_proj.*", "ffn_up.#.*"),
    LAYER("mlp.experts.#.down_proj.*", "ffn_down.#.*"),
    LAYER("mlp.shared_experts.gate_proj.*", "ffn_gate_shexp.*"),
    LAYER("mlp.shared_experts.up_proj.*", "ffn_up_shexp.*"),
    LAYER("mlp.shared_experts.down_proj.*", "ffn_down_shexp.*"),
    LAYER("mlp.shared_expert_gate.*", "ffn_gate_inp_shexp.*"),
};

struct match {
    const struct tensor_name *row;
    struct gguf_tensor *stored; /* NULL if there is none */
    char name[GGUF_MAX_NAME];   /* of that, or else of the usual one */
    bool stacked;               /* it holds all the experts */
    unsigned long expert;
};

static bool translate(const struct tensor_name *row, const char *asked, struct match *match) {
    unsigned long numbers[2] = {0};
    size_t count = 0, spent = 0, length = 0;
    const char *pattern = row->asked;
    for (char *end; *pattern && *pattern != '*'; pattern++) {
        if (*pattern == '#' && isdigit((uint8_t)*asked) && count < COUNT_OF(numbers)) {
            numbers[count++] = strtoul(asked, &end, 10);
            asked = end;
        } else if (*pattern != *asked++) {
            return false;
        }
    }
    if (*pattern ? strcmp(asked, "weight") != 0 && strcmp(asked, "bias") != 0 : *asked != '\0') return false;

    *match = (struct match){.row = row, .expert = numbers[1]};
    for (const char *at = row->stored; *at; at++) {
        char *out = match->name + length;
        const size_t room = sizeof match->name - length;
        if (*at == '#' && spent < count)
            length += (size_t)snprintf(out, room, "%lu", numbers[spent++]);
        else if (*at == '*')
            length += (size_t)snprintf(out, room, "%s", asked);
        else
            match->name[length++] = *at;
    }
    match->stacked = spent < count;
    return true;
}

static struct match find(const struct gguf *gguf, const char *asked) {
    struct match usual = {0}, match;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (!translate(&names[i], asked, &match)) continue;
        if ((match.stored = gguf_find(gguf, "%s", match.name))) return match;
        if (!usual.row) usual = match;
    }
    if (!usual.row) snprintf(usual.name, sizeof usual.name, "%s", asked);
    return usual;
}

/* ---- Reading ---- */

/* A view is a list of lines: the rows of a matrix, or the values of a vector. */
struct view {
    struct tensor tensor; /* first, so that `read` can find the rest */
    struct quantization quantization;
    struct view *next;
    const struct gguf_tensor *stored;
    size_t first_line, line_bytes, lines_per_row;
    size_t head_size, paired_rows; /* as in the layout; 0 if lines are in their own order */
};

/* Lines that are stored evenly apart. */
struct run {
    size_t first, step, count;
};

static struct run run_from(const struct view *view, size_t line, size_t most) {
    if (!view->paired_rows) return (struct run){line, 1, most};
    const size_t within = line % view->head_size, half = view->paired_rows / 2;
    if (within >= view->paired_rows) return (struct run){line, 1, MIN(most, view->head_size - within)};
    return (struct run){line - within + within % half * 2 + within / half, 2,
                        MIN(most, half - within % half)};
}

static bool read_span(const struct view *view, struct run run, void *out, ud_error *error) {
    const uint64_t offset = view->stored->offset + (view->first_line + run.first) * view->line_bytes;
    return weight_file_read(view->stored->file, offset, ((run.count - 1) * run.step + 1) * view->line_bytes,
                            out, error);
}

static bool put_line(const struct view *view, const uint8_t *line, void *out, size_t index, ud_error *error) {
    const struct block_type *type = view->stored->type;
    const size_t columns = view->tensor.columns;
    if (!type->decode) {
        memcpy((char *)out + index * view->line_bytes, line, view->line_bytes);
        return true;
    }
    return block_type_decode(type, line, columns, quant_row_at(&type->format, columns, out, index)) ||
           FAIL(error, UD_ERR_CORRUPT,
                "%s: tensor %s has a %s scale that is NaN or infinite; download or quantize the model again",
                view->stored->file->path, view->stored->name, type->format.name);
}

/* Gives plain rows as they are stored, and blocks as codes. */
static bool read_rows(const struct tensor *tensor, size_t first_row, size_t row_count, void *out,
                      ud_error *error) {
    const struct view *view = (const struct view *)tensor;
    if (!tensor_check_rows(tensor, first_row, row_count, error)) return false;
    const size_t first = first_row * view->lines_per_row, count = row_count * view->lines_per_row;
    if (count == 0) return true;
    if (!tensor->quantization && !view->paired_rows)
        return read_span(view, (struct run){first, 1, count}, out, error);

    const size_t most = MIN(count, DIV_UP((size_t)SCRATCH_BYTES, view->line_bytes));
    uint8_t *scratch = malloc(most * (view->paired_rows ? 2 : 1) * view->line_bytes);
    bool ok = scratch || FAIL_MEMORY(error, tensor->name);
    for (size_t done = 0; ok && done < count;) {
        const struct run run = run_from(view, first + done, MIN(most, count - done));
        ok = read_span(view, run, scratch, error);
        for (size_t i = 0; ok && i < run.count; i++)
            ok = put_line(view, scratch + i * run.step * view->line_bytes, out, done++, error);
    }
    free(scratch);
    return ok;
}

/* ---- The checkpoint ---- */

struct gguf_checkpoint {
    struct checkpoint base;
    struct gguf *gguf;
    struct gguf_layout layout;
    struct view *views;
};

/* Where a part of so many lines starts in a tensor or an expert, and how many that has in all. */
static size_t place_part(const struct gguf_layout *layout, const struct tensor_name *row, size_t lines,
                         size_t *all) {
    *all = lines;
    if (!row->fused) return 0;
    if (row->part == GATE || row->part == UP) {
        *all = 2 * lines;
        return row->part == UP ? lines : 0;
    }
    const size_t queries = (size_t)layout->head_count * (size_t)layout->head_size;
    const size_t keys = (size_t)layout->kv_head_count * (size_t)layout->head_size;
    *all = row->part == QUERIES ? lines + 2 * keys : queries + 2 * lines;
    return row->part == QUERIES ? 0 : row->part == KEYS ? queries : queries + lines;
}

static void append_shape(struct buffer *text, const uint64_t *shape) {
    int axis = GGUF_MAX_RANK - 1;
    while (axis > 0 && shape[axis] == 1) axis--;
    for (const char *before = "["; axis >= 0; axis--, before = ", ")
        buffer_printf(text, "%s%" PRIu64, before, shape[axis]);
    buffer_append_byte(text, ']');
}

static bool check_shape(const struct match *match, struct tensor_shape shape, size_t lines, ud_error *error) {
    const struct gguf_tensor *stored = match->stored;
    const int line_axis = shape.rank > 1;
    uint64_t wanted[GGUF_MAX_RANK] = {shape.columns, 1, shape.count, 1};
    wanted[line_axis] = lines;
    if (match->stacked) wanted[line_axis + 1] = MAX(stored->shape[line_axis + 1], match->expert + 1);
    if (memcmp(wanted, stored->shape, sizeof wanted) == 0) return true;

    struct buffer shapes = {0};
    append_shape(&shapes, stored->shape);
    buffer_append_string(&shapes, ", but the metadata calls for ");
    append_shape(&shapes, wanted);
    error_set(error, UD_ERR_INVALID, "%s: tensor %s has shape %s; convert the model again",
              stored->file->path, stored->name, buffer_string(&shapes));
    buffer_free(&shapes);
    return false;
}

static bool aim_view(struct view *view, const struct gguf_layout *layout, const struct match *match,
                     struct tensor_shape shape, ud_error *error) {
    const struct gguf_tensor *stored = match->stored;
    const struct block_type *type = stored->type;
    const bool vector = shape.rank == 1;
    const size_t lines = vector ? shape.columns : shape.rows;
    size_t all;
    const size_t first = place_part(layout, match->row, lines, &all);
    if (!check_shape(match, shape, all, error)) return false;
    if (vector && type->decode)
        return FAIL(error, UD_ERR_UNSUPPORTED, "%s: tensor %s is %s, but a vector must be F32, F16 or BF16",
                    stored->file->path, stored->name, type->format.name);

    view->stored = stored;
    view->first_line = first + (match->stacked ? match->expert * all : 0);
    view->line_bytes = (vector ? 1 : shape.columns / (size_t)type->format.block) * type->bytes;
    view->lines_per_row = vector ? shape.columns : 1;
    if (layout->paired_rows && (match->row->part == QUERIES || match->row->part == KEYS)) {
        view->head_size = (size_t)layout->head_size;
        view->paired_rows = (size_t)layout->paired_rows;
        if (lines % view->head_size)
            return FAIL(error, UD_ERR_INVALID, "%s: tensor %s does not hold whole heads of %d rows",
                        stored->file->path, stored->name, layout->head_size);
    }
    view->quantization = (struct quantization){.format = type->format, .read_codes = read_rows};
    view->tensor = (struct tensor){.name = stored->name,
                                   .dtype = type->dtype,
                                   .rows = shape.count * shape.rows,
                                   .columns = shape.columns,
                                   .read = type->decode ? quant_read_weights : read_rows,
                                   .quantization = type->decode ? &view->quantization : NULL};
    return true;
}

static const struct tensor *take(struct checkpoint *base, const char *name, struct tensor_shape shape,
                                 ud_error *error) {
    struct gguf_checkpoint *checkpoint = (struct gguf_checkpoint *)base;
    const struct match match = find(checkpoint->gguf, name);
    if (!match.stored) {
        error_set(error, UD_ERR_NOT_FOUND, "tensor %s is missing from %s; convert the model again",
                  match.name, checkpoint->gguf->path);
        return NULL;
    }
    struct view *view = allocate_zeroed(1, sizeof *view, name, error);
    if (!view) return NULL;
    view->next = checkpoint->views;
    checkpoint->views = view;
    if (!aim_view(view, &checkpoint->layout, &match, shape, error)) return NULL;

    /* A stack has no spare experts once its last has been taken. */
    if (!match.stacked || match.expert + 1 == match.stored->shape[shape.rank > 1 ? 2 : 1])
        match.stored->used = true;
    return &view->tensor;
}

static bool has(const struct checkpoint *base, const char *name) {
    return find(((const struct gguf_checkpoint *)base)->gguf, name).stored != NULL;
}

static bool is_inert(const struct gguf_checkpoint *checkpoint, const char *name) {
    if (strcmp(name, "rope_freqs.weight") == 0) return true; /* the config has it */
    if (strncmp(name, "blk.", 4) != 0) return false;
    char *rest;
    const long layer = strtol(name + 4, &rest, 10), first_spare = checkpoint->layout.layer_count;
    if (layer >= first_spare && layer < first_spare + checkpoint->layout.spare_layers) return true;

    /* Some files have latent attention's weights in both forms. */
    return (strcmp(rest, ".attn_k_b.weight") == 0 || strcmp(rest, ".attn_v_b.weight") == 0) &&
           gguf_find(checkpoint->gguf, "blk.%ld.attn_kv_b.weight", layer);
}

static const char *next_unused(const struct checkpoint *base, size_t *cursor) {
    const struct gguf_checkpoint *checkpoint = (const struct gguf_checkpoint *)base;
    while (*cursor < checkpoint->gguf->tensors.count) {
        const struct gguf_tensor *stored = &checkpoint->gguf->tensors.items[(*cursor)++];
        if (!stored->used && !is_inert(checkpoint, stored->name)) return stored->name;
    }
    return NULL;
}

static void close_checkpoint(struct checkpoint *base) {
    struct gguf_checkpoint *checkpoint = (struct gguf_checkpoint *)base;
    for (struct view *view = checkpoint->views, *next; view; view = next) {
        next = view->next;
        free(view);
    }
    gguf_close(checkpoint->gguf);
    free(checkpoint);
}

struct checkpoint *gguf_into_checkpoint(struct gguf *gguf, ud_error *error) {
    static const struct checkpoint_ops ops = {
        .close = close_checkpoint, .has = has, .take = take, .next_unused = next_unused};
    struct gguf_checkpoint *checkpoint = allocate_zeroed(1, sizeof *checkpoint, "a checkpoint", error);
    if (!checkpoint || !gguf_read_layout(gguf, &checkpoint->layout, error)) {
        gguf_close(gguf);
        free(checkpoint);
        return NULL;
    }
    checkpoint->base = (struct checkpoint){.ops = &ops, .method = "gguf"};
    checkpoint->gguf = gguf;
    return &checkpoint->base;
}
