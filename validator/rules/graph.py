"""Rules of the `graph` step."""

from validator.report import Rule, Severity

GRAPH_DIFFERS = Rule(
    "graph_differs",
    Severity.ERROR,
    "A node of the quantized model computes something else than the source does.",
    "An operator, an attribute, a constant or an edge was changed, and evaluating both graphs on small seeded inputs "
    "gave different values. Every weight may still be right, and quantization noise can hide the change from `--run`. "
    "The finding names the first node on the path that differs.",
    "Find the optimizer pass, fusion or converter that rewrote this node, and turn it off. Checking each tool's "
    "output against its input shows which one it is.",
)
CLAMP_REMOVED = Rule(
    "clamp_removed",
    Severity.ERROR,
    "A Relu or Clip of the source is gone, and the quantized range does not clamp in its place.",
    "Quantizers drop these nodes because a range that starts at zero does the same. A symmetric or float8 range "
    "does not, so negative values pass and the network loses its nonlinearity.",
    'Set `extra_options={"QDQKeepRemovableActivations": True}`, or use asymmetric integer activations.',
)
RANGE_STALE = Rule(
    "range_stale",
    Severity.ERROR,
    "A rewrite shifts or scales an activation, and the range in which it is rounded stayed as it was.",
    "In floats the two graphs are equal, since a later node undoes the change or ignores it, as Softmax does a shift. "
    "But another range of the same values shows that this one cuts most of them off, or leaves them few codes.",
    "Rewrite the graph first, and calibrate afterwards.",
)
EPSILON_FLUSHED = Rule(
    "epsilon_flushed",
    Severity.ERROR,
    "A small constant that guards a division or a logarithm is zero in float16.",
    "The smallest float16 is 6e-8. Without its epsilon, a row of zeros, such as padding, gives NaN or infinity.",
    "Raise the constant to 1e-7 or more, as onnxruntime's float16 converter does, or keep these nodes in float32.",
)
MASK_OVERFLOW = Rule(
    "mask_overflow",
    Severity.ERROR,
    "A finite constant, usually an attention mask's fill, is infinite in float16.",
    "The largest float16 is 65504. A row that is masked throughout then gives NaN in Softmax, and so does a zero "
    "that is multiplied by the constant.",
    "Clamp the constant to float16's range before converting it, as onnxruntime's float16 converter does.",
)
GRAPH_CHANGE_UNPROVEN = Rule(
    "graph_change_unproven",
    Severity.WARNING,
    "A node that cannot be evaluated has other attributes than in the source.",
    "Both models apply the same custom operator to the same inputs, but with different settings. Only its runtime "
    "can tell whether the result changes.",
    "Check that the change is intended, and compare the outputs with `--run`.",
)
GRAPH_NOT_COMPARED = Rule(
    "graph_not_compared",
    Severity.NOTE,
    "A part of the graph was rewritten, and could be shown neither equal nor different.",
    "It holds an unknown operator, is too large to evaluate, lies between rescaled weights, or shifts or scales a "
    "value that is then rounded on a fixed range. One such node makes the run's status `partial`.",
    "Compare the outputs with `--run`. If an optimizer ran before the quantizer, name its output as the source.",
)
GRAPH_APPROXIMATED = Rule(
    "graph_approximated",
    Severity.NOTE,
    "An operator was replaced by a documented approximation of it.",
    "Optimum's O3 writes FastGelu for Gelu, and Quark's NPU presets copy the arithmetic of AMD's accelerators.",
    "Nothing needs to change. To have the exact operator, turn the approximation off in the tool that made it.",
)
