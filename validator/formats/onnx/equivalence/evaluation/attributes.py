"""The attributes that each operator is evaluated with. One that is not listed must have its default.

An evaluator that passed over an attribute would call two nodes equal that differ in it. The tests hold each of these
against onnxruntime.
"""

from __future__ import annotations

from collections.abc import Mapping

from validator.formats.onnx.equivalence.terms import Form
from validator.formats.onnx.equivalence.view.forms import default_attributes

_WINDOW = "auto_pad dilations pads strides"
_REDUCTION = "axes keepdims noop_with_empty_axes"
_RECURRENCE = "activations clip direction hidden_size"
_BY_OPERATORS = {
    "ArgMax ArgMin": "axis keepdims select_last_index",
    "Attention": "is_causal kv_num_heads q_num_heads scale softcap",
    "AveragePool": f"{_WINDOW} ceil_mode count_include_pad kernel_shape",
    "BatchNormalization InstanceNormalization": "epsilon",
    "Cast": "to",
    "Celu Elu LeakyRelu ThresholdedRelu": "alpha",
    "Compress Concat Flatten Gather GatherElements Hardmax LogSoftmax OneHot Softmax": "axis",
    "Conv": f"{_WINDOW} group",
    "ConvTranspose": f"{_WINDOW} group output_padding output_shape",
    "CumSum": "exclusive reverse",
    "DepthToSpace": "blocksize mode",
    "Einsum": "equation",
    "GRU": f"{_RECURRENCE} linear_before_reset",
    "GatherND": "batch_dims",
    "Gelu": "approximate",
    "GridSample": "align_corners mode padding_mode",
    "GroupNormalization": "epsilon num_groups",
    "HardSigmoid": "alpha beta",
    "LRN": "alpha beta bias size",
    "LSTM": f"{_RECURRENCE} input_forget",
    "LayerNormalization RMSNormalization": "axis epsilon",
    "LpNormalization": "axis p",
    "MaxPool": f"{_WINDOW} ceil_mode kernel_shape",
    "Mod": "fmod",
    "MultiHeadAttention": "mask_filter_value num_heads scale unidirectional",
    "Pad": "mode pads value",
    "RNN": _RECURRENCE,
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSum ReduceSumSquare": _REDUCTION,
    "ReduceMax ReduceMean ReduceMin ReduceProd": _REDUCTION,
    "Reshape": "allowzero",
    "Resize": "axes coordinate_transformation_mode cubic_coeff_a exclude_outside mode nearest_mode",
    "RotaryEmbedding": "interleaved num_heads rotary_embedding_dim",
    "ScatterElements": "axis reduction",
    "ScatterND": "reduction",
    "Selu": "alpha gamma",
    "Slice": "axes ends starts",
    "SpaceToDepth": "blocksize",
    "Split": "axis num_outputs split",
    "Squeeze Unsqueeze": "axes",
    "TopK": "axis largest",
    "Transpose": "perm",
    "Trilu": "upper",
    "Upsample": "mode scales",
}
FOLLOWED: Mapping[str, frozenset[str]] = {
    op: frozenset(names.split()) for ops, names in _BY_OPERATORS.items() for op in ops.split()
}
# onnx has no schemas of onnxruntime's operators.
_CONTRIB_DEFAULTS = {"is_packed_batching": 0, "scale": 1.0}


def unfollowed(form: Form) -> str | None:
    """Name an attribute that is set, and that an evaluation would pass over."""
    defaults = _CONTRIB_DEFAULTS if form.domain else default_attributes(form.op, "", form.opset)
    followed = FOLLOWED.get(form.op, ())
    others = (name for name in form.attributes if name not in followed)
    return next((name for name in others if form.attributes[name] != defaults.get(name)), None)
