// Linear(x, weights, gated, gain, shift, residual): a product, with what usually stands around it.
//
//   n = x, through a norm if there is a `gain`
//   y = activation(n @ weights + bias) * (n @ gated + its bias) + residual
#include "norm.h"
#include "operator.h"
#include "products.h"

typedef enum { NO_ACTIVATION, RELU, GELU, GELU_TANH, SWISH, ACTIVATIONS } Activation;

enum { TASK_ROWS = 16 * TILE_ROWS, STAGED_ROWS = 4, PANEL_MULTIPLE = 4 };

typedef struct {
    int64_t format, features, activation;
    float alpha; // of swish: x * sigmoid(alpha * x)
    float epsilon;
} Settings;

typedef struct {
    Settings s;
    Norm norm;
    Matrix x, weights, gated;
    const float *residual;
    float *y;
    char *staged; // x as the tiles read it: normalised, padded to whole blocks, and rounded if the weights are
    int64_t row_bytes, blocks, row_parts;
} Job;

INLINE void stage_row(const Job *job, Format format, int64_t row) {
    const int span = format == INT8 ? INT8_SPAN : 1;
    const Norm norm = job->norm;
    const float *x = (float *)job->x.data + row * norm.width;
    char *staged = job->staged + row * job->row_bytes;
    Moments moments = norm.gain ? moments_of(norm, x) : (Moments){0};
    for (int64_t start = 0; start < job->blocks; start += span) {
        floats v[INT8_SPAN][2];
        int count = span == 1 ? 1 : least(span, job->blocks - start);
        for (int b = 0; b < count; b++) {
            UNROLLED (half, 2) {
                int64_t i = (start + b) * BLOCK + half * LANES;
                v[b][half] = norm.gain ? normalised(norm, moments, x, i) : load_first(x + i, norm.width - i);
            }
            if (is_integer(format)) hadamard_32(v[b]);
        }
        if (format == INT8)
            round_span(v, count, NARROW_SUMS, INT8_ZERO, (Block *)staged + start);
        else if (format == INT4)
            round_span(v, count, false, INT4_ZERO, (Block *)staged + start);
        else
            memcpy(staged + start * sizeof *v, v, sizeof *v);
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

// Rows from `row` on, times a task's panels of one matrix. Its `tiles` tiles each fetch a share of the next task's.
static void project(const Job *job, Matrix matrix, int64_t panel, int64_t row, int rows, int64_t tile, int64_t tiles,
                    Results results) {
    const int64_t bytes = matrix.columns;
    const uint8_t *panels = (uint8_t *)matrix.data + panel * bytes;
    uintptr_t ahead = (uintptr_t)panels + TASK_PANELS * bytes + bytes * tile / tiles;
    Tile t = {job->staged + row * job->row_bytes, job->row_bytes, job->blocks, panels + PANEL_HEAD, bytes, ahead,
              parts_of(CACHE_LINE, tiles)};
    multipliers[job->s.format](rows, &t, results);
    UNROLLED (p, TASK_PANELS) {
        floats bias = load(panels + p * bytes), scale = load(panels + p * bytes + sizeof(floats));
        for (int r = 0; r < rows; r++) results[r][p] = results[r][p] * scale + bias;
    }
}

// Tasks that follow each other share their panels, and a thread takes such a run of them.
static void multiply_part(void *pointer, size_t task) {
    const Job *job = pointer;
    const int64_t width = job->s.features, panel = task / job->row_parts * TASK_PANELS, part = task % job->row_parts;
    const int64_t tiles = parts_of(job->x.rows, TILE_ROWS);
    for (int64_t tile = tiles * part / job->row_parts; tile < tiles * (part + 1) / job->row_parts; tile++) {
        int64_t row = tile_start(job->x.rows, tiles, tile), rows = tile_start(job->x.rows, tiles, tile + 1) - row;
        Results results, factors;
        project(job, job->weights, panel, row, rows, tile, tiles, results);
        if (job->gated.given) project(job, job->gated, panel, row, rows, tile, tiles, factors);
        for (int r = 0; r < rows; r++) {
            for (int64_t p = 0, column = panel * LANES; p < TASK_PANELS && column < width; p++, column += LANES) {
                int64_t at = (row + r) * width + column;
                floats y = activate(results[r][p], job->s.activation, job->s.alpha);
                if (job->gated.given) y *= factors[r][p];
                if (job->residual) y += load_first(job->residual + at, width - column);
                store_first(job->y + at, y, width - column);
            }
        }
    }
}

static const char *run(Call *call, const void *settings, const Matrix inputs[]) {
    const Settings s = *(const Settings *)settings;
    Matrix x = inputs[0], weights = inputs[1], gated = inputs[2], gain = inputs[3], shift = inputs[4];
    REQUIRE(s.format >= 0 && s.format < FORMATS, "the format is unknown");
    REQUIRE(s.activation >= 0 && s.activation < ACTIVATIONS, "the activation is unknown");
    REQUIRE(is_size(s.features) && is_size(x.columns), "there are no inputs or outputs, or too many");
    int64_t blocks = parts_of(x.columns, BLOCK), panels = round_up(parts_of(s.features, LANES), PANEL_MULTIPLE);
    int64_t panel_bytes = PANEL_HEAD + blocks * block_bytes(s.format);
    REQUIRE(weights.given && absent_or(weights, panels, panel_bytes) && absent_or(gated, panels, panel_bytes),
            "the weights do not match x, the features and the format");
    REQUIRE(absent_or(gain, 1, x.columns) && absent_or(shift, 1, x.columns) && (gain.given || !shift.given),
            "the norm's weights do not match x");
    REQUIRE(absent_or(inputs[5], x.rows, s.features), "the residual does not match the output");

    Job job = {s, {x.columns, gain.data, shift.data, s.epsilon}, x, weights, gated, .residual = inputs[5].data};
    job.blocks = blocks, job.row_parts = parts_of(x.rows, TASK_ROWS);
    // An odd number of cache lines, so that a tile's rows do not compete for the same places in the cache.
    job.row_bytes =
        (parts_of(blocks * (is_integer(s.format) ? sizeof(Block) : BLOCK * sizeof(float)), CACHE_LINE) | 1) *
        CACHE_LINE;
    job.staged = scratch(call, x.rows * job.row_bytes);
    REQUIRE(job.staged && make_output(call, s.features, &job.y), "there is no memory for the output");
    double inputs_read = (double)x.rows * x.columns;
    run_tasks(call, stage_rows, &job, parts_of(x.rows, STAGED_ROWS), 8 * inputs_read);
    run_tasks(call, multiply_part, &job, parts_of(s.features, TASK_PANELS * LANES) * job.row_parts,
              inputs_read * s.features);
    return NULL;
}

const Operator linear_operator = {
    "Linear",
    {FLOAT, UINT8, UINT8, FLOAT, FLOAT, FLOAT},
    {ATTRIBUTE(Settings, format), ATTRIBUTE(Settings, features), ATTRIBUTE(Settings, activation),
     ATTRIBUTE(Settings, alpha), ATTRIBUTE(Settings, epsilon)},
    sizeof(Settings),
    run,
};
