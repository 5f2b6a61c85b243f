"""A checkpoint's tensors as the weights that they stand for, and where they depart from what its config declares."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from validator.formats.safetensors.config import ConfigError, Section, shown
from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint, holds_quantized_data
from validator.formats.safetensors.file.header import describe
from validator.formats.safetensors.modules import (
    Module,
    group_by_module,
    is_output_head,
    leaf,
    numbers_starred,
    spellings,
)
from validator.formats.safetensors.recipe import RECIPE_FILE, Recipe
from validator.formats.safetensors.schemes.base import Fault, Layer, LayoutError, Method, Parts, StaticScale
from validator.formats.safetensors.schemes.methods import UnknownMethod, method_of
from validator.system import limits
from validator.system.documents import read_bytes, read_object
from validator.system.errors import ReadError
from validator.tensors.dtypes import BFLOAT16, DType
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Lazy, Shape, Window
from validator.tensors.tensor import Tensor

# Where tools declared their quantization before config.json had a key for it, and the method that each implies.
OLDER_CONFIG_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}

# Parts that serve only to decode a weight.
_DECODING_PARTS = frozenset(
    {"weight_scale", "weight_scale_inv", "weight_global_scale", "weight_zero_point", "weight_shape", "weight_g_idx"}
    | {"qzeros", "g_idx", "weight.absmax", "weight.quant_map", "SCB"}
)
_ACTIVATION_PART = re.compile(r"(input|output|[qkv]|kv|prob)(_global)?_(scale|zero_point)")
_LINEAR = re.compile(r"\w*_proj|fc\d|w[123]|dense\w*|query|key|value|query_key_value")


@dataclass(frozen=True, slots=True)
class Weight:
    """A parameter of the model: a plain tensor, a quantized layer's weight, or one that cannot be read."""

    name: str
    """As a float checkpoint would have it."""
    tensor: Tensor
    """The plain tensor, or the codes."""
    nbytes: int
    """With its scales and zero points."""
    layer: Layer | None = None
    obstacle: str | None = None
    """Why its values cannot be had."""

    @property
    def encoded(self) -> Encoded:
        return self.layer.encoded if self.layer else Encoded.plain(self.tensor)

    @property
    def values(self) -> Lazy:
        return self.layer.encoded.values() if self.layer else self.tensor

    @property
    def shape(self) -> Shape:
        return self.layer.encoded.shape if self.layer else self.tensor.shape

    @property
    def value_type(self) -> DType:
        """The type that its values were computed in. Loaders decode quantized weights to bfloat16."""
        return BFLOAT16 if self.layer else self.tensor.dtype

    @property
    def is_plain(self) -> bool:
        return self.layer is None and self.obstacle is None

    def rows(self, start: int, stop: int) -> Weight:
        """Cut one matrix out of a quantized stack."""
        assert self.layer is not None
        box = ((start, stop), (0, self.shape[1]))
        encoded = self.encoded.apply(lambda array: Window(array, box), self.encoded.group)
        nbytes = self.nbytes * (stop - start) // self.shape[0]
        return replace(self, nbytes=nbytes, layer=replace(self.layer, encoded=encoded, hypotheses=tuple))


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
        try:
            _layouts[checkpoint] = _Survey(checkpoint, *_declared_method(checkpoint)).layout()
        except ConfigError as error:
            _layouts[checkpoint] = _Survey(checkpoint, config_error=error.with_traceback(None)).layout()
    return _layouts[checkpoint]


def _declared_method(checkpoint: Checkpoint) -> tuple[Method | None, str]:
    """Find the method, and the file that declares it."""
    declaration = checkpoint.declaration
    if isinstance(declaration, dict):
        is_mlx = isinstance(checkpoint.config.get("quantization"), dict)
        return method_of(Section(declaration), "mlx" if is_mlx else None), names.CONFIG
    if declaration is not None:
        raise ConfigError("quantization_config", f"it is {shown(declaration)}, but must be an object")
    for name, method in OLDER_CONFIG_FILES.items():
        if name in checkpoint.file_names and checkpoint.is_quantized:
            try:
                config = read_object(checkpoint.folder / name, checkpoint.workspace)
            except ReadError as error:
                raise ConfigError(name, error.message) from None
            return method_of(Section(config, name), method), name
    return None, names.CONFIG


