// What the two halves of Attention share: attention.c checks a call and stores its keys, and attend.c reads them.
//
// Keys and values lie in blocks of 16 positions. A layer's part of a block holds, for each key head,
//
//   keys   [feature][position]                 so 16 scores are one vector
//   values [16 features][position][feature]    so 16 outputs are
//
// in fp32 or fp16, with the head's features padded to a multiple of 16.
#pragma once

#include "tile.h"

enum { POSITIONS = LANES, LARGEST_HEAD = 1024, TASK_QUERIES = 8 * TILE_ROWS, TASK_FLOATS = TILE_ROWS * LARGEST_HEAD };

typedef enum {
    CAUSAL, // new keys join the cache, and a token sees those up to its own
    FULL,   // there is no cache, and a token sees its whole sequence
    CROSS,  // the cache already holds the keys, and a token sees them all
    KINDS
} Kind;

typedef struct {
    int64_t kind, heads, kv_heads, size, window;
    int64_t offset, half; // where the layer's part of a block starts, in bytes; whether it is in fp16
    float scale, soft_cap;
} Settings;

typedef struct {
    int64_t first_token, tokens; // which of the packed tokens are its own
    int64_t length;              // how many keys it has. In self-attention, its tokens are the last of those
    const int32_t *blocks;
} Sequence;

// Some of a sequence's queries to one key head, or some of its tokens.
typedef struct {
    const Sequence *sequence;
    int64_t first, count;
} Part;

typedef struct {
    const float *data;
    int64_t stride;
} Rows;

typedef struct {
    Settings s;
    Rows queries, keys, values;
    const float *cosines, *sines; // [position][pair]
    int64_t pairs;
    const float *bias; // [head][2 * reach + 1], by the key's position less the query's
    int64_t reach;
    char *cache;
    int64_t padded_size, block_bytes, head_bytes;
    const Part *parts;
    int64_t part_count;
    float *y;
} Job;

INLINE int64_t element_bytes(bool half) { return half ? 2 : 4; }
INLINE int64_t position_of(const Sequence *sequence, int64_t token) {
    return sequence->length - sequence->tokens + token;
}

INLINE char *keys_of(const Job *job, const Sequence *sequence, int64_t block, int64_t head) {
    return job->cache + sequence->blocks[block] * job->block_bytes + head * job->head_bytes;
}

INLINE int64_t values_offset(const Job *job) { return job->padded_size * POSITIONS * element_bytes(job->s.half); }

// Copy a head, with feature i and feature i + pairs turned by the position's angle, and zeros for padding.
INLINE void rotate(const Job *job, const float *from, int64_t position, float *restrict to) {
    const int64_t pairs = job->pairs;
    for (int64_t i = 0; i < job->padded_size; i += LANES) store(to + i, load_first(from + i, job->s.size - i));
    for (int64_t i = 0; i < pairs; i += LANES) {
        floats a = load_first(from + i, pairs - i), b = load_first(from + pairs + i, pairs - i);
        floats cosine = load_first(job->cosines + position * pairs + i, pairs - i);
        floats sine = load_first(job->sines + position * pairs + i, pairs - i);
        store_first(to + i, a * cosine - b * sine, pairs - i);
        store_first(to + pairs + i, b * cosine + a * sine, pairs - i);
    }
}

// A task: the queries of one part, to one key head.
void attend(void *job, size_t task);
