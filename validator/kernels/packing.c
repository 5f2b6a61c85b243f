/* The bit layouts of GGUF's block types. formats/gguf/blocks/packing.py, and for the grid types the gguf package,
 * define them.
 */
#include "blocks.h"

#define UNPACK(name) INLINE void name(const uint8_t *block, Codes out)
#define HALF_AT(offset) half(LOAD(uint16_t, block + (offset)))
#define BYTES_AT(offset) LOAD(Bytes, block + (offset))
#define EACH_BYTE 0x0101010101010101u

/* Give each of eight bits a byte, which holds 0 or 1. */
INLINE uint64_t spread_bits(unsigned bits) {
    return (((bits * EACH_BYTE) & 0x8040201008040201u) + 0x7F * EACH_BYTE) >> 7 & EACH_BYTE;
}

INLINE void nibbles(Bytes packed, int8_t *to, uint8_t zero) {
    STORE(to, (packed & 15) - zero);
    STORE(to + 16, (packed >> 4) - zero);
}

INLINE void five_bits(const uint8_t *block, int8_t *to, uint8_t zero) {
    typedef uint64_t Pair __attribute__((vector_size(16)));
    Bytes packed = BYTES_AT(4);
    STORE(to, ((packed & 15) | (Bytes)((Pair){spread_bits(block[0]), spread_bits(block[1])} << 4)) - zero);
    STORE(to + 16, ((packed >> 4) | (Bytes)((Pair){spread_bits(block[2]), spread_bits(block[3])} << 4)) - zero);
}

UNPACK(q8_0) { out.scales[0] = HALF_AT(0); __builtin_memcpy(out.levels, block + 2, 32); }
UNPACK(q4_0) { out.scales[0] = HALF_AT(0); nibbles(BYTES_AT(2), out.levels, 8); }
UNPACK(q5_0) { out.scales[0] = HALF_AT(0); five_bits(block + 2, out.levels, 16); }
UNPACK(q4_1) { out.scales[0] = HALF_AT(0); out.offsets[0] = HALF_AT(2); nibbles(BYTES_AT(4), out.levels, 0); }
UNPACK(q5_1) { out.scales[0] = HALF_AT(0); out.offsets[0] = HALF_AT(2); five_bits(block + 4, out.levels, 0); }
UNPACK(iq4_nl) { out.scales[0] = HALF_AT(0); nibbles(BYTES_AT(2), out.levels, 0); }

/* Sixteen fields of `bits` bits, for the weights from `at` on. Each `run` bytes give their lowest fields first. */
INLINE Bytes plane(const uint8_t *packed, int bits, int run, int at) {
    int per_run = run * 8 / bits;
    Bytes found = LOAD(Bytes, packed + at / per_run * run + at % run);
    return found >> (uint8_t)(at % per_run / run * bits) & (uint8_t)((1 << bits) - 1);
}

#define EACH_SIXTEEN _Pragma("GCC unroll 16") for (int at = 0; at < 256; at += 16)

UNPACK(q2_k) {
    float scale = HALF_AT(80), minimum = -HALF_AT(82);
    for (int group = 0; group < 16; group++) {
        out.scales[group] = scale * (block[group] & 15);
        out.offsets[group] = minimum * (block[group] >> 4);
    }
    EACH_SIXTEEN STORE(out.levels + at, plane(block + 16, 2, 32, at));
}

UNPACK(q3_k) {
    float scale = HALF_AT(108);
    EACH_SIXTEEN {
        int group = at / 16;
        int low = block[96 + group % 8] >> group / 8 * 4 & 15, high = block[104 + group % 4] >> group / 4 * 2 & 3;
        out.scales[group] = scale * ((low | high << 4) - 32);
        STORE(out.levels + at, (plane(block + 32, 2, 32, at) | plane(block, 1, 32, at) << 2) - 4);
    }
}

