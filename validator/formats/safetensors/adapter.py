"""A PEFT adapter, and the weights that `merge_and_unload` makes of it and its base."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from math import sqrt

import numpy as np

from validator.architectures.roles import is_tied_copy
from validator.formats.safetensors.config import ConfigError, NameTable, Section
from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.modules import unwrapped
from validator.tensors.computed import Computed, Margin, margin_of
from validator.tensors.dtypes import BFLOAT16, as_float32
from validator.tensors.lazy import Array, Box, InMemory, Lazy, Mapped, Shape, boxes, slices
from validator.tensors.tensor import Tensor

_PREFIX = "base_model.model."
_LORA_PART = re.compile(r"(?P<module>.+?)\.lora_(?P<part>(?:embedding_)?[AB]|B\.bias|magnitude_vector)(?:\.weight)?")
# Settings under which the merged model is something else than the base plus a product of two matrices.
_OTHER_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "use_bdlora", "use_qalora"),
)
# The other initializations, such as PiSSA's, take something out of the base when the adapter is loaded.
_PLAIN_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal")
_STRENGTH = ("lora_alpha", "alpha_pattern", "use_rslora")
# LoRA's rank is at most a few hundred. The product costs that many operations for each weight.
MAX_RANK = 4096
# A merge in half precision rounds the sum. DoRA's also rounds a row's length, its factor and their product.
_ROUNDINGS = {False: 1, True: 4}


class NotMergeable(Exception):
    """The merged weights cannot be worked out. Its text says why."""


@dataclass(frozen=True)
class Update:
    """What LoRA adds to one module's weight: `scaling` * `up` @ `down`."""

    down: Tensor
    """[rank, inputs]"""
    up: Tensor
    """[outputs, rank]"""
    scaling: float
    is_embedding: bool = False
    bias: Tensor | None = None
    magnitude: Tensor | None = None
    """DoRA's length for the weights of each output."""


