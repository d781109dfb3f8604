// The vector operations of the kernels, for whichever of AVX2 and AVX-512 the compiler is given.
#pragma once

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

#ifdef __AVX512BW__
#define LANES 16
#define TILE_ROWS 12  // with two sums each, in 32 registers
#define SIMD(name) _mm512_##name
typedef __m512i bits;
#else
#define LANES 8
#define TILE_ROWS 6  // in 16 registers
#define SIMD(name) _mm256_##name
typedef __m256i bits;
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define AT(pointer) (*(floats *)(pointer))

INLINE floats splat(float value) { return SIMD(set1_ps)(value); }
INLINE ints nearest(floats x) { return (ints)SIMD(cvtps_epi32)(x); }
INLINE floats widened(ints x) { return SIMD(cvtepi32_ps)((bits)x); }

// Both give `x` if it is NaN.
INLINE floats at_least(floats bound, floats x) { return SIMD(max_ps)(bound, x); }
INLINE floats at_most(floats bound, floats x) { return SIMD(min_ps)(bound, x); }

// These are in assembly, as compilers otherwise reorder them and spill the sums to memory.

// As a float, since that form of broadcast needs no arithmetic unit.
INLINE bits broadcast_word(const void *word) {
    bits lanes;
    __asm__ volatile("vbroadcastss %1, %0" : "=v"(lanes) : "m"(*(const char(*)[4])word));
    return lanes;
}

// Each lane of `a` and `b` is two int16.
INLINE bits pair_products(bits a, bits b) {
    bits products;
    __asm__ volatile("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
    return products;
}

INLINE bits added(bits sums, bits products) {
    __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(products));
    return sums;
}

#ifdef INT8
#define VNNI_INSTRUCTION "vpdpbusd"  // each lane of `a` is four uint8, and each of `b` four int8
#else
#define VNNI_INSTRUCTION "vpdpwssd"
#endif

INLINE bits add_word_products(bits sums, bits a, bits b) {
#if defined(__AVX512VNNI__)
    __asm__(VNNI_INSTRUCTION " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} " VNNI_INSTRUCTION " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#elif defined(INT8)
    // The same sums with no gain in speed, for tests. vpmaddubsw would be faster, but it saturates.
    bits even = pair_products(SIMD(srli_epi16)(SIMD(slli_epi16)(a, 8), 8),
                              SIMD(srai_epi16)(SIMD(slli_epi16)(b, 8), 8));
    sums = added(added(sums, even), pair_products(SIMD(srli_epi16)(a, 8), SIMD(srai_epi16)(b, 8)));
#else
    bits products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
#endif
    return sums;
}

INLINE floats add_products_of(floats sums, floats a, floats b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

#if LANES == 16

INLINE float sum_of(floats x) { return _mm512_reduce_add_ps(x); }
INLINE float max_of(floats x) { return _mm512_reduce_max_ps(x); }
INLINE floats permuted(floats x, ints lanes) { return _mm512_permutexvar_ps((bits)lanes, x); }
INLINE floats gathered(const void *base, ints offsets) { return _mm512_i32gather_ps((bits)offsets, base, 1); }

// The lanes of `first` and then those of `second`, as int16.
INLINE ints narrowed(ints first, ints second) {
    bits order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
    return (ints)_mm512_permutexvar_epi64(order, _mm512_packs_epi32((bits)first, (bits)second));
}

INLINE floats fraction_of(floats x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
INLINE floats times_two_to_floor(floats x, floats power) { return _mm512_scalef_ps(x, power); }

#else

INLINE float sum_of(floats x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

INLINE float max_of(floats x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}

INLINE floats permuted(floats x, ints lanes) { return _mm256_permutevar8x32_ps(x, (bits)lanes); }

// By single loads, as AMD's CPUs gather slowly.
INLINE floats gathered(const void *base, ints offsets) {
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) memcpy(lanes + lane, (const char *)base + offsets[lane], 4);
    return AT(lanes);
}

INLINE ints narrowed(ints first, ints second) {
    return (ints)_mm256_permute4x64_epi64(_mm256_packs_epi32((bits)first, (bits)second), 0xD8);
}

INLINE floats fraction_of(floats x) { return x - _mm256_floor_ps(x); }

INLINE floats times_two_to_floor(floats x, floats power) {
    return x * (floats)((nearest(_mm256_floor_ps(power)) + 127) << 23);
}

#endif

// 2^x for x from -126 to 126, to within 3e-6 of its value.
INLINE floats two_to(floats x) {
    floats f = fraction_of(x);
    floats series = (((0.013426684f * f + 0.052242474f) * f + 0.24128021f) * f + 0.69304484f) * f + 1.0f;
    return times_two_to_floor(series, x);
}

// Intel's CPUs take a hundred cycles over a subnormal number. Returns the state to restore.
INLINE unsigned flush_subnormals(void) {
    unsigned state = _mm_getcsr();
    _mm_setcsr(state | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    return state;
}
