/* The first block of an EAGLE head, which joins a token's embedding to the features of the token before it.
 * Any later blocks are Llama's.
 *
 *   EAGLE    stream = fc(embedding | features), and attention takes that with no norm
 *   EAGLE3   stream = fc(taps), or its own last output; attention takes norm(embedding) | norm(stream) */
#pragma once

#include "checkpoint/eagle.h"
#include "layers/attention.h"
#include "layers/embedding.h"
#include "layers/feed_forward.h"

struct eagle_block {
    const struct eagle_config *config;
    struct device_matrix *fusion;
    struct norm_weights taps_norm, tap_norms[MAX_TAPS], embedding_norm, stream_norm;
    struct attention_layer attention;
    struct feed_forward_layer feed_forward;

    struct device_buffer *joined, *taps, *normed_taps, *tap, *normed_tap; /* NULL where they have no use */
};

struct eagle_features {
    const struct device_buffer *buffer;
    const int32_t *rows;
    bool tapped; /* from the target, and not from the head's last step */
};

void eagle_wire(struct eagle_block *block, struct loader *loader, const struct model_config *config);
bool eagle_list_cases(const struct eagle_block *block, const struct model_config *config,
                      struct case_list *cases, ud_error *error);
size_t eagle_row_bytes(const struct eagle_block *block, const struct model_config *config);
bool eagle_reserve(struct eagle_block *block, const struct pass *pass, int max_rows, ud_error *error);

/* As an architecture's two halves, from the tokens on. The features may be in the pass's residual or normed.
 */
void eagle_attend(const struct eagle_block *block, struct pass *pass, const struct embedding *embedding,
                  struct eagle_features features);
void eagle_finish(const struct eagle_block *block, struct pass *pass);