UNPACK(six_bit_scales) {
    uint32_t scales = LOAD(uint32_t, block + 4), minima = LOAD(uint32_t, block + 8), low = LOAD(uint32_t, block + 12);
    uint32_t fields[4] = {
        scales & 0x3F3F3F3F, (low & 0x0F0F0F0F) | (scales >> 2 & 0x30303030),
        minima & 0x3F3F3F3F, (low >> 4 & 0x0F0F0F0F) | (minima >> 2 & 0x30303030),
    };
    for (int at = 0; at < 8; at += LANES) {
        STORE(out.scales + at, HALF_AT(0) * load_as(UINT8, (uint8_t *)fields + at));
        STORE(out.offsets + at, -HALF_AT(2) * load_as(UINT8, (uint8_t *)fields + 8 + at));
    }
}

UNPACK(q4_k) {
    six_bit_scales(block, out);
    EACH_SIXTEEN STORE(out.levels + at, plane(block + 16, 4, 32, at));
}

UNPACK(q5_k) {
    six_bit_scales(block, out);
    EACH_SIXTEEN STORE(out.levels + at, plane(block + 48, 4, 32, at) | plane(block + 16, 1, 32, at) << 4);
}

UNPACK(q6_k) {
    for (int at = 0; at < 16; at += LANES) STORE(out.scales + at, HALF_AT(208) * load_as(INT8, block + 192 + at));
    EACH_SIXTEEN STORE(out.levels + at, (plane(block, 4, 64, at) | plane(block + 128, 2, 32, at) << 4) - 32);
}

UNPACK(iq4_xs) {
    for (int group = 0; group < 8; group++) {
        int low = block[4 + group / 2] >> group % 2 * 4 & 15, high = block[2 + group / 4] >> group % 4 * 2 & 3;
        out.scales[group] = HALF_AT(0) * ((low | high << 4) - 32);
        nibbles(BYTES_AT(8 + 16 * group), out.levels + 32 * group, 0);
    }
}

/* The grid types give eight levels at a time. The vectors of those with signs hold no zero. */

#define EACH_EIGHT for (int run = 0; run < 32; run++)
#define NIBBLE(offset, index) (block[(offset) + (index) / 2] >> (index) % 2 * 4 & 15)

INLINE uint64_t eight(Codes out, int index) { return LOAD(uint64_t, out.grid + 8 * index); }

INLINE uint64_t two_fours(Codes out, int first, int second) {
    return LOAD(uint32_t, out.grid + 4 * first) | (uint64_t)LOAD(uint32_t, out.grid + 4 * second) << 32;
}

INLINE unsigned with_parity(unsigned signs) { return (signs & 127) | __builtin_parity(signs & 127) << 7; }

INLINE void store_signed(Codes out, int run, uint64_t sizes, unsigned signs) {
    uint64_t negative = spread_bits(signs);
    STORE(out.levels + 8 * run, (sizes ^ negative * 0xFF) + negative);
}

UNPACK(iq2_xxs) {
    EACH_EIGHT {
        const uint8_t *group = block + 2 + run / 4 * 8;
        uint32_t word = LOAD(uint32_t, group + 4);
        out.scales[run / 4] = HALF_AT(0) * (0.5f + (word >> 28)) * 0.25f;
        store_signed(out, run, eight(out, group[run % 4]), with_parity(word >> run % 4 * 7));
    }
}

UNPACK(iq2_xs) {
    for (int group = 0; group < 16; group++) out.scales[group] = HALF_AT(0) * (0.5f + NIBBLE(66, group)) * 0.25f;
    EACH_EIGHT {
        uint16_t word = LOAD(uint16_t, block + 2 + 2 * run);
        store_signed(out, run, eight(out, word & 511), with_parity(word >> 9));
    }
}

UNPACK(iq2_s) {
    for (int group = 0; group < 16; group++) out.scales[group] = HALF_AT(0) * (0.5f + NIBBLE(74, group)) * 0.25f;
    EACH_EIGHT {
        int high = block[66 + run / 4] >> run % 4 * 2 & 3;
        store_signed(out, run, eight(out, block[2 + run] | high << 8), block[34 + run]);
    }
}

UNPACK(iq3_xxs) {
    EACH_EIGHT {
        uint32_t word = LOAD(uint32_t, block + 66 + run / 4 * 4);
        out.scales[run / 4] = HALF_AT(0) * (0.5f + (word >> 28)) * 0.5f;
        uint64_t sizes = two_fours(out, block[2 + 2 * run], block[3 + 2 * run]);
        store_signed(out, run, sizes, with_parity(word >> run % 4 * 7));
    }
}

