/* Sums over a matrix of codes, scales and zero points beside its source.
 *
 * weights/screen.py and weights/tile.py define each value. The arithmetic is theirs, in their order.
 */
#include "vectors.h"

/* Values of a row that are widened at a time. */
#define RUN 1024

/* A matrix, each of whose elements may stand for several rows or columns; see `Operand` in operands.py. */
typedef struct {
    const uint8_t *data;
    int32_t type;
    int32_t field_bits; /* if not 0, an element is a 32-bit word with one field for each of its rows */
    int64_t row_bytes, rows_each, columns_each, rows_skipped, columns_skipped;
} Operand;

enum { SOURCE, CODES, SCALES, ZEROS, OPERANDS };
typedef struct { Operand operands[OPERANDS]; int64_t rows, columns; } Matrices;

typedef struct {
    float values[OPERANDS][RUN + 32] __attribute__((aligned(64)));
    const uint8_t *repeated[OPERANDS]; /* the element of which an operand's run is full already */
} Run;

static void read_nibbles(const uint8_t *from, int count, float *to) {
    int at = 0;
    _Pragma("GCC unroll 4") for (; at + 8 <= count; at += 8)
        for (int part = 0; part < 8; part += LANES) {
            Words shifts;
            EACH_LANE shifts[lane] = 4 * (part + lane);
            STORE(to + at + part, to_floats((Ints)((LOAD(uint32_t, from + at / 2) - (Words){0}) >> shifts & 15)));
        }
    for (; at < count; at++) to[at] = from[at / 2] >> at % 2 * 4 & 15;
}

static void read_fields(const uint8_t *from, int shift, uint32_t mask, int count, float *to) {
    for (int at = 0; at < count; at++) to[at] = (int32_t)(LOAD(uint32_t, from + 4 * at) >> shift & mask);
}

static void repeat(const uint8_t *from, int64_t skipped, int64_t each, int count, float *to) {
    for (int at = 0; at < count; from += 4, skipped = 0) {
        int stop = each - skipped < count - at ? at + (int)(each - skipped) : count;
        Floats value = splat(LOAD(float, from));
        for (; at < stop; at += 32) /* the next element overwrites what is too much */
            for (int part = 0; part < 32; part += LANES) STORE(to + at + part, value);
        at = stop;
    }
}

/* Widen `count` values of each operand. What fills the last vector is a zero that is coded exactly. */
static void read_run(const Matrices *matrices, int64_t row, int64_t column, int count, Run *run) {
    for (int which = 0; which < OPERANDS; which++) {
        Operand from = matrices->operands[which];
        float *to = run->values[which];
        int64_t down = row + from.rows_skipped, across = column + from.columns_skipped;
        const uint8_t *start = from.data + (from.rows_each > 1 ? down / from.rows_each : down) * from.row_bytes;
        if (from.field_bits) {
            int shift = down % from.rows_each * from.field_bits;
            read_fields(start + 4 * across, shift, (1u << from.field_bits) - 1, count, to);
        } else if (from.type == UINT4) {
            read_nibbles(start + across / 2, count, to);
        } else if (from.columns_each == 1) {
            widen(from.type, start + across * element_bytes(from.type), count, to);
        } else {
            int64_t skipped = across % from.columns_each;
            start += 4 * (across / from.columns_each);
            int is_full = count == RUN && skipped + RUN <= from.columns_each;
            if (!is_full || start != run->repeated[which])
                repeat(start, skipped, from.columns_each, count, to);
            run->repeated[which] = is_full ? start : 0;
        }
        STORE(to + count, splat(which == SCALES));
    }
}

#define VALUES(which) LOAD(Floats, run->values[which] + at)

/* The first pass. */

typedef struct {
    int32_t kind;
    float lowest, highest; /* code */
    float limit;
    float floor;            /* the smallest power of two of a float grid, or the absolute slack of a cast */
    const float *distances; /* for a code book, and the number of its cells */
    int32_t cells;
    float cells_per_unit;
} Rounding;
enum { UNIFORM, FLOAT_GRID, CODE_BOOK, CAST };

