/* The card's draws against the host's sampler, which a device with no draws of its own stands for. */
#include <math.h>

#include "base/random.h"
#include "cuda/large.h"
#include "sample/sampler.h"

enum { ROWS = 200 };

static ud_request request_for(int row) {
    static const float temperatures[] = {1, 0.6f, 1.5f, 0}, top_ps[] = {1, 0.9f, 0.3f, 0.999f, 1},
                       min_ps[] = {0, 0, 0.05f};
    static const int top_ks[] = {-1, 20, 2, -1, 5000, 1 << 30, -1};
    ud_request request = UD_REQUEST_INIT;
    request.temperature = temperatures[row % COUNT_OF(temperatures)];
    request.top_p = top_ps[row % COUNT_OF(top_ps)];
    request.min_p = min_ps[row % COUNT_OF(min_ps)];
    request.top_k = top_ks[row % COUNT_OF(top_ks)];
    request.sampling_seed = row;
    return request;
}

/* A long tail below zero and a few leaders above, in quarters, so that cuts fall among ties. */
static void draw_logits(struct run *run, float *logits, int count) {
    for (int i = 0; i < count; i++)
        logits[i] = roundf(-8 * logf((float)random_unit(run_draw(run)) + 1e-9f)) / 4 - 12;
}

void try_many_draws(struct run *run) {
    const struct rows logits = run_rows(run, ROWS, run->op->width, false);
    struct device_picks *picks = NULL;
    struct sampler sampler;
    if (!run->failed) run_check(run, sampler_reserve(&sampler, logits.width, &run->arena, &run->error));
    if (!run->failed && run->ops->draw_tokens)
        run_check(run, (picks = run->ops->new_picks(run->device, ROWS, &run->error)));
    if (!run_reserve(run, ROWS, (struct head_shape){0})) return;

    struct draw_rule rules[ROWS];
    int32_t tokens[ROWS];
    draw_logits(run, logits.values, ROWS * logits.width);
    static const float oddities[] = {NAN, -NAN, INFINITY, -INFINITY};
    for (size_t row = 0; row < COUNT_OF(oddities); row++)
        logits.values[(row + 1) * logits.width - 1] = oddities[row];
    run_send(run, &logits, ROWS);
    for (int row = 0; row < ROWS; row++) {
        const ud_request request = request_for(row);
        const struct sample_position position = {.request = &request, .generated = tokens};
        tokens[row] = -2;
        sampler_plain_rule(&request, 0, 0, &rules[row]);
        if (!picks && !sampler_draw(&sampler, &position, logits.values + (size_t)row * logits.width,
                                    &tokens[row], NULL))
            tokens[row] = -1;
    }
    if (picks) {
        run->ops->draw_tokens(run->device, ROWS, logits.buffer, rules, picks, 0);
        run->ops->send_picks(run->device, picks, ROWS);
        run_check(run, run->ops->read_picks(run->device, picks, tokens, &run->error));
    }
    for (int row = 0; row < ROWS; row++) run_record_row(run, &(float){(float)tokens[row]}, 1, true);
}
