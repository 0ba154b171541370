// The tiles of Linear. packing.py writes the weights, as panels of 16 outputs that run along the inputs:
//
//   panel: [16 biases][16 scales][block][block]...      both in fp32; a block is 32 inputs
//
//   fp32, fp16   [input][output]
//   bf16         [pair of inputs][output][2]            so one shift or one mask widens 16 weights
//   int8         [four inputs][output][4]               weight + 128, as the dot product instructions read them
//   int4         [eight inputs][output][4] [16 scales]  weight + 8; the low halves hold the first four; scales in fp16
#pragma once

#include "rounding.h"

typedef enum { FP32, FP16, BF16, INT8, INT4, FORMATS } Format;

enum { PANEL_HEAD = 2 * LANES * sizeof(float), INT4_LEVELS = LANES * BLOCK / 2, INT4_ZERO = 8 };

INLINE bool is_integer(Format format) { return format >= INT8; }

INLINE int64_t block_bytes(Format format) {
    return format == INT4 ? INT4_LEVELS + sizeof(halves)
                          : LANES * BLOCK *
                                (format == FP32   ? 4
                                 : format == INT8 ? 1
                                                  : 2);
}

typedef struct {
    const char *x; // rows of floats or of Blocks
    int64_t row_bytes, blocks;
    const uint8_t *weights; // the first panel's first block
    int64_t panel_bytes;
    uintptr_t ahead; // while it runs, it fetches from here on, for each panel, `pace` bytes for every 64 that it reads
    int64_t pace;
} Tile;

// The sums of all of a task's panels, for a tile's rows.
typedef floats Results[TILE_ROWS][TASK_PANELS];

INLINE void fetch_ahead(Tile *t, int panels) {
    UNROLLED (p, panels) prefetch(t->ahead + p * t->panel_bytes);
    t->ahead += t->pace;
}

INLINE void float_tile(Format format, int rows, int panels, Tile t, Results results, int first) {
    Sums sums = {0};
    const float *x = (const float *)t.x, *end = x + t.blocks * BLOCK;
    for (; x < end; x += 2, t.weights += 2 * block_bytes(format) / BLOCK) {
        UNROLLED (second, 2) {
            floats weights[TILE_PANELS];
            UNROLLED (p, panels) {
                const uint8_t *pair = t.weights + p * t.panel_bytes;
                weights[p] = format == FP32   ? load(pair + second * sizeof(floats))
                             : format == FP16 ? load_halves(pair + second * sizeof(halves))
                             : second         ? (floats)(load_words(pair) & 0xffff0000)
                                              : (floats)(load_words(pair) << 16);
            }
            if (format == FP32 || second) fetch_ahead(&t, panels);
            add_products(rows, panels, sums, x + second, t.row_bytes / sizeof(float), weights);
        }
    }
    UNROLLED (r, rows) {
        UNROLLED (p, panels) results[r][first + p] = sums[r][p];
    }
}

INLINE const Block *block_of(Tile t, int row, int64_t block) {
    return (const Block *)(t.x + row * t.row_bytes) + block;
}

INLINE void dot_block(Format format, int rows, int panels, Tile *t, int64_t block, Dots dots[][TILE_PANELS]) {
    UNROLLED (step, BLOCK / 4) {
        words weights[TILE_PANELS];
        UNROLLED (p, panels) {
            words stored =
                load_words(t->weights + p * t->panel_bytes + (format == INT8 ? step : step / 2) * sizeof(words));
            weights[p] = format == INT8 ? int8_weights(stored) : (stored >> step % 2 * 4) & 0x0f0f0f0f;
        }
        if (format == INT8 || step % 2 == 0) fetch_ahead(t, panels);
        UNROLLED (r, rows) {
            UNROLLED (p, panels) dots[r][p] = dot(dots[r][p], weights[p], block_of(*t, r, block)->levels[step]);
        }
    }
    t->weights += block_bytes(format);
}

INLINE void integer_tile(Format format, int rows, int panels, Tile t, Results results, int first) {
    const int span = format == INT8 ? INT8_SPAN : 1;
    UNROLLED (r, rows) {
        UNROLLED (p, panels) results[r][first + p] = 0;
    }
    for (int64_t start = 0; start < t.blocks; start += span) {
        Dots dots[TILE_ROWS][TILE_PANELS];
        UNROLLED (r, rows) {
            UNROLLED (p, panels) dots[r][p] = start_dots(block_of(t, r, start)->offset);
        }
        for (int64_t block = start; block < (span == 1 ? start + 1 : least(start + span, t.blocks)); block++)
            dot_block(format, rows, panels, &t, block, dots);
        if (format == INT4) {
            UNROLLED (p, panels) prefetch(t.ahead + p * t.panel_bytes);
            t.ahead += t.pace / 2;
        }
        UNROLLED (p, panels) {
            floats scales = format == INT4 ? load_halves(t.weights + p * t.panel_bytes - sizeof(halves)) : (floats)1;
            UNROLLED (r, rows)
                results[r][first + p] +=
                    CONVERT(finish_dots(dots[r][p]), floats) * (scales * block_of(t, r, start)->scale);
        }
    }
}

// Some rows times all of a task's panels.
INLINE void multiply(Format format, int rows, Tile t, Results results) {
    const int panels = least(panels_beside(rows), TASK_PANELS);
#pragma clang loop unroll(disable)
    for (int first = 0; first < TASK_PANELS; first += panels) {
        if (is_integer(format))
            integer_tile(format, rows, panels, t, results, first);
        else
            float_tile(format, rows, panels, t, results, first);
        t.weights += panels * t.panel_bytes, t.ahead += panels * t.panel_bytes;
    }
}
