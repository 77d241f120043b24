/* How well a model predicts a text, and how far it is from a reference model. */
#pragma once

#include "base/reporter.h"
#include "engine/engine.h"

/* A running mean, with its standard error. */
struct estimate {
    int64_t count;
    double mean, squares; /* the second is the sum of squared distances from the mean */
};

/* 0 until there are two values. */
double estimate_error(const struct estimate *estimate);

/* For each token, in nats. All but the first need a reference. */
struct text_scores {
    struct estimate loss;
    struct estimate reference_loss, added_loss;
    struct estimate divergence; /* KL(reference || model), over the whole vocabulary */
    struct estimate agreement;  /* 1 where both have the same likeliest token */
};

struct scoring_request {
    ud_text text;
    int window;          /* the text is cut into sequences of this many tokens, start tokens included */
    int warm_up;         /* tokens at a window's start that are not scored: at least 1 */
    int64_t token_limit; /* of the text; 0 is none */
    const struct reporter *progress; /* counts the text's tokens; or NULL */
};

/* `reference` may be NULL. This drives the models itself, so neither engine may run a request meanwhile. */
bool engine_score_text(ud_engine *engine, ud_engine *reference, const struct scoring_request *request,
                       struct text_scores *scores, ud_error *error);
