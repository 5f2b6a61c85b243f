"""The numbers by which the outputs of every format are judged."""

# The power ratio of one bit of precision, 6 dB. Two sound runs that round differently have the same expected error.
ONE_BIT = 4
# A power ratio of one decibel. A range that is wrong by itself, but not the main loss, is a warning from here on.
NOTICEABLE = 1.26

# The range of least squared error cuts off 5% of normal values and 6% of Laplace ones at two bits, and fewer at more
# bits; percentile calibration cuts off far fewer still. So no method aims at more than a tenth of the values.
MAX_CLIPPED_VALUES = 0.1
# At eight bits and more, least squares cuts off under 0.1%, and the lowest percentile in use, 99, cuts off 1% at each
# end. Percentiles count zeros too. This share of all values leaves room for samples that differ from the calibration's.
MAX_CLIPPED_AT_8_BITS = 0.05
# Calibration ends a range at a value that it saw. This leaves half of eight bits to values that never come.
MIN_USED_RANGE = 1 / 16
MAJORITY = 0.5