class Adapter:
    def __init__(self, weights: Checkpoint, config: Mapping[str, object]) -> None:
        self.weights = weights
        self.config = Section(config, names.ADAPTER_CONFIG)

    @property
    def base_name(self) -> str:
        """The Hub id or the path of the model that it was trained on."""
        name = self.config.values.get("base_model_name_or_path")
        return name if isinstance(name, str) else ""

    @cached_property
    def updates(self) -> dict[str, Update]:
        """By the module's name in the base. It raises NotMergeable."""
        parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self._tensors():
            if found := _LORA_PART.fullmatch(name):
                parts[found["module"]][found["part"]] = tensor
        try:
            self._check_variant()
            alphas = self._alphas()
            return {module: self._update(module, own, alphas) for module, own in parts.items()}
        except ConfigError as error:
            raise NotMergeable(f"{error.key} is not valid: {error.message}") from None

    @property
    def replacements(self) -> dict[str, Tensor]:
        """The tensors that were trained whole, such as `modules_to_save`, by their names in the base."""
        whole = ((name, tensor) for name, tensor in self._tensors() if not _LORA_PART.fullmatch(name))
        return {name.replace(".base_layer.", "."): tensor for name, tensor in whole}

    def is_same_as(self, other: Adapter) -> bool:
        """Compare the tensors, and the settings that say how strongly they apply."""
        ours, theirs = self.weights.tensors, other.weights.tensors
        return (
            all((self.config.values.get(key) or None) == (other.config.values.get(key) or None) for key in _STRENGTH)
            and ours.keys() == theirs.keys()
            and all(tensor.same_bytes(theirs[name]) for name, tensor in ours.items())
        )

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.weights.tensors.items():
            if tensor.problem or not tensor.dtype.is_wide_float:
                raise NotMergeable(f"its {name} cannot be read as floats")
            yield name.removeprefix(_PREFIX), tensor

    def _check_variant(self) -> None:
        if (kind := self.config.word("peft_type", "lora")) != "lora":
            raise NotMergeable(f"its peft_type is {kind.upper()}, and only LORA is followed")
        if key := next(filter(self.config.has, _OTHER_VARIANTS), None):
            raise NotMergeable(f"its setting `{key}` is not followed")
        if self.config.values.get("init_lora_weights") not in _PLAIN_INITIALIZATIONS:
            raise NotMergeable("its `init_lora_weights` changes the base's weights as the adapter is loaded")

    def _alphas(self) -> NameTable[float]:
        patterns = self.config.section("alpha_pattern")
        expressions = {rf"(?:.*\.)?(?:{key})$": patterns.number(key) for key in patterns.values}
        return NameTable({}, expressions, patterns.path)

    def _update(self, module: str, parts: Mapping[str, Tensor], alphas: NameTable[float]) -> Update:
        is_embedding = "embedding_A" in parts
        down, up = (parts.get(f"embedding_{side}" if is_embedding else side) for side in "AB")
        if down is None or up is None or min(len(down.shape), len(up.shape)) < 2 or not (down.size and up.size):
            raise NotMergeable(f"it lacks one of the two matrices of {module}")
        rank = down.shape[0]
        if up.size != up.shape[0] * rank or rank > MAX_RANK:
            raise NotMergeable(f"the two matrices of {module} have no common rank of at most {MAX_RANK:,}")
        alpha = alphas.get(module)
        if alpha is None:
            alpha = self.config.number("lora_alpha", 8)
        scaling = alpha / (sqrt(rank) if self.config.has("use_rslora") else rank)
        down = down.reshaped((rank, down.size // rank))  # a convolution's has the kernel's axes too
        up = up.reshaped((up.shape[0], rank))
        return Update(down, up, scaling, is_embedding, parts.get("B.bias"), parts.get("magnitude_vector"))

    def merged(self, base: Mapping[str, Tensor], tied_embedding: str | None) -> dict[str, Tensor]:
        """Give the tensors that the adapter changes or adds, or raise NotMergeable."""
        by_unwrapped = {unwrapped(name): name for name in base}

        def in_base(name: str) -> str:
            return name if name in base else by_unwrapped.get(unwrapped(name), name)

        changed = {in_base(name): _renamed(tensor, in_base(name)) for name, tensor in self.replacements.items()}
        current = {**base, **changed}
        for module, update in self.updates.items():
            name = in_base(f"{module}.weight")
            if name not in current and tied_embedding and is_tied_copy(name):
                name = tied_embedding
            bias = in_base(f"{module}.bias")
            if name not in current or (update.bias and bias not in current):
                raise NotMergeable(f"it changes {module}, which the base does not have")
            is_transposed = update.is_embedding or self.config.has("fan_in_fan_out")
            changed[name] = current[name] = _merged_weight(current[name], update, is_transposed=is_transposed)
            if update.bias:
                changed[bias] = _merged_bias(current[bias], update.bias, update.scaling)
        return changed


def _renamed(tensor: Tensor, name: str) -> Tensor:
    """PEFT may keep in float32 what the merged model has in half precision, which is a cast like any other."""
    return Tensor(name, tensor.dtype, tensor.shape, tensor.payload)


class _Product(Lazy):
    __slots__ = ("left", "right", "scaling")

    def __init__(self, left: Lazy, right: Lazy, scaling: float) -> None:
        self.left = left
        self.right = right
        self.scaling = scaling
        self.shape = (left.shape[0], right.shape[1])

    def read(self, box: Box) -> Array:
        rank = (0, self.left.shape[1])
        left = as_float32(self.left.full((box[0], rank))) * np.float32(self.scaling)
        product: Array = left @ as_float32(self.right.full((rank, box[1])))
        return product

    def _permuted(self, perm: Shape) -> Lazy:
        return _Product(self.right.transposed(perm), self.left.transposed(perm), self.scaling)


def _lengths(matrix: Lazy) -> Array:
    """Give the Euclidean length of each row."""
    squares = np.zeros(matrix.shape[0])
    for box in boxes(matrix.shape):
        squares[slices(box)[0]] += np.square(matrix.full(box), dtype=np.float64).sum(axis=1)
    return np.sqrt(squares)


class _RowFactors(Lazy):
    """What gives each row of a matrix DoRA's length. They take a pass over it, so they are found when first read."""

    __slots__ = ("factors",)

    def __init__(self, matrix: Lazy, magnitude: Tensor) -> None:
        self.shape = matrix.shape
        self.factors = cache(lambda: as_float32(magnitude.array().reshape(-1) / _lengths(matrix)).reshape(-1, 1))

    def read(self, box: Box) -> Array:
        return InMemory(self.factors(), self.shape).read(box)


def _add(weight: Array, change: Array) -> Array:
    total: Array = as_float32(weight) + change
    return total


def _merged_weight(weight: Tensor, update: Update, *, is_transposed: bool) -> Tensor:
    change = _Product(update.up, update.down, update.scaling)
    outputs = weight.shape[-1:] if is_transposed else weight.shape[:1]
    fits = outputs == change.shape[:1] and weight.size == change.shape[0] * change.shape[1]
    if not fits or (update.magnitude and (update.magnitude.size,) != outputs):
        raise NotMergeable(f"it changes a matrix of {list(change.shape)}, but {weight.name} is {list(weight.shape)}")
    if weight.problem:
        return weight
    turn = (1, 0) if is_transposed else (0, 1)
    matrix = weight.reshaped(change.shape[::-1] if is_transposed else change.shape).transposed(turn)
    merged: Lazy = Mapped(_add, matrix, change)
    if update.magnitude:
        merged = Mapped(np.multiply, merged, _RowFactors(merged, update.magnitude))

    @cache
    def margin() -> Margin:
        """The change is rounded by itself. No entry of it exceeds the longest row times the longest column."""
        longest = _lengths(update.up).max() * _lengths(update.down.transposed((1, 0))).max()
        return _merging_margin(weight, abs(update.scaling) * longest, _ROUNDINGS[update.magnitude is not None])

    return Computed(weight.name, merged.transposed(turn).reshaped(weight.shape), margin)


def _merged_bias(bias: Tensor, change: Tensor, scaling: float) -> Tensor:
    if bias.problem or bias.shape != change.shape:
        raise NotMergeable(f"its {change.name} does not fit {bias.name}")
    scaled = Mapped(lambda values: as_float32(values) * np.float32(scaling), change)
    return Computed(bias.name, Mapped(_add, bias, scaled), lambda: _merging_margin(bias, abs(scaled.array()).max(), 1))


def _merging_margin(base: Tensor, largest_change: float, roundings: int) -> Margin:
    """Any base may have been loaded in bfloat16, which rounds one of another type once more."""
    own = margin_of([base]) or Margin(0.0 if base.dtype is BFLOAT16 else BFLOAT16.roundoff)
    # Where base and change cancel, the error of each is a share of the change, and not of their sum.
    absolute = own.absolute + float(largest_change) * (own.relative + 2 * BFLOAT16.roundoff)
    return Margin(own.relative + roundings * BFLOAT16.roundoff, absolute)
