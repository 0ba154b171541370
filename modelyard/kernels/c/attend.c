// Scores, softmax and weighted values, a chunk of keys at a time.
//
// Chunks start at fixed positions, and one that a query cannot see leaves its state as it is. So a query's result has
// the same bits whichever others share its tile.
#include "attention.h"

enum { CHUNK = 16 * POSITIONS };

#define NEVER (-__builtin_inff())

typedef struct {
    int64_t head, position;
    int64_t start, stop; // the keys that it sees
    float top;           // the largest score so far
    floats total;        // of the weights so far, each relative to `top`
} Query;

// Up to TILE_ROWS queries, and the keys of one chunk that any of them sees.
typedef struct {
    const Job *job;
    const char *blocks[CHUNK / POSITIONS + 1]; // the last is only fetched ahead
    int64_t origin, start, stop;               // the chunk's first position; then a range within the chunk
    const float *queries;
    float *outputs;
    float scores[TILE_ROWS][CHUNK] __attribute__((aligned(CACHE_LINE)));
} Tile;

INLINE floats load_cached(const char *from, int64_t vector, bool half) {
    return half ? load_halves(from + vector * sizeof(halves)) : load(from + vector * sizeof(floats));
}

INLINE void score_blocks(bool half, int rows, int panels, Tile *t, int64_t block) {
    const int64_t size = t->job->s.size, stride = t->job->padded_size, values = values_offset(t->job);
    Sums sums = {0};
    for (int64_t feature = 0; feature < size; feature++) {
        floats keys[TILE_PANELS];
        UNROLLED (p, panels) {
            keys[p] = load_cached(t->blocks[block + p], feature, half);
            if (rows < TILE_ROWS)
                prefetch((uintptr_t)t->blocks[block + p] + values + feature * LANES * element_bytes(half));
        }
        add_products(rows, panels, sums, t->queries + feature, stride, keys);
    }
    UNROLLED (r, rows) {
        UNROLLED (p, panels) store(&t->scores[r][(block + p) * POSITIONS], sums[r][p]);
    }
}

INLINE void score(bool half, int rows, Tile *t) {
    const int panels = panels_beside(rows);
    int64_t block = t->start / POSITIONS, end = parts_of(t->stop, POSITIONS);
    for (; block + panels <= end; block += panels) score_blocks(half, rows, panels, t, block);
    for (; panels > 1 && block < end; block++) score_blocks(half, rows, 1, t, block);
}

INLINE void weigh_features(bool half, int rows, int panels, Tile *t, int64_t panel) {
    const int64_t stride = t->job->padded_size, offset = values_offset(t->job);
    Sums sums;
    UNROLLED (r, rows) {
        UNROLLED (p, panels) sums[r][p] = load(t->outputs + r * stride + (panel + p) * LANES);
    }
    for (int64_t block = t->start / POSITIONS; block * POSITIONS < t->stop; block++) {
        const char *from = t->blocks[block] + offset + panel * POSITIONS * LANES * element_bytes(half);
        const int64_t origin = block * POSITIONS, stop = least(t->stop - origin, POSITIONS);
        for (int64_t i = most(t->start - origin, 0); i < stop; i++) {
            floats values[TILE_PANELS];
            UNROLLED (p, panels) values[p] = load_cached(from, p * POSITIONS + i, half);
            add_products(rows, panels, sums, &t->scores[0][origin + i], CHUNK, values);
        }
    }
    UNROLLED (r, rows) {
        UNROLLED (p, panels) store(t->outputs + r * stride + (panel + p) * LANES, sums[r][p]);
    }
}

INLINE void weigh(bool half, int rows, Tile *t) {
    const int panels = panels_beside(rows);
    int64_t panel = 0, end = t->job->padded_size / LANES;
    for (; panel + panels <= end; panel += panels) weigh_features(half, rows, panels, t, panel);
    for (; panels > 1 && panel < end; panel++) weigh_features(half, rows, 1, t, panel);
}

// For 16 keys, the first of which is `distance` from the query.
INLINE floats bias_at(const Job *job, int64_t head, int64_t distance) {
    const float *centre = job->bias + head * (2 * job->reach + 1) + job->reach;
    if (distance >= -job->reach && distance + LANES <= job->reach) return load(centre + distance);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = centre[most(-job->reach, least(distance + i, job->reach))];
    return load(lanes);
}

