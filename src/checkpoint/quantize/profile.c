/* Every sum runs in a fixed order, so that the thread count changes nothing. */
#include "checkpoint/quantize/profile.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SAMPLES_PER_DIRECTION = 32, ITERATIONS = 2, LINES_PER_TASK = 16 };

/* Calibration sees little, so every column is given this share of its own square and of the usual one as
 * noise, and some samples' worth of the usual one besides. */
#define DAMPING 0.02f
#define PRIOR_SAMPLES 8.0f
#define LEAST_SQUARE 1e-24f

struct ranked_column {
    float square;
    int32_t column;
};

static int compare_columns(const void *left, const void *right) {
    const struct ranked_column *a = left, *b = right;
    return a->square == b->square ? a->column - b->column : a->square < b->square ? 1 : -1;
}

/* The largest first. */
static struct ranked_column *rank_columns(const float *squares, size_t columns, ud_error *error) {
    struct ranked_column *ranked = allocate_zeroed(columns, sizeof *ranked, "calibration", error);
    for (size_t i = 0; ranked && i < columns; i++) ranked[i] = (struct ranked_column){squares[i], (int32_t)i};
    if (ranked) qsort(ranked, columns, sizeof *ranked, compare_columns);
    return ranked;
}

bool samples_measure(const struct input_samples *samples, float *squares, float *usual, ud_error *error) {
    const size_t columns = samples->columns;
    memset(squares, 0, columns * sizeof *squares);
    for (const float *row = samples->values; row < samples->values + samples->count * columns; row += columns)
        for (size_t i = 0; i < columns; i++) squares[i] += row[i] * row[i];
    struct ranked_column *ranked = rank_columns(squares, columns, error);
    if (!ranked) return false;
    const float count = (float)samples->count,
                median = fmaxf(ranked[columns / 2].square / count, LEAST_SQUARE);
    for (size_t i = 0; i < columns; i++) squares[i] = (squares[i] + PRIOR_SAMPLES * median) / count;
    *usual = median * (1 + PRIOR_SAMPLES / count);
    free(ranked);
    return true;
}

/* ---- The strong directions, by subspace iteration ---- */

/* A matrix of `rank` columns times the samples X, or their transpose. */
struct product {
    const float *samples, *in;
    float *out;
    size_t lines, depth, line_stride, depth_stride;
    int rank;
};

ALWAYS_INLINE void multiply_lines(const struct product *product, size_t first, size_t end, int offset,
                                  int width) {
    for (size_t line = first; line < end; line++) {
        const float *samples = product->samples + line * product->line_stride, *in = product->in + offset;
        float sums[MAX_PROFILE_RANK] = {0};
        for (size_t k = 0; k < product->depth; k++, samples += product->depth_stride, in += product->rank)
#pragma GCC unroll 16
            for (int i = 0; i < width; i++) sums[i] += *samples * in[i];
        memcpy(product->out + line * product->rank + offset, sums, width * sizeof *sums);
    }
}

static void multiply_task(void *context, int task, int thread) {
    (void)thread;
    const struct product *product = context;
    const size_t first = (size_t)task * LINES_PER_TASK, end = MIN(first + LINES_PER_TASK, product->lines);
    if (product->rank == MAX_PROFILE_RANK)
        multiply_lines(product, first, end, 0, MAX_PROFILE_RANK);
    else
        for (int at = 0; at < product->rank; at += RANK_MULTIPLE)
            multiply_lines(product, first, end, at, RANK_MULTIPLE);
}

static void multiply(struct product *product, struct thread_pool *pool) {
    thread_pool_run(pool, (int)DIV_UP(product->lines, LINES_PER_TASK), multiply_task, product);
}

/* Gram-Schmidt. A column that the earlier ones explain to within rounding becomes zero. */
static void orthonormalize(float *matrix, size_t rows, int rank) {
    double before[MAX_PROFILE_RANK] = {0};
    for (size_t i = 0; i < rows * rank; i++) before[i % rank] += (double)matrix[i] * matrix[i];
    for (int column = 0; column < rank; column++) {
        double dots[MAX_PROFILE_RANK] = {0};
        for (const float *row = matrix; row < matrix + rows * rank; row += rank)
            for (int i = column; i < rank; i++) dots[i] += (double)row[column] * row[i];
        const double factor = dots[column] > 1e-10 * before[column] ? 1 / sqrt(dots[column]) : 0;
        for (float *row = matrix; row < matrix + rows * rank; row += rank) {
            row[column] = (float)(row[column] * factor);
            for (int i = column + 1; i < rank; i++) row[i] -= (float)(row[column] * dots[i] * factor);
        }
    }
}

