// Combine(x, other): what is left between products, so that a run of steps need not end for it.
//
//   y = activation(some columns of x) * factor, and then plus or times `other`
#include "activation.h"
#include "operator.h"

enum { TASK_ROWS = 8 };

typedef struct {
    int32_t start, features, activation;
    float alpha, factor;
    int32_t multiplies;
} Settings;

typedef struct {
    Settings s;
    Matrix x;
    const float *other;
    float *y;
} Job;

static void combine_rows(void *pointer, size_t task) {
    const Job job = *(Job *)pointer;
    const int64_t width = job.s.features;
    for (int64_t row = task * TASK_ROWS; row < least((task + 1) * TASK_ROWS, job.x.rows); row++) {
        const float *x = (float *)job.x.data + row * job.x.columns + job.s.start;
        for (int64_t i = 0; i < width; i += LANES) {
            floats y = activate(load_first(x + i, width - i), job.s.activation, job.s.alpha) * job.s.factor;
            if (job.other) {
                const floats other = load_first(job.other + row * width + i, width - i);
                y = job.s.multiplies ? y * other : y + other;
            }
            store_first(job.y + row * width + i, y, width - i);
        }
    }
}

static const char *run(Call *call, const void *settings, const Matrix inputs[]) {
    Settings s;
    memcpy(&s, settings, sizeof s);
    const Matrix x = inputs[0];
    REQUIRE(s.activation >= 0 && s.activation < ACTIVATIONS, "the activation is unknown");
    REQUIRE(is_size(s.features) && s.start >= 0 && s.start <= x.columns - s.features, "the columns lie outside x");
    REQUIRE(absent_or(inputs[1], x.rows, s.features), "the two operands do not match");
    Job job = {s, x, inputs[1].data, NULL};
    REQUIRE(make_output(call, s.features, &job.y), "there is no memory for the output");
    run_tasks(call, combine_rows, &job, parts_of(x.rows, TASK_ROWS), 4.0 * x.rows * s.features);
    return NULL;
}

const Operator combine_operator = {{FLOAT, FLOAT}, run};
