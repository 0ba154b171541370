// What an operator sees of its surroundings. steps.c provides it.
#pragma once

#include "vector.h"

typedef struct Call Call;

// A tensor, with all axes but the last taken together. An input that was left out is not `given`.
typedef struct {
    bool given;
    void *data;
    int64_t rows, columns;
} Matrix;

typedef enum { FLOAT = 1, UINT8 = 2, INT32 = 6 } ElementType; // ONNX's numbers

enum { MOST_INPUTS = 8, MOST_SETTINGS = 10 };

typedef struct {
    ElementType inputs[MOST_INPUTS];
    // `settings` are int32_t and float fields, in the order of steps.py. It returns what is wrong, or NULL.
    const char *(*run)(Call *call, const void *settings, const Matrix inputs[]);
} Operator;

extern const Operator linear_operator, norm_operator, attention_operator, combine_operator, experts_operator,
    convolution_operator, delta_rule_operator;

#define REQUIRE(condition, problem)                                                                                    \
    if (!(condition)) return problem

// Sizes up to this can be multiplied in pairs without overflow.
enum { LARGEST_SIZE = 1 << 24 };

INLINE bool is_size(int64_t size) { return size > 0 && size <= LARGEST_SIZE; }

INLINE bool absent_or(Matrix matrix, int64_t rows, int64_t columns) {
    return !matrix.given || (matrix.rows == rows && matrix.columns == columns);
}

// The result: floats, shaped as the first input is, but for the last axis.
bool make_output(Call *call, int64_t columns, float **data);

// Memory on a cache line's boundary, which lasts until the call ends. NULL if there is none.
void *scratch(Call *call, size_t bytes);

// Tell idle threads of the next product's weights, so that they can start to fetch them.
void expect_weights(Call *call, Matrix weights, Matrix gated);

// Calls `task` with each index below `count`. The threads share them, in runs of neighbours, if that repays it: `work`
// is about how many multiplications all the tasks make.
void run_tasks(Call *call, void (*task)(void *job, size_t index), void *job, int64_t count, double work);
