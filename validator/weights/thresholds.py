"""Every number that a tensor's verdict or diagnosis depends on, with its unit and where its value comes from.

A step is the distance between two neighbouring codes, in the units of the weight. Rounding to nearest is off by at
most half a step, and by 1/sqrt(12) = 0.29 steps RMS. A power is a sum of squares.
"""

from validator.tensors.dtypes import FLOAT

# The slack of a correctly rounded code, beyond its half step.

# Relative error. A quantizer divides and we multiply and subtract, each in float32: a few roundings.
ARITHMETIC_ERROR = 8 * FLOAT.roundoff
# Relative error. Folding and equalization chain up to some hundred float32 operations, in an order we do not know.
RECOMPUTING_ERROR = 256 * FLOAT.roundoff
# Roundings. Folding in half precision rounds each of BatchNorm's five operands, and three results.
HALF_PRECISION_ROUNDINGS = 8
# Absolute error. float16 converters raise tinier values to 1e-7 (onnxconverter-common) or to 6e-8 (onnxruntime).
FLOAT16_FLOOR = 2 * 2.0**-24
# Absolute error. Hardware may flush what lies below float32's smallest normal number.
FLOAT32_FLOOR = 2.0**FLOAT.min_exponent

# A tensor whose codes are all the nearest.

# Share of the values. Calibration clips a distribution's tails, never its bulk.
MAX_CLIPPED_SHARE = 0.5
# Share of the values, and bits. With this many bits the range of least error clips under 1% of a normal or a Laplace
# distribution, and AWQ's search in groups of 32 a few times that. An eighth cuts at 1.5 standard deviations.
MAX_TAIL_SHARE = 1 / 8
MIN_BITS_OF_A_RANGE = 4
# Share of the codes. `reduce_range` and a scale that is a power of two each halve it, and so may a scale that query,
# key and value share.
MIN_USED_SHARE = 1 / 8
# Decibels: 20 log10(2).
DECIBELS_PER_BIT = 6.02
# Steps. Fewer bits kept in a wider type clip too, but by one step if the scales span the weights; this is twice that.
MAX_CUT_STEPS = 2.0
# Decibels. At this SQNR the error has half the power of the weight itself.
RUINED_DB = 3.0
# Absolute value. Quantizers put a floor under their scales, so weights near float32's epsilon may round to nothing.
NEGLIGIBLE_WEIGHT = 256 * FLOAT.roundoff

# Local damage. Tuning moves values all over a tensor, and damage strikes one place.

# Share of the blocks. Even the mildest tuning moves a code in most blocks of 32.
LOCAL_BLOCK_SHARE = 0.1
# Share of the codes. Tuning moves 5% to 50% of them.
LOCAL_CODE_SHARE = 0.01
# Share of the values of a float tensor. Nothing tunes a cast, and a rescale or a correction moves nearly all.
LOCAL_FLOAT_SHARE = 0.1
# Power, relative to that of a typical weight. An error of half a typical weight is no rounding at any width.
GROSS_ERROR_POWER = 0.25
# Share of the blocks that may hold a code which is off by one, for that to count as damage.
STRAY_BLOCK_SHARE = 0.01
# Ratio. Tuning flips the codes nearest to a tie first. It does not pass over this many of them for each that it flips.
STRAY_ODDS = 100

# Wrong scales and zero points.

# Power, relative to plain rounding's. An excess error of this much costs a decibel.
COSTLY_EXCESS = 0.25
# Share of the excess error. Other scales, or other zero points, account for it if they leave less than this.
LEFT_AFTER_REFIT = 0.25
# Steps. A zero point that is rounded after the codes were chosen (HQQ) is off by at most this.
ROUNDED_ZERO_POINT_STEPS = 0.5

# An error that is spread over the tensor.

# Correlation. Unrelated values have 0 and rounded ones nearly 1. Even GPTQ at 2 bits stays well above the middle.
MIN_CORRELATION = 0.5
# Share of a block's power. A block with this much error has lost its signal.
LOST_BLOCK_POWER = 0.5
# Ratio to the tensor's RMS error. Tuning spreads its error evenly, so no block has this much and loses its signal too.
OUTLIER_BLOCK_RATIO = 4.0
# Steps RMS: half the range of a 4-bit code. The far codes of a tuned tensor average one or two steps at any width.
LEAP_STEPS = 8.0
# Share of the codes. If more than this leap, the tensor is not damaged in places but different throughout.
LEAP_SHARE = 0.1
# Steps RMS. Choosing between the two neighbours, however it is done, cannot cost more.
TUNED_RMS_STEPS = 1.0
# Steps RMS. onnxruntime's GPTQ rounds twice, on two grids: sqrt(2/12) = 0.41, and a little more where it clips.
TWICE_ROUNDED_RMS_STEPS = 0.5
# Power, relative to the weight's (10 dB). Fine-tuning inside a quantizer refines a weight, and does not replace it.
MAX_FINE_TUNING_POWER = 0.1
# The same (20 dB) where no recipe announces tuning: no more than rounding to four bits would lose.
MAX_UNANNOUNCED_POWER = 0.01
# Ratio. An input channel that chance would leave exact once in this many tensors was rounded plainly on purpose.
EXACT_CHANNEL_ODDS = 100
# Standard errors. Fewer than one sound channel in a hundred million lies further out.
EXTREME_SIGMAS = 6.0
# Values of each channel. Among so many, those standard errors of a step come to under half a step.
CHANNEL_SAMPLE = 256
# Power, relative to plain rounding's. Drift of the source under this is slight: it costs less than a third of a bit.
SLIGHT_DRIFT_POWER = 0.5
# The same where the promise is only presumed: there the drift must do more harm than the quantization itself.
PRESUMED_DRIFT_POWER = 1.0

# Diagnosis.

# Share of a sample's codes. A cause reproduces the tensor if undoing it leaves no more than this beyond a neighbour.
REPRODUCED_FAR_SHARE = 0.01
# Share of the error's power. Under tuned rounding a cause must leave no more than this. The mildest cause, a zero
# point that is off by one, leaves a third of it at 0.7 steps RMS.
REPRODUCED_POWER = 1 / 3
# Correlation, and values. So close a correlation among this many values is no accident.
SAME_VALUES_CORRELATION = 0.9
SAME_VALUES_COUNT = 32
# Standard deviations of the estimate. A scale that is further than this from the one its codes imply is misplaced.
MISPLACED_SCALE_SIGMAS = 4.0
# Share of the scales that must agree with the implied ones once both are sorted, and share of the difference that
# sorting may leave. Any two sets of like scales agree a little better sorted.
SORTED_SCALES_SHARE = 0.9
LEFT_AFTER_SORTING = 1 / 3
# Share. A rotation keeps the rows' lengths: they differ from the source's by less than this of their own spread,
# where unrelated rows would differ by more than all of it.
ROTATED_LENGTH_SPREAD = 1 / 3
# Share of the tensor's power that a rotation and the rounding after it may add or take.
ROTATED_POWER_CHANGE = 0.1
