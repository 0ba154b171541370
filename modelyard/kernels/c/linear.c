// Linear(x, weights, gated, gain, shift, residual, factors): a product, with what usually stands around it.
//
//   n = (x, through a norm if there is a `gain`) * factors
//   y = activation(n @ weights + bias) * (n @ gated + its bias) + residual
#include "linear.h"
#include "products.h"

enum {
    PART_BYTES = 192 << 10, // of staged rows, which stay in the second-level cache while the weights stream past
    LEAST_PART_TILES = 12,  // or the weights would be read too often
    STAGED_ROWS = 2,
    NEAR = 512, // bytes that a tile fetches ahead, if it reads all its panels in one pass
};

INLINE void stage_row(const Product *job, Format format, int64_t row) {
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
    const Product *job = pointer;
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

// Some rows times a group of panels. The `tiles` tiles of a task each fetch a share of the next task's weights.
INLINE void project(const Product *job, Matrix matrix, int64_t group, int64_t row, int rows, uint32_t tile,
                    uint32_t tiles, Results results) {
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

INLINE void finish(const Product *job, int64_t group, int64_t row, int rows, Results results, Results gated) {
    const Product j = *job;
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
    const Product *job = pointer;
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

const char *plan_product(Product *job) {
    const ProductSettings s = job->s;
    REQUIRE(s.format >= 0 && s.format < FORMATS, "the format is unknown");
    REQUIRE(s.activation >= 0 && s.activation < ACTIVATIONS, "the activation is unknown");
    REQUIRE(is_size(s.features) && is_size(job->x.columns), "there are no inputs or outputs, or too many");
    job->norm.width = job->x.columns;
    job->blocks = parts_of(job->x.columns, BLOCK), job->groups = parts_of(s.features, TASK_PANELS * LANES);
    const int64_t panels = job->groups * TASK_PANELS, bytes = PANEL_HEAD + job->blocks * block_bytes(s.format);
    REQUIRE(job->weights.given && absent_or(job->weights, panels, bytes) && absent_or(job->gated, panels, bytes),
            "the weights do not match x, the features and the format");
    // An odd number of cache lines, so that a tile's rows do not compete for the same places in the cache.
    const int64_t staged_block = is_integer(s.format) ? sizeof(Block) : BLOCK * sizeof(float);
    job->row_bytes = (parts_of(job->blocks * staged_block, CACHE_LINE) | 1) * CACHE_LINE;
    return NULL;
}

void run_product(Call *call, Product *job) {
    const int64_t rows = job->x.rows;
    const double inputs_read = (double)rows * job->x.columns;
    job->row_parts = parts_of(rows, TILE_ROWS * most(LEAST_PART_TILES, PART_BYTES / TILE_ROWS / job->row_bytes));
    run_tasks(call, stage_rows, job, parts_of(rows, STAGED_ROWS), 8 * inputs_read);
    run_tasks(call, multiply_part, job, job->groups * job->row_parts, inputs_read * job->s.features);
}

static const char *run(Call *call, const void *settings, const Matrix inputs[]) {
    const Matrix x = inputs[0], gain = inputs[3], shift = inputs[4], residual = inputs[5], factors = inputs[6];
    Product job = {
        .x = x, .weights = inputs[1], .gated = inputs[2], .residual = residual.data, .factors = factors.data};
    memcpy(&job.s, settings, sizeof job.s);
    job.norm = (Norm){x.columns, gain.data, shift.data, job.s.epsilon};
    const char *problem = plan_product(&job);
    if (problem) return problem;
    REQUIRE(absent_or(gain, 1, x.columns) && absent_or(shift, 1, x.columns) && (gain.given || !shift.given),
            "the norm's weights do not match x");
    REQUIRE(absent_or(factors, 1, x.columns), "the factors do not match x");
    REQUIRE(absent_or(residual, x.rows, job.s.features), "the residual does not match the output");
    job.staged = scratch(call, x.rows * job.row_bytes);
    REQUIRE(job.staged && make_output(call, job.s.features, &job.y), "there is no memory for the output");
    run_product(call, &job);
    return NULL;
}

const Operator linear_operator = {{FLOAT, UINT8, UINT8, FLOAT, FLOAT, FLOAT, FLOAT}, run};
