#include "models/head.h"

static bool serves_several_groups(const struct pass *pass) {
    return pass->ranks.attention_groups > 1 && !pass->ranks.head_by_group;
}

size_t head_row_bytes(const struct pass *pass) {
    return serves_several_groups(pass)
               ? sizeof(float) * pass->ranks.attention_groups * pass->config->hidden_size
               : 0;
}

size_t head_slice_row_bytes(const struct head *head, const struct pass *pass) {
    const size_t own = cut_kept(head->tokens, pass->ranks.rank).count;
    return sizeof(float) *
           (pass->config->hidden_size + own + (head->tokens.ways > 1 ? head->tokens.units : 0));
}

bool head_reserve(struct head *head, const struct pass *pass, struct link *link, int max_rows, int slice_rows,
                  ud_error *error) {
    const int ways = head->tokens.ways, hidden = pass->config->hidden_size;
    head->mesh = (struct mesh){pass->device, link, pass->ranks.rank % ways, ways, pass->mesh.counting};
    const struct buffer_plan outputs = {&head->all_outputs, serves_several_groups(pass) ? hidden : 0};
    const struct buffer_plan slices[] = {
        {&head->input, hidden},
        {&head->own_logits, cut_kept(head->tokens, head->mesh.rank).count},
        {&head->logits, ways > 1 ? head->tokens.units : 0},
    };
    return mesh_make_buffers(&pass->mesh, &outputs, 1, max_rows * pass->ranks.attention_groups, error) &&
           mesh_make_buffers(&head->mesh, slices, COUNT_OF(slices), slice_rows, error);
}

void head_take(struct head *head, const struct pass *pass, const struct device_buffer *outputs) {
    const struct cut whole = uncut(pass->config->hidden_size);
    const struct move move = {.in = outputs,
                              .from = pass_by_group(pass, whole),
                              .out = head->all_outputs,
                              .to = pass_everywhere(pass, whole)};
    head->outputs = mesh_move(&pass->mesh, &move);
}

static const struct device_buffer *gather_logits(const struct head *head, int count, bool to_all) {
    const struct mesh *mesh = &head->mesh;
    int edges[MAX_STAGE_RANKS + 1] = {0};
    for (int rank = 1; rank <= mesh->size; rank++) edges[rank] = count;
    const struct move move = {.in = head->own_logits,
                              .from = {edges, mesh->size, head->tokens},
                              .out = head->logits,
                              .to = {edges, to_all ? mesh->size : 1, uncut(head->tokens.units)}};
    return mesh_move(mesh, &move);
}

const struct device_buffer *head_run(const struct head *head, int first, int count, bool to_all) {
    struct device *device = head->mesh.device;
    if (count == 0) return head->own_logits;
    if (first > 0) mesh_take_rows(&head->mesh, head->outputs, (struct share){first, count}, head->input);
    device->ops->linear(device, count, first > 0 ? head->input : head->outputs, head->matrix,
                        head->own_logits);
    return head->logits ? gather_logits(head, count, to_all) : head->own_logits;
}
