// A tile is a few rows of activations times a few panels, of 16 outputs each, with all of its sums in registers.
// Each sum runs along the inputs in one order, whatever the tile, so a row's result never depends on its neighbours.
#pragma once

#include PROCESSOR_HEADER

enum { TILE_PANELS = 4 };

// How many panels fit beside so many rows. Each takes a vector for its weights, and one for each row's sums.
// A single row uses each weight once, and so need not keep any.
INLINE int panels_beside(int rows) {
    return rows == 1 || 4 * (rows + 1) < VECTORS ? 4 : 2 * (rows + 1) < VECTORS ? 2 : 1;
}

// Runs the statement with ROWS as a constant, so that it is compiled for each height of a tile.
#define WITH_ROWS(rows, ...)                                                                                           \
    switch (rows) {                                                                                                    \
        ROWS_CASE(1, __VA_ARGS__)                                                                                      \
        ROWS_CASE(2, __VA_ARGS__)                                                                                      \
        ROWS_CASE(3, __VA_ARGS__)                                                                                      \
        ROWS_CASE(4, __VA_ARGS__)                                                                                      \
        ROWS_CASE(5, __VA_ARGS__)                                                                                      \
        ROWS_CASE(6, __VA_ARGS__)                                                                                      \
    }
#define ROWS_CASE(count, ...)                                                                                          \
    case count: {                                                                                                      \
        enum { ROWS = count < TILE_ROWS ? count : TILE_ROWS };                                                         \
        if (ROWS == count) __VA_ARGS__;                                                                                \
    } break;

typedef floats Sums[TILE_ROWS][TILE_PANELS];

// One input: each row's number for it, `stride` apart, times each panel's 16 weights for it.
INLINE void add_products(int rows, int panels, Sums sums, const float *x, int64_t stride, const floats weights[]) {
    UNROLLED (r, rows) {
        UNROLLED (p, panels) sums[r][p] += x[r * stride] * weights[p];
    }
}

INLINE int64_t tiles_for(int64_t rows, bool integers) {
    return most(parts_of(rows, TILE_ROWS), integers ? rows / INTEGER_ROWS : 0);
}

// Where the `tile`-th of `tiles` starts among `rows`. Heights differ by one at most, since a low tile is slow.
INLINE int64_t tile_start(int64_t rows, int64_t tiles, int64_t tile) { return rows * tile / tiles; }
