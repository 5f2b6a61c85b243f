"""Holds each module's tensors against what the config declares of it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import starmap

from validator.architectures.config import ModelConfig
from validator.architectures.roles import is_output_head, leaf, parent, predicts_further_tokens
from validator.formats.safetensors.config import ConfigError
from validator.formats.safetensors.file.checkpoint import Checkpoint, holds_quantized_data
from validator.formats.safetensors.file.header import describe
from validator.formats.safetensors.modules import (
    Module,
    group_by_module,
    numbers_starred,
    spellings,
)
from validator.formats.safetensors.schemes.base import Fault, Layer, LayoutError, Method, Parts, StaticScale
from validator.formats.safetensors.schemes.methods import UnknownMethod
from validator.formats.safetensors.weight import Weight
from validator.loaders.checkpoints import model_class
from validator.tensors.tensor import Tensor

# Parts that serve only to decode a weight.
_DECODING_PARTS = frozenset(
    {"weight_scale", "weight_scale_inv", "weight_global_scale", "weight_zero_point", "weight_shape", "weight_g_idx"}
    | {"qzeros", "g_idx", "weight.absmax", "weight.quant_map", "SCB"}
    | {"weight_scale_2", "scale_weight", "_weight_scale", "_weight_zero_point", "weight._scale", "weight._shift"}
)
# A sparse layer of compressed-tensors has this, and the values that it selects, in the place of a weight.
_SPARSE_MASK = "bitmask"
_ACTIVATION_PART = re.compile(
    r"(input|output|[qkv]|kv|prob)(_global)?_(scale|zero_point)|activation_scale|scale_input|_weight_act_quant_\w+"
)
# Servers keep the projection into DeepSeek's and GLM's layer for speculative decoding float, whatever the config says.
_DRAFT_INPUT = "eh_proj"
_LINEAR = re.compile(r"\w*_proj|fc\d|w[123]|dense\w*|query|key|value|query_key_value")


class Survey:
    """Goes through the modules once, and sorts each tensor into a weight, an activation's parameter, or an error."""

    def __init__(self, checkpoint: Checkpoint, method: Method | None, config_error: ConfigError | None = None) -> None:
        self.checkpoint = checkpoint
        self.method = method
        self.config_error = config_error
        self.modules = group_by_module(checkpoint.tensors.values(), checkpoint.metadata)
        self.config = ModelConfig(checkpoint.config)
        self.loaded = model_class(checkpoint.config)
        quantized = [name for name, module in self.modules.items() if module.codes]
        self.quantized_patterns = frozenset(map(numbers_starred, quantized))
        self.quantized_blocks = frozenset(pattern.partition("*")[0] for pattern in self.quantized_patterns)
        self.has_decoding_parts = any(not _DECODING_PARTS.isdisjoint(each.parts) for each in self.modules.values())
        self.weights: dict[str, Weight] = {}
        self.activation_parameters: list[Tensor] = []
        self.static_scales: dict[str, Tensor] = {}
        self.listed: set[str] = set()
        self.errors: list[LayoutError] = []
        for module in self.modules.values():
            self._add(module)

    def _add(self, module: Module) -> None:
        codes = module.codes
        if self.checkpoint.is_decoded:
            for part, tensor in module.parts.items():
                self._add_plain(part, tensor)
        elif self.method and _SPARSE_MASK in module.parts:
            self._add_unsupported(module, self.method)
        elif codes and not self._is_cast(module, codes):
            self._add_quantized(module, codes)
        else:
            self._add_float(module)

    def _is_cast(self, module: Module, codes: Tensor) -> bool:
        """Tell float8 weights that have no scales, and need none, from codes."""
        if self.method:
            return codes.dtype.is_float and self.method.is_cast(module)
        return codes.dtype.is_float and not self.config_error and not self.has_decoding_parts

    def _report(self, fault: Fault, subject: str, message: str) -> None:
        if fault is not Fault.MISSING or not self.checkpoint.gap:  # or it may be in the shard that cannot be read
            self.errors.append(LayoutError(fault, subject, message))

    def _add_plain(self, part: str, tensor: Tensor) -> None:
        if self.method and part in self.method.marks:
            return
        if self.method and _ACTIVATION_PART.fullmatch(part):
            self.activation_parameters.append(tensor)
            return
        obstacle = tensor.problem.message if tensor.problem else None
        self.weights[tensor.name] = Weight(tensor.name, tensor, tensor.nbytes, obstacle=obstacle)

    def _add_quantized(self, module: Module, codes: Tensor) -> None:
        name = module.name_of("weight")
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
        if module.is_stack and not self.method.decodes_stacks:
            raise Parts(module).unsupported(f"stacked experts under the quant_method {self.method.name}")
        if codes.dtype.is_wide_float and leaf(codes.name) in ("qweight", "weight_packed"):
            message = f"it is {describe(codes)}: a float weight under the name of packed codes, where no loader looks"
            raise LayoutError(Fault.PACKING, codes.name, message)
        if reason := self.method.exemption(module.name):
            message = f"it is stored quantized, as {describe(codes)}, but loaders expect a float weight: {reason}"
            raise LayoutError(Fault.EXEMPT_BUT_QUANTIZED, module.name, message)
        parts = Parts(module)
        layer = self.method.decode(parts)
        for part in sorted(module.parts.keys() - parts.used.keys()):
            if not _is_parameter_of_its_own(part):
                self._report(Fault.LEFT_OVER, module.name_of(part), f"{layer.scheme} has no such tensor here")
        if not module.is_stack:
            self._check_static_scales([*self.method.activation_scales(module.name), *self.method.cache_scales(module)])
        return layer

    def _check_static_scales(self, needed: Iterable[StaticScale]) -> None:
        for scale in needed:
            tensor = self.checkpoint.tensors.get(scale.name) or self.checkpoint.tensors.get(scale.alias)
            if tensor is None:
                self._report(Fault.MISSING, scale.name, "the config declares a static scale that the checkpoint lacks")
            elif scale.is_per_tensor and tensor.size != 1:
                self._report(Fault.SCALE, scale.name, f"it is {describe(tensor)}, but the config declares one value")
            else:
                self.static_scales[tensor.name] = tensor

    def _add_float(self, module: Module) -> None:
        others = {part: tensor for part, tensor in module.parts.items() if part not in _DECODING_PARTS}
        if self.method:
            self._check_float(module, self.method, [module.parts[part] for part in module.parts if part not in others])
            if not self.method.is_cast(module) and any(starmap(_holds_unknown_codes, others.items())):
                self._add_unsupported(module, self.method)
                return
        for part, tensor in others.items():
            self._add_plain(part, tensor)

    def _add_unsupported(self, module: Module, method: Method) -> None:
        """Add a module whose codes go by names of their own, as those of fused experts and of sparse layers do."""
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
            if scales := (list(module.parts.values()) if module.is_stack else decoding):
                self._report(Fault.MISSING, module.name, f"it has {scales[0].name}, but no quantized weight")
        elif self._should_be_quantized(module.name, weight, method, has_scales=bool(decoding)):
            message = f"its weight is {describe(weight)}, but the config does not exempt it, so loaders expect codes"
            self._report(Fault.LEFT_FLOAT, module.name, message)
        elif self._is_unlisted_draft(module.name, weight, method):
            self._report(Fault.DRAFT_LEFT_FLOAT, module.name, f"its weight is {describe(weight)}")
        elif decoding and method.exemption(module.name):
            self._report(Fault.LEFT_OVER, decoding[0].name, "the module's weight is float, and needs no such tensor")

    def _should_be_quantized(self, name: str, weight: Tensor, method: Method, *, has_scales: bool) -> bool:
        """A checkpoint does not record the classes of its modules, so only a module that is surely a Linear counts."""
        if len(weight.shape) != 2 or method.stores_floats or leaf(name) == _DRAFT_INPUT:
            return False
        pattern = numbers_starred(name)
        signs = [has_scales, pattern in self.quantized_patterns]
        if method.covers_every_linear:
            is_in_quantized_block = pattern.partition("*")[0] in self.quantized_blocks
            signs.append(is_in_quantized_block and _LINEAR.fullmatch(leaf(name)) is not None)
            signs.append(method.needs_config_key and self._is_loaded_as_linear(name))
        if method.covers_every_linear or method.quantizes_head:
            signs.append(self._is_unlisted_head(name, method))
        return any(signs) and all(map(method.expects_codes, self._spellings(name)))

    def _spellings(self, name: str) -> list[str]:
        in_memory = [parent(self.loaded.name_in_memory(f"{name}.weight"))] if self.loaded else []
        return [*spellings(name), *in_memory]

    def _is_loaded_as_linear(self, name: str) -> bool:
        """For a method that transformers loads. A head has a test of its own."""
        is_known = self.loaded is not None and self.loaded.is_linear(f"{name}.weight")
        return is_known and bool(self.quantized_patterns) and not is_output_head(name)

    def _is_unlisted_draft(self, name: str, weight: Tensor, method: Method) -> bool:
        """Tell a Linear that only speculative decoding reads, and that a server would build quantized."""
        is_linear = (
            len(weight.shape) == 2
            and (leaf(name) == "fc" or _LINEAR.fullmatch(leaf(name)))
            and leaf(name) != _DRAFT_INPUT
        )
        if not (is_linear and self.quantized_patterns and predicts_further_tokens(weight.name, self.config)):
            return False
        return not method.stores_floats and method.builds_by_config and all(map(method.expects_codes, spellings(name)))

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
