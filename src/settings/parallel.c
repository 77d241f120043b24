#include "settings/parallel.h"

#include <stdlib.h>
#include <string.h>

static int replicas(const struct parallel_settings *given) {
    return given->dp_attention ? 1 : (int)given->dp_size;
}

static int attention_parts(const struct parallel_settings *given) {
    return (int)(given->dp_attention && given->dp_size > 1 ? given->dp_size : given->attn_dp_size);
}

static enum dispatch_mode dispatch_mode(const struct parallel_settings *given) {
    if (strcmp(given->a2a_backend, "none") == 0) return DISPATCH_TENSOR;
    if (strcmp(given->deepep_mode, "normal") == 0) return DISPATCH_NORMAL;
    return strcmp(given->deepep_mode, "low_latency") == 0 ? DISPATCH_LOW_LATENCY : DISPATCH_AUTO;
}

/* As in SGLang, an all-to-all gives every rank experts of its own, whatever --ep-size says. */
static int expert_parts(const struct parallel_settings *given) {
    return (int)(dispatch_mode(given) == DISPATCH_TENSOR ? given->ep_size : given->tp_size);
}

int parallel_world_size(const struct settings *settings) {
    const struct parallel_settings *given = &settings->parallel;
    return (int)(replicas(given) * given->pp_size * given->tp_size);
}

struct rank_place parallel_place(const struct settings *settings, int world_rank) {
    const struct parallel_settings *given = &settings->parallel;
    const int tensor = (int)given->tp_size, stages = (int)given->pp_size;
    const int attention = attention_parts(given), experts = expert_parts(given);
    struct rank_place place = {
        .along = {[AXIS_WORLD] = {.size = parallel_world_size(settings), .stride = 1},
                  [AXIS_REPLICA] = {.size = replicas(given), .stride = stages * tensor},
                  [AXIS_IN_REPLICA] = {.size = stages * tensor, .stride = 1},
                  [AXIS_STAGE] = {.size = stages, .stride = tensor},
                  [AXIS_TENSOR] = {.size = tensor, .stride = 1},
                  [AXIS_ATTENTION_DATA] = {.size = attention, .stride = tensor / attention},
                  [AXIS_ATTENTION_TENSOR] = {.size = tensor / attention, .stride = 1},
                  [AXIS_EXPERT] = {.size = experts, .stride = tensor / experts},
                  [AXIS_EXPERT_TENSOR] = {.size = tensor / experts, .stride = 1}},
        .dispatch = dispatch_mode(given),
        .dispatch_capacity = (int)given->dispatch_capacity,
        .overlap_shared_experts = given->single_batch_overlap,
        .own_lm_head = given->dp_lm_head,
        .data_parallel_encoder = given->dp_encoder,
    };
    for (struct rank_position *position = place.along; position < place.along + AXIS_COUNT; position++)
        position->index = world_rank / position->stride % position->size;
    return place;
}

/* A launcher that starts one process on each host, as srun does for SGLang, leaves the rest to us. */
bool parallel_is_launched(const struct settings *settings) {
    const struct parallel_settings *given = &settings->parallel;
    return parallel_world_size(settings) > 1 && given->launched_size > 1 && given->nodes == 1;
}

bool parallel_is_follower(const struct settings *settings) {
    const struct parallel_settings *given = &settings->parallel;
    return given->spawned || (parallel_is_launched(settings) ? given->launched_rank : given->node_rank) > 0;
}

int parallel_first_rank(const struct settings *settings, int node) {
    return (int)DIV_UP(node * (int64_t)parallel_world_size(settings), settings->parallel.nodes);
}

void parallel_turn_off(struct settings *settings) {
    struct parallel_settings *given = &settings->parallel;
    given->tp_size = given->dp_size = given->pp_size = given->ep_size = given->attn_dp_size = 1;
    given->nodes = 1;
    given->node_rank = 0;
    given->dp_attention = given->dp_lm_head = false;
    given->launched_size = 0;
}

static bool check_divides(const char *name, int parts, int64_t tp_size, ud_error *error) {
    return tp_size % parts == 0 ||
           FAIL(error, UD_ERR_INVALID, "--%s is %d, but must divide --tp-size %d, whose ranks it shares out",
                name, parts, (int)tp_size);
}

