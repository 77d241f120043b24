#include "speculate/linked_trees.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "speculate/probs.h"

static const float LEAST_THRESHOLD = 1e-9f; /* SGLang's, for threshold_acc, which divides */

/* One tree of the batch, and what judges it: either predictions or sampling. */
struct walk {
    const ud_draft_trees *trees;
    const int64_t *target_predict;
    const ud_tree_sampling *sampling;
    size_t tree, first; /* `first` is the root's place in the batch's arrays */

    int32_t *queue, *path_length; /* for each node; a length of 0 is a node not reached yet */
    float *remainder;             /* for each token */
};

/* ---- Checks ---- */

static bool check_range(const char *name, int64_t value, int64_t least, size_t end, ud_error *error) {
    return (value >= least && value < (int64_t)end) ||
           FAIL(error, UD_ERR_INVALID, "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, name,
                value, least, (int64_t)end - 1);
}

static bool check_fraction(const char *name, float value, ud_error *error) {
    return (value >= 0 && value <= 1) ||
           FAIL(error, UD_ERR_INVALID, "%s is %g, but must be from 0 to 1", name, value);
}

static bool check_prediction(const struct walk *walk, size_t at, ud_error *error) {
    const ud_draft_trees *trees = walk->trees;
    const int64_t index = trees->retrive_index[at];
    return check_range("retrive_index", index, 0, trees->batch_size * trees->num_draft_tokens, error) &&
           check_range("target_predict", walk->target_predict[index], 0, (size_t)INT32_MAX + 1, error);
}

static bool check_distribution(const struct walk *walk, size_t at, ud_error *error) {
    const ud_tree_sampling *sampling = walk->sampling;
    const size_t vocab = sampling->vocab_size;
    if (!probs_check(sampling->target_probs + at * vocab, (int)vocab, false, error))
        return FAIL_IN(error, "target_probs");
    if (sampling->draft_probs && !probs_check(sampling->draft_probs + at * vocab, (int)vocab, true, error))
        return FAIL_IN(error, "draft_probs");
    if (!check_fraction("uniform_samples", sampling->uniform_samples[at], error)) return false;
    if (at != walk->first) return check_range("candidates", walk->trees->candidates[at], 0, vocab, error);
    return check_fraction("uniform_samples_for_final_sampling",
                          sampling->uniform_samples_for_final_sampling[walk->tree], error);
}

/* Queues the node that a link leads to. No node is queued twice, which bounds the queue and the work. */
static bool follow(const struct walk *walk, const char *name, int64_t link, int32_t path_length, int *queued,
                   ud_error *error) {
    if (!check_range(name, link, -1, walk->trees->num_draft_tokens, error)) return false;
    if (link < 0) return true;
    if (walk->path_length[link] > 0)
        return FAIL(error, UD_ERR_INVALID,
                    "%s is %" PRId64
                    ", a node already in the tree, but a tree has no cycle and no shared node",
                    name, link);
    walk->path_length[link] = path_length;
    walk->queue[(*queued)++] = (int32_t)link;
    return true;
}

static bool check_node(const struct walk *walk, int32_t node, int *queued, ud_error *error) {
    const ud_draft_trees *trees = walk->trees;
    const size_t at = walk->first + node;
    const int32_t length = walk->path_length[node];
    if ((size_t)length > trees->num_spec_step)
        return FAIL(error, UD_ERR_INVALID,
                    "its path has %d nodes with the root, but accept_index has room for %zu (num_spec_step)",
                    length, trees->num_spec_step);
    return check_range("retrive_index", trees->retrive_index[at], 0, trees->predicts_length, error) &&
           (walk->sampling ? check_distribution(walk, at, error) : check_prediction(walk, at, error)) &&
           follow(walk, "retrive_next_token", trees->retrive_next_token[at], length + 1, queued, error) &&
           (node == 0 ||
            follow(walk, "retrive_next_sibling", trees->retrive_next_sibling[at], length, queued, error));
}

/* Every node that a walk could reach, so that an error does not depend on which path is accepted. */
static bool check_tree(const struct walk *walk, ud_error *error) {
    memset(walk->path_length, 0, walk->trees->num_draft_tokens * sizeof *walk->path_length);
    walk->path_length[0] = 1;
    walk->queue[0] = 0;
    for (int next = 0, queued = 1; next < queued; next++)
        if (!check_node(walk, walk->queue[next], &queued, error))
            return FAIL_IN(error, "tree %zu, node %d", walk->tree, walk->queue[next]);
    return true;
}

/* ---- One step down. Nodes are places in the batch's arrays, and -1 is none. ---- */

static int64_t linked(const struct walk *walk, const int64_t *links, int64_t node) {
    return links[node] < 0 ? -1 : (int64_t)walk->first + links[node];
}

static int64_t first_child(const struct walk *walk, int64_t node) {
    return linked(walk, walk->trees->retrive_next_token, node);
}

