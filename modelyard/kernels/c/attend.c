// Scores, softmax and weighted values, a chunk of keys at a time.
//
// Chunks start at fixed positions, and one that a query cannot see leaves its state as it is. So a query's result has
// the same bits whichever others share its tile.
#include "attention.h"

#define NEVER (-__builtin_inff())

typedef struct {
    int64_t head, position;
    int64_t start, stop; // the keys that it sees
    float top;           // the largest score so far
    float step;          // of its features, if they are integers
    floats total;        // of the weights so far, each relative to `top`
} Query;

// Up to TILE_ROWS queries, and the keys of one chunk that any of them sees.
typedef struct {
    const Job *job;
    const char *blocks[CHUNK / POSITIONS];
    int64_t origin, start, stop; // the chunk's first position; then a range within the chunk
    Query *queries;
    const float *features; // of each query
    float *outputs;
    float scores[TILE_ROWS][CHUNK] __attribute__((aligned(CACHE_LINE)));
} Tile;

INLINE floats load_cached(const char *from, int64_t vector, Storage storage) {
    return storage == HALVES ? load_halves(from + vector * sizeof(halves)) : load(from + vector * sizeof(floats));
}

// `add_products` for integers, whose sums and pairs pass for floats.
INLINE void add_any(Storage storage, int rows, int panels, Sums sums, const float *x, int64_t stride,
                    const floats y[]) {
    if (storage != INTEGERS) return add_products(rows, panels, sums, x, stride, y);
    UNROLLED (r, rows) {
        int32_t pair;
        memcpy(&pair, x + r * stride, sizeof pair);
        const ints pairs = pair;
        UNROLLED (p, panels) sums[r][p] = (floats)dot_pairs((ints)sums[r][p], (words)y[p], pairs);
    }
}

INLINE void score_blocks(Storage storage, int rows, int panels, Tile *t, int64_t block) {
    const int64_t stride = t->job->padded_size, values = values_offset(t->job);
    const int64_t vectors = storage == INTEGERS ? parts_of(t->job->s.size, 2) : t->job->s.size;
    Sums sums = {0};
#pragma clang loop unroll(disable)
    for (int64_t i = 0; i < vectors; i++) {
        floats keys[TILE_PANELS];
        UNROLLED (p, panels) {
            keys[p] = load_cached(t->blocks[block + p], i, storage);
            // So few queries wait for memory, and not for arithmetic.
            if (rows < 4) prefetch((uintptr_t)t->blocks[block + p] + values + i * LANES * element_bytes(storage));
        }
        add_any(storage, rows, panels, sums, t->features + i, stride, keys);
    }
    UNROLLED (r, rows) {
        const float step = storage == INTEGERS ? t->queries[r].step * scales_of(t->job, t->blocks[0])[stride] : 1;
        UNROLLED (p, panels) {
            floats scores = storage == INTEGERS ? CONVERT((ints)sums[r][p], floats) * step : sums[r][p];
            store(&t->scores[r][(block + p) * POSITIONS], scores);
        }
    }
}

INLINE void score(Storage storage, int rows, Tile *t) {
    const int panels = panels_beside(rows);
    int64_t block = t->start / POSITIONS, end = parts_of(t->stop, POSITIONS);
    for (; block + panels <= end; block += panels) score_blocks(storage, rows, panels, t, block);
    for (; panels > 1 && block < end; block++) score_blocks(storage, rows, 1, t, block);
}

INLINE void weigh_features(Storage storage, int rows, int panels, Tile *t, int64_t panel) {
    const int64_t stride = t->job->padded_size, offset = values_offset(t->job);
    const int shift = storage == INTEGERS, vectors = POSITIONS >> shift; // of a block's panel
    const int64_t start = t->start >> shift, stop = parts_of(t->stop, 1 << shift);
    float *outputs = t->outputs + panel * LANES;
    Sums sums;
    UNROLLED (r, rows) {
        UNROLLED (p, panels) sums[r][p] = storage == INTEGERS ? 0 : load(outputs + r * stride + p * LANES);
    }
    for (int64_t origin = start / vectors * vectors; origin < stop; origin += vectors) {
        const char *from = t->blocks[origin / vectors] + offset + panel * POSITIONS * LANES * element_bytes(storage);
        const float *weights = &t->scores[0][origin];
#pragma clang loop unroll(disable)
        for (int64_t i = most(start - origin, 0), end = least(stop - origin, vectors); i < end; i++) {
            floats values[TILE_PANELS];
            UNROLLED (p, panels) values[p] = load_cached(from, p * vectors + i, storage);
            add_any(storage, rows, panels, sums, weights + i, CHUNK, values);
        }
    }
    UNROLLED (p, panels) {
        const floats steps = storage == INTEGERS ? load(scales_of(t->job, t->blocks[0]) + (panel + p) * LANES) : 0;
        UNROLLED (r, rows) {
            float *output = outputs + r * stride + p * LANES;
            store(output, storage == INTEGERS ? CONVERT((ints)sums[r][p], floats) * steps + load(output) : sums[r][p]);
        }
    }
}

