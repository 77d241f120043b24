/* From flags to a rank's place among the others and on its host. */
#include <math.h>

#include "comm/placement.h"
#include "settings/packing.h"
#include "settings/parallel.h"
#include "unit/scratch.h"

#define WORDS(...) ((char *[]){__VA_ARGS__, NULL})

static struct settings settings;
static ud_error error;

/* Names and values in turn. */
static bool configure(char *const *words) {
    settings_free(&settings);
    assert_true(settings_init(&settings, &error));
    for (; *words; words += 2) assert_true(settings_set(&settings, words[0], words[1], &error));
    return parallel_check(&settings, &error);
}

static int forget_settings(void **state) {
    (void)state;
    settings_free(&settings);
    return 0;
}

static void assert_position(const struct rank_place *place, enum rank_axis axis, int index, int size) {
    assert_int_equal(place->along[axis].index, index);
    assert_int_equal(place->along[axis].size, size);
}

static void replicas_are_outermost_and_then_stages(void **state) {
    (void)state;
    assert_true(configure(WORDS("dp", "2", "pp", "3", "tp", "4", "ep", "2")));
    const struct rank_place place = parallel_place(&settings, 12 + 2 * 4 + 1);
    assert_position(&place, AXIS_WORLD, 21, 24);
    assert_position(&place, AXIS_REPLICA, 1, 2);
    assert_position(&place, AXIS_IN_REPLICA, 9, 12);
    assert_position(&place, AXIS_STAGE, 2, 3);
    assert_position(&place, AXIS_TENSOR, 1, 4);
    assert_position(&place, AXIS_ATTENTION_DATA, 0, 1);
    assert_position(&place, AXIS_EXPERT, 0, 2);
    assert_position(&place, AXIS_EXPERT_TENSOR, 1, 2);
    assert_int_equal(rank_neighbour(&place, AXIS_STAGE, 0), 13);
    assert_int_equal(rank_neighbour(&place, AXIS_EXPERT, 1), 23);
}

static void dp_attention_and_deepep_share_out_the_tensor_ranks(void **state) {
    (void)state;
    char *const *spellings[] = {
        WORDS("tp", "6", "moe-a2a-backend", "deepep", "attn-dp-size", "3"),
        WORDS("tp", "6", "moe-a2a-backend", "deepep", "dp", "3", "enable-dp-attention", "true")};
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        assert_true(configure(spellings[i]));
        const struct rank_place place = parallel_place(&settings, 5);
        assert_position(&place, AXIS_WORLD, 5, 6);
        assert_position(&place, AXIS_ATTENTION_DATA, 2, 3);
        assert_position(&place, AXIS_ATTENTION_TENSOR, 1, 2);
        assert_position(&place, AXIS_EXPERT, 5, 6);
        assert_int_equal(place.dispatch, DISPATCH_AUTO);
    }
}

