// Rounds activations to 8 bits, for products with integer weights.
//
// Each block of 32 inputs first goes through a Hadamard transform, which spreads a few large features over their
// neighbours. The weights went through its inverse, so the product stays as it is.
#pragma once

#include "tile.h"

enum { BLOCK = 32, STAGED_BLOCKS = 8 }; // so many are rounded together, which hides the wait for each one's scale

// The blocks of a span share one scale. The span's first block holds it, and the offset.
typedef struct {
    int32_t levels[BLOCK / 4]; // four signed bytes each
    float scale;
    int32_t offset; // what the sums start from: it takes out the weights' zero level
} Block;

typedef int8_t bytes __attribute__((ext_vector_type(LANES)));

INLINE floats signs(int bit) { return (LANE_INDICES & bit) != 0 ? (floats)-1 : (floats)1; }

INLINE floats hadamard_16(floats v) {
    v = v * signs(1) + across_1(v);
    v = v * signs(2) + across_2(v);
    v = v * signs(4) + across_4(v);
    return v * signs(8) + across_8(v);
}

INLINE void hadamard_32(floats v[2]) {
    floats first = hadamard_16(v[0]), second = hadamard_16(v[1]);
    v[0] = first + second, v[1] = first - second;
}

// Lanes 0 and 2 get the sums over the first two inputs of every four, and over the last two.
INLINE floats sums_by_half(floats v) {
    v += across_8(v);
    v += across_4(v);
    return v + across_1(v);
}

// The square of the least step at which a block can be rounded, in some lane.
//
// Narrow sums set two more limits. A pair of levels times weights of up to 255 must not saturate, so it adds up to 128
// at most. And the 16 products in each half of a lane must add up to 32,767 at most: the weights' length there is
// within 258 (see packing.py), so the levels' must be within 127. Rounding adds up to 1 to a pair, and 2 to a length.
INLINE floats least_step_squared(const floats v[2], bool narrow) {
    floats squares[2] = {v[0] * v[0], v[1] * v[1]}, largest = larger(squares[0], squares[1]);
    if (!narrow) return largest * (1.0f / (127 * 127));
    floats pairs = (LANE_INDICES & 1) != 0 ? v[0] + across_1(v[0]) : v[1] + across_1(v[1]);
    return larger(pairs * pairs, sums_by_half(squares[0] + squares[1])) * (1.0f / (124.9f * 124.9f));
}

// Round up to STAGED_BLOCKS blocks of transformed inputs, at one scale if they are `shared`. `zero` is the level of a
// weight of zero.
INLINE void round_blocks(floats (*v)[2], int count, bool shared, bool narrow, int zero, Block *blocks) {
    float squares[LANES] = {0};
    for (int b = 0; b < count; b++) squares[b] = largest_of(least_step_squared(v[b], narrow));
    const floats scales = __builtin_elementwise_sqrt((shared ? largest_of(load(squares)) : load(squares)) + 1e-37f);
    const floats inverses = 1 / scales;
    floats sums = 0;
    for (int b = 0; b < count; b++) {
        if (!shared) sums = 0;
        UNROLLED (half, 2) {
            floats shifted = v[b][half] * inverses[b] + ROUNDER;
            bytes levels = CONVERT((ints)shifted, bytes);
            memcpy((int8_t *)blocks[b].levels + half * LANES, &levels, sizeof levels);
            sums += shifted - ROUNDER;
        }
        if (shared && b < count - 1) continue;
        const floats halves = sums_by_half(sums);
        const words offsets = ((words)(halves + ROUNDER) - (words)(floats)ROUNDER) * (uint32_t)-zero;
        Block *first = shared ? blocks : blocks + b;
        first->offset = NARROW_SUMS ? (offsets.s0 & 0xffff) | offsets.s2 << 16 : offsets.s0 + offsets.s2;
        first->scale = scales[b] + 0 * (halves.s0 + halves.s2); // NaN if any input is
    }
}
