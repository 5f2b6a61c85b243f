/* Vectors of floats, in the notation that GCC and Clang share. Only this file knows an instruction set.
 *
 * It is compiled once with AVX2 and F16C, and once for any processor. The compiler fuses no product with a sum
 * (-ffp-contract=off), so each float is the one that numpy computes. Only totals use `plus_product`, which may.
 */
#pragma once
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define INLINE static inline __attribute__((always_inline))

#ifdef __AVX2__
#include <immintrin.h>
#define LANES 8
#else
#define LANES 4
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES))); /* also truths: -1 or 0 */
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(16)));

/* Files align nothing, so memory is read and written by copying. */
#define LOAD(type, from) ({ type loaded; __builtin_memcpy(&loaded, (from), sizeof loaded); loaded; })
#define STORE(to, value) ({ __auto_type stored = (value); __builtin_memcpy((to), &stored, sizeof stored); })
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

#define SIGN_BIT INT32_MIN
#define EXPONENT_BITS 0x7F800000

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats magnitude(Floats values) { return (Floats)((Ints)values & INT32_MAX); }
INLINE Floats only(Ints where, Floats values) { return (Floats)(where & (Ints)values); }
INLINE Floats choose(Ints where, Floats yes, Floats no) { return (Floats)((where & (Ints)yes) | (~where & (Ints)no)); }

/* Widen finite floats of fewer bits, given with their sign in bit 31 and their exponent right below it. */
INLINE Floats widen_finite(Ints left_aligned, int exponent_bits, float bias) {
    Ints moved = (Ints)((Words)(left_aligned & INT32_MAX) >> (8 - exponent_bits));
    return (Floats)(moved | (left_aligned & SIGN_BIT)) * bias;
}

#ifdef __AVX2__

/* If either is NaN, these two give the second. */
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats plus_product(Floats total, Floats a, Floats b) { return _mm256_fmadd_ps(a, b, total); }
INLINE Floats by_sign(Floats of, Floats plus, Floats minus) { return _mm256_blendv_ps(plus, minus, of); }
INLINE Ints larger_int(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE unsigned lane_bits(Ints truths) { return _mm256_movemask_ps((Floats)truths); }
INLINE Ints load_int8(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE Ints load_uint8(const void *from) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE Words load_uint16(const void *from) { return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE float half(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE Bytes look_up(Bytes table, Bytes nibbles) { return (Bytes)_mm_shuffle_epi8((__m128i)table, (__m128i)nibbles); }

INLINE void store_truths(uint8_t *to, Ints truths) {
    __m256i ones = (__m256i)-truths;
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(ones), _mm256_extracti128_si256(ones, 1));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(shorts, shorts));
}

#define FOLD(values, operation) ({ \
    __m128 folded = operation(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1)); \
    folded = operation(folded, _mm_movehl_ps(folded, folded)); \
    operation(folded, _mm_movehdup_ps(folded))[0]; })
INLINE float sum_of(Floats values) { return FOLD(values, _mm_add_ps); }
INLINE float largest_of(Floats values) { return FOLD(values, _mm_max_ps); }

/* Two steps of `largest_of_each`: within the halves of a vector, and across them. */
#define SHUFFLE _mm256_shuffle_ps
INLINE Floats larger_neighbours(Floats a, Floats b) { return larger(SHUFFLE(a, b, 0x88), SHUFFLE(a, b, 0xDD)); }
INLINE Floats larger_halves(Floats a, Floats b) {
    return larger(_mm256_blend_ps(a, b, 0xF0), _mm256_permute2f128_ps(a, b, 0x21));
}

#else

INLINE Floats plus_product(Floats total, Floats a, Floats b) { return total + a * b; }
INLINE Floats by_sign(Floats of, Floats plus, Floats minus) { return choose((Ints)of < 0, minus, plus); }
INLINE Ints larger_int(Ints a, Ints b) { return (Ints)choose(a > b, (Floats)a, (Floats)b); }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }

INLINE unsigned lane_bits(Ints truths) {
    Ints bits = truths & (Ints){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

#define LOAD_WIDENED(wide, narrow, from) ({ \
    typedef narrow Narrow __attribute__((vector_size(LANES * sizeof(narrow)))); \
    __builtin_convertvector(LOAD(Narrow, from), wide); })
INLINE Ints load_int8(const void *from) { return LOAD_WIDENED(Ints, int8_t, from); }
INLINE Ints load_uint8(const void *from) { return LOAD_WIDENED(Ints, uint8_t, from); }
INLINE Words load_uint16(const void *from) { return LOAD_WIDENED(Words, uint16_t, from); }