typedef struct {
    double signal, noise, largest; /* the last is of the measure that is held to the limit */
    int64_t clipped, unexplained;
} Screened;

INLINE Floats measure_error(int kind, Rounding rounding, Floats codes, Floats error) {
    if (kind == UNIFORM) return magnitude(error);
    Floats position = codes - error;
    if (kind == FLOAT_GRID) {
        Floats power = larger(splat(rounding.floor), (Floats)((Ints)position & EXPONENT_BITS));
        return magnitude(error / smaller(splat(rounding.highest), power));
    }
    Floats cell = (position - rounding.lowest) * rounding.cells_per_unit, distance;
    cell = larger(smaller(cell, splat(rounding.cells - 1)), splat(0));
    EACH_LANE distance[lane] = rounding.distances[(int)cell[lane]];
    return magnitude(error) - distance;
}

INLINE void screen_run(int kind, Rounding rounding, const Run *run, int count, Screened *sums) {
    Floats signal = {0}, noise = {0};
    Ints largest = {0}, beyond = {0}, unexplained = {0}; /* floats order as their bits, with NaN last */
    _Pragma("GCC unroll 2") for (int at = 0; at < count; at += LANES) {
        Floats source = VALUES(SOURCE), codes = VALUES(CODES), scale = VALUES(SCALES);
        Floats error = (kind == CAST ? codes : (codes - VALUES(ZEROS)) * scale) - source;
        ADD_SQUARE(signal, source);
        ADD_SQUARE(noise, error);
        if (kind == CAST) { /* the limit is a share of the value, on top of `floor` */
            unexplained |= ~(magnitude(error) <= magnitude(source) * rounding.limit + rounding.floor);
            continue;
        }
        error /= scale;
        Floats measure = measure_error(kind, rounding, codes, error);
        Ints is_beyond = measure > rounding.limit;
        largest = larger_int(largest, (Ints)measure);
        beyond -= is_beyond;
        unexplained |= is_beyond & (codes != by_sign(error, splat(rounding.lowest), splat(rounding.highest)));
    }
    sums->signal += sum_of(signal);
    sums->noise += sum_of(noise);
    if (largest_of((Floats)largest) > sums->largest) sums->largest = largest_of((Floats)largest);
    unexplained |= largest > EXPONENT_BITS;
    sums->clipped += count_of(beyond);
    sums->unexplained |= lane_bits(unexplained);
}

/* It stops at the first code that is neither the nearest nor clipped. */
EXPORT void screen_codes(const Matrices *matrices, const Rounding *rounding, Screened *result) {
    Screened sums = {0};
    Run run = {0};
    for (int64_t row = 0; row < matrices->rows && !sums.unexplained; row++)
        for (int64_t column = 0; column < matrices->columns; column += RUN) {
            int count = matrices->columns - column < RUN ? matrices->columns - column : RUN;
            read_run(matrices, row, column, count, &run);
            switch (rounding->kind) {
#define SCREEN(kind) case kind: screen_run(kind, *rounding, &run, count, &sums); break;
                SCREEN(UNIFORM) SCREEN(FLOAT_GRID) SCREEN(CODE_BOOK) SCREEN(CAST)
            }
        }
    *result = sums;
}

/* The statistics of tuned codes on a uniform grid. */

typedef struct {
    float lowest, highest, relative_slack, absolute_slack;
    int64_t block_rows, block_columns;
} Tuning;

enum { POSITIONS, ERRORS, PRODUCTS, OFFSETS, SQUARE_STEPS, MAX_STEPS, BY_BLOCK };
enum { SIGNAL, NOISE, ROUNDING, FAR, FAR_NOISE, FAR_STEPS, TOTALS };
typedef struct { Floats by_block[BY_BLOCK], totals[TOTALS]; } Tally;

