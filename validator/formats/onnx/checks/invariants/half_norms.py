"""A norm that is spelt out in float16 squares its input, which overflows from 256 on."""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.onnx.checks.invariants.scope import Scope
from validator.formats.onnx.graph.norms import spelt_norms
from validator.report import Finding, first_few
from validator.rules.invariants import NORM_IN_FLOAT16
from validator.tensors.dtypes import FLOAT16

_LISTED_NODES = 3


def check(scope: Scope) -> Iterator[Finding]:
    squares = filter(None, (norm.square for norm in spelt_norms(scope.model)))
    names = [node.label for node in squares if scope.inference.type_of(node.output).dtype is FLOAT16]
    if names:
        message = (
            f"{first_few(names, _LISTED_NODES)} {'squares' if len(names) == 1 else 'square'} the input of a norm in "
            f"float16, which overflows for a value of 256 or more"
        )
        yield NORM_IN_FLOAT16.at(names[0], message, related=names)