static bool check_attention(const struct parallel_settings *given, ud_error *error) {
    const bool from_dp_size = given->dp_attention && given->dp_size > 1;
    if (from_dp_size && given->attn_dp_size > 1 && given->attn_dp_size != given->dp_size)
        return FAIL(error, UD_ERR_INVALID,
                    "--attn-dp-size is %d, but --enable-dp-attention takes it from --dp-size %d; give one",
                    (int)given->attn_dp_size, (int)given->dp_size);
    if (given->dp_lm_head && !given->dp_attention && given->attn_dp_size == 1)
        return FAIL(error, UD_ERR_INVALID,
                    "--enable-dp-lm-head needs --enable-dp-attention or --attn-dp-size");
    return check_divides(from_dp_size ? "dp-size" : "attn-dp-size", attention_parts(given), given->tp_size,
                         error);
}

static bool is_number(const char *text, long least, long most) {
    const size_t digits = strspn(text, "0123456789");
    if (!digits || digits > 9 || text[digits]) return false;
    const long number = strtol(text, NULL, 10);
    return number >= least && number <= most;
}

static bool is_host_and_port(const char *address) {
    const char *colon = strchr(address, ':');
    return colon && colon != address && is_number(colon + 1, 1, 65535);
}

static bool check_hosts(const struct parallel_settings *given, int world_size, ud_error *error) {
    if (given->node_rank >= given->nodes)
        return FAIL(error, UD_ERR_INVALID, "--node-rank is %d, but must be below --nnodes %d",
                    (int)given->node_rank, (int)given->nodes);
    if (given->nodes > world_size)
        return FAIL(error, UD_ERR_INVALID,
                    "--nnodes is %d, but --tp-size, --pp-size and --dp-size come to %d rank%s on all hosts "
                    "together, and each host needs one",
                    (int)given->nodes, world_size, world_size == 1 ? "" : "s");
    if (given->nodes > 1 && !given->address)
        return FAIL(error, UD_ERR_INVALID, "--nnodes %d needs --dist-init-addr, the first host's HOST:PORT",
                    (int)given->nodes);
    if (given->nodes > 1 && !is_host_and_port(given->address))
        return FAIL(error, UD_ERR_INVALID,
                    "--dist-init-addr is '%.200s', but must be HOST:PORT, with a name or an IPv4 address",
                    given->address);
    return true;
}

static bool check_numa_nodes(const json_t *nodes, ud_error *error) {
    for (size_t i = 0; i < json_array_size(nodes); i++) {
        const char *node = json_string_value(json_array_get(nodes, i));
        if (!is_number(node, 0, 1023))
            return FAIL(error, UD_ERR_INVALID, "--numa-node takes whole numbers from 0 to 1023, not '%.200s'",
                        node);
    }
    return true;
}

bool parallel_check(const struct settings *settings, ud_error *error) {
    const struct parallel_settings *given = &settings->parallel;
    const int64_t world_size = replicas(given) * given->pp_size * given->tp_size;
    if (world_size > MAX_RANKS)
        return FAIL(error, UD_ERR_INVALID,
                    "--tp-size, --pp-size and --dp-size come to %lld ranks, but %d is the most",
                    (long long)world_size, MAX_RANKS);
    return check_divides("ep-size", expert_parts(given), given->tp_size, error) &&
           check_attention(given, error) && check_hosts(given, (int)world_size, error) &&
           check_numa_nodes(given->numa_nodes, error);
}

/* Where files and processors are may differ from host to host. What shapes a step may not. */
static bool must_agree(const struct flag *flag) {
    static const char *const groups[] = {"Model", "Memory and scheduling", "Speculative decoding",
                                         "Parallelism"};
    const char *own =
        "model-path tokenizer-path download-dir speculative-draft-model-path mem-fraction-static "
        "node-rank dist-init-addr dist-timeout gpu-id-step numa-node disable-cpu-binding watchdog-timeout";
    for (ud_text name; (name = flag_next_word(&own, " ")).length;)
        if (strlen(flag->name) == name.length && strncmp(flag->name, name.data, name.length) == 0)
            return false;
    for (size_t i = 0; i < COUNT_OF(groups); i++)
        if (strcmp(flag->group, groups[i]) == 0) return true;
    return strcmp(flag->name, "device") == 0;
}

bool parallel_check_agreement(const struct settings *settings, const struct settings *first,
                              ud_error *error) {
    const struct flag_set ours = settings_flags((struct settings *)settings),
                          theirs = settings_flags((struct settings *)first);
    for (const struct flag *flag = ours.flags; flag < ours.flags + ours.count; flag++) {
        if (!must_agree(flag)) continue;
        json_t *our_value = flag_value(&ours, flag), *their_value = flag_value(&theirs, flag);
        const bool same = json_equal(our_value, their_value);
        json_decref(our_value);
        json_decref(their_value);
        if (!same)
            return FAIL(error, UD_ERR_INVALID, "--%s differs from rank 0's; give every rank the same",
                        flag->name);
    }
    return true;
}
