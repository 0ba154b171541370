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

// A task takes one panel from each quarter of the matrix, and the next task the ones after those. A core draws half as
// much again from memory along four streams as it does along one.
enum { TASK_PANELS = TILE_PANELS };

typedef struct {
    const char *x; // rows of floats or of Blocks
    int64_t row_bytes, blocks;
    const uint8_t *weights; // the first panel's first block
    int64_t quarter;        // bytes from one of the panels to the next
    uintptr_t ahead;        // it fetches each stream from here on, `pace` bytes for every line that it reads of each
    int64_t pace;
} Tile;

// The sums of all of a task's panels, for a tile's rows.
typedef floats Results[TILE_ROWS][TASK_PANELS];

// For the `line`-th line that is read of each panel in a pass. The streams take turns, however few panels it has.
INLINE void fetch_ahead(Tile *t, int panels, int line) {
    UNROLLED (p, panels) {
        const int stream = (line * panels + p) % TASK_PANELS;
        prefetch(t->ahead + stream * t->quarter);
        if (stream == TASK_PANELS - 1) t->ahead += t->pace;
    }
}

INLINE floats float_weights(Format format, const uint8_t *from, int input) {
    if (format == FP32) return load(from + input * sizeof(floats));
    if (format == FP16) return load_halves(from + input * sizeof(halves));
    words pair = load_words(from + input / 2 * sizeof(words));
    return (floats)(input % 2 ? pair & 0xffff0000 : pair << 16);
}

INLINE void float_tile(Format format, int rows, int panels, Tile *t, Results results, int first) {
    const int inputs = 2 * TASK_PANELS / panels; // of one turn
    const uint8_t *from = t->weights + first * t->quarter;
    const float *x = (const float *)t->x, *end = x + t->blocks * BLOCK;
    Sums sums = {0};
    for (; x < end; x += inputs, from += inputs * block_bytes(format) / BLOCK) {
        UNROLLED (input, inputs) {
            floats weights[TILE_PANELS];
            if (VECTORS < 16) __asm__ volatile("" : "+r"(from)::"memory"); // a pair is read twice, to spare registers
            UNROLLED (p, panels) weights[p] = float_weights(format, from + p * t->quarter, input);
            if (format == FP32 || input % 2) fetch_ahead(t, panels, format == FP32 ? input : input / 2);
            add_products(rows, panels, sums, x + input, t->row_bytes / sizeof(float), weights);
        }
    }
    UNROLLED (r, rows) {
        UNROLLED (p, panels) results[r][first + p] = sums[r][p];
    }
}

INLINE const Block *block_of(const Tile *t, int row, int64_t block) {
    return (const Block *)(t->x + row * t->row_bytes) + block;
}

INLINE void dot_block(Format format, int rows, int panels, Tile *t, const uint8_t *from, int64_t block,
                      Dots dots[][TILE_PANELS]) {
    UNROLLED (step, BLOCK / 4) {
        const int line = format == INT8 ? step : step / 2;
        __asm__ volatile("" : "+r"(from)::"memory"); // or later steps' loads would move up, and take the registers
        ints levels[TILE_ROWS];
        UNROLLED (r, rows) levels[r] = block_of(t, r, block)->levels[step];
        UNROLLED (p, panels) {
            words stored = load_words(from + p * t->quarter + line * sizeof(words));
            words weights = format == INT8 ? int8_weights(stored) : (stored >> step % 2 * 4) & 0x0f0f0f0f;
            UNROLLED (r, rows) dots[r][p] = dot(dots[r][p], weights, levels[r]);
        }
        if (format == INT8 || step % 2) fetch_ahead(t, panels, line);
    }
    if (format == INT4) { // its scales are another half of a line
        UNROLLED (stream, TASK_PANELS) prefetch(t->ahead + stream * t->quarter);
        t->ahead += t->pace * panels / (2 * TASK_PANELS);
    }
}

INLINE void integer_tile(Format format, int rows, int panels, Tile *t, Results results, int first) {
    const int span = format == INT8 ? INT8_SPAN : 1;
    const uint8_t *from = t->weights + first * t->quarter;
    UNROLLED (r, rows) {
        UNROLLED (p, panels) results[r][first + p] = 0;
    }
    for (int64_t start = 0; start < t->blocks; start += span) {
        Dots dots[TILE_ROWS][TILE_PANELS];
        UNROLLED (r, rows) {
            UNROLLED (p, panels) dots[r][p] = start_dots(block_of(t, r, start)->offset);
        }
        const int64_t stop = span == 1 ? start + 1 : least(start + span, t->blocks);
        for (int64_t block = start; block < stop; block++, from += block_bytes(format))
            dot_block(format, rows, panels, t, from, block, dots);
        UNROLLED (p, panels) {
            floats scales = format == INT4 ? load_halves(from + p * t->quarter - sizeof(halves)) : (floats)1;
            UNROLLED (r, rows) {
                floats sums = CONVERT(finish_dots(dots[r][p]), floats);
                results[r][first + p] += sums * (scales * block_of(t, r, start)->scale);
            }
        }
    }
}

// Some rows times all of a task's panels.
INLINE void multiply(Format format, int rows, Tile t, Results results) {
    const int panels = panels_beside(rows);
#pragma clang loop unroll(disable)
    for (int first = 0; first < TASK_PANELS; first += panels) {
        if (is_integer(format))
            integer_tile(format, rows, panels, &t, results, first);
        else
            float_tile(format, rows, panels, &t, results, first);
    }
}