def _recipe_text(checkpoint: Checkpoint) -> str | None:
    """Read recipe.yaml. Without it, nothing is assumed about the rounding."""
    if RECIPE_FILE not in checkpoint.file_names:
        return None
    try:
        data = read_bytes(checkpoint.folder / RECIPE_FILE, checkpoint.workspace, limits.MAX_CONFIG_BYTES)
    except ReadError:
        return None
    return data.decode(errors="replace")


class _Survey:
    """Goes through the modules once, and sorts each tensor into a weight, an activation's parameter, or an error."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        method: Method | None = None,
        declared_in: str = names.CONFIG,
        config_error: ConfigError | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.method = method
        self.declared_in = declared_in
        self.config_error = config_error
        self.modules = group_by_module(checkpoint.tensors.values())
        quantized = [name for name, module in self.modules.items() if module.codes]
        self.quantized_patterns = frozenset(map(numbers_starred, quantized))
        self.quantized_blocks = frozenset(pattern.partition("*")[0] for pattern in self.quantized_patterns)
        self.has_decoding_parts = any(not _DECODING_PARTS.isdisjoint(each.parts) for each in self.modules.values())
        self.weights: dict[str, Weight] = {}
        self.activation_parameters: list[Tensor] = []
        self.listed: set[str] = set()
        self.errors: list[LayoutError] = []

    def layout(self) -> Layout:
        for module in self.modules.values():
            codes = module.codes
            if codes and not self._is_cast(codes):
                self._add_quantized(module, codes)
            else:
                self._add_float(module)
        return Layout(
            self.method,
            self.declared_in,
            self.config_error,
            self.method.recipe(_recipe_text(self.checkpoint)) if self.method else Recipe(),
            self.weights,
            tuple(self.activation_parameters),
            frozenset(self.listed),
            tuple(self.errors),
        )

    def _is_cast(self, codes: Tensor) -> bool:
        """Tell float8 weights that have no scales, and need none, from codes."""
        is_declared = self.method or self.config_error
        return codes.dtype.is_float and not is_declared and not self.has_decoding_parts

    def _report(self, fault: Fault, subject: str, message: str) -> None:
        if fault is not Fault.MISSING or not self.checkpoint.gap:  # or it may be in the shard that cannot be read
            self.errors.append(LayoutError(fault, subject, message))

    def _add_plain(self, part: str, tensor: Tensor) -> None:
        if self.method and _ACTIVATION_PART.fullmatch(part):
            self.activation_parameters.append(tensor)
            return
        obstacle = tensor.problem.message if tensor.problem else None
        self.weights[tensor.name] = Weight(tensor.name, tensor, tensor.nbytes, obstacle=obstacle)

    def _add_quantized(self, module: Module, codes: Tensor) -> None:
        name = f"{module.name}.weight"
        others = {part: tensor for part, tensor in module.parts.items() if _is_parameter_of_its_own(part)}
        nbytes = sum(tensor.nbytes for part, tensor in module.parts.items() if part not in others)
        try:
            self.weights[name] = Weight(name, codes, nbytes, self._decode(module, codes))
        except LayoutError as error:
            self._report(error.fault, error.subject, error.message)
            self.weights[name] = Weight(name, codes, nbytes, obstacle=_obstacle(error))
        for part, tensor in others.items():
            self._add_plain(part, tensor)

    def _decode(self, module: Module, codes: Tensor) -> Layer:
        if self.config_error:
            raise LayoutError(Fault.UNREADABLE, module.name, "the quantization config is not valid")
        if self.method is None:
            raise LayoutError(Fault.UNDECLARED, module.name, f"{codes.name} is {describe(codes)}")
        if codes.dtype.is_wide_float and leaf(codes.name) != "weight":
            message = f"it is {describe(codes)}: a float weight under the name of packed codes, where no loader looks"
            raise LayoutError(Fault.PACKING, codes.name, message)
        if reason := self.method.exemption(module.name):
            message = f"it is stored quantized, as {describe(codes)}, but loaders expect a float weight: {reason}"
            raise LayoutError(Fault.EXEMPT_BUT_QUANTIZED, module.name, message)
        parts = Parts(module)
        layer = self.method.decode(parts)
        for part in sorted(module.parts.keys() - parts.used.keys()):
            if not _is_parameter_of_its_own(part):
                self._report(Fault.LEFT_OVER, f"{module.name}.{part}", f"{layer.scheme} has no such tensor here")
        self._check_static_scales([*self.method.activation_scales(module.name), *self.method.cache_scales(module)])
        return layer

    def _check_static_scales(self, needed: Iterable[StaticScale]) -> None:
        for scale in needed:
            tensor = self.checkpoint.tensors.get(scale.name)
            if tensor is None:
                self._report(Fault.MISSING, scale.name, "the config declares a static scale that the checkpoint lacks")
            elif scale.is_per_tensor and tensor.size != 1:
                self._report(Fault.SCALE, scale.name, f"it is {describe(tensor)}, but the config declares one value")

    def _add_float(self, module: Module) -> None:
        others = {part: tensor for part, tensor in module.parts.items() if part not in _DECODING_PARTS}
        if self.method:
            self._check_float(module, self.method, [module.parts[part] for part in module.parts if part not in others])
            if any(_holds_unknown_codes(part, tensor) for part, tensor in others.items()):
                self._add_unsupported(module, self.method)
                return
        for part, tensor in others.items():
            self._add_plain(part, tensor)

    def _add_unsupported(self, module: Module, method: Method) -> None:
        """Add a module whose codes go by names of their own, as those of fused experts do."""
        message = f"there is no decoder for this layout of the quant_method {method.name}"
        self._report(Fault.UNSUPPORTED, module.name, message)
        for tensor in module.parts.values():
            self.weights[tensor.name] = Weight(tensor.name, tensor, tensor.nbytes, obstacle=message)

    def _check_float(self, module: Module, method: Method, decoding: list[Tensor]) -> None:
        if isinstance(method, UnknownMethod):
            return
        if method.is_listed(module.name):
            self.listed.add(module.name)
        self._check_static_scales(method.cache_scales(module))
        weight = module.parts.get("weight")
        if weight is None:
            if decoding:
                self._report(Fault.MISSING, module.name, f"it has {decoding[0].name}, but no quantized weight")
        elif self._should_be_quantized(module.name, weight, method, has_scales=bool(decoding)):
            message = f"its weight is {describe(weight)}, but the config does not exempt it, so loaders expect codes"
            self._report(Fault.LEFT_FLOAT, module.name, message)
        elif decoding and method.exemption(module.name):
            self._report(Fault.LEFT_OVER, decoding[0].name, "the module's weight is float, and needs no such tensor")

    def _should_be_quantized(self, name: str, weight: Tensor, method: Method, *, has_scales: bool) -> bool:
        """A checkpoint does not record the classes of its modules, so only a module that is surely a Linear counts."""
        if len(weight.shape) != 2 or method.stores_floats:
            return False
        pattern = numbers_starred(name)
        signs = [has_scales, pattern in self.quantized_patterns]
        if method.covers_every_linear:
            is_in_quantized_block = pattern.partition("*")[0] in self.quantized_blocks
            signs.append(is_in_quantized_block and _LINEAR.fullmatch(leaf(name)) is not None)
            signs.append(self._is_unlisted_head(name, method))
        return any(signs) and all(map(method.expects_codes, spellings(name)))

    def _is_unlisted_head(self, name: str, method: Method) -> bool:
        """The list may spell the head with other parents than its tensor has."""
        if not (is_output_head(name) and self.quantized_patterns):
            return False
        return not any(map(is_output_head, method.exempt_names))


def _is_parameter_of_its_own(part: str) -> bool:
    """Tell a bias or an activation's scale from the tensors that make up a quantized weight."""
    return part == "bias" or _ACTIVATION_PART.fullmatch(part) is not None


def _holds_unknown_codes(part: str, tensor: Tensor) -> bool:
    return holds_quantized_data(tensor) and not _ACTIVATION_PART.fullmatch(part)


def _obstacle(error: LayoutError) -> str:
    if error.fault in (Fault.UNSUPPORTED, Fault.UNREADABLE):
        return error.message
    if error.fault is Fault.UNDECLARED:
        return "config.json has no quantization_config"
    return "its tensors are not what the config declares"
