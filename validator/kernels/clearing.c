/* Clears the GGUF blocks in which numpy would find nothing, adds up their sums, and lists all others.
 *
 * formats/gguf/evidence defines what there is to find. Each test here is that one, or a little stricter, and is
 * written so that NaN fails it.
 */
#include "blocks.h"

/* A limit on a sum is kept with this share, since numpy adds in another order. */
#define MARGIN 0.99f

/* What a type's blocks are held to; see `Demands` in blocks.py. */
typedef struct {
    int32_t test;
    float lowest, highest;
    int8_t code_book[16];
    int32_t refits_scale, sign_changes;
    float opposed_share, tie_share, tie_slack, error_per_peak, least_error, error_ratio;
} Demands;
enum { ENCODED_ABSMAX, ENCODED_PEAK, ENCODED_RANGE, NEAREST, NEAREST_IN_BOOK, SIGNS_KEPT };

typedef struct {
    double signal, error, decoded_power, sound_error;
    int64_t zero_blocks, doubtful;
} Sums;

typedef struct { Floats signal, error, decoded; } Powers;

INLINE void add_squares(Powers *powers, Floats source, Floats decoded, int with_decoded) {
    ADD_SQUARE(powers->signal, source);
    ADD_SQUARE(powers->error, source - decoded);
    if (with_decoded) ADD_SQUARE(powers->decoded, decoded);
}

INLINE void add_to(Sums *sums, Powers powers) {
    sums->signal += sum_of(powers.signal);
    sums->error += sum_of(powers.error);
    sums->decoded_power += sum_of(powers.decoded);
}

/* The five types that Python encodes: are the scale and every code those of blocks/encoders.py? */

#define EACH_VECTOR_OF_BLOCK _Pragma("GCC unroll 8") for (int at = 32 * block; at < 32 * block + 32; at += LANES)

/* Find the highest and the lowest weight of LANES blocks, or for ENCODED_ABSMAX the largest magnitude. */
INLINE void find_extremes(int test, const Run *run, int first, Floats *highest, Floats *lowest) {
    Floats highs[LANES], depths[LANES];
    EACH_LANE {
        int block = first + lane;
        Floats high = splat(-__builtin_inff()), low = -high;
        EACH_VECTOR_OF_BLOCK {
            Floats source = LOAD(Floats, run->source + at);
            high = larger(high, test == ENCODED_ABSMAX ? magnitude(source) : source);
            low = smaller(low, source);
        }
        highs[lane] = high;
        depths[lane] = -low;
    }
    *highest = largest_of_each(highs);
    *lowest = test == ENCODED_ABSMAX ? splat(0) : -largest_of_each(depths);
}

/* Of two peaks ggml takes the first, and +0 if all weights are zero. */
static float first_peak(const float *source, float size) {
    for (int at = 0; at < 32; at++)
        if (__builtin_fabsf(source[at]) == size) return source[at] + 0.0f;
    return size;
}

INLINE void clear_encoded(int test, Demands demands, Run *run, int blocks, int first, Sums *sums, int32_t *doubtful) {
    float bases[RUN / 32], inverses[RUN / 32];
    int32_t has_scale[RUN / 32], is_zero[RUN / 32];
    for (int at = 0; at < blocks; at += LANES) {
        Floats highest, lowest;
        find_extremes(test, run, at, &highest, &lowest);
        Floats span = test == ENCODED_PEAK ? choose(highest > -lowest, highest, lowest) : highest - lowest;
        if (test == ENCODED_PEAK && lane_bits(highest == -lowest))
            EACH_LANE if (highest[lane] == -lowest[lane])
                span[lane] = first_peak(run->source + 32 * (at + lane), highest[lane]);
        Floats scale = span / (test == ENCODED_PEAK ? demands.lowest : demands.highest);
        Ints is_same = (Ints)to_half(scale) == LOAD(Ints, run->scales + at);
        /* Which of two zeros is the lower is left to numpy. */
        Floats offset = LOAD(Floats, run->offsets + at);
        if (test == ENCODED_RANGE) is_same &= (to_half(lowest) == offset) & (offset != 0);
        STORE(has_scale + at, is_same);
        STORE(is_zero + at, -((highest == 0) & (lowest == 0)));
        STORE(bases + at, lowest);
        STORE(inverses + at, only(scale != 0, 1 / scale));
    }
    Powers total = {0};
    for (int block = 0; block < blocks; block++) {
        Powers powers = total;
        Ints is_same = has_scale[block] - (Ints){0};
        EACH_VECTOR_OF_BLOCK {
            Floats source = LOAD(Floats, run->source + at), level = to_floats(load_int8(run->levels + at));
            Floats decoded = level * run->scales[block];
            Floats steps = (test == ENCODED_RANGE ? source - bases[block] : source) * inverses[block];
            if (test == ENCODED_ABSMAX) { /* setting the last bit takes a tie away from zero */
                is_same &= magnitude((Floats)((Ints)steps | 1) - level) < 0.5f;
            } else { /* the negative of a block's peak lies one past the last code */
                Ints code = __builtin_convertvector(steps + (0.5f - demands.lowest), Ints);
                int last = demands.highest - demands.lowest;
                is_same &= code + (code == last + 1) == load_int8(run->levels + at) - (int)demands.lowest;
            }
            if (test == ENCODED_RANGE) decoded += run->offsets[block];
            add_squares(&powers, source, decoded, test != ENCODED_ABSMAX);
        }
        if (all(is_same)) {
            total = powers;
            sums->zero_blocks += is_zero[block];
        } else {
            doubtful[sums->doubtful++] = first + block;
        }
    }
    add_to(sums, total);
}

