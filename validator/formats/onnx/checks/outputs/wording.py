"""Phrases that several findings share."""

from __future__ import annotations

from validator.formats.onnx.file.model import Node
from validator.runners.metrics import Difference


def distance(difference: Difference) -> str:
    """Say how far an output is from its reference, to complete "it is ... from the source"."""
    if difference.not_finite:
        return "NaN or infinitely far"
    if difference.never_comparable:
        return "of another shape"
    if difference.is_labels:
        return f"{difference.top1 or 0:.0%} equal"
    if difference.error == 0:
        return "exact"
    return f"{difference.sqnr:.1f} dB"


def first_divergence(node: Node | None) -> str:
    """Return the clause that names the node, to append to a message."""
    if node is None:
        return ""
    return f"; the models first diverge at {node.label} ({node.op})"
