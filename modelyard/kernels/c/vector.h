// Vectors of 16 lanes. The compiler maps one onto one, two or four registers, so every processor adds in one order.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)

enum { LANES = 16, CACHE_LINE = 64 };

typedef float floats __attribute__((ext_vector_type(LANES)));
typedef _Float16 halves __attribute__((ext_vector_type(LANES)));
typedef int32_t ints __attribute__((ext_vector_type(LANES)));
typedef uint32_t words __attribute__((ext_vector_type(LANES)));

#define CONVERT __builtin_convertvector
#define LANE_INDICES ((ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t round_up(int64_t count, int64_t size) { return parts_of(count, size) * size; }

INLINE words load_words(const void *from) {
    words v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE floats load(const void *from) { return (floats)load_words(from); }
INLINE void store(void *to, floats v) { memcpy(to, &v, sizeof v); }

INLINE floats load_halves(const void *from) {
    halves v;
    memcpy(&v, from, sizeof v);
    return CONVERT(v, floats);
}

// The first `count` lanes, which may be all or none. The others are zero, and their memory is not touched.
INLINE floats load_first(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float lanes[LANES] = {0};
    for (int64_t i = 0; i < count; i++) lanes[i] = from[i];
    return load(lanes);
}

INLINE void store_first(float *to, floats v, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(to, v);
    } else if (count > 0) {
        float lanes[LANES];
        store(lanes, v);
        memcpy(to, lanes, count * sizeof(float));
    }
}

// It never faults, so the address may lie outside any tensor.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

// Both give `b` where either is NaN.
INLINE floats larger(floats a, floats b) { return a > b ? a : b; }
INLINE floats smaller(floats a, floats b) { return a < b ? a : b; }

// Each lane's partner, whose index differs in one bit.
INLINE floats across_1(floats v) { return v.s1032547698badcfe; }
INLINE floats across_2(floats v) { return v.s23016745ab89efcd; }
INLINE floats across_4(floats v) { return v.s45670123cdef89ab; }
INLINE floats across_8(floats v) { return v.s89abcdef01234567; }

INLINE float sum_of(floats v) {
    v += across_8(v);
    v += across_4(v);
    v += across_2(v);
    return v.s0 + v.s1;
}

INLINE float largest_of(floats v) {
    v = larger(v, across_8(v));
    v = larger(v, across_4(v));
    v = larger(v, across_2(v));
    return larger(v, across_1(v)).s0;
}

// Adding this leaves a float's nearest integer in its low bits.
#define ROUNDER 0x1.8p23f

// e to the x, for x up to 87. Below -64 it is zero, which keeps denormals, and their slowness, out of later sums.
INLINE floats exponential(floats x) {
    floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    floats r = x - n * 0.693145752f;
    r = r - n * 1.42860677e-6f;
    floats series = r * 0.00138368458f + 0.00837481581f;
    series = series * r + 0.0416682251f;
    series = series * r + 0.166664198f;
    series = series * r + 0.499999911f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    return x < -64.0f ? (floats)0 : series * (floats)(((words)shifted << 23) + (words)(floats)1.0f);
}

// Within a ten-thousandth, for x up to 0.
INLINE floats rough_exponential(floats x) {
    floats power = larger(-64.0f, x * 1.44269504f), shifted = power + ROUNDER, r = power - (shifted - ROUNDER);
    floats series = ((r * 0.0551716f + 0.242611f) * r + 0.693261f) * r + 0.999928f;
    return series * (floats)(((words)shifted << 23) + (words)(floats)1.0f);
}

INLINE floats sigmoid(floats x) { return 1.0f / (1.0f + exponential(smaller(87.0f, -x))); }

// Near zero it is a series, since 2 * sigmoid(2 * x) - 1 would lose its digits there.
INLINE floats hyperbolic_tangent(floats x) {
    floats square = x * x, series = square * (62.0f / 2835) - 17.0f / 315;
    series = (series * square + 2.0f / 15) * square - 1.0f / 3;
    return square < 0.0625f ? series * square * x + x : 2.0f * sigmoid(2.0f * x) - 1.0f;
}

// The normal distribution's function, within 1e-7: formula 7.1.26 of Abramowitz and Stegun.
INLINE floats normal_share_below(floats x) {
    floats t = 1.0f / (__builtin_elementwise_abs(x) * 0.231641888f + 1.0f);
    floats series = t * 0.530702715f - 0.726576014f;
    series = series * t + 0.710706871f;
    series = series * t - 0.142248368f;
    series = series * t + 0.127414796f;
    floats tail = series * t * exponential(-0.5f * x * x);
    return x < 0.0f ? tail : 1.0f - tail;
}
