#include "layers/cases.h"

struct listing {
    struct case_list *list;
    const struct pass *pass;
    const struct model_config *config;
    bool tied;
    ud_error *error;
};

static bool add(const struct listing *listing, struct op_case op) {
    return case_list_add(listing->list, &op, listing->error);
}

static bool add_matrix(void *context, const struct matrix_case *matrix) {
    const struct listing *listing = context;
    const bool table = matrix->use == MATRIX_TABLE, scaled = listing->config->embedding_scale != 1;
    return (!table || add(listing, (struct op_case){OP_EMBED, 1, *matrix, .scaled = scaled})) &&
           ((table && !listing->tied) || add(listing, (struct op_case){OP_LINEAR, 1, .matrix = *matrix})) &&
           (matrix->activation.kind == ACTIVATION_NONE ||
            add(listing, (struct op_case){OP_FUSED_MLP, .matrix = *matrix}));
}

static bool add_rows(const struct listing *listing, bool biased_norms) {
    const struct model_config *config = listing->config;
    const struct head_shape shape = listing->pass->heads;
    const bool scaled = config->residual_scale != 1 || config->logit_scale != 1;
    return add(listing, (struct op_case){OP_GATHER_ROWS, .width = config->hidden_size}) &&
           add(listing, (struct op_case){OP_GATHER_ROWS, .width = shape.heads * shape.value_size}) &&
           add(listing, (struct op_case){OP_ADD_NORM, .width = config->hidden_size, .scaled = scaled}) &&
           add(listing, (struct op_case){OP_ADD_NORM, .width = config->hidden_size, .biased = biased_norms,
                                         .scaled = scaled}) &&
           (!config->latent.query_rank ||
            add(listing, (struct op_case){OP_ADD_NORM, .width = config->latent.query_rank})) &&
           add(listing, (struct op_case){OP_PICK_TOKENS, .width = config->vocab_size});
}

static bool add_attention(const struct listing *listing) {
    const struct model_config *config = listing->config;
    const bool latent = config->latent.kv_rank > 0;
    struct op_case plain = {OP_COPY_KV, .heads = listing->pass->heads};
    if (latent) {
        plain.query_head_size = config->head_size;
        plain.interleaved = config->rope.interleaved;
    }
    struct op_case split = plain;
    split.kind = latent ? OP_SPLIT_LATENT : OP_SPLIT_QKV;
    split.head_norms = config->qk_norm;
    split.rotary_size = config->rope.rotary_size;
    split.interleaved = config->rope.interleaved;

    bool added = add(listing, plain) && add(listing, split);
    const struct share layers = listing->pass->layers;
    for (int i = layers.first; added && i < layers.first + layers.count; i++) {
        struct op_case attention = plain, replay = split;
        attention.kind = OP_ATTENTION;
        replay.kind = OP_REPLAY;
        attention.window = replay.window = config->layers[i].window;
        attention.sinks = replay.sinks = config->sinks;
        added = add(listing, attention) && add(listing, replay);
    }
    return added;
}

static bool add_experts(const struct listing *listing) {
    const struct experts_config *experts = &listing->config->experts;
    const struct op_case permute = {OP_PERMUTE, .routing = experts->routing,
                                    .width = listing->config->hidden_size, .shared = experts->shared_size > 0,
                                    .shared_gate = experts->shared_size && experts->shared_gate};
    struct op_case combine = permute; /* a rank may combine only its columns */
    combine.width = share_columns(&listing->pass->ranks, TEAM_SHARED, permute.width).count;
    return add(listing,
               (struct op_case){OP_ROUTE, .routing = experts->routing, .biased = experts->selection_bias}) &&
           add(listing, permute) && add(listing, combine);
}

bool cases_of_model(struct case_list *list, const struct pass *pass, const struct loader *loader, bool tied,
                    ud_error *error) {
    struct listing listing = {list, pass, pass->config, tied, error};
    return loader_each_matrix(loader, add_matrix, &listing) && add_rows(&listing, loader->biased_norms) &&
           add_attention(&listing) && (!pass->config->experts.routing.experts || add_experts(&listing));
}
