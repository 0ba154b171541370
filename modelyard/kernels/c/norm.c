// Norm(x, gain, shift): a layer norm over the last axis, or with no `shift` an RMS norm.
// A `gain` that is narrower than x, such as one head, is applied to each such part of a row by itself.
#include "norm.h"
#include "operator.h"

enum { TASK_ROWS = 16 };

typedef struct {
    float epsilon;
} Settings;

typedef struct {
    Norm norm;
    Matrix x;
    float *y;
} Job;

static void normalise_rows(void *pointer, size_t task) {
    const Job job = *(Job *)pointer;
    int64_t width = job.norm.width;
    for (int64_t row = task * TASK_ROWS; row < least((task + 1) * TASK_ROWS, job.x.rows); row++) {
        const float *x = (float *)job.x.data + row * width;
        Moments moments = moments_of(job.norm, x);
        for (int64_t i = 0; i < width; i += LANES)
            store_first(job.y + row * width + i, normalised(job.norm, moments, x, i), width - i);
    }
}

static const char *run(Call *call, const void *settings, const Matrix inputs[]) {
    Settings s;
    memcpy(&s, settings, sizeof s);
    Matrix x = inputs[0], gain = inputs[1], shift = inputs[2];
    REQUIRE(is_size(x.columns), "x has no features, or too many");
    REQUIRE(gain.rows == 1 && gain.columns && x.columns % gain.columns == 0 && absent_or(shift, 1, gain.columns),
            "the norm's weights do not match x");
    Job job = {{gain.columns, gain.data, shift.data, s.epsilon}, x, NULL};
    job.x.rows *= x.columns / gain.columns;
    REQUIRE(make_output(call, x.columns, &job.y), "there is no memory for the output");
    run_tasks(call, normalise_rows, &job, parts_of(job.x.rows, TASK_ROWS), 4.0 * x.rows * x.columns);
    return NULL;
}

const Operator norm_operator = {{FLOAT, FLOAT, FLOAT}, run};
