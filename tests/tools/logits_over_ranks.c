/* logits_over_ranks [FLAG VALUE]...
 * Runs a short prompt through a model on one stage of ranks, which are threads, and writes the logits' bytes.
 */
#include <stdio.h>

#include "engine/load/model_files.h"
#include "models/model.h"
#include "unit/thread_ranks.h"

enum { ROWS = 11, PAGE = 16 };

struct rank {
    struct model_files files;
    struct model_config config;
    struct checkpoint *checkpoint;
    struct thread_pool *pool;
    struct device *device;
    struct model *model;
};

static bool load(struct rank *rank, struct comm_world *world, const struct settings *settings,
                 ud_error *error) {
    const struct rank_place *place = comm_place(world);
    const struct model_ranks ranks = {.rank = place->along[AXIS_TENSOR].index,
                                      .size = place->along[AXIS_TENSOR].size,
                                      .expert_groups = place->along[AXIS_EXPERT].size,
                                      .dispatch = place->dispatch};
    if (!model_files_open(&rank->files, settings, NULL, &rank->config, error) ||
        !(rank->checkpoint = model_files_open_checkpoint(&rank->files, &rank->config, error)) ||
        !(rank->pool = thread_pool_new(1, error)))
        return false;
    const struct model_source source = {&rank->config, rank->checkpoint, NULL, DTYPE_COUNT};
    const struct kv_layout layout = {.dtype = DTYPE_F16, .page_size = PAGE};
    return (rank->device = device_open(
                &(struct device_options){.name = "cpu", .cpu_level = settings->cpu_level, .pool = rank->pool},
                error)) &&
           (rank->model = model_plan_share(&source, &ranks, error)) &&
           model_connect(rank->model, rank->device, comm_along(world, AXIS_TENSOR), NULL, error) &&
           model_load(rank->model, rank->device, ROWS, &layout, 1, error) && comm_ready(world, error);
}

static bool run(const struct rank *rank, bool writes, ud_error *error) {
    const int vocabulary = rank->config.vocab_size;
    int32_t tokens[ROWS], indices[ROWS];
    for (int row = 0; row < ROWS; row++) {
        indices[row] = row;
        tokens[row] = (vocabulary - 1) * (row * 4 % ROWS) / (ROWS - 1);
    }
    const struct batch_sequence sequence = {0, ROWS, .pages = (const int32_t[]){0}};
    model_forward(rank->model,
                  &(struct model_input){.batch = {ROWS, 1, &sequence, tokens, indices, indices, NULL},
                                        .positions = indices,
                                        .output_rows = indices,
                                        .output_count = ROWS});
    float *logits = allocate_zeroed(ROWS, vocabulary * sizeof *logits, "logits", error);
    const bool read = logits && model_read_logits(rank->model, 0, ROWS, logits, error);
    if (read && writes) fwrite(logits, vocabulary * sizeof *logits, ROWS, stdout);
    free(logits);
    return read;
}

static void run_rank(struct comm_world *world, void *settings) {
    struct rank rank = {0};
    ud_error error;
    if (!load(&rank, world, settings, &error) ||
        !run(&rank, comm_place(world)->along[AXIS_WORLD].index == 0, &error)) {
        fprintf(stderr, "%s\n", error.message);
        _Exit(1);
    }
    model_free(rank.model);
    device_close(rank.device);
    thread_pool_free(rank.pool);
    checkpoint_close(rank.checkpoint);
    model_config_free(&rank.config);
    model_files_close(&rank.files);
}

int main(int count, char **words) {
    struct settings settings;
    ud_error error;
    bool set = settings_init(&settings, &error);
    for (int i = 1; set && i + 1 < count; i += 2)
        set = settings_set(&settings, words[i], words[i + 1], &error);
    set = set && settings_check(&settings, &error);
    if (set)
        thread_ranks_run(&settings, run_rank, &settings);
    else
        fprintf(stderr, "%s\n", error.message);
    settings_free(&settings);
    return !set;
}
