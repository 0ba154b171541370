// Arm64 with dot products. A vector takes four of its 32 registers. avx2.h says what each name means.
#pragma once

#include <arm_neon.h>

#include "vector.h"

enum { VECTORS = 8, INTEGER_ROWS = 4, TILE_ROWS = 5, INT8_SPAN = 8, NARROW_SUMS = 0, FAST_PAIRS = 0, INT8_ZERO = 0 };

typedef union {
    ints whole;
    int32x4_t quarters[4];
} Dots;

INLINE Dots start_dots(int32_t offset) { return (Dots){.whole = offset}; }
INLINE words int8_weights(words stored) { return stored ^ 0x80808080; } // the instruction wants both sides signed
INLINE ints finish_dots(Dots sums) { return sums.whole; }

INLINE Dots dot(Dots sums, words weights, ints levels) {
    Dots w = {.whole = (ints)weights};
    int8x16_t x = (int8x16_t)levels.lo.lo;
    UNROLLED (i, 4) {
        sums.quarters[i] = vdotq_s32(sums.quarters[i], (int8x16_t)w.quarters[i], x);
        __asm__ volatile("" : "+w"(sums.quarters[i])); // or the compiler reorders them, and runs out of registers
    }
    return sums;
}

INLINE ints dot_pairs(ints sums, words pairs, ints pair) {
    return sums + ((ints)(pairs << 16) >> 16) * ((ints)((words)pair << 16) >> 16) + ((ints)pairs >> 16) * (pair >> 16);
}
