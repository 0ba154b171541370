// Attention(queries, keys, values, sequences, cache, cosines, sines, bias), over packed tokens.
//
// In self-attention with no `keys`, the first input holds queries, keys and values side by side.
// A row of `sequences` is [tokens, keys, block, block, ...]; with no cache, it is [tokens] alone.
// `cache` is [blocks, bytes], and new keys and values are written into it in place.
#include "attention.h"
#include "operator.h"

// Run a task for each part of each key head of each sequence. A token has `items`, and a part takes up to `limit`.
static bool run_in_parts(Call *call, void (*task)(void *, size_t), Job job, const Sequence *sequences, int64_t count,
                         int64_t items, int64_t limit, double work) {
    int64_t parts = 0;
    for (int64_t i = 0; i < count; i++) parts += job.s.kv_heads * parts_of(sequences[i].tokens * items, limit);
    Part *part = scratch(call, parts * sizeof(Part));
    if (!(job.parts = part)) return false;
    for (int64_t i = 0; i < count; i++)
        for (int64_t head = 0, all = sequences[i].tokens * items; all && head < job.s.kv_heads; head++)
            for (int64_t first = 0; first < all; first += limit)
                *part++ = (Part){&sequences[i], head, first, least(limit, all - first)};
    run_tasks(call, task, &job, parts, work);
    return true;
}

static const char *read_projections(Job *job, Matrix queries, Matrix keys, Matrix values) {
    const Settings s = job->s;
    const int64_t width = (int64_t)s.heads * s.size, kv_width = (int64_t)s.kv_heads * s.size;
    const bool together = s.kind != CROSS && !keys.given;
    REQUIRE(queries.columns == width + together * 2 * kv_width, "the queries do not match the heads");
    REQUIRE(keys.given == values.given && !(s.kind == CROSS && keys.given), "keys and values do not match the kind");
    REQUIRE(absent_or(keys, queries.rows, kv_width) && absent_or(values, queries.rows, kv_width),
            "the keys or values do not match the queries");
    job->queries = (Rows){queries.data, queries.columns};
    job->keys = (Rows){keys.data, kv_width}, job->values = (Rows){values.data, kv_width};
    if (together && queries.rows) {
        job->keys = (Rows){job->queries.data + width, queries.columns};
        job->values = (Rows){job->keys.data + kv_width, queries.columns};
    }
    return NULL;
}

static const char *read_positions(Job *job, Matrix cosines, Matrix sines, Matrix bias) {
    REQUIRE(job->s.kind != CROSS || !(cosines.given || bias.given || job->s.window),
            "cross-attention has no positions");
    REQUIRE(cosines.given == sines.given && absent_or(sines, cosines.rows, cosines.columns) &&
                cosines.columns <= job->s.size / 2,
            "the rotary tables do not match the heads");
    REQUIRE(!bias.given || (bias.rows == job->s.heads && bias.columns % 2), "the bias does not match the heads");
    job->cosines = cosines.data, job->sines = sines.data, job->pairs = cosines.columns;
    job->bias = bias.data, job->reach = bias.columns / 2;
    return NULL;
}

static const char *read_sequences(Kind kind, Matrix table, int64_t tokens, int64_t blocks, int64_t positions,
                                  Sequence *sequences) {
    int64_t first_token = 0;
    for (int64_t i = 0; i < table.rows; i++) {
        const int32_t *row = (int32_t *)table.data + i * table.columns;
        Sequence *sequence = &sequences[i];
        *sequence = (Sequence){first_token, row[0], row[kind != FULL], kind == FULL ? NULL : row + 2};
        REQUIRE(sequence->tokens >= 0 && sequence->length >= (kind == CROSS ? 1 : sequence->tokens),
                "a sequence has a negative number of tokens, or too few keys");
        REQUIRE(sequence->length <= positions, "a sequence is longer than the positions allow");
        first_token += sequence->tokens;
        if (kind == FULL) continue;
        REQUIRE(parts_of(sequence->length, POSITIONS) <= table.columns - 2, "a sequence lists too few blocks");
        for (int64_t b = 0; b * POSITIONS < sequence->length; b++)
            REQUIRE(sequence->blocks[b] >= 0 && sequence->blocks[b] < blocks, "a block lies outside the cache");
    }
    REQUIRE(first_token == tokens, "the sequences' tokens do not add up to the queries");
    return NULL;
}

