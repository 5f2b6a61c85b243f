"""A checkpoint's tensors as the weights that they stand for, and where they depart from what its config declares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from validator.formats.safetensors.config import ConfigError
from validator.formats.safetensors.declaration import declared_method, recipe_text
from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.recipe import Recipe
from validator.formats.safetensors.schemes.base import Layer, LayoutError, Method
from validator.formats.safetensors.schemes.methods import UnknownMethod
from validator.formats.safetensors.survey import Survey
from validator.formats.safetensors.weight import Weight
from validator.tensors.tensor import Tensor


@dataclass(frozen=True)
class Layout:
    method: Method | None = None
    """None if nothing is declared, or if the declaration is not valid."""
    declared_in: str = names.CONFIG
    config_error: ConfigError | None = None
    recipe: Recipe = field(default_factory=Recipe)
    weights: Mapping[str, Weight] = field(default_factory=dict)
    activation_parameters: tuple[Tensor, ...] = ()
    """The scales and zero points of activations and of the KV cache."""
    listed: frozenset[str] = frozenset()
    """The float modules that the config's own ignore list covers."""
    errors: tuple[LayoutError, ...] = ()
    static_scales: tuple[Tensor, ...] = ()
    """Those of `activation_parameters` that the config calls for."""

    @property
    def layers(self) -> Iterator[tuple[Weight, Layer]]:
        return ((weight, weight.layer) for weight in self.weights.values() if weight.layer)

    @property
    def ignore_list(self) -> tuple[str, ...]:
        return tuple(self.method.exempt_names) if self.method else ()

    @property
    def no_decoder(self) -> str | None:
        """Why no quantized weight can be checked, if the method is not known."""
        if isinstance(self.method, UnknownMethod):
            return f"there is no decoder for the quant_method {self.method.name}"
        return None


_layouts: WeakKeyDictionary[Checkpoint, Layout] = WeakKeyDictionary()


def layout_of(checkpoint: Checkpoint) -> Layout:
    """Interpret a checkpoint, once. Only small tensors such as shapes and g_idx are read."""
    if checkpoint not in _layouts:
        _layouts[checkpoint] = _interpret(checkpoint)
    return _layouts[checkpoint]


def _interpret(checkpoint: Checkpoint) -> Layout:
    """A setting is only read when a module needs it, so an invalid one may show at any point of the survey."""
    try:
        method, declared_in = declared_method(checkpoint)
        recipe = method.recipe(recipe_text(checkpoint)) if method else Recipe()
        return _layout(Survey(checkpoint, method), declared_in, recipe)
    except ConfigError as error:
        return _layout(Survey(checkpoint, None, error.with_traceback(None)), names.CONFIG, Recipe())


def _layout(survey: Survey, declared_in: str, recipe: Recipe) -> Layout:
    return Layout(
        survey.method,
        declared_in,
        survey.config_error,
        recipe,
        survey.weights,
        tuple(survey.activation_parameters),
        frozenset(survey.listed),
        tuple(survey.errors),
        tuple(survey.static_scales.values()),
    )
