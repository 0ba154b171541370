// x86-64 with AVX-512 and VNNI. A vector takes one of its 32 registers. avx2.h says what each name means.
#pragma once

#include <immintrin.h>

#include "vector.h"

enum { VECTORS = 32, INTEGER_ROWS = 6, TILE_ROWS = 6, INT8_SPAN = 8, NARROW_SUMS = 0, FAST_PAIRS = 1, INT8_ZERO = 128 };

typedef ints Dots;

INLINE Dots start_dots(int32_t offset) { return offset; }
INLINE words int8_weights(words stored) { return stored; }
INLINE ints finish_dots(Dots sums) { return sums; }

// Keeps the compiler from reordering the instructions, which would run out of registers.
INLINE ints pinned(__m512i sums) {
#ifdef __AVX512F__
    __asm__ volatile("" : "+v"(sums));
#endif
    return (ints)sums;
}

INLINE Dots dot(Dots sums, words weights, ints levels) {
    return pinned(_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)levels));
}

INLINE ints dot_pairs(ints sums, words pairs, ints pair) {
    return pinned(_mm512_dpwssd_epi32((__m512i)sums, (__m512i)pairs, (__m512i)pair));
}