UNPACK(iq3_s) {
    for (int group = 0; group < 8; group++) out.scales[group] = HALF_AT(0) * (1 + 2 * NIBBLE(106, group));
    EACH_EIGHT {
        int high = block[66 + run / 4] >> run % 4 * 2;
        uint64_t sizes = two_fours(out, block[2 + 2 * run] | (high & 1) << 8, block[3 + 2 * run] | (high & 2) << 7);
        store_signed(out, run, sizes, block[74 + run]);
    }
}

/* A level of the IQ1 types is -1, 0 or 1, moved by an eighth. In eighths it is whole. */
INLINE void store_eighths(Codes out, int run, int index, int is_lowered) {
    typedef int8_t Eight __attribute__((vector_size(8)));
    STORE(out.levels + 8 * run, LOAD(Eight, out.grid + 8 * index) * 8 + (int8_t)(is_lowered ? -1 : 1));
}

UNPACK(iq1_s) {
    EACH_EIGHT {
        uint16_t word = LOAD(uint16_t, block + 34 + run / 4 * 2);
        out.scales[run / 4] = HALF_AT(0) * (2 * (word >> 12 & 7) + 1) / 8;
        store_eighths(out, run, block[2 + run] | (word >> run % 4 * 3 & 7) << 8, word >> 15);
    }
}

UNPACK(iq1_m) {
    float scale = half(block[49] >> 4 | (block[51] & 0xF0) | block[53] >> 4 << 8 | block[55] >> 4 << 12);
    EACH_EIGHT {
        int group = run / 2, high = NIBBLE(32, run);
        out.scales[group] = scale * (2 * (LOAD(uint16_t, block + 48 + group / 4 * 2) >> group % 4 * 3 & 7) + 1) / 8;
        store_eighths(out, run, block[run] | (high & 7) << 8, high >> 3);
    }
}

/* ggml's number, the function, the bytes and weights of a block, the weights of a group, the bytes of the grid. */
#define BLOCK_TYPES(X) \
    X(2, q4_0, 18, 32, 32, 0) \
    X(3, q4_1, 20, 32, 32, 0) \
    X(6, q5_0, 22, 32, 32, 0) \
    X(7, q5_1, 24, 32, 32, 0) \
    X(8, q8_0, 34, 32, 32, 0) \
    X(10, q2_k, 84, 256, 16, 0) \
    X(11, q3_k, 110, 256, 16, 0) \
    X(12, q4_k, 144, 256, 32, 0) \
    X(13, q5_k, 176, 256, 32, 0) \
    X(14, q6_k, 210, 256, 16, 0) \
    X(16, iq2_xxs, 66, 256, 32, 256 * 8) \
    X(17, iq2_xs, 74, 256, 16, 512 * 8) \
    X(18, iq3_xxs, 98, 256, 32, 256 * 4) \
    X(19, iq1_s, 50, 256, 32, 2048 * 8) \
    X(20, iq4_nl, 18, 32, 32, 0) \
    X(21, iq3_s, 110, 256, 32, 512 * 4) \
    X(22, iq2_s, 82, 256, 16, 1024 * 8) \
    X(23, iq4_xs, 136, 256, 32, 0) \
    X(29, iq1_m, 56, 256, 16, 2048 * 8)

EXPORT void describe_blocks(int32_t type, Geometry *found) {
    switch (type) {
#define DESCRIBE(number, name, ...) case number: *found = (Geometry){__VA_ARGS__}; break;
        BLOCK_TYPES(DESCRIBE)
    default: *found = (Geometry){0};
    }
}

EXPORT void unpack_blocks(int32_t type, const uint8_t *blocks, int32_t count, const Codes *given) {
    Codes out = *given;
    switch (type) {
#define UNPACK_ALL(number, name, bytes, weights, group, grid_bytes) \
    case number: \
        for (int64_t at = 0, groups = weights / group; at < count; at++) \
            name(blocks + at * bytes, \
                 (Codes){out.levels + at * weights, out.scales + at * groups, out.offsets + at * groups, out.grid}); \
        break;
        BLOCK_TYPES(UNPACK_ALL)
    }
}
