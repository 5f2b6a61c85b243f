/* What the kernels for GGUF's block types share. */
#pragma once
#include "vectors.h"

/* Weights that are unpacked at a time: whole blocks of every type, which stay in the first cache. */
#define RUN 1024
#define SMALLEST_GROUP 16

typedef struct { int32_t bytes, weights, group, grid_bytes; } Geometry;

/* A weight is scale * level + offset. A type with a code book has its codes in place of levels. */
typedef struct {
    int8_t *levels;
    float *scales, *offsets; /* for each group */
    const int8_t *grid;      /* the vectors that a grid type's codes stand for */
} Codes;

typedef struct {
    float source[RUN], scales[RUN / SMALLEST_GROUP], offsets[RUN / SMALLEST_GROUP];
    int8_t levels[RUN];
} Run;

EXPORT void describe_blocks(int32_t type, Geometry *found);
/* A type without offsets leaves them as they are. */
EXPORT void unpack_blocks(int32_t type, const uint8_t *blocks, int32_t count, const Codes *out);

/* The blocks of a type, by ggml's number, beside the weights of their source. */
typedef struct {
    const uint8_t *stored, *source;
    const int8_t *grid;
    int32_t type, source_type, count;
} Blocks;

/* Fill a run with the blocks from `first` on, and give their number. */
INLINE int read_run(Blocks blocks, Geometry shape, int64_t first, Run *run) {
    int taken = blocks.count - first < RUN / shape.weights ? blocks.count - first : RUN / shape.weights;
    const uint8_t *source = blocks.source + first * shape.weights * element_bytes(blocks.source_type);
    widen(blocks.source_type, source, taken * shape.weights, run->source);
    Codes codes = {run->levels, run->scales, run->offsets, blocks.grid};
    unpack_blocks(blocks.type, blocks.stored + first * shape.bytes, taken, &codes);
    return taken;
}

/* Of a block of 32 with levels from -16 to 31: by how many a weight lies below one with a smaller source, at most. */
static inline int largest_inversion(const float *source, const int8_t *levels, float scale) {
    enum { LOWEST = -32, SPAN = 64 };
    float least[SPAN], most[SPAN];
    int sign = (scale > 0) - (scale < 0), low = SPAN, high = 0, largest = 0;
    for (int level = 0; level < SPAN; level++) least[level] = __builtin_inff(), most[level] = -__builtin_inff();
    for (int at = 0; at < 32; at++) {
        int level = (sign * levels[at] - LOWEST) & (SPAN - 1);
        least[level] = source[at] < least[level] ? source[at] : least[level];
        most[level] = source[at] > most[level] ? source[at] : most[level];
        low = level < low ? level : low;
        high = level > high ? level : high;
    }
    for (int level = high - 1; level >= low; level--) { /* `least` becomes that of a level and all above it */
        while (level + largest < high && least[level + largest + 1] < most[level]) largest++;
        least[level] = least[level + 1] < least[level] ? least[level + 1] : least[level];
    }
    return largest;
}