/* Gives U, a row for each column. Columns count alike in the search, since D takes care of their sizes. */
static bool find_directions(const struct input_samples *samples, const float *squares, int rank,
                            float *directions, struct thread_pool *pool, ud_error *error) {
    const size_t count = samples->count, columns = samples->columns;
    float *basis = allocate_zeroed(count * rank, sizeof *basis, "calibration", error);
    if (!basis) return false;
    struct product to_basis = {samples->values, directions, basis, count, columns, columns, 1, rank};
    struct product to_directions = {samples->values, basis, directions, columns, count, 1, columns, rank};
    for (size_t i = 0; i < columns * rank; i++)
        directions[i] = samples->values[(i % rank) * count / rank * columns + i / rank];
    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        for (size_t i = 0; i < columns * rank; i++) directions[i] /= squares[i / rank];
        multiply(&to_basis, pool);
        orthonormalize(basis, count, rank);
        multiply(&to_directions, pool);
    }
    for (size_t i = 0; i < columns * rank; i++) directions[i] /= sqrtf((float)count);
    free(basis);
    return true;
}

/* ---- The profile ---- */

/* Works back from the last column, keeping the inverse of I + U'U/D over the columns still to be rounded.
 * The costs come as D. */
static void solve_gains(struct input_profile *profile, size_t columns) {
    const int rank = profile->rank;
    double inverse[MAX_PROFILE_RANK][MAX_PROFILE_RANK] = {0};
    for (int i = 0; i < rank; i++) inverse[i][i] = 1;
    for (size_t place = columns; place-- > 0;) {
        float *direction = profile->steps + 2 * place * rank, *gains = direction + rank;
        double pulls[MAX_PROFILE_RANK] = {0}, cost = profile->costs[profile->order[place]];
        for (int i = 0; i < rank; i++)
            for (int k = 0; k < rank; k++) pulls[k] += inverse[i][k] * direction[i];
        for (int i = 0; i < rank; i++) cost += pulls[i] * direction[i];
        for (int i = 0; i < rank; i++) {
            const double gain = pulls[i] / cost;
            gains[i] = (float)gain;
            for (int k = 0; k < rank; k++) inverse[i][k] -= gain * pulls[k];
        }
        profile->costs[profile->order[place]] = (float)cost;
    }
}

/* Splits the squares into D and U, after the factors. */
static bool fill_profile(struct input_profile *profile, size_t columns, float *squares, float usual,
                         const float *directions, const float *factors, ud_error *error) {
    const int rank = profile->rank;
    for (size_t column = 0; column < columns; column++) {
        const float shrink = factors ? 1 / (factors[column] * factors[column]) : 1;
        float rest = squares[column];
        for (int i = 0; i < rank; i++) rest -= directions[column * rank + i] * directions[column * rank + i];
        profile->costs[column] = (fmaxf(rest, 0) + DAMPING * (squares[column] + usual)) * shrink;
        squares[column] *= shrink;
    }
    struct ranked_column *ranked = rank_columns(squares, columns, error);
    if (!ranked) return false;
    for (size_t place = 0; place < columns; place++) {
        const size_t column = profile->order[place] = ranked[place].column;
        for (int i = 0; i < rank; i++)
            profile->steps[2 * place * rank + i] =
                directions[column * rank + i] / (factors ? factors[column] : 1);
    }
    free(ranked);
    solve_gains(profile, columns);
    return true;
}

bool input_profile_build(struct input_profile *profile, const struct input_samples *samples,
                         const float *factors, int max_rank, struct thread_pool *pool, ud_error *error) {
    const size_t columns = samples->columns,
                 supported = ROUND_UP(samples->count / SAMPLES_PER_DIRECTION, RANK_MULTIPLE);
    const int rank = (int)MIN(supported, (size_t)max_rank);
    float *squares = allocate_zeroed(columns * (1 + rank), sizeof *squares, "calibration", error), usual;
    *profile = (struct input_profile){.rank = rank};
    const bool built =
        squares && (profile->costs = allocate_zeroed(columns, sizeof(float), "calibration", error)) &&
        (profile->order = allocate_zeroed(columns, sizeof(int32_t), "calibration", error)) &&
        (profile->steps = allocate_zeroed(2 * columns * rank + 1, sizeof(float), "calibration", error)) &&
        samples_measure(samples, squares, &usual, error) &&
        (!rank || find_directions(samples, squares, rank, squares + columns, pool, error)) &&
        fill_profile(profile, columns, squares, usual, squares + columns, factors, error);
    free(squares);
    return built;
}

void input_profile_free(struct input_profile *profile) {
    free(profile->costs);
    free(profile->order);
    free(profile->steps);
    *profile = (struct input_profile){0};
}
