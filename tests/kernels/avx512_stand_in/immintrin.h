// The two AVX-512 instructions that the kernels name, in plain C. No emulator at hand runs AVX-512, so its tiles are
// compiled for another processor against this.
#pragma once

#include <stdint.h>
#include <string.h>

typedef uint32_t __m512i __attribute__((vector_size(64)));

static inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
    uint8_t unsigned_bytes[64];
    int8_t signed_bytes[64];
    memcpy(unsigned_bytes, &a, 64), memcpy(signed_bytes, &b, 64);
    for (int i = 0; i < 64; i++) sums[i / 4] += unsigned_bytes[i] * signed_bytes[i];
    return sums;
}

static inline __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
    int16_t first[32], second[32];
    memcpy(first, &a, 64), memcpy(second, &b, 64);
    for (int i = 0; i < 32; i++) sums[i / 2] += first[i] * second[i];
    return sums;
}