INLINE Floats widen_halves(Words bits) {
    Ints is_not_finite = (bits & 0x7C00) == 0x7C00;
    return (Floats)((Ints)widen_finite((Ints)(bits << 16), 5, 0x1p112f) | (is_not_finite & EXPONENT_BITS));
}
INLINE Floats load_halves(const void *from) { return widen_halves(load_uint16(from)); }
INLINE float half(uint16_t bits) { return widen_halves((Words){bits})[0]; }

INLINE Bytes look_up(Bytes table, Bytes nibbles) {
    Bytes found;
    for (int at = 0; at < 16; at++) found[at] = table[nibbles[at]];
    return found;
}

INLINE void store_truths(uint8_t *to, Ints truths) { EACH_LANE to[lane] = truths[lane] & 1; }
INLINE float sum_of(Floats values) { return (values[0] + values[2]) + (values[1] + values[3]); }

INLINE float largest_of(Floats values) {
    values = larger(values, (Floats){values[2], values[3], values[0], values[1]});
    return values[0] > values[1] ? values[0] : values[1];
}

INLINE Floats larger_neighbours(Floats a, Floats b) {
    return larger((Floats){a[0], a[2], b[0], b[2]}, (Floats){a[1], a[3], b[1], b[3]});
}

#endif

/* Give the largest lane of each of LANES vectors. */
INLINE Floats largest_of_each(const Floats *each) {
    Floats four = larger_neighbours(larger_neighbours(each[0], each[1]), larger_neighbours(each[2], each[3]));
#if LANES == 8
    Floats others = larger_neighbours(larger_neighbours(each[4], each[5]), larger_neighbours(each[6], each[7]));
    four = larger_halves(four, others);
#endif
    return four;
}

#define ADD_SQUARE(total, values) ({ Floats root = (values); (total) = plus_product(total, root, root); })

INLINE int all(Ints truths) { return lane_bits(truths) == (1u << LANES) - 1; }

INLINE int count_of(Ints counts) {
    int total = 0;
    EACH_LANE total += counts[lane];
    return total;
}

/* Round to an integer, ties to even. It holds below 2^22. */
INLINE Floats to_integer(Floats values) { return (values + 0x1.8p23f) - 0x1.8p23f; }

/* Round to float16's precision, ties to even. What float16 cannot hold gives a value that no finite float16 has. */
INLINE Floats to_half(Floats values) {
    Floats shifter = larger((Floats)((Ints)values & EXPONENT_BITS), splat(0x1p-14f)) * 0x1p13f;
    return (Floats)((Ints)((magnitude(values) + shifter) - shifter) | ((Ints)values & SIGN_BIT));
}

/* Element types, by the numbers of tensors/dtypes.py. */
enum { FLOAT = 1, UINT8 = 2, INT8 = 3, FLOAT16 = 10, BFLOAT16 = 16, FLOAT8E4M3FN = 17, UINT4 = 21 };

INLINE int element_bytes(int type) { return type == FLOAT ? 4 : type == FLOAT16 || type == BFLOAT16 ? 2 : 1; }

INLINE Floats load_as(int type, const uint8_t *from) {
    switch (type) {
    case FLOAT16: return load_halves(from);
    case BFLOAT16: return (Floats)(load_uint16(from) << 16);
    case INT8: return to_floats(load_int8(from));
    case UINT8: return to_floats(load_uint8(from));
    case FLOAT8E4M3FN: {
        /* The subnormal ones are counted, since a processor is slow to multiply subnormal floats. */
        Ints bits = load_uint8(from), size = bits & 0x7F;
        Floats sized = choose(size < 8, to_floats(size) * 0x1p-9f, (Floats)((size + (120 << 3)) << 20));
        return (Floats)((Ints)sized | (size == 0x7F) | (Ints)((Words)(bits & 0x80) << 24));
    }
    default: return LOAD(Floats, from);
    }
}

/* Write `count` elements as floats, and zeros after them up to a whole vector. */
INLINE void widen_as(int type, const uint8_t *from, int count, float *to) {
    int size = element_bytes(type), at = 0;
    _Pragma("GCC unroll 4") for (; at + LANES <= count; at += LANES) STORE(to + at, load_as(type, from + at * size));
    if (at == count) return;
    uint8_t tail[4 * LANES] = {0};
    for (int byte = 0; byte < (count - at) * size; byte++) tail[byte] = from[at * size + byte];
    STORE(to + at, load_as(type, tail));
}

static inline void widen(int type, const uint8_t *from, int count, float *to) {
    switch (type) {
    case FLOAT16: widen_as(FLOAT16, from, count, to); break;
    case BFLOAT16: widen_as(BFLOAT16, from, count, to); break;
    case INT8: widen_as(INT8, from, count, to); break;
    case UINT8: widen_as(UINT8, from, count, to); break;
    case FLOAT8E4M3FN: widen_as(FLOAT8E4M3FN, from, count, to); break;
    default: widen_as(FLOAT, from, count, to);
    }
}