static int64_t next_sibling(const struct walk *walk, int64_t node) {
    return linked(walk, walk->trees->retrive_next_sibling, node);
}

static int32_t prediction(const struct walk *walk, int64_t node) {
    return (int32_t)walk->target_predict[walk->trees->retrive_index[node]];
}

static int64_t predicted_child(const struct walk *walk, int64_t node) {
    int64_t child = first_child(walk, node);
    while (child >= 0 && walk->trees->candidates[child] != prediction(walk, node))
        child = next_sibling(walk, child);
    return child;
}

static int64_t sampled_child(const struct walk *walk, int64_t node) {
    const ud_tree_sampling *sampling = walk->sampling;
    const float threshold = fmaxf(sampling->threshold_acc, LEAST_THRESHOLD);
    float sum = 0; /* not a double, so that a close call goes as it does in SGLang */
    for (int64_t child = first_child(walk, node); child >= 0; child = next_sibling(walk, child)) {
        const size_t at = node * sampling->vocab_size + walk->trees->candidates[child];
        const float probability = sampling->target_probs[at];
        sum += probability;
        /* A sample of exactly 0 must not accept an impossible token. */
        if (probability > 0 && sampling->uniform_samples[node] <= sum / threshold) return child;
        if (probability >= sampling->threshold_single) return child;
        if (sampling->draft_probs) sampling->draft_probs[at] = probability;
    }
    return -1;
}

static int32_t draw_last_token(const struct walk *walk, int64_t node, bool path_is_full) {
    const ud_tree_sampling *sampling = walk->sampling;
    const int vocab = (int)sampling->vocab_size;
    const float *target = sampling->target_probs + node * vocab;
    memcpy(walk->remainder, target, vocab * sizeof *target);
    if (sampling->draft_probs && !path_is_full)
        for (int token = 0; token < vocab; token++)
            walk->remainder[token] = MAX(target[token] - sampling->draft_probs[node * vocab + token], 0);
    for (int64_t child = first_child(walk, node); child >= 0; child = next_sibling(walk, child))
        walk->remainder[walk->trees->candidates[child]] = 0;

    /* Nothing remains if the children have all the mass, and rounding left their sum short of the sample. */
    const float fraction = sampling->uniform_samples_for_final_sampling[walk->tree];
    const int32_t token = probs_draw(walk->remainder, vocab, fraction);
    return token >= 0 ? token : probs_draw(target, vocab, fraction);
}

/* ---- The walk ---- */

static void accept_path(const struct walk *walk) {
    const ud_draft_trees *trees = walk->trees;
    int32_t *path = trees->accept_index + walk->tree * trees->num_spec_step, accepted = 0;
    int64_t node = (int64_t)walk->first;
    for (;; accepted++) {
        path[accepted] = (int32_t)trees->retrive_index[node];
        const int64_t child = walk->sampling ? sampled_child(walk, node) : predicted_child(walk, node);
        if (child < 0) break;
        trees->predicts[path[accepted]] = (int32_t)trees->candidates[child];
        node = child;
    }
    trees->predicts[path[accepted]] =
        walk->sampling ? draw_last_token(walk, node, (size_t)accepted + 1 == trees->num_spec_step)
                       : prediction(walk, node);
    trees->accept_token_num[walk->tree] = accepted;
}

static const struct walk *at_tree(struct walk *walk, size_t tree) {
    walk->tree = tree;
    walk->first = tree * walk->trees->num_draft_tokens;
    return walk;
}

static bool walk_batch(struct walk walk, ud_error *error) {
    const size_t batch = walk.trees->batch_size, nodes = walk.trees->num_draft_tokens;
    walk.queue = allocate_zeroed(2 * nodes, sizeof *walk.queue, "the trees' nodes", error);
    if (!walk.queue) return false;
    walk.path_length = walk.queue + nodes;
    bool valid = true;
    for (size_t tree = 0; valid && tree < batch; tree++) valid = check_tree(at_tree(&walk, tree), error);
    for (size_t tree = 0; valid && tree < batch; tree++) accept_path(at_tree(&walk, tree));
    free(walk.queue);
    return valid;
}

bool linked_trees_verify(const ud_draft_trees *trees, const int64_t *target_predict, ud_error *error) {
    return walk_batch((struct walk){.trees = trees, .target_predict = target_predict}, error);
}

bool linked_trees_sample(const ud_draft_trees *trees, const ud_tree_sampling *sampling, ud_error *error) {
    if (!check_fraction("threshold_single", sampling->threshold_single, error) ||
        !check_fraction("threshold_acc", sampling->threshold_acc, error))
        return false;
    float *remainder =
        allocate_zeroed(sampling->vocab_size, sizeof *remainder, "a row of probabilities", error);
    const bool walked =
        remainder &&
        walk_batch((struct walk){.trees = trees, .sampling = sampling, .remainder = remainder}, error);
    free(remainder);
    return walked;
}