INLINE void tally_vector(Tuning tuning, const Run *run, int at, Tally *tally, uint8_t *is_off, uint8_t *is_live) {
    Floats source = VALUES(SOURCE), codes = VALUES(CODES), scale = VALUES(SCALES), zero = VALUES(ZEROS);
    Floats position = source / scale, error = (codes - zero) - position;
    ADD_SQUARE(tally->totals[SIGNAL], source);
    ADD_SQUARE(tally->totals[NOISE], error * scale);
    Ints is_clipped = ((error < -0.5f) & (codes >= tuning.highest)) | ((error > 0.5f) & (codes <= tuning.lowest));
    position += only(is_clipped, error);
    error = only(~is_clipped, error);

    Floats slack = magnitude(position) * tuning.relative_slack;
    if (tuning.absolute_slack) slack += tuning.absolute_slack / magnitude(scale);
    Floats steps = larger(splat(0), magnitude(error) - slack);
    Floats far = only(steps > 1, steps), rounding = to_integer(error) - error;
    ADD_SQUARE(tally->totals[ROUNDING], rounding);
    tally->totals[FAR] += only(steps > 1, splat(1));
    ADD_SQUARE(tally->totals[FAR_NOISE], far * scale);
    ADD_SQUARE(tally->totals[FAR_STEPS], far);
    ADD_SQUARE(tally->by_block[POSITIONS], position);
    ADD_SQUARE(tally->by_block[ERRORS], error);
    tally->by_block[PRODUCTS] = plus_product(tally->by_block[PRODUCTS], error, position);
    tally->by_block[OFFSETS] += error;
    ADD_SQUARE(tally->by_block[SQUARE_STEPS], steps);
    tally->by_block[MAX_STEPS] = larger(tally->by_block[MAX_STEPS], steps);
    store_truths(is_off + at, steps > 0.5f);
    store_truths(is_live + at, codes != zero);
}

#define EACH_SUM _Pragma("GCC unroll 6") for (int sum = 0; sum < BY_BLOCK; sum++)

/* A block is part of a column, or a number of whole vectors of a row that divides RUN. Rows are whole vectors too.
 * `by_block` is [BY_BLOCK, blocks] and starts as zeros, like `totals`. The truths are one byte for each value. */
EXPORT void tally_codes(const Matrices *matrices, const Tuning *given, float *by_block, double *totals,
                        uint8_t *is_off, uint8_t *is_live) {
    Tuning tuning = *given;
    Run run = {0};
    int64_t across = matrices->columns / tuning.block_columns;
    int64_t blocks = across * ((matrices->rows + tuning.block_rows - 1) / tuning.block_rows);
    int width = tuning.block_columns;
    for (int64_t row = 0; row < matrices->rows; row++)
        for (int64_t column = 0; column < matrices->columns; column += RUN) {
            int count = matrices->columns - column < RUN ? matrices->columns - column : RUN;
            read_run(matrices, row, column, count, &run);
            int64_t first = row * matrices->columns + column;
            float *out = by_block + row / tuning.block_rows * across + column / width;
            Tally tally = {0};
            if (width == 1)
                for (int at = 0; at < count; at += LANES, out += LANES) {
                    EACH_SUM tally.by_block[sum] = LOAD(Floats, out + sum * blocks);
                    tally_vector(tuning, &run, at, &tally, is_off + first, is_live + first);
                    EACH_SUM STORE(out + sum * blocks, tally.by_block[sum]);
                }
            else
                for (int start = 0; start < count; start += width, out++) {
                    EACH_SUM tally.by_block[sum] = splat(0);
                    for (int at = start; at < start + width; at += LANES)
                        tally_vector(tuning, &run, at, &tally, is_off + first, is_live + first);
                    EACH_SUM out[sum * blocks] = (sum == MAX_STEPS ? largest_of : sum_of)(tally.by_block[sum]);
                }
            _Pragma("GCC unroll 6") for (int sum = 0; sum < TOTALS; sum++) totals[sum] += sum_of(tally.totals[sum]);
        }
}
