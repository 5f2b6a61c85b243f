"""What the elementwise operators and the reductions compute, in numpy. Shapes, constants and trials all use these."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from validator.tensors.lazy import Array


def erf(x: Array) -> Array:
    """Abramowitz and Stegun's formula 7.1.26, which is off by at most 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    result: Array = np.copysign(1 - series * np.exp(-x * x), x)
    return result


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def _divide(x: Array, y: Array) -> Array:
    """Integer division rounds toward zero."""
    quotient: Array = x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y
    return quotient


UNARY: Mapping[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Erf": erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "IsNaN": np.isnan,
    "Log": np.log,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Sigmoid": _sigmoid,
    "Sign": np.sign,
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}
BINARY: Mapping[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Div": _divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Pow": lambda x, y: x * x if y.ndim == 0 and y == 2 else np.power(x, y, dtype=np.float64),
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Sub": np.subtract,
    "Sum": np.add,
    "Xor": np.logical_xor,
}
ELEMENTWISE: Mapping[str, Callable[..., Array]] = {**UNARY, **BINARY}
REDUCTIONS: Mapping[str, Callable[[Array, tuple[int, ...]], Array]] = {
    "ReduceL2": lambda x, axes: np.sqrt(np.square(x).sum(axes)),
    "ReduceMax": np.max,
    "ReduceMean": np.mean,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
    "ReduceSum": np.sum,
}
"""Each takes the axes to reduce, and drops them."""
