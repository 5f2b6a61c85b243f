"""Accounts for the checkpoint's tensors that no slot holds, and for the model's weights that match no tensor."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cached_property

from validator.architectures.roles import is_task_head, is_token_embedding, leaf, parent, serves_another_modality
from validator.bridges.onnx.matching import Matching
from validator.bridges.onnx.slots import Role, Slot
from validator.bridges.parameters import is_filled_with
from validator.bridges.samples import squeezed
from validator.formats.onnx.checks.weights.promise import quantizer_of
from validator.formats.onnx.match.layers import Layers
from validator.formats.onnx.match.names import tensor_stem
from validator.report import Finding
from validator.rules.conversion import PART_OF_CHECKPOINT, WEIGHT_NOT_IN_CHECKPOINT
from validator.rules.weights import TENSOR_CHANGED
from validator.system.patterns import name_pattern
from validator.tensors.lazy import Shape
from validator.tensors.tensor import Tensor
from validator.weights.correspond import Line, Unpaired

# The towers of a model that exporters write to separate files.
_TOWER = re.compile(r"^(?:model\.)?(encoder|decoder|\w+_(?:model|tower|encoder|decoder|projector)|visual)\.")
# A decoder that takes its cache as input is given these projections' results, and does not compute them.
_CACHED_CROSS_ATTENTION = re.compile(
    r"(encoder_attn|EncDecAttention|crossattention(\.self)?)\.(k|v|key|value)(_proj)?\."
)
_NORM = re.compile(r"(?i)norm|(^|_)ln($|_)")
_BLOCK = re.compile(r".*?\.[0-9]+\.")
_BYTES_IN_FINGERPRINT = 64


class Leftovers:
    def __init__(self, matching: Matching, parameters: Mapping[str, Tensor], *, is_whole_source: bool) -> None:
        """`is_whole_source`: no other file holds further layers of the model."""
        self._is_whole_source = is_whole_source
        self._matching = matching
        claimed = matching.claimed()
        self._claimed = claimed
        self._unclaimed = [tensor for name, tensor in parameters.items() if name not in claimed]
        self._placed = matching.placed()
        self._placed_modules = set(map(parent, self._placed))
        self._is_known_text_model = matching.family.is_known and any(map(is_token_embedding, claimed))
        self._patterns = set(map(name_pattern, self._placed))
        self._towers = {_tower(name) for name in claimed}
        self._spare = [slot for slot in matching.unmatched if slot.constant.size > 1]
        self._spare_shapes = {slot.shape for slot in self._spare}
        self._has_hidden_weights = _has_hidden_weights(self._spare, matching.layers)
        shapes = {tensor.shape for tensor in self._unclaimed}
        self._twins = {
            _fingerprint(parameters[name]): parameters[name] for name in claimed if parameters[name].shape in shapes
        }

    def absent(self) -> Iterator[Unpaired]:
        misshapen = {tensor.name: ruling for tensor, ruling in self._misshapen()}
        for tensor in self._unclaimed:
            yield misshapen.get(tensor.name) or self._rule(tensor)

    def added(self) -> Iterator[Unpaired]:
        for slot in {slot.constant.stored: slot for slot in self._spare if slot.is_layer_weight}.values():
            # It has no source to be weighed by, so it counts as the float32 tensor that it stands for.
            size = slot.constant.size
            line = Line(slot.name, size, 4 * size)
            if self._is_whole_source and self._claimed and not self._lost and self._was_trained(slot):
                message = f"{slot.node.label} applies it, and it matches no tensor of the checkpoint"
                yield Unpaired(line, True, message, rule=WEIGHT_NOT_IN_CHECKPOINT)
            else:
                yield Unpaired(line, matters=None)
        yield from self._added_biases()

    def _was_trained(self, slot: Slot) -> bool:
        """Tell a module's weight from a matrix that the model computes, such as a bank of filters."""
        names = [tensor_stem(constant.stored.name) for constant in slot.layer.constants]
        is_parameter = any(leaf(name) in ("weight", "bias") for name in names if "." in name)
        return slot.role is not Role.TABLE and (is_parameter or slot.shape in self._shapes_of_heads)

    @cached_property
    def _shapes_of_heads(self) -> set[Shape]:
        """Those of the heads that the model does without, unless they are square, as many other matrices are."""
        shapes = (
            squeezed(tensor.shape) for tensor in self._unclaimed if is_task_head(tensor.name) and len(tensor.shape) == 2
        )
        return {shape for shape in shapes if len(shape) == 1 or shape[0] != shape[1]}

    @cached_property
    def _lost(self) -> list[Tensor]:
        """The tensors that were not found, and that the model may need."""
        return [tensor for tensor in self._unclaimed if not self._is_not_needed(tensor)]

    @cached_property
    def _whole_blocks(self) -> set[str]:
        """The blocks of which the model holds every matrix. What lies outside any block counts as one."""
        lacking = {_block(tensor.name) for tensor in self._lost if len(squeezed(tensor.shape)) > 1}
        return set(map(_block, self._placed)) - lacking

    def _added_biases(self) -> Iterator[Unpaired]:
        """Bias correction gives a layer a bias, and so does folding a tensor that was not found."""
        quantizer = quantizer_of(self._matching.layers)
        plain = {match.slot.layer for match in self._matching.matches.values() if not match.candidate.how}
        for slot in self._spare:
            if slot.role is not Role.BIAS or slot.layer.weight is None or slot.layer not in plain or not slot.encoded:
                continue
            is_zero = not any(chunk.any() for chunk in slot.encoded.values().chunks())
            if is_zero or (quantizer.corrects_biases and quantizer.is_calibrated()):
                continue
            line = Line(slot.name, slot.constant.size, 4 * slot.constant.size, is_matrix=False)
            message = f"{slot.node.label} adds it, and the checkpoint has no such bias"
            yield Unpaired(line, None if self._lost else True, message, rule=WEIGHT_NOT_IN_CHECKPOINT)

    def notes(self) -> Iterator[Finding]:
        absent = sorted({_tower(tensor.name) for tensor in self._unclaimed} - self._towers - {""})
        if absent and self._claimed:
            yield PART_OF_CHECKPOINT.at(absent[0], f"the model holds nothing of {', '.join(absent[:8])}")

    def _misshapen(self) -> Iterator[tuple[Tensor, Unpaired]]:
        """Find the constants that bear a tensor's very name, but have another size."""
        for slot in self._spare:
            for candidate in self._matching.names.find(slot.name)[:1]:
                tensor = candidate.sources[0]
                if not candidate.how and tensor.size != slot.constant.tensor.size:
                    message = (
                        f"its shape is {list(slot.constant.tensor.shape)}, but {list(tensor.shape)} in the checkpoint"
                    )
                    yield tensor, Unpaired(Line.of(tensor), True, message, rule=TENSOR_CHANGED)

    def _rule(self, tensor: Tensor) -> Unpaired:
        line = Line.of(tensor)
        if not self._claimed:
            return Unpaired(line, None, "no tensor of the checkpoint was found in the model")
        if self._is_not_needed(tensor):
            return Unpaired(line, matters=False)
        if self._may_be_hidden(tensor):
            return Unpaired(line, None, "it was not found, but may have gone into another constant")
        module, _, kind = tensor.name.rpartition(".")
        if kind == "bias" and f"{module}.weight" in self._placed:
            return Unpaired(line, True, "its layer is in the model, but adds no such bias")
        if kind.startswith("running_") and module in self._placed_modules:
            return Unpaired(line, True, "its BatchNorm is in the model, but without these statistics")
        if self._is_needed_norm(tensor):
            return Unpaired(line, True, "no node holds it, though the layers around this norm are in the model")
        if name_pattern(tensor.name) in self._patterns:
            return Unpaired(line, True, "no node holds it, though other layers have theirs")
        return Unpaired(line, None, "no node holds it, and whether the model needs it is not known")

    def _is_needed_norm(self, tensor: Tensor) -> bool:
        """An image model may be read before its last norm. A block whose matrices are all there runs its norms too."""
        name = tensor.name
        is_norm = len(tensor.shape) == 1 and _NORM.search(leaf(parent(name))) is not None
        may_be_skipped = not _block(name) and (serves_another_modality(name) or not self._is_known_text_model)
        return is_norm and _block(name) in self._whole_blocks and not may_be_skipped

    def _is_not_needed(self, tensor: Tensor) -> bool:
        name = tensor.name
        is_used_elsewhere = name_pattern(name) in self._patterns
        is_lone_bias = name.endswith(".bias") and f"{name.removesuffix('.bias')}.weight" in self._claimed
        is_optional = is_task_head(name) or _CACHED_CROSS_ATTENTION.search(name)
        if is_optional and not is_used_elsewhere and not is_lone_bias:
            return True
        if _tower(name) and _tower(name) not in self._towers:
            return True
        twin = self._twins.get(_fingerprint(tensor))
        return (twin is not None and twin.same_bytes(tensor)) or _is_neutral(tensor)

    def _may_be_hidden(self, tensor: Tensor) -> bool:
        """A constant that matched nothing may be this tensor after an optimizer's folding."""
        return self._has_hidden_weights or squeezed(tensor.shape) in self._spare_shapes


def _has_hidden_weights(spare: list[Slot], layers: Layers) -> bool:
    """Tell whether the model has weights that were not recognized, such as those of a fused operator or a function."""
    is_fused = any(slot.is_layer_weight or slot.constant.is_quantized or len(slot.shape) > 2 for slot in spare)
    return is_fused or bool(layers.model.proto.functions)


def _is_neutral(tensor: Tensor) -> bool:
    """Optimizers drop an Add of zeros and a Mul by ones."""
    if len(tensor.shape) > 1:
        return False
    adds = tensor.name.endswith(("bias", "beta", "running_mean"))
    return is_filled_with(tensor, 0 if adds else 1)


def _block(name: str) -> str:
    found = _BLOCK.match(name)
    return found[0] if found else ""


def _tower(name: str) -> str:
    found = _TOWER.match(name)
    return found[1] if found else ""


def _fingerprint(tensor: Tensor) -> tuple[Shape, bytes]:
    """Take bytes from the middle, since an embedding may start with a row of zeros."""
    start = tensor.nbytes // 2
    return tensor.shape, tensor.octets(start, min(tensor.nbytes, start + _BYTES_IN_FINGERPRINT)).tobytes()
