// Linear(x, weights, gated, gain, shift, residual, factors): a product, with what usually stands around it.
//
//   n = (x, through a norm if there is a `gain`) * factors
//   y = activation(n @ weights + bias) * (n @ gated + its bias) + residual
#include "norm.h"
#include "operator.h"
#include "products.h"

typedef enum { NO_ACTIVATION, RELU, GELU, GELU_TANH, SWISH, ACTIVATIONS } Activation;

enum {
    PART_BYTES = 192 << 10, // of staged rows, which stay in the second-level cache while the weights stream past
    LEAST_PART_TILES = 12,  // or the weights would be read too often
    STAGED_ROWS = 2,
    NEAR = 512, // bytes that a tile fetches ahead, if it reads all its panels in one pass
};

typedef struct {
    int32_t format, features, activation;
    float alpha; // of swish: x * sigmoid(alpha * x)
    float epsilon;
} Settings;

typedef struct {
    Settings s;
    Norm norm;
    Matrix x, weights, gated;
    const float *residual, *factors;
    float *y;
    char *staged; // x as the tiles read it: normalised, padded to whole blocks, and rounded if the weights are
    int64_t row_bytes, blocks, row_parts, groups; // a task is one part of the rows times one group of panels
} Job;

INLINE void stage_row(const Job *job, Format format, int64_t row) {
    const Norm norm = job->norm;
    const float *x = (float *)job->x.data + row * norm.width, *factors = job->factors;
    char *staged = job->staged + row * job->row_bytes;
    const Moments moments = norm.gain ? moments_of(norm, x) : (Moments){0};
    for (int64_t start = 0; start < job->blocks; start += STAGED_BLOCKS) {
        floats transformed[STAGED_BLOCKS][2];
        const int count = least(STAGED_BLOCKS, job->blocks - start);
        for (int b = 0; b < count; b++) {
            floats v[2];
            UNROLLED (half, 2) {
                const int64_t i = (start + b) * BLOCK + half * LANES;
                v[half] = norm.gain ? normalised(norm, moments, x, i) : load_first(x + i, norm.width - i);
                if (factors) v[half] *= load_first(factors + i, norm.width - i);
            }
            if (is_integer(format)) hadamard_32(v);
            memcpy(is_integer(format) ? (char *)transformed[b] : staged + (start + b) * sizeof v, v, sizeof v);
        }
        if (format == INT8)
            round_blocks(transformed, count, INT8_SPAN > 1, NARROW_SUMS, INT8_ZERO, (Block *)staged + start);
        if (format == INT4) round_blocks(transformed, count, false, false, INT4_ZERO, (Block *)staged + start);
    }
}

static void stage_rows(void *pointer, size_t task) {
    const Job *job = pointer;
    for (int64_t row = task * STAGED_ROWS; row < least((task + 1) * STAGED_ROWS, job->x.rows); row++) {
        if (job->s.format == INT8)
            stage_row(job, INT8, row);
        else if (job->s.format == INT4)
            stage_row(job, INT4, row);
        else
            stage_row(job, FP32, row);
    }
}

#define MULTIPLY(format)                                                                                               \
    static void multiply_##format(int rows, const Tile *tile, Results results) {                                       \
        WITH_ROWS(rows, multiply(format, ROWS, *tile, results))                                                        \
    }
MULTIPLY(FP32)
MULTIPLY(FP16)
MULTIPLY(BF16)
MULTIPLY(INT8)
MULTIPLY(INT4)
static typeof(multiply_FP32) *const multipliers[] = {multiply_FP32, multiply_FP16, multiply_BF16, multiply_INT8,
                                                     multiply_INT4};

INLINE floats activate(floats x, Activation activation, float alpha) {
    switch (activation) {
    case RELU:
        return larger(0, x);
    case GELU:
        return x * normal_share_below(x);
    case GELU_TANH:
        return x * sigmoid(x * (x * x * 0.0713548163f + 1.59576912f));
    case SWISH:
        return x * sigmoid(alpha * x);
    default:
        return x;
    }
}

// Some rows times a group of panels. The `tiles` tiles of a task each fetch a share of the next task's weights.
INLINE void project(const Job *job, Matrix matrix, int64_t group, int64_t row, int rows, uint32_t tile, uint32_t tiles,
                    Results results) {
    const int64_t bytes = matrix.columns, quarter = job->groups * bytes;
    const uint8_t *panel = (uint8_t *)matrix.data + group * bytes;
    const bool one_pass = tiles == 1 && panels_beside(rows) == TASK_PANELS;
    const uintptr_t ahead = (uintptr_t)panel + (one_pass ? NEAR : bytes + (uint32_t)bytes / tiles * tile);
    UNROLLED (p, TASK_PANELS) {
        UNROLLED (line, PANEL_HEAD / CACHE_LINE) prefetch(ahead + p * quarter + line * CACHE_LINE);
    }
    Tile t = {.x = job->staged + row * job->row_bytes,
              .row_bytes = job->row_bytes,
              .blocks = job->blocks,
              .weights = panel + PANEL_HEAD,
              .quarter = quarter,
              .ahead = ahead + PANEL_HEAD,
              .pace = (CACHE_LINE + tiles - 1) / tiles};
    multipliers[job->s.format](rows, &t, results);
    UNROLLED (p, TASK_PANELS) {
        const floats bias = load(panel + p * quarter), scale = load(panel + p * quarter + sizeof(floats));
        for (int r = 0; r < rows; r++) results[r][p] = results[r][p] * scale + bias;
    }
}