/* The other types: is each code the nearest, as in evidence/rounding.py, and the error usual, as in damage.py? */

/* Whether the signs of a block of a grid type are surely those of its source. */
INLINE int keeps_signs(Demands demands, const uint8_t *opposed, const uint8_t *agreeing) {
    int total = 0, changes = 0;
    for (int at = 0; at < 32; at++) {
        int against = __builtin_popcount(opposed[at]), with = __builtin_popcount(agreeing[at]);
        total += against;
        changes |= against > demands.sign_changes && with > demands.sign_changes;
    }
    return !changes && total <= demands.opposed_share * 256;
}

INLINE void clear_screened(int test, int weights, int group_size, Demands demands, Run *run, int blocks, int first,
                           Sums *sums, int32_t *doubtful) {
    int groups = weights / group_size;
    float inverses[RUN / SMALLEST_GROUP], slacks[RUN / SMALLEST_GROUP];
    for (int at = 0; at < blocks * groups; at += LANES) {
        Floats inverse = 1 / LOAD(Floats, run->scales + at);
        Floats slack = demands.tie_share * magnitude(LOAD(Floats, run->offsets + at)) + demands.tie_slack;
        slack = slack * magnitude(inverse) + (inverse - inverse); /* in steps; NaN without a scale */
        /* Between whole levels, no tie lies nearer to zero than a half. */
        STORE(slacks + at, test == NEAREST ? slack + 0.5f * (1 + demands.tie_share) : slack);
        STORE(inverses + at, inverse);
    }
    int8_t below[RUN], above[RUN];
    if (test == NEAREST_IN_BOOK) {
        Bytes book = LOAD(Bytes, demands.code_book);
        for (int at = 0; at < blocks * weights; at += 16) {
            Bytes codes = LOAD(Bytes, run->levels + at) & 15;
            STORE(below + at, look_up(book, codes + (Bytes)(codes > 0)));
            STORE(above + at, look_up(book, codes - (Bytes)(codes < 15)));
            STORE(run->levels + at, look_up(book, codes));
        }
    }
    for (int block = 0; block < blocks; block++) {
        Powers powers = {0};
        Ints is_nearest = (Ints){0} - 1;
        uint8_t opposed[32] = {0}, agreeing[32] = {0};
        Floats peaks[256 / SMALLEST_GROUP];
        for (int within = 0, group = block * groups; within < groups; within++, group++) {
            Floats peak = {0};
            _Pragma("GCC unroll 8") for (int step = 0; step < group_size; step += LANES) {
                int at = group * group_size + step;
                Floats source = LOAD(Floats, run->source + at), level = to_floats(load_int8(run->levels + at));
                Floats decoded = plus_product(splat(run->offsets[group]), level, splat(run->scales[group]));
                add_squares(&powers, source, decoded, groups == 1);
                peak = step ? larger(peak, magnitude(source)) : magnitude(source);
                if (test == SIGNS_KEPT) {
                    opposed[within * group_size / 8 + step / 8] |= lane_bits(source * decoded < 0) << step % 8;
                    agreeing[within * group_size / 8 + step / 8] |= lane_bits(source * decoded > 0) << step % 8;
                    continue;
                }
                Floats position = (source - run->offsets[group]) * inverses[group];
                position = smaller(splat(demands.highest), larger(splat(demands.lowest), position));
                if (test == NEAREST) {
                    is_nearest &= magnitude(position - level) <= slacks[group];
                } else {
                    Floats slack = plus_product(splat(slacks[group]), magnitude(position), splat(demands.tie_share));
                    Floats neighbour = by_sign(position - level, load_as(INT8, (uint8_t *)above + at),
                                               load_as(INT8, (uint8_t *)below + at));
                    is_nearest &= magnitude(position - level) <= magnitude(neighbour - level) * 0.5f + slack;
                }
            }
            peaks[within] = peak;
        }
        Floats square_peaks = {0};
        if (groups == 1) square_peaks[0] = largest_of(peaks[0] * peaks[0]);
        else for (int at = 0; at < groups; at += LANES) ADD_SQUARE(square_peaks, largest_of_each(peaks + at));
        float signal = sum_of(powers.signal), error = sum_of(powers.error);
        float plain_error = sum_of(square_peaks) * demands.error_per_peak + demands.least_error;
        int is_sound = test == SIGNS_KEPT ? keeps_signs(demands, opposed, agreeing) : all(is_nearest);
        if (!is_sound && demands.refits_scale && groups == 1)
            is_sound = !largest_inversion(run->source + 32 * block, run->levels + 32 * block, run->scales[block]);
        int may_be_erased = error == signal;
        if (is_sound && !may_be_erased && error < MARGIN * demands.error_ratio * plain_error) {
            sums->signal += signal;
            sums->error += error;
            sums->sound_error += plain_error;
            if (groups == 1) sums->decoded_power += sum_of(powers.decoded);
        } else {
            doubtful[sums->doubtful++] = first + block;
        }
    }
}