INLINE void weigh(Storage storage, int rows, Tile *t) {
    const int panels = panels_beside(rows);
    int64_t panel = 0, end = t->job->padded_size / LANES;
    for (; panel + panels <= end; panel += panels) weigh_features(storage, rows, panels, t, panel);
    for (; panels > 1 && panel < end; panel++) weigh_features(storage, rows, 1, t, panel);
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
static void soften(Tile *t, int row) {
    const Job *job = t->job;
    Query *query = &t->queries[row];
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
    if (job->storage == INTEGERS) {
        for (int64_t i = first; i < end; i += LANES) {
            floats weights = rough_exponential(load(scores + i) - top) * WEIGHT_LEVELS;
            store_shorts((int16_t *)scores + i, weights);
            total += weights;
        }
    } else {
        for (int64_t i = first; i < end; i += LANES) {
            floats weights = exponential(load(scores + i) - top);
            store(scores + i, weights);
            total += weights;
        }
    }
    query->total = total;
}

#define ATTEND_TO_CHUNK(storage)                                                                                       \
    static void attend_to_##storage(int rows, Tile *t) {                                                               \
        WITH_ROWS(rows, score(storage, ROWS, t))                                                                       \
        for (int r = 0; r < rows; r++) soften(t, r);                                                                   \
        WITH_ROWS(rows, weigh(storage, ROWS, t))                                                                       \
    }
ATTEND_TO_CHUNK(FLOATS)
ATTEND_TO_CHUNK(HALVES)
ATTEND_TO_CHUNK(INTEGERS)
static typeof(attend_to_FLOATS) *const attend_to[] = {attend_to_FLOATS, attend_to_HALVES, attend_to_INTEGERS};

// Scale a rotated query, and round it if the keys are integers.
static void prepare(const Job *job, Query *query, float *features) {
    if (job->storage != INTEGERS) {
        for (int64_t i = 0; i < job->padded_size; i += LANES) store(features + i, load(features + i) * job->s.scale);
        return;
    }
    const float step = length_of(job, features) / LONGEST;
    query->step = step * job->s.scale;
    for (int64_t i = 0; i < job->padded_size; i += LANES)
        store_shorts((int16_t *)features + i, load(features + i) * (1 / step));
}

static Query query_at(const Job *job, const Sequence *sequence, int64_t token, int64_t head) {
    Query query = {head, position_of(sequence, token), 0, sequence->length, NEVER, 1, 0};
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
    const Part part = job->parts[task];
    const Sequence *sequence = part.sequence;
    const int64_t kv_head = part.head, group = job->s.heads / job->s.kv_heads;
    const int64_t size = job->s.size, padded = job->padded_size, tiles = tiles_for(part.count, false);
    float rotated[TASK_FLOATS] __attribute__((aligned(CACHE_LINE))),
        outputs[TASK_FLOATS] __attribute__((aligned(CACHE_LINE)));
    float *results[TASK_QUERIES];
    Query queries[TASK_QUERIES];

    fetch_heads(job, job->queries, sequence->first_token + part.first / group, part.count / group, kv_head * group,
                group);
    for (int64_t q = 0, token = part.first / group, member = part.first % group; q < part.count; q++) {
        const int64_t head = kv_head * group + member, packed = sequence->first_token + token;
        float *query = rotated + q * padded;
        queries[q] = query_at(job, sequence, token, head);
        results[q] = job->y + (packed * job->s.heads + head) * size;
        rotate(job, job->queries.data + packed * job->queries.stride + head * size, queries[q].position, query);
        prepare(job, &queries[q], query);
        for (int64_t i = 0; i < padded; i += LANES) store(outputs + q * padded + i, 0);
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
            t.queries = queries + first, t.features = rotated + first * padded, t.outputs = outputs + first * padded;
            if (t.start < t.stop) attend_to[job->storage](end - first, &t);
        }
    }

    for (int64_t q = 0; q < part.count; q++) {
        float inverse = 1 / sum_of(queries[q].total);
        for (int64_t i = 0; i < size; i += LANES)
            store_first(results[q] + i, load(outputs + q * padded + i) * inverse, size - i);
    }
}