// A row's panels go together, since one activation alone would wait for each of its own steps.
INLINE void activate_all(Activation activation, float alpha, int rows, Results results) {
    for (int r = 0; r < rows; r++) {
        UNROLLED (p, TASK_PANELS) results[r][p] = activate(results[r][p], activation, alpha);
    }
}

INLINE void finish(const Job *job, int64_t group, int64_t row, int rows, Results results, Results gated) {
    const Job j = *job;
    const int64_t width = j.s.features;
    UNROLLED (activation, ACTIVATIONS)
        if (activation && activation == j.s.activation) activate_all(activation, j.s.alpha, rows, results);
    for (int64_t p = 0, column = group * LANES; p < TASK_PANELS && column < width; p++, column += j.groups * LANES) {
        for (int64_t r = 0, at = row * width + column; r < rows; r++, at += width) {
            floats y = j.gated.given ? results[r][p] * gated[r][p] : results[r][p];
            if (j.residual) y += load_first(j.residual + at, width - column);
            store_first(j.y + at, y, width - column);
        }
    }
}

// Tasks that follow each other share their rows, and have neighbouring weights.
static void multiply_part(void *pointer, size_t task) {
    const Job *job = pointer;
    const int64_t part = task / job->groups, group = task % job->groups,
                  all = tiles_for(job->x.rows, is_integer(job->s.format));
    const int64_t first = all * part / job->row_parts, tiles = all * (part + 1) / job->row_parts - first;
    for (int64_t tile = 0, row = tile_start(job->x.rows, all, first), rows; tile < tiles; tile++, row += rows) {
        rows = tile_start(job->x.rows, all, first + tile + 1) - row;
        for (int64_t r = 0; r < rows; r++) {
            UNROLLED (p, TASK_PANELS) {
                const uintptr_t at = ((row + r) * job->s.features + (group + p * job->groups) * LANES) * sizeof(float);
                __builtin_prefetch((void *)((uintptr_t)job->y + at), 1);
                if (job->residual) prefetch((uintptr_t)job->residual + at);
            }
        }
        Results results, gated;
        project(job, job->weights, group, row, rows, tile, tiles, results);
        if (job->gated.given) project(job, job->gated, group, row, rows, tile, tiles, gated);
        finish(job, group, row, rows, results, gated);
    }
}

static const char *run(Call *call, const void *settings, const Matrix inputs[]) {
    Settings s;
    memcpy(&s, settings, sizeof s);
    Matrix x = inputs[0], weights = inputs[1], gated = inputs[2], gain = inputs[3], shift = inputs[4];
    REQUIRE(s.format >= 0 && s.format < FORMATS, "the format is unknown");
    REQUIRE(s.activation >= 0 && s.activation < ACTIVATIONS, "the activation is unknown");
    REQUIRE(is_size(s.features) && is_size(x.columns), "there are no inputs or outputs, or too many");
    int64_t blocks = parts_of(x.columns, BLOCK), panels = round_up(parts_of(s.features, LANES), TASK_PANELS);
    int64_t panel_bytes = PANEL_HEAD + blocks * block_bytes(s.format);
    REQUIRE(weights.given && absent_or(weights, panels, panel_bytes) && absent_or(gated, panels, panel_bytes),
            "the weights do not match x, the features and the format");
    REQUIRE(absent_or(gain, 1, x.columns) && absent_or(shift, 1, x.columns) && (gain.given || !shift.given),
            "the norm's weights do not match x");
    REQUIRE(absent_or(inputs[6], 1, x.columns), "the factors do not match x");
    REQUIRE(absent_or(inputs[5], x.rows, s.features), "the residual does not match the output");

    Job job = {s,
               {x.columns, gain.data, shift.data, s.epsilon},
               x,
               weights,
               gated,
               .residual = inputs[5].data,
               .factors = inputs[6].data};
    job.blocks = blocks, job.groups = parts_of(s.features, TASK_PANELS * LANES);
    // An odd number of cache lines, so that a tile's rows do not compete for the same places in the cache.
    job.row_bytes =
        (parts_of(blocks * (is_integer(s.format) ? sizeof(Block) : BLOCK * sizeof(float)), CACHE_LINE) | 1) *
        CACHE_LINE;
    job.row_parts = parts_of(x.rows, TILE_ROWS * most(LEAST_PART_TILES, PART_BYTES / TILE_ROWS / job.row_bytes));
    job.staged = scratch(call, x.rows * job.row_bytes);
    REQUIRE(job.staged && make_output(call, s.features, &job.y), "there is no memory for the output");
    double inputs_read = (double)x.rows * x.columns;
    run_tasks(call, stage_rows, &job, parts_of(x.rows, STAGED_ROWS), 8 * inputs_read);
    run_tasks(call, multiply_part, &job, job.groups * job.row_parts, inputs_read * s.features);
    return NULL;
}

const Operator linear_operator = {{FLOAT, UINT8, UINT8, FLOAT, FLOAT, FLOAT, FLOAT}, run};
