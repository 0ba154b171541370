// DeltaRule(qkv, sequences, cache, decays, strengths, rates, biases): linear attention with the gated delta rule.
//
// Each value head remembers a matrix S. For each token, with its query and key scaled to length 1:
//
//   S *= exp(-rate * softplus(decay + bias))
//   S += key (x) (value - key @ S) * sigmoid(strength)
//   y = query @ S / sqrt(key size)
//
// Columns of S do not affect each other. So S lies in strips, and each stays in the first-level cache for all tokens.
#include "state.h"

enum { STRIP_VECTORS = 2, STRIP = STRIP_VECTORS * LANES, LARGEST_HEAD = 1024 };

typedef struct {
    int32_t key_heads, key_size, value_heads, value_size, offset;
} Settings;

typedef struct {
    Settings s;
    Matrix qkv;
    const float *decays, *strengths, *rates, *biases;
    const Sequence *sequences;
    int64_t strips; // of a head
    float *y;
} Job;

INLINE float inverse_length(const float *x, int64_t size) {
    floats squares = 0;
    for (int64_t i = 0; i < size; i += LANES) squares += load_first(x + i, size - i) * load_first(x + i, size - i);
    return 1 / __builtin_sqrtf(sum_of(squares) + 1e-6f);
}

INLINE float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

// One token, for the strip of a value head that starts at `column`.
INLINE void advance(const Job *job, float *strip, int64_t token, int64_t head, int64_t column) {
    const Settings s = job->s;
    const int64_t keys = (int64_t)s.key_heads * s.key_size, place = token * s.value_heads + head;
    const float *row = (float *)job->qkv.data + token * job->qkv.columns;
    const float *query = row + head / (s.value_heads / s.key_heads) * s.key_size, *key = query + keys;
    const float *value = row + 2 * keys + head * s.value_size + column;
    const floats kept = exponential(-job->rates[head] * softplus(job->decays[place] + job->biases[head]));
    const float key_scale = inverse_length(key, s.key_size);

    floats recalled[STRIP_VECTORS] = {0}, change[STRIP_VECTORS], y[STRIP_VECTORS] = {0};
    for (int64_t i = 0; i < s.key_size; i++) {
        UNROLLED (v, STRIP_VECTORS) recalled[v] += load(strip + i * STRIP + v * LANES) * key[i];
    }
    UNROLLED (v, STRIP_VECTORS) {
        const floats wanted = load_first(value + v * LANES, s.value_size - column - v * LANES);
        change[v] = (wanted - recalled[v] * kept * key_scale) * sigmoid(job->strengths[place]) * key_scale;
    }
    const float decay = kept.s0;
    for (int64_t i = 0; i < s.key_size; i++) {
        UNROLLED (v, STRIP_VECTORS) {
            const floats updated = load(strip + i * STRIP + v * LANES) * decay + change[v] * key[i];
            store(strip + i * STRIP + v * LANES, updated);
            y[v] += updated * query[i];
        }
    }
    const float scale = inverse_length(query, s.key_size) / __builtin_sqrtf(s.key_size);
    UNROLLED (v, STRIP_VECTORS)
        store_first(job->y + place * s.value_size + column + v * LANES, y[v] * scale,
                    s.value_size - column - v * LANES);
}

static void run_strip(void *pointer, size_t task) {
    const Job job = *(Job *)pointer;
    const int64_t strips = job.s.value_heads * job.strips, number = task % strips, size = job.s.key_size * STRIP;
    const Sequence sequence = job.sequences[task / strips];
    float *strip = sequence.state + number * size;
    if (sequence.starts) memset(strip, 0, size * sizeof(float));
    for (int64_t token = sequence.first_token; token < sequence.first_token + sequence.tokens; token++)
        advance(&job, strip, token, number / job.strips, number % job.strips * STRIP);
}

static const char *run(Call *call, const void *settings, const Matrix inputs[]) {
    Settings s;
    memcpy(&s, settings, sizeof s);
    const Matrix qkv = inputs[0];
    REQUIRE(is_size(s.key_heads) && is_size(s.value_heads) && s.value_heads % s.key_heads == 0,
            "the heads do not share keys evenly");
    REQUIRE(least(s.key_size, s.value_size) > 0 && most(s.key_size, s.value_size) <= LARGEST_HEAD,
            "a head must have 1 to 1,024 features");
    const int64_t width = (int64_t)s.value_heads * s.value_size, strips = parts_of(s.value_size, STRIP);
    REQUIRE(qkv.columns == 2 * (int64_t)s.key_heads * s.key_size + width, "qkv does not match the heads");
    for (int i = 3; i < 7; i++)
        REQUIRE(inputs[i].given && absent_or(inputs[i], i < 5 ? qkv.rows : 1, s.value_heads),
                "a gate does not match the heads");
    const int64_t size = s.value_heads * strips * s.key_size * STRIP;
    Sequence *sequences;
    const char *problem = read_sequences(call, inputs[1], inputs[2], qkv.rows, s.offset, size, &sequences);
    if (problem) return problem;
    Job job = {s, qkv, inputs[3].data, inputs[4].data, inputs[5].data, inputs[6].data, sequences, strips, NULL};
    REQUIRE(make_output(call, width, &job.y), "there is no memory for the output");
    run_tasks(call, run_strip, &job, inputs[1].rows * s.value_heads * strips, 4.0 * qkv.rows * size);
    return NULL;
}

const Operator delta_rule_operator = {{FLOAT, INT32, UINT8, FLOAT, FLOAT, FLOAT, FLOAT}, run};
