// Layer norm and RMS norm of one row, for the Norm operator and for the one that Linear takes in.
#pragma once

#include "vector.h"

typedef struct {
    int64_t width;
    const float *gain, *shift; // with no shift, it is an RMS norm
    float epsilon;
} Norm;

// What the norm subtracts from a row, and then multiplies it by.
typedef struct {
    float mean, factor;
} Moments;

INLINE Moments moments_of(Norm norm, const float *x) {
    floats sums = 0, squares = 0;
    if (norm.shift)
        for (int64_t i = 0; i < norm.width; i += LANES) sums += load_first(x + i, norm.width - i);
    float mean = sum_of(sums) / norm.width;
    for (int64_t i = 0; i < norm.width; i += LANES) {
        floats centred = load_first(x + i, norm.width - i) - mean;
        if (norm.width - i < LANES) centred = LANE_INDICES < (int32_t)(norm.width - i) ? centred : (floats)0;
        squares += centred * centred;
    }
    return (Moments){mean, 1 / __builtin_sqrtf(sum_of(squares) / norm.width + norm.epsilon)};
}

// The 16 features from `i` on. Those past the row's end are zero.
INLINE floats normalised(Norm norm, Moments moments, const float *x, int64_t i) {
    int64_t left = norm.width - i;
    floats v = (load_first(x + i, left) - moments.mean) * moments.factor * load_first(norm.gain + i, left);
    return norm.shift ? v + load_first(norm.shift + i, left) : v;
}
