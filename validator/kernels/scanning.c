/* The numbers that evidence/scan.py leaves for each GGUF block, for the blocks that were not cleared.
 *
 * The arithmetic of the flaws is that of evidence/rounding.py, in its order.
 */
#include "blocks.h"

/* See `Ties` in blocks.py. */
typedef struct {
    float lowest, highest, widest_step;
    float tie_share, absolute, underflow_error, relative;
    int32_t hides_rounding, refits_scale, largest_inversion, has_code_book;
    int8_t code_book[16], nearest_by_half_unit[512];
} Ties;

enum { FAR = 4, NOT_NEAREST = 8, OFF_REFERENCE = 16 }; /* as in evidence/flaws.py */

INLINE Ints flaws_of(const Ties *ties, Floats weight, Floats level, Floats decoded, float scale, float offset) {
    Floats wanted = weight - offset, stored = decoded - offset;
    Floats position = smaller(larger(wanted / scale, splat(ties->lowest)), splat(ties->highest));
    Ints half_units = __builtin_convertvector(2 * (position - ties->lowest), Ints);
    Floats nearest = to_floats((half_units + 1) >> 1) + ties->lowest;
    if (ties->has_code_book) EACH_LANE nearest[lane] = ties->nearest_by_half_unit[half_units[lane] & 511];
    Floats past_tie = only(nearest != level, (magnitude(weight - decoded) - magnitude(wanted - nearest * scale)) / 2);

    Floats slack = (larger(magnitude(wanted), magnitude(stored)) + __builtin_fabsf(offset)) * ties->tie_share;
    slack = (slack + ties->absolute) + ties->underflow_error;
    Floats slack_with_source = slack + magnitude(weight) * ties->relative;
    Ints is_far = magnitude(position * scale - stored) > ties->widest_step * __builtin_fabsf(scale) + slack_with_source;
    return ((past_tie > (ties->hides_rounding ? slack_with_source : slack)) & OFF_REFERENCE)
        | ((past_tie > slack_with_source) & NOT_NEAREST) | (is_far & (past_tie > slack) & FAR);
}

/* Write each block's squared error and that of its decoded values; and unless `flaws` is null, its flaws and the
 * peak of each group. Give the power of the source. */
EXPORT double scan_blocks(const Blocks *blocks, const Ties *ties, float *errors, float *powers, float *peaks,
                          uint8_t *flaws) {
    Geometry shape;
    describe_blocks(blocks->type, &shape);
    Run run __attribute__((aligned(64))) = {0};
    int groups = shape.weights / shape.group;
    double total = 0;
    for (int first = 0, taken; first < blocks->count; first += taken) {
        taken = read_run(*blocks, shape, first, &run);
        for (int at = 0; ties->has_code_book && at < taken * shape.weights; at += 16)
            STORE(run.levels + at, look_up(LOAD(Bytes, ties->code_book), LOAD(Bytes, run.levels + at) & 15));
        Floats signal = {0};
        for (int block = 0; block < taken; block++) {
            Floats error = {0}, power = {0};
            Ints found = {0};
            for (int group = block * groups; group < (block + 1) * groups; group++) {
                Ints peak = {0}; /* floats order as their bits, with NaN last */
                for (int at = group * shape.group; at < (group + 1) * shape.group; at += LANES) {
                    Floats weight = LOAD(Floats, run.source + at), level = to_floats(load_int8(run.levels + at));
                    Floats decoded = level * run.scales[group] + run.offsets[group];
                    ADD_SQUARE(signal, weight);
                    ADD_SQUARE(error, weight - decoded);
                    ADD_SQUARE(power, decoded);
                    if (!flaws) continue;
                    peak = larger_int(peak, (Ints)magnitude(weight));
                    found |= flaws_of(ties, weight, level, decoded, run.scales[group], run.offsets[group]);
                }
                if (!flaws) continue;
                int is_nan = lane_bits(peak > EXPONENT_BITS);
                peaks[(int64_t)first * groups + group] = is_nan ? __builtin_nanf("") : largest_of((Floats)peak);
            }
            errors[first + block] = sum_of(error);
            powers[first + block] = sum_of(power);
            if (!flaws) continue;
            int all_found = 0;
            EACH_LANE all_found |= found[lane];
            if (ties->refits_scale && groups == 1) {
                int inversion = !(all_found & NOT_NEAREST) ? 0
                    : largest_inversion(run.source + 32 * block, run.levels + 32 * block, run.scales[block]);
                all_found &= OFF_REFERENCE;
                all_found |= (inversion > 0 ? NOT_NEAREST : 0) | (inversion > ties->largest_inversion ? FAR : 0);
            }
            flaws[first + block] = all_found;
        }
        total += sum_of(signal);
    }
    return total;
}
