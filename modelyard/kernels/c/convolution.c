// Convolution(x, sequences, cache, taps, bias): each feature becomes a weighted sum of its own last few values.
//
// `taps` is [count, features], the oldest first. The state is a sequence's last count - 1 rows of x.
#include "state.h"

enum { TASK_FEATURES = 512 };

typedef struct {
    int32_t offset;
} Settings;

typedef struct {
    Matrix x, taps;
    const float *bias;
    const Sequence *sequences;
    int64_t parts; // of a row
    float *y;
} Job;

// A token that is negative came in an earlier call.
INLINE const float *row_of(const Job *job, Sequence sequence, int64_t token) {
    return token < 0 ? sequence.state + (token + job->taps.rows - 1) * job->x.columns
                     : (float *)job->x.data + (sequence.first_token + token) * job->x.columns;
}

static void convolve(void *pointer, size_t task) {
    const Job job = *(Job *)pointer;
    const Sequence sequence = job.sequences[task / job.parts];
    const int64_t width = job.x.columns, kept = job.taps.rows - 1;
    const int64_t start = task % job.parts * TASK_FEATURES, stop = least(start + TASK_FEATURES, width);
    const size_t bytes = (stop - start) * sizeof(float);
    for (int64_t row = 0; sequence.starts && row < kept; row++) memset(sequence.state + row * width + start, 0, bytes);
    for (int64_t token = 0; token < sequence.tokens; token++)
        for (int64_t i = start; i < stop; i += LANES) {
            floats sum = job.bias ? load_first(job.bias + i, stop - i) : (floats)0;
            for (int64_t tap = 0; tap <= kept; tap++)
                sum += load_first(row_of(&job, sequence, token - kept + tap) + i, stop - i) *
                       load_first((float *)job.taps.data + tap * width + i, stop - i);
            store_first(job.y + (sequence.first_token + token) * width + i, sum, stop - i);
        }
    for (int64_t row = 0; row < kept; row++)
        memcpy(sequence.state + row * width + start, row_of(&job, sequence, sequence.tokens - kept + row) + start,
               bytes);
}

static const char *run(Call *call, const void *settings, const Matrix inputs[]) {
    Settings s;
    memcpy(&s, settings, sizeof s);
    const Matrix x = inputs[0], taps = inputs[3];
    REQUIRE(is_size(x.columns) && taps.given && is_size(taps.rows) && taps.columns == x.columns &&
                absent_or(inputs[4], 1, x.columns),
            "the taps or the bias do not match x");
    Sequence *sequences;
    const char *problem =
        read_sequences(call, inputs[1], inputs[2], x.rows, s.offset, (taps.rows - 1) * x.columns, &sequences);
    if (problem) return problem;
    Job job = {x, taps, inputs[4].data, sequences, parts_of(x.columns, TASK_FEATURES), NULL};
    REQUIRE(make_output(call, x.columns, &job.y), "there is no memory for the output");
    run_tasks(call, convolve, &job, inputs[1].rows * job.parts, 4.0 * x.rows * x.columns * taps.rows);
    return NULL;
}

const Operator convolution_operator = {{FLOAT, INT32, UINT8, FLOAT, FLOAT}, run};
