"""A PyTorch module, or any other callable, as the source of an ONNX model. It runs in this process."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from validator.formats.onnx.runtime.bench import Bench, Runs, SampleSource
from validator.report import plural
from validator.runners.arrays import Arrays
from validator.runners.failures import Blocked, Cause, RunFailure
from validator.runners.samples import Sample
from validator.tensors.lazy import Array


def run_against_callable(bench: Bench, source: Callable[..., Any], samples: SampleSource) -> Runs:
    """Run the callable, then the ONNX model. Raises Blocked, ModelFailed or UsageError."""

    def run(sample: Arrays) -> Arrays:
        try:
            result = _call(source, dict(sample.items()))
        except Exception as error:  # it is the caller's code
            raise RunFailure(Cause.RUN, f"{type(error).__name__}: {error}") from None
        return Arrays.write(bench.runtime.new_path(), _as_outputs(result, bench.outputs))

    bench.check_runnable()
    generator = bench.prepare_samples(samples)
    with bench.blaming(is_source=True):
        expected = bench.run_source(run, generator)
    return bench.run_quantized(expected)


def _call(source: Callable[..., Any], sample: Sample) -> Any:
    torch = sys.modules.get("torch")  # whoever has a module has imported it
    if torch is None or not isinstance(source, torch.nn.Module):
        return _pass_arguments(source, source, sample)
    weight = next((each for each in source.parameters() if each.is_floating_point()), torch.zeros(()))
    tensors = {name: torch.from_numpy(array).to(weight.device) for name, array in sample.items()}
    tensors |= {name: tensor.to(weight.dtype) for name, tensor in tensors.items() if tensor.is_floating_point()}
    with torch.no_grad(), _in_eval_mode(source):
        return _pass_arguments(source, source.forward, tensors)


@contextmanager
def _in_eval_mode(module: Any) -> Iterator[None]:
    """Turn dropout and the like off, and afterwards leave each submodule as it was."""
    modes = [(each, each.training) for each in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for each, was_training in modes:
            each.training = was_training


def _pass_arguments(function: Callable[..., Any], declared: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Pass the inputs by name if `declared` takes those names, and otherwise in the ONNX model's order."""
    try:
        inspect.signature(declared).bind(**arguments)
    except (TypeError, ValueError):
        return function(*arguments.values())
    return function(**arguments)


def _as_outputs(result: Any, names: Sequence[str]) -> dict[str, Array]:
    """Match what a callable returned with the ONNX outputs: by name if it has them all, and otherwise in order."""
    if isinstance(result, Mapping) and all(name in result for name in names):
        return {name: _as_array(result[name]) for name in names}
    leaves = list(_leaves(result))
    if len(leaves) != len(names):
        raise Blocked(
            f"the source returns {plural(len(leaves), 'array')}, but the model has {plural(len(names), 'output')}; "
            "return a dict with the names of the model's outputs"
        )
    return dict(zip(names, map(_as_array, leaves), strict=True))


def _leaves(result: Any) -> Iterator[Any]:
    """Flatten nested tuples, lists and dicts, as PyTorch's exporters do."""
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        for item in result:
            yield from _leaves(item)
    elif result is not None:
        yield result


def _as_array(value: Any) -> Array:
    if hasattr(value, "detach"):  # a tensor of PyTorch
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # numpy has no bfloat16
            value = value.float()
        return np.asarray(value.numpy())
    return np.asarray(value)
