// What the parts of Attention share: attention.c checks a call, store.c writes its keys, and attend.c reads them.
//
// Keys and values lie in blocks of 16 positions. A layer's part of a block holds, for each key head,
//
//   keys   [feature][position]                 so 16 scores are one vector
//   values [16 features][position][feature]    so 16 outputs are
//
// in fp32 or fp16, with the head's features padded to a multiple of 16. A quantised encoder, whose time goes on
// arithmetic, has 16-bit integers instead. Two features of a key, and two positions of a value, then share a lane, and
// the first block of each chunk ends in the chunk's scales: one for each feature of its values, and one for its keys.
#pragma once

#include "tile.h"

enum {
    POSITIONS = LANES,
    CHUNK = 16 * POSITIONS,
    LARGEST_HEAD = 1024,
    TASK_QUERIES = 60,
    TASK_FLOATS = TILE_ROWS * LARGEST_HEAD
};

typedef enum {
    CAUSAL, // new keys join the cache, and a token sees those up to its own
    FULL,   // there is no cache, and a token sees its whole sequence
    CROSS,  // the cache already holds the keys, and a token sees them all
    KINDS
} Kind;

typedef enum { FLOATS, HALVES, INTEGERS } Storage;

typedef struct {
    int32_t kind, heads, kv_heads, size, window;
    int32_t offset; // where the layer's part of a block starts, in bytes
    int32_t half;   // whether keys and values may be rounded to 16 bits
    float scale, soft_cap;
} Settings;

typedef struct {
    int64_t first_token, tokens; // which of the packed tokens are its own
    int64_t length;              // how many keys it has. In self-attention, its tokens are the last of those
    const int32_t *blocks;
} Sequence;

// Some of a sequence's tokens, or of its queries, for one key head.
typedef struct {
    const Sequence *sequence;
    int64_t head, first, count;
} Part;

typedef struct {
    const float *data;
    int64_t stride;
} Rows;

typedef struct {
    Settings s;
    Storage storage;
    Rows queries, keys, values;
    const float *cosines, *sines; // [position][pair]
    int64_t pairs;
    const float *bias; // [head][2 * reach + 1], by the key's position less the query's
    int64_t reach;
    char *cache;
    int64_t padded_size, block_bytes, head_bytes;
    const Part *parts;
    float *y;
} Job;

INLINE int64_t element_bytes(Storage storage) { return storage == FLOATS ? 4 : 2; }
INLINE int64_t position_of(const Sequence *sequence, int64_t token) {
    return sequence->length - sequence->tokens + token;
}

INLINE char *keys_of(const Job *job, const Sequence *sequence, int64_t block, int64_t head) {
    return job->cache + sequence->blocks[block] * job->block_bytes + head * job->head_bytes;
}

INLINE int64_t values_offset(const Job *job) { return job->padded_size * POSITIONS * element_bytes(job->storage); }

// Heads lie a whole row apart, where the processor would not look ahead by itself.
INLINE void fetch_heads(const Job *job, Rows rows, int64_t first_token, int64_t tokens, int64_t head, int64_t heads) {
    for (int64_t token = first_token; token < first_token + tokens; token++)
        for (int64_t i = head * job->s.size; i < (head + heads) * job->s.size; i += LANES)
            prefetch((uintptr_t)(rows.data + token * rows.stride + i));
}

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

// Integer levels. A query's and a key's length is LONGEST at most, so a score fits in 31 bits whatever the head's size.
// So does a chunk's sum of weights times values.
enum { LONGEST = 32000, WEIGHT_LEVELS = 16383, VALUE_LEVELS = 511 };

INLINE float *scales_of(const Job *job, const char *first_block) {
    return (float *)(first_block + 2 * values_offset(job));
}

// Of a head with its padding. NaN if any feature is.
INLINE float length_of(const Job *job, const float *head) {
    floats squares = 0;
    for (int64_t i = 0; i < job->padded_size; i += LANES) squares += load(head + i) * load(head + i);
    return __builtin_sqrtf(sum_of(squares) + 1e-37f);
}

// Round to 16 signed bits each. `to` may be the floats' own place, or before it.
INLINE void store_shorts(void *to, floats v) {
    typedef int16_t shorts __attribute__((ext_vector_type(LANES)));
    shorts levels = CONVERT((ints)(v + ROUNDER), shorts);
    memcpy(to, &levels, sizeof levels);
}

// The tasks, one for each part: to store its tokens, and to answer its queries.
void store_part(void *job, size_t task);
void attend(void *job, size_t task);
