"""Accounts for the checkpoint's tensors that no slot holds, and for the model's weights that match no tensor."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cached_property

from validator.architectures import roles
from validator.architectures.families import Family
from validator.architectures.roles import leaf, parent, task_head
from validator.bridges.onnx.matching import Matching
from validator.bridges.onnx.slots import Role, Slot
from validator.bridges.samples import squeezed
from validator.formats.onnx.checks.weights.promise import quantizer_of
from validator.formats.onnx.graph.constants import Constant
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
# DPT and Depth Anything give their first fusion layer a branch for an input that it never gets.
_NEVER_RUN = re.compile(r"fusion_stage\.layers\.0\.residual_layer1\.")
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
        self._placed_blocks = set(map(_block, self._placed))
        self._is_known_text_model = matching.family.is_known and any(map(roles.is_token_embedding, claimed))
        self._patterns = set(map(name_pattern, self._placed))
        # An encoder and a decoder may have equal tables, and a file of one then holds those of both.
        self._towers = {_tower(name) for name in claimed if not roles.is_embedding(parent(name))}
        self._heads = set(map(task_head, self._placed))
        matrices = (match.candidate.name for match in matching.matches.values() if match.slot.role is Role.MATRIX)
        self._has_tied_head = any(map(roles.is_token_embedding, matrices))
        self._spare = [slot for slot in matching.unmatched if slot.constant.size > 1]
        self._spare_shapes = {slot.shape for slot in self._spare}
        self._has_hidden_weights = _has_hidden_weights(self._spare, matching.layers)
        shapes = {tensor.shape for tensor in self._unclaimed}
        self._twins = {
            _fingerprint(each): each for each in map(parameters.__getitem__, claimed) if each.shape in shapes
        }

    def absent(self) -> Iterator[Unpaired]:
        misshapen = {tensor.name: ruling for tensor, ruling in self._misshapen()}
        for tensor in self._unclaimed:
            yield misshapen.get(tensor.name) or self._rule(tensor)

    def added(self) -> Iterator[Unpaired]:
        matched = {slot.layer for slot in self._matching.matches}
        quantizer = quantizer_of(self._matching.layers)
        for slot in {slot.constant.stored: slot for slot in self._spare}.values():
            # It has no source to be weighed by, so it counts as the float32 tensor that it stands for.
            line = Line(slot.name, slot.constant.size, 4 * slot.constant.size, is_matrix=slot.is_layer_weight)
            is_layer_bias = slot.role is Role.BIAS and slot.layer.weight is not None and slot.layer in matched
            if slot.is_layer_weight:
                is_foreign = self._was_trained(slot)
            elif is_layer_bias and not _changes_nothing(slot):
                is_foreign = not (quantizer.corrects_biases and quantizer.is_calibrated())
            elif _is_vector_of_a_module(slot) and not _changes_nothing(slot):
                is_foreign = True
            else:
                continue
            # A tensor that was not found may be this one, or have been folded into it.
            if is_foreign and self._is_whole_source and self._claimed and not self._lost:
                message = f"{slot.node.label} applies it, and it matches no tensor of the checkpoint"
                yield Unpaired(line, True, message, rule=WEIGHT_NOT_IN_CHECKPOINT)
            else:
                yield Unpaired(line, matters=None)

    def _was_trained(self, slot: Slot) -> bool:
        """Tell a module's weight from a matrix that the model computes, such as a bank of filters."""
        is_parameter = any(map(_is_named_as_parameter, slot.layer.constants))
        return slot.role is not Role.TABLE and (is_parameter or slot.shape in self._shapes_of_heads)

    @cached_property
    def _shapes_of_heads(self) -> set[Shape]:
        """Those of the heads that the model does without, unless they are square, as many other matrices are."""
        shapes = (
            squeezed(tensor.shape) for tensor in self._unclaimed if task_head(tensor.name) and len(tensor.shape) == 2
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
        return self._placed_blocks - lacking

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
        # LLaVA and its kin read their vision tower before its last block.
        may_be_past_the_end = "vision_tower." in tensor.name and _block(tensor.name) not in self._placed_blocks
        if name_pattern(tensor.name) in self._patterns and not may_be_past_the_end:
            return Unpaired(line, True, "no node holds it, though other layers have theirs")
        return Unpaired(line, None, "no node holds it, and whether the model needs it is not known")

    def _is_needed_norm(self, tensor: Tensor) -> bool:
        """An image model may be read before its last norm. A block whose matrices are all there runs its norms too."""
        name = tensor.name
        is_norm = len(tensor.shape) == 1 and _NORM.search(leaf(parent(name))) is not None
        may_be_skipped = not _block(name) and (roles.serves_another_modality(name) or not self._is_known_text_model)
        return is_norm and _block(name) in self._whole_blocks and not may_be_skipped

    def _is_not_needed(self, tensor: Tensor) -> bool:
        name = tensor.name
        is_cached = _CACHED_CROSS_ATTENTION.search(name) and name_pattern(name) not in self._patterns
        is_in_another_file = _tower(name) and _tower(name) not in self._towers
        if is_cached or is_in_another_file or self._is_of_unused_head(name) or _NEVER_RUN.search(name):
            return True
        twin = self._twins.get(_fingerprint(tensor))
        return (twin is not None and twin.same_bytes(tensor)) or _is_neutral(tensor, self._matching.family)

    def _is_of_unused_head(self, name: str) -> bool:
        """A model that was exported for another task does without a head, but not without a part of one.

        transformers 4 ties the output head by the config alone, and version 5 only if the stored values agree.
        """
        head = task_head(name)
        is_replaced = self._has_tied_head and roles.is_tied_copy(name)
        return bool(head) and head not in self._heads and not is_replaced

    def _may_be_hidden(self, tensor: Tensor) -> bool:
        """A constant that matched nothing may be this tensor after an optimizer's folding."""
        return self._has_hidden_weights or squeezed(tensor.shape) in self._spare_shapes


def _has_hidden_weights(spare: list[Slot], layers: Layers) -> bool:
    """Tell whether the model has weights that were not recognized, such as those of a fused operator or a function."""
    is_fused = any(slot.is_layer_weight or slot.constant.is_quantized or len(slot.shape) > 2 for slot in spare)
    has_unknown_codes = any(not each.is_weight for layer in layers.all for each in layer.operands.values())
    return is_fused or has_unknown_codes or bool(layers.model.proto.functions)


def _is_neutral(tensor: Tensor, family: Family) -> bool:
    """Optimizers drop an Add of zeros and a Mul by ones."""
    if len(tensor.shape) > 1:
        return False
    adds = tensor.name.endswith(("bias", "beta", "running_mean"))
    return tensor.is_all(0 if adds else 1 - min(family.gain_offsets(tensor.name)))


def _changes_nothing(slot: Slot) -> bool:
    """Exporters give a norm ones and zeros for the tensors that it has not, and a Gemm zeros."""
    return slot.encoded is not None and slot.encoded.values().is_all(0 if slot.role is Role.BIAS else 1)


def _is_vector_of_a_module(slot: Slot) -> bool:
    return slot.role in (Role.GAIN, Role.BIAS) and len(slot.shape) == 1 and _is_named_as_parameter(slot.constant)


def _is_named_as_parameter(constant: Constant) -> bool:
    return tensor_stem(constant.stored.name).endswith((".weight", ".bias"))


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
