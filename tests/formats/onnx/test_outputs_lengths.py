"""Outputs whose shapes depend on computed values."""

import numpy as np
from onnx import TensorProto

from tests.support import models
from tests.support.running import insert_after, message, outputs, verdict
from validator import verify_outputs

PHONEMES = (TensorProto.FLOAT, [64, 32])


def voice():
    """The output is as long as the sum of the rounded durations."""
    b = models.Builder()
    durations = b.node("Exp", [b.linear("x", "duration", 32, 4)], "duration")
    length = b.node("ReduceSum", [b.node("Ceil", [durations], "duration")], "length", keepdims=0)
    times = b.node("Range", [b.constant("zero", np.float32(0)), length, b.constant("one", np.float32(1))], "times")
    b.node("Sin", [times], "wave")
    return b.model({"x": PHONEMES}, "y", ["samples"])


def detector():
    """The output has a value for each score above zero."""
    b = models.Builder()
    scores = b.node("Reshape", [b.linear("x", "score", 32, 64), b.constant("flat", np.array([-1]))], "score")
    b.node("Compress", [scores, b.node("Greater", [scores, b.constant("zero", np.float32(0))], "keep")], "keep")
    return b.model({"x": PHONEMES}, "y", ["kept"])


def quantized(source):
    return models.dynamic(source, weight_type="QUInt8")


def test_a_duration_that_rounds_the_other_way_is_no_fault(tmp_path):
    result = outputs(tmp_path, quantized(voice()), voice())
    assert (result.status, result.incomplete, verdict(result)) == ("ok", False, {})
    assert "/duration/Ceil" in message(result, "output_length_pinned")
    _, unpinned = verify_outputs(tmp_path / "f/model.onnx", tmp_path / "q/model.onnx", tmp_path / "inputs")
    assert "its shape is" in unpinned.error_message


def test_wrong_durations_do_not_hide_behind_the_pin(tmp_path):
    result = outputs(tmp_path, insert_after(quantized(voice()), "/duration/Add", "Neg"), voice())
    assert verdict(result) == {"output_diverges": "error"}


def test_a_count_of_kept_values_may_differ(tmp_path):
    result = outputs(tmp_path, quantized(detector()), detector())
    assert verdict(result) == {"output_shape_changed": "warning"}
    assert "/keep/Compress" in message(result, "output_shape_changed")
