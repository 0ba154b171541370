// x86-64 with AVX2, FMA and F16C. A vector takes two of its 16 registers.
#pragma once

#include <immintrin.h>

#include "vector.h"

enum {
    VECTORS = 8,      // that the registers hold
    INTEGER_ROWS = 4, // the best height for a tile of integer weights
    TILE_ROWS = 5,    // the most that leave registers for unpacking weights
    INT8_SPAN = 1,    // blocks of activations that share a scale, against 8-bit weights: 1 or STAGED_BLOCKS
    NARROW_SUMS = 1,  // whether `dot` adds in 16 bits, in two halves of each lane
    FAST_PAIRS = 1,   // whether `dot_pairs` is quicker than the same products in fp32
    INT8_ZERO = 128,  // what `int8_weights` makes of a weight of zero
};

typedef struct {
    __m256i low, high;
} Dots;

INLINE Dots start_dots(int32_t offset) { return (Dots){_mm256_set1_epi32(offset), _mm256_set1_epi32(offset)}; }
INLINE words int8_weights(words stored) { return stored; }

// To each lane, add the products of its four weights with four `levels`, which every lane has alike.
INLINE Dots dot(Dots sums, words weights, ints levels) {
    __m256i x = (__m256i)levels.lo;
    sums.low = _mm256_add_epi16(sums.low, _mm256_maddubs_epi16((__m256i)weights.lo, x));
    __asm__("" : "+x"(sums.low)); // or the compiler regroups the additions, and runs out of registers
    sums.high = _mm256_add_epi16(sums.high, _mm256_maddubs_epi16((__m256i)weights.hi, x));
    __asm__("" : "+x"(sums.high));
    return sums;
}

INLINE ints joined(__m256i low, __m256i high) {
    return __builtin_shufflevector((__v8si)low, (__v8si)high, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
}

INLINE ints finish_dots(Dots sums) {
    __m256i ones = _mm256_set1_epi16(1);
    return joined(_mm256_madd_epi16(sums.low, ones), _mm256_madd_epi16(sums.high, ones));
}

// To each lane, add the products of its two signed 16-bit numbers with those of `pair`.
INLINE ints dot_pairs(ints sums, words pairs, ints pair) {
    __m256i x = (__m256i)pair.lo;
    return sums + joined(_mm256_madd_epi16((__m256i)pairs.lo, x), _mm256_madd_epi16((__m256i)pairs.hi, x));
}
