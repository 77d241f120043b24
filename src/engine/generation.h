/* A request in the engine, and its samples. All the memory that they need to run is taken here, on the
 * caller's thread. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "cache/kv_pool.h"
#include "engine/grammars.h"
#include "engine/lineup.h"
#include "engine/mailbox.h"
#include "engine/request.h"
#include "sample/grammar/constraint.h"
#include "settings/speculation.h"
#include "speculate/round.h"
#include "text/text_stream.h"

enum sequence_state { SEQUENCE_WAITING, SEQUENCE_RUNNING, SEQUENCE_ENDED };

/* One sample. The scheduler plans a step ahead, so it counts tokens that the runner has yet to draw:
 *
 *     tokens   | prompt            | delivered |  drawn or about to be  |
 *              0              prompt_length  known                  length
 *
 * Rows before `planned` have been put in a step, so their KV exists or will by the time it is read. A round
 * of speculation counts as one token until it is delivered. */
struct sequence {
    ud_generation *generation;
    int sample;
    int32_t *tokens; /* the runner writes each new one; the scheduler reads it after that step */

    /* The scheduler's. */
    TAILQ_ENTRY(sequence) link;
    struct lineup_place places[LINEUP_KINDS];
    enum sequence_state state;
    int known, length, planned;
    int next_output; /* the first row whose logits are still to be asked for */
    int steps_in_flight;
    int guesses_in_flight; /* the most that those steps may accept */
    int overtaken;         /* while first in the queue */
    size_t retractions;
    ud_speculation speculation;
    size_t *accepted_counts; /* what that points to */
    double last_token_time;
    struct page_table table;
    struct text_stream *text; /* NULL without a tokenizer */
    struct phrase reasoning_end;
    size_t reasoning_tokens;

    /* The runner's. */
    int drawn;              /* tokens in all */
    int picked_index, pick; /* of a token that is still on the device, or 0 */
    struct draft_state draft;
    struct constraint *constraint; /* or NULL */

    /* Set by either side, so that a step that is already queued skips the sequence. */
    atomic_bool over;
};

TAILQ_HEAD(sequence_list, sequence);

struct ud_generation {
    ud_engine *engine;
    struct request request;
    struct stop_set *stops;
    bool drafts_forced_text; /* never without a constraint */
    struct cache_scope scope;
    int64_t *keys; /* by which the cache knows the prompt, up to the end of its last picture */
    int key_count;
    struct mailbox *mailbox;
    double arrival_time;
    int replica, part; /* where it runs: which copy of the model, and which of its attention groups */
    bool submitted;

    atomic_int references; /* the reader's, and one for each sequence that the engine has */
    atomic_bool aborted;
    ud_generation *next_aborted; /* in the engine's inbox, which has a reference */

    /* The scheduler's. */
    uint64_t arrival; /* place in the order of arrival */
    int open_sequences;
    ud_generation *next_to_notify;
    bool will_notify;
    bool admitted;
    bool prompt_computed; /* by the first sample, which the others wait for */
    size_t cached_tokens;
    struct features **features; /* for each picture, once it is wanted */
    bool has_features;          /* all that it needed when last checked */

    struct sequence sequences[];
};

struct generation_setup {
    const struct request_rules *rules;
    const struct tokenizer *tokenizer; /* or NULL */
    struct grammars *grammars;
    int page_size;
    struct draft_shape shape;
    bool drafts_forced_text;
};

/* The generation starts with the reader's reference alone. */
ud_generation *generation_new(const ud_request *given, const struct generation_setup *setup, ud_error *error);
void generation_release(ud_generation *generation);

static inline const ud_request *sequence_request(const struct sequence *sequence) {
    return &sequence->generation->request.fields;
}

/* A sequence's first tokens, as the cache knows them. */
static inline struct prefix sequence_prefix(const struct sequence *sequence, int length) {
    const ud_generation *generation = sequence->generation;
    return (struct prefix){&generation->scope, sequence->tokens, length, generation->keys,
                           generation->key_count};
}

/* The length at which a sequence ends, if nothing stops it before. */
static inline int sequence_max_length(const struct sequence *sequence) {
    return (int)sequence_request(sequence)->prompt_length + sequence_request(sequence)->max_new_tokens;
}
