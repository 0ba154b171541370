// Writes new keys and values into their blocks.
#include "attention.h"

INLINE const float *head_of(const Job *job, Rows rows, Part part, int64_t token) {
    return rows.data + (part.sequence->first_token + token) * rows.stride + part.head * job->s.size;
}

INLINE void store_floats(const Job *job, Storage storage, Part part) {
    const int64_t size = job->s.size, bytes = element_bytes(storage);
    for (int64_t token = part.first; token < part.first + part.count; token++) {
        const int64_t position = position_of(part.sequence, token), place = position % POSITIONS;
        char *keys = keys_of(job, part.sequence, position / POSITIONS, part.head), *values = keys + values_offset(job);
        float key[LARGEST_HEAD];
        rotate(job, head_of(job, job->keys, part, token), position, key);
        for (int64_t i = 0; i < size; i += LANES) {
            floats wide[2] = {load(key + i), load_first(head_of(job, job->values, part, token) + i, size - i)};
            halves narrow[2] = {CONVERT(wide[0], halves), CONVERT(wide[1], halves)};
            const char *both = storage == HALVES ? (char *)narrow : (char *)wide;
            UNROLLED (lane, LANES) memcpy(keys + ((i + lane) * POSITIONS + place) * bytes, both + lane * bytes, bytes);
            memcpy(values + (i * POSITIONS + place * LANES) * bytes, both + LANES * bytes, LANES * bytes);
        }
    }
}

// Here a part is a chunk, and a token's number is its position.
static void store_integer_keys(const Job *job, Part part) {
    const int64_t size = job->s.size, end = part.first + part.count;
    float longest = 0, spoiled = 0, key[LARGEST_HEAD];
    for (int64_t token = part.first; token < end; token++) {
        rotate(job, head_of(job, job->keys, part, token), token, key);
        const float length = length_of(job, key);
        longest = length > longest ? length : longest, spoiled += 0 * length;
    }
    const float step = longest / LONGEST + spoiled;
    scales_of(job, keys_of(job, part.sequence, part.first / POSITIONS, part.head))[job->padded_size] = step;
    for (int64_t token = part.first; token < end; token++) {
        int32_t *lane = (int32_t *)keys_of(job, part.sequence, token / POSITIONS, part.head) + token % POSITIONS;
        rotate(job, head_of(job, job->keys, part, token), token, key);
        for (int64_t i = 0; i < size; i += LANES) {
            int32_t pairs[LANES / 2];
            store_shorts(pairs, load(key + i) * (1 / step));
            UNROLLED (pair, LANES / 2) lane[(i / 2 + pair) * POSITIONS] = pairs[pair];
        }
    }
}

static void store_integer_values(const Job *job, Part part) {
    const int64_t size = job->s.size, end = part.first + part.count;
    float *scales = scales_of(job, keys_of(job, part.sequence, part.first / POSITIONS, part.head));
    for (int64_t i = 0; i < size; i += LANES) {
        floats largest = 1e-30f, spoiled = 0;
        for (int64_t token = part.first; token < end; token++) {
            const floats v = load_first(head_of(job, job->values, part, token) + i, size - i);
            largest = larger(__builtin_elementwise_abs(v), largest), spoiled += 0 * v;
        }
        store(scales + i, largest / VALUE_LEVELS + spoiled);
        const floats inverse = VALUE_LEVELS / largest;
        for (int64_t token = part.first; token < end; token += 2) {
            words pair[2];
            UNROLLED (second, 2) {
                const float *value = head_of(job, job->values, part, least(token + second, end - 1));
                pair[second] = (words)(load_first(value + i, size - i) * inverse + ROUNDER);
            }
            char *values = keys_of(job, part.sequence, token / POSITIONS, part.head) + values_offset(job);
            store(values + (i * POSITIONS + token % POSITIONS * LANES) * 2,
                  (floats)((pair[0] & 0xffff) | pair[1] << 16));
        }
    }
}

void store_part(void *pointer, size_t task) {
    const Job job = *(Job *)pointer;
    const Part part = job.parts[task];
    fetch_heads(&job, job.keys, part.sequence->first_token + part.first, part.count, part.head, 1);
    fetch_heads(&job, job.values, part.sequence->first_token + part.first, part.count, part.head, 1);
    if (job.storage == INTEGERS)
        store_integer_keys(&job, part), store_integer_values(&job, part);
    else if (job.storage == HALVES)
        store_floats(&job, HALVES, part);
    else
        store_floats(&job, FLOATS, part);
}