/* `doubtful` has room for the number of every block. */
EXPORT void clear_blocks(const Blocks *blocks, const Demands *given, Sums *result, int32_t *doubtful) {
    Demands demands = *given;
    Sums sums = {0};
    Geometry shape;
    describe_blocks(blocks->type, &shape);
    Run run __attribute__((aligned(64))) = {0};
    for (int first = 0, taken; first < blocks->count; first += taken) {
        taken = read_run(*blocks, shape, first, &run);
        switch (demands.test) {
#define ENCODED(test) case test: clear_encoded(test, demands, &run, taken, first, &sums, doubtful); break;
#define SCREENED(test, ...) clear_screened(test, __VA_ARGS__, demands, &run, taken, first, &sums, doubtful)
#define BY_GROUP(test) \
    case test: \
        if (shape.weights == 32) SCREENED(test, 32, 32); \
        else if (shape.group == 32) SCREENED(test, 256, 32); \
        else SCREENED(test, 256, 16); \
        break;
            ENCODED(ENCODED_ABSMAX) ENCODED(ENCODED_PEAK) ENCODED(ENCODED_RANGE)
            BY_GROUP(NEAREST) BY_GROUP(NEAREST_IN_BOOK) BY_GROUP(SIGNS_KEPT)
        }
    }
    *result = sums;
}

/* The same for float16, where each weight is a block, and clear if it is its source rounded to the nearest. */
EXPORT void clear_halves(const Blocks *blocks, Sums *result, int32_t *doubtful) {
    int32_t count = blocks->count, source_type = blocks->source_type;
    Sums sums = {0};
    float wanted[RUN], found[RUN];
    for (int first = 0; first < count; first += RUN) {
        int taken = count - first < RUN ? count - first : RUN;
        widen(source_type, blocks->source + (int64_t)first * element_bytes(source_type), taken, wanted);
        widen(FLOAT16, blocks->stored + (int64_t)first * 2, taken, found);
        Powers powers = {0};
        Ints zeros = {0};
        for (int at = 0; at < taken; at += LANES) {
            Floats theirs = LOAD(Floats, wanted + at), ours = LOAD(Floats, found + at);
            Ints is_same = ((Ints)to_half(theirs) == (Ints)ours) & (magnitude(ours) <= 65504);
            add_squares(&powers, only(is_same, theirs), only(is_same, ours), 0);
            zeros -= is_same & (theirs == 0);
            if (!all(is_same)) EACH_LANE if (!is_same[lane]) doubtful[sums.doubtful++] = first + at + lane;
        }
        add_to(&sums, powers);
        sums.zero_blocks += count_of(zeros) - (-taken & (LANES - 1)); /* less the zeros that fill the last vector */
    }
    *result = sums;
}