static void flags_that_do_not_go_together(void **state) {
    (void)state;
    const struct {
        char *const *words;
        const char *message;
    } cases[] = {
        {WORDS("tp", "4", "ep", "3"), "--ep-size is 3, but must divide --tp-size 4"},
        {WORDS("dp", "2", "enable-dp-attention", "true"), "--dp-size is 2, but must divide --tp-size 1"},
        {WORDS("tp", "4", "dp", "2", "enable-dp-attention", "true", "attn-dp-size", "4"), "give one"},
        {WORDS("tp", "2", "enable-dp-lm-head", "true"), "needs --enable-dp-attention"},
        {WORDS("tp", "1024", "dp", "1024", "pp", "1024"), "1073741824 ranks, but 1024 is the most"},
        {WORDS("tp", "2", "node-rank", "1"), "must be below --nnodes 1"},
        {WORDS("nnodes", "2"), "each host needs one"},
        {WORDS("tp", "2", "nnodes", "2"), "needs --dist-init-addr"},
        {WORDS("tp", "2", "nnodes", "2", "dist-init-addr", "first"), "must be HOST:PORT"},
        {WORDS("tp", "2", "nnodes", "2", "dist-init-addr", "first:65536"), "must be HOST:PORT"},
        {WORDS("tp", "2", "nnodes", "2", "dist-init-addr", "[::1]:5000"), "an IPv4 address"},
        {WORDS("numa-node", "one"), "--numa-node takes whole numbers"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_false(configure(cases[i].words));
        assert_contains(error.message, cases[i].message);
    }
}

static void a_launcher_counts_only_if_it_starts_every_rank(void **state) {
    (void)state;
    char *const *second_task = WORDS("PMI_RANK=1", "PMI_SIZE=2");
    assert_true(configure(WORDS("tp", "2")) && settings_read_environment(&settings, second_task, &error));
    assert_true(parallel_is_launched(&settings) && parallel_is_follower(&settings));

    assert_true(configure(WORDS("tp", "5", "nnodes", "2", "dist-init-addr", "first:5000")) &&
                settings_read_environment(&settings, second_task, &error));
    assert_false(parallel_is_launched(&settings) || parallel_is_follower(&settings));
    assert_int_equal(parallel_first_rank(&settings, 1), 3);
    assert_int_equal(parallel_first_rank(&settings, 2), 5);
}

static void sglangs_variables_yield_to_flags(void **state) {
    (void)state;
    char *const *variables =
        WORDS("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=32", "SGLANG_SET_CPU_AFFINITY=0");
    assert_true(configure(WORDS("tp", "2")) && settings_read_environment(&settings, variables, &error));
    assert_int_equal(settings.parallel.dispatch_capacity, 32);
    assert_true(settings.parallel.unbound);
    assert_int_equal(json_array_size(settings.inert_variables), 0);

    assert_true(configure(WORDS("deepep-max-dispatch-tokens", "8", "disable-cpu-binding", "false")) &&
                settings_read_environment(&settings, variables, &error));
    assert_int_equal(settings.parallel.dispatch_capacity, 8);
    assert_false(settings.parallel.unbound);
}

static void settings_reach_another_process_without_keys(void **state) {
    (void)state;
    assert_true(configure(WORDS("model", "caf\xE9", "mem-frac", "0.3", "tp", "3", "api-key", "swordfish",
                                "json-model-override-args", "{\"a\": [1.5]}", "numa-node", "1")) &&
                settings_read_environment(&settings, WORDS("HF_TOKEN=hf_x", "HF_HUB_OFFLINE=1"), &error));
    for (int on_this_host = 0; on_this_host < 2; on_this_host++) {
        struct settings other;
        struct buffer bytes = {0};
        assert_true(settings_init(&other, &error) && settings_pack(&settings, on_this_host, &bytes, &error) &&
                    settings_unpack(&other, &bytes, &error));
        assert_null(memmem(buffer_string(&bytes), bytes.length, "swordfish", 9));
        assert_int_equal(memmem(buffer_string(&bytes), bytes.length, "hf_x", 4) != NULL, on_this_host);
        assert_int_equal(other.hub.token && other.hub.offline, on_this_host);
        assert_string_equal(other.model_path, "caf\xE9");
        json_t *ours = settings_to_json(&settings), *theirs = settings_to_json(&other);
        assert_true(json_equal(ours, theirs));
        json_decref(ours);
        json_decref(theirs);
        buffer_free(&bytes);
        settings_free(&other);
    }
}

/* ---- Placement ---- */

/* Two nodes of four cores. Processors 8 to 15 are the cores' second threads. */
static struct machine_topology two_sockets(void) {
    struct machine_topology topology = {.quota = INFINITY};
    for (short cpu = 0; cpu < 16; cpu++) {
        CPU_SET(cpu, &topology.allowed);
        topology.core[cpu] = (short)(cpu % 8);
        topology.node[cpu] = (short)(cpu % 8 / 4);
    }
    return topology;
}

static unsigned mask_of(const struct placement *placement) {
    unsigned mask = 0;
    for (int cpu = 0; cpu < 16; cpu++) mask |= (unsigned)(CPU_ISSET(cpu, &placement->processors) != 0) << cpu;
    return mask;
}

static void ranks_split_nodes_and_then_cores(void **state) {
    (void)state;
    static const int both_on_second[] = {1, 1};
    static const struct {
        struct placement_request request;
        double quota;
        unsigned mask;
        int threads;
        bool crowded;
    } cases[] = {
        {{.index = 0, .ranks = 1}, INFINITY, 0xFFFF, 8, false},
        {{.index = 1, .ranks = 2}, INFINITY, 0xF0F0, 4, false},
        {{.index = 1, .ranks = 3}, INFINITY, 0x0C0C, 2, false},
        {{.index = 2, .ranks = 3}, INFINITY, 0xF0F0, 4, false},
        {{.index = 6, .ranks = 8}, INFINITY, 0x4040, 1, false},
        {{.index = 9, .ranks = 10}, INFINITY, 0xF0F0, 1, true},
        {{.index = 0, .ranks = 4, .threads = 3}, INFINITY, 0x0F0F, 3, true},
        {{.index = 0, .ranks = 2}, 5, 0x0F0F, 2, false},
        {{.index = 0, .ranks = 2}, 1.5, 0x0F0F, 1, true},
        {{.index = 0, .ranks = 2, .numa_nodes = both_on_second}, INFINITY, 0x3030, 2, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct machine_topology topology = two_sockets();
        struct placement_request request = cases[i].request;
        struct placement placement;
        topology.quota = cases[i].quota;
        request.host_ranks = request.ranks;
        assert_true(placement_choose(&topology, &request, &placement, &error));
        assert_int_equal(mask_of(&placement), cases[i].mask);
        assert_int_equal(placement.threads, cases[i].threads);
        assert_int_equal(placement.crowded, cases[i].crowded);
    }
}

static void a_node_without_processors_is_refused(void **state) {
    (void)state;
    const struct machine_topology topology = two_sockets();
    const struct placement_request request = {.ranks = 1, .host_ranks = 1, .numa_nodes = (int[]){2}};
    assert_false(placement_choose(&topology, &request, &(struct placement){0}, &error));
    assert_contains(error.message, "--numa-node is 2");
}

static void a_processors_node_is_read_from_sys(void **state) {
    const int cpu = sched_getcpu();
    char name[96];
    snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/node3", cpu);
    scratch_write(*state, name, "");
    struct machine_topology topology;
    machine_read_topology(*state, &topology);
    assert_int_equal(topology.node[cpu], 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(replicas_are_outermost_and_then_stages),
        cmocka_unit_test(dp_attention_and_deepep_share_out_the_tensor_ranks),
        cmocka_unit_test(flags_that_do_not_go_together),
        cmocka_unit_test(a_launcher_counts_only_if_it_starts_every_rank),
        cmocka_unit_test(sglangs_variables_yield_to_flags),
        cmocka_unit_test(settings_reach_another_process_without_keys),
        cmocka_unit_test(ranks_split_nodes_and_then_cores),
        cmocka_unit_test(a_node_without_processors_is_refused),
        cmocka_unit_test_setup_teardown(a_processors_node_is_read_from_sys, scratch_setup, scratch_teardown),
    };
    return cmocka_run_group_tests(tests, NULL, forget_settings);
}