// Blocks for this call alone, head by head.
static bool lend_cache(Call *call, Job *job, Sequence *sequences, int64_t count) {
    int64_t blocks = 0;
    for (int64_t i = 0; i < count; i++) blocks += parts_of(sequences[i].length, POSITIONS);
    job->block_bytes = job->head_bytes, job->head_bytes *= blocks;
    if (!(job->cache = scratch(call, job->s.kv_heads * job->head_bytes + blocks * sizeof(int32_t)))) return false;
    int32_t *indices = (int32_t *)(job->cache + job->s.kv_heads * job->head_bytes);
    for (int64_t b = 0; b < blocks; b++) indices[b] = b;
    for (int64_t i = 0; i < count; indices += parts_of(sequences[i++].length, POSITIONS)) sequences[i].blocks = indices;
    return true;
}

static const char *run(Call *call, const void *settings, const Matrix inputs[]) {
    static const char no_memory[] = "there is no memory for attention";
    Settings s;
    memcpy(&s, settings, sizeof s);
    const Matrix table = inputs[3], cache = inputs[4];
    const int64_t tokens = inputs[0].rows;
    REQUIRE(s.kind >= 0 && s.kind < KINDS, "the kind is unknown");
    REQUIRE(is_size(s.heads) && is_size(s.kv_heads) && s.heads % s.kv_heads == 0, "the heads do not share keys evenly");
    REQUIRE(s.size > 0 && s.size <= LARGEST_HEAD, "a head must have 1 to 1,024 features");
    REQUIRE(s.window >= 0 && s.window <= LARGEST_SIZE, "the window is out of range");
    REQUIRE(table.given && table.rows <= LARGEST_SIZE && table.columns > (s.kind != FULL),
            "the sequences are misshapen");

    Job job = {s, .padded_size = round_up(s.size, LANES), .block_bytes = cache.columns};
    job.storage = !s.half ? FLOATS : s.kind != FULL ? HALVES : FAST_PAIRS ? INTEGERS : FLOATS;
    job.head_bytes = 2 * values_offset(&job) + (job.storage == INTEGERS) * (job.padded_size + LANES) * sizeof(float);
    REQUIRE(cache.given == (s.kind != FULL), "the cache does not match the kind");
    REQUIRE(!cache.given || (s.offset >= 0 && s.offset <= cache.columns - s.kv_heads * job.head_bytes),
            "the layer does not fit in a block of the cache");
    Sequence *sequences = scratch(call, table.rows * sizeof(Sequence));
    REQUIRE(sequences, no_memory);
    const char *problem =
        read_projections(&job, inputs[0], inputs[1], inputs[2]) ?: read_positions(&job, inputs[5], inputs[6], inputs[7])
        ?: read_sequences(s.kind, table, tokens, cache.rows, inputs[5].given ? least(inputs[5].rows, LARGEST_SIZE) : LARGEST_SIZE, sequences);
    if (problem) return problem;

    REQUIRE(make_output(call, (int64_t)s.heads * s.size, &job.y), no_memory);
    if (!tokens) return NULL;
    if (cache.given) job.cache = (char *)cache.data + s.offset;
    REQUIRE(cache.given || lend_cache(call, &job, sequences, table.rows), no_memory);
    double scores = 0;
    for (int64_t i = 0; i < table.rows; i++) scores += (double)sequences[i].tokens * sequences[i].length * s.heads;
    const int64_t queries = least(TASK_QUERIES, TASK_FLOATS / job.padded_size / TILE_ROWS * TILE_ROWS);
    REQUIRE(s.kind == CROSS || run_in_parts(call, store_part, job, sequences, table.rows, 1, CHUNK,
                                            16.0 * tokens * s.kv_heads * s.size),
            no_memory);
    REQUIRE(run_in_parts(call, attend, job, sequences, table.rows, s.heads / s.kv_heads, queries, 4 * scores * s.size),
            no_memory);
    return NULL;
}

const Operator attention_operator = {{FLOAT, FLOAT, FLOAT, INT32, UINT8, FLOAT, FLOAT, FLOAT}, run};
