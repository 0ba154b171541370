// What Convolution and DeltaRule share. Each sequence has one block, in which every such layer keeps a state.
//
// A row of `sequences` is [tokens, length, block]. The state of a sequence that starts in this call counts as zeros.
#pragma once

#include "operator.h"

typedef struct {
    int64_t first_token, tokens; // which of the packed tokens are its own
    bool starts;
    float *state;
} Sequence;

// The layer's state has `size` floats, from the byte `offset` of a block on.
static inline const char *read_sequences(Call *call, Matrix table, Matrix cache, int64_t tokens, int64_t offset,
                                         int64_t size, Sequence **sequences) {
    REQUIRE(table.given && table.rows <= LARGEST_SIZE && table.columns == 3, "the sequences are misshapen");
    REQUIRE(cache.given && offset >= 0 && !((offset | cache.columns) % sizeof(float)) &&
                size <= (cache.columns - offset) / (int64_t)sizeof(float),
            "the layer does not fit in a block of the cache");
    REQUIRE(*sequences = scratch(call, table.rows * sizeof(Sequence)), "there is no memory for the sequences");
    int64_t first_token = 0;
    for (int64_t i = 0; i < table.rows; i++) {
        const int32_t *row = (int32_t *)table.data + i * table.columns;
        REQUIRE(row[0] > 0 && row[1] >= row[0], "a sequence has no tokens, or more than its length");
        REQUIRE(row[2] >= 0 && row[2] < cache.rows, "a block lies outside the cache");
        float *state = (float *)((char *)cache.data + row[2] * cache.columns + offset);
        (*sequences)[i] = (Sequence){first_token, row[0], row[0] == row[1], state};
        first_token += row[0];
    }
    REQUIRE(first_token == tokens, "the sequences' tokens do not add up to the rows");
    return NULL;
}