// Turn a row of scores into weights. If it has a new largest score, scale down what the query has gathered so far.
static void soften(Tile *t, int row, Query *query) {
    const Job *job = t->job;
    const int64_t first = t->start / POSITIONS * POSITIONS, end = t->stop;
    const int32_t start = query->start - t->origin, stop = query->stop - t->origin;
    float *scores = t->scores[row], cap = job->s.soft_cap;
    if (cap > 0)
        for (int64_t i = first; i < end; i += LANES)
            store(scores + i, cap * hyperbolic_tangent(load(scores + i) / cap));
    if (job->bias)
        for (int64_t i = first; i < end; i += LANES)
            store(scores + i, load(scores + i) + bias_at(job, query->head, t->origin + i - query->position));

    floats tops = query->top;
    for (int64_t i = first; i < end; i += LANES) {
        floats v = load(scores + i);
        if (i < start || i + LANES > stop) {
            ints keys = LANE_INDICES + (int32_t)i;
            store(scores + i, v = ((keys >= start) & (keys < stop)) != 0 ? v : (floats)NEVER);
        }
        tops = larger(v, tops);
    }
    float top = largest_of(tops);
    floats total = query->total;
    if (top > query->top && query->top > NEVER) {
        floats factor = exponential(query->top - top);
        float *output = t->outputs + row * job->padded_size;
        for (int64_t i = 0; i < job->padded_size; i += LANES) store(output + i, load(output + i) * factor);
        total *= factor;
    }
    query->top = top;
    if (top == NEVER) top = 0;
    for (int64_t i = first; i < end; i += LANES) {
        floats weights = exponential(load(scores + i) - top);
        store(scores + i, weights);
        total += weights;
    }
    query->total = total;
}

INLINE void attend_to_chunk(bool half, int rows, Tile *t, Query *queries) {
    WITH_ROWS(rows, score(half, ROWS, t))
    for (int r = 0; r < rows; r++) soften(t, r, &queries[r]);
    WITH_ROWS(rows, weigh(half, ROWS, t))
}

static Query query_at(const Job *job, const Sequence *sequence, int64_t token, int64_t head) {
    Query query = {head, position_of(sequence, token), 0, sequence->length, NEVER, 0};
    if (job->s.kind == CAUSAL) query.stop = query.position + 1;
    if (job->s.window) {
        query.start = most(0, query.position - job->s.window + 1);
        query.stop = least(query.stop, query.position + job->s.window);
    }
    return query;
}

// The query heads that share a key head go together: a part counts them token by token.
void attend(void *pointer, size_t task) {
    const Job *job = pointer;
    const Part part = job->parts[task % job->part_count];
    const Sequence *sequence = part.sequence;
    const int64_t kv_head = task / job->part_count, group = job->s.heads / job->s.kv_heads;
    const int64_t size = job->s.size, padded = job->padded_size, tiles = parts_of(part.count, TILE_ROWS);
    float rotated[TASK_FLOATS] __attribute__((aligned(CACHE_LINE))),
        outputs[TASK_FLOATS] __attribute__((aligned(CACHE_LINE)));
    float *results[TASK_QUERIES];
    Query queries[TASK_QUERIES];

    for (int64_t q = 0, token = part.first / group, member = part.first % group; q < part.count; q++) {
        const int64_t head = kv_head * group + member, packed = sequence->first_token + token;
        float *query = rotated + q * padded;
        queries[q] = query_at(job, sequence, token, head);
        results[q] = job->y + (packed * job->s.heads + head) * size;
        rotate(job, job->queries.data + packed * job->queries.stride + head * size, queries[q].position, query);
        for (int64_t i = 0; i < padded; i += LANES) {
            store(query + i, load(query + i) * job->s.scale);
            store(outputs + q * padded + i, 0);
        }
        if (++member == group) member = 0, token++;
    }

    Tile t;
    t.job = job;
    const int64_t stop = queries[part.count - 1].stop;
    for (t.origin = queries[0].start / CHUNK * CHUNK; t.origin < stop; t.origin += CHUNK) {
        for (int64_t i = 0; i < least(CHUNK, stop - t.origin); i += POSITIONS)
            t.blocks[i / POSITIONS] = keys_of(job, sequence, (t.origin + i) / POSITIONS, kv_head);
        for (int64_t tile = 0; tile < tiles; tile++) {
            const int64_t first = tile_start(part.count, tiles, tile), end = tile_start(part.count, tiles, tile + 1);
            t.start = most(queries[first].start - t.origin, 0), t.stop = least(queries[end - 1].stop - t.origin, CHUNK);
            t.queries = rotated + first * padded, t.outputs = outputs + first * padded;
            if (t.start >= t.stop) continue;
            if (job->s.half)
                attend_to_chunk(true, end - first, &t, queries + first);
            else
                attend_to_chunk(false, end - first, &t, queries + first);
        }
    }

    for (int64_t q = 0; q < part.count; q++) {
        float inverse = 1 / sum_of(queries[q].total);
        for (int64_t i = 0; i < size; i += LANES)
            store_first(results[q] + i, load(outputs + q * padded + i) * inverse, size - i);
    }
}
