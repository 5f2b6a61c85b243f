"""Decides which of the checkpoint's tensors each slot of an export should hold. It judges nothing.

A name says where a tensor belongs, so it goes first: values alone would not notice two weights that changed places.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from validator.bridges.onnx.batch_norms import BatchNorm, BatchNorms, folded_bias, folded_weight
from validator.bridges.onnx.candidates import Candidate, find_candidates
from validator.bridges.onnx.names import NameIndex, module_path
from validator.bridges.onnx.search import Search
from validator.bridges.onnx.slots import Role, Slot, find_slots
from validator.bridges.parameters import INPUT_EMBEDDING, OUTPUT_HEAD, TASK_HEAD
from validator.bridges.samples import MAX_DISTANCE
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.match.layers import Layer, Layers
from validator.steps.side_files.config import ModelConfig
from validator.tensors.lazy import Shape
from validator.tensors.tensor import Tensor


class Basis(Enum):
    """What a match rests on."""

    NAME = auto()
    """The constant's name, its node's module, or the match of its layer's other constant."""
    VALUE = auto()
    """Its values, which fit no other candidate."""
    SHARED_VALUE = auto()
    """Its values, which fit several candidates: a tied embedding, or norms that are all ones."""
    ELIMINATION = auto()
    """Its values fit nothing, and just as many tensors as slots of its shape are left."""
    GUESS = auto()


@dataclass(frozen=True)
class Match:
    slot: Slot
    candidate: Candidate
    basis: Basis


class Matching:
    def __init__(self, layers: Layers, parameters: Mapping[str, Tensor], config: ModelConfig) -> None:
        self.layers = layers
        self.slots = list(find_slots(layers))
        self.uses = Counter(slot.constant.stored for slot in self.slots)
        """How many slots read each stored constant. Exporters store equal tensors once."""
        self.matches: dict[Slot, Match] = {}
        self._parameters = parameters
        self._config = config
        candidates = find_candidates(parameters, config)
        self.names = NameIndex(candidates)
        self._search = Search(candidates, config)
        self._norms = BatchNorms(parameters, config)
        self._heads = [candidate for candidate in candidates if OUTPUT_HEAD.search(candidate.name)]
        self._first_bias: dict[Layer, Slot] = {}
        self._by_module: dict[tuple[str, Role, Shape], set[Value]] = {}
        for slot in self.slots:
            self._by_module.setdefault(_place(slot), set()).add(slot.constant.stored)
            if slot.role is Role.BIAS and slot.layer.weight:
                self._first_bias.setdefault(slot.layer, slot)

        for slot in self.slots:
            if slot not in self.matches:
                self._match(slot)
        self._match_leftovers()
        self.spare_gains: dict[Node | None, Slot] = {
            slot.node: slot for slot in self.unmatched if slot.layer.kind in traits.SCALINGS and slot.role is Role.GAIN
        }
        """The Mul and Div nodes whose constant comes from no tensor of the checkpoint."""

    @property
    def unmatched(self) -> list[Slot]:
        return [slot for slot in self.slots if slot not in self.matches]

    def claimed(self) -> set[str]:
        """Name the checkpoint's tensors that went into some slot."""
        return {tensor.name for match in self.matches.values() for tensor in match.candidate.sources}

    def _match(self, slot: Slot) -> None:
        named = self._named(slot)
        if self._may_have_norm_folded_in(slot) and self._match_with_norm(slot, named):
            return
        if len(named) == 1:
            self._record(slot, named[0], Basis.NAME)
        elif found := self._search.nearest(slot, named):
            self._record(slot, found.candidate, Basis.NAME)
        elif found := self._search.by_value(slot):
            basis = Basis.VALUE if found.is_unique else Basis.SHARED_VALUE
            self._record(slot, self._head_instead_of_embedding(slot, found.candidate), basis)

    def _named(self, slot: Slot) -> list[Candidate]:
        """List the candidates that a name puts in this slot. A node's module outranks its constant's own name."""
        by_constant = self._search.fitting(self.names.by_constant(slot), slot)
        # A bare Mul or Add may lie in a module without being its weight or bias.
        if by_constant and slot.layer.kind in ("Mul", "Add"):
            return by_constant
        by_module = [] if self._has_rival(slot) else self._search.fitting(self.names.by_module(slot), slot)
        agreed = [candidate for candidate in by_constant if any(candidate.name == other.name for other in by_module)]
        return agreed or by_module or by_constant or self._named_by_bias(slot)

    def _has_rival(self, slot: Slot) -> bool:
        """GroupNorm is exported with two gains, one of them all ones. Its module does not say which is its weight."""
        return not slot.is_layer_weight and len(self._by_module[_place(slot)]) > 1

    def _named_by_bias(self, slot: Slot) -> list[Candidate]:
        """Exporters rename a matrix when they transpose it, but its bias keeps the module's name."""
        bias = self._first_bias.get(slot.layer)
        if bias is None or not slot.is_layer_weight or self.uses[bias.constant.stored] > 1:
            return []
        modules = [
            each.name.removesuffix("bias") for each in self.names.by_constant(bias) if each.name.endswith("bias")
        ]
        return self._search.fitting((each for module in modules for each in self.names.find(module + "weight")), slot)

    def _head_instead_of_embedding(self, slot: Slot, candidate: Candidate) -> Candidate:
        """A Linear layer may hold the embedding only in a model that ties the two."""
        is_tied = self._config.values.get("tie_word_embeddings") is not False
        if is_tied or slot.role is not Role.MATRIX or not INPUT_EMBEDDING.search(candidate.name):
            return candidate
        return next(iter(self._search.fitting(self._heads, slot)), candidate)

    def _record(self, slot: Slot, candidate: Candidate, basis: Basis) -> None:
        """Match a slot, and the bias of its layer to the bias of the same module."""
        self.matches[slot] = Match(slot, candidate, basis)
        bias = self._first_bias.get(slot.layer)
        if bias is None or bias in self.matches or basis not in (Basis.NAME, Basis.VALUE):
            return
        name = candidate.name.removesuffix("weight") + "bias"
        own = [each for each in self._search.fitting(self.names.find(name), bias) if each.name == name]
        if own:
            self.matches[bias] = Match(bias, own[0], Basis.NAME)

    def _may_have_norm_folded_in(self, slot: Slot) -> bool:
        if not self._norms or slot.role not in (Role.KERNEL, Role.MATRIX):
            return False
        reader = self.layers.reader(slot.layer.output)
        return reader is None or reader[0].op != "BatchNormalization"

    def _match_with_norm(self, slot: Slot, named: Sequence[Candidate]) -> bool:
        """Match a weight and its bias to a layer and the BatchNorm after it, unless the layer alone fits better."""
        kernels = named or self._search.of_shape(slot)
        options = [(kernel, norm) for kernel in kernels for norm in self._norms.near(_module(kernel), slot.shape[0])]
        if not options:
            return False
        weights = [folded_weight(kernel, norm) for kernel, norm in options]
        distances = self._search.distances(slot, weights)
        alone = self._search.distances(slot, kernels).min()
        bias = self._first_bias.get(slot.layer)
        if bias and bias.shape != slot.shape[:1]:
            return False
        fits = distances.min() < MAX_DISTANCE
        # Folding makes a bias. So a layer that has one, where the checkpoint has none, was meant to be folded.
        gained_bias = bias is not None and not any(map(self._bias_of, kernels))
        is_folded = (fits and distances.min() <= alone) or (gained_bias and (fits or alone >= MAX_DISTANCE))
        if not is_folded or not (fits or named):
            return False

        biases = [self._folded_bias(kernel, norm, slot) for kernel, norm in options]
        if bias:  # it is stored more finely than the weights, so it tells two epsilons apart
            distances = distances + self._search.distances(bias, biases).clip(max=MAX_DISTANCE)
        best = int(distances.argmin()) if fits else 0
        basis = Basis.NAME if named else Basis.VALUE
        self.matches[slot] = Match(slot, weights[best], basis)
        if bias:
            self.matches[bias] = Match(bias, biases[best], basis)
        return True

    def _bias_of(self, kernel: Candidate) -> Tensor | None:
        return self._parameters.get(f"{_module(kernel)}.bias")

    def _folded_bias(self, kernel: Candidate, norm: BatchNorm, slot: Slot) -> Candidate:
        bias = self._bias_of(kernel)
        return folded_bias(bias if bias and bias.shape == slot.shape[:1] else None, norm)

    def _match_leftovers(self) -> None:
        """Pair anonymous weights that resemble nothing with the tensors that nothing else stands for."""
        leftovers: dict[tuple[Shape, Role], list[Slot]] = {}
        for slot in self.unmatched:
            if slot.is_layer_weight:
                leftovers.setdefault((slot.shape, slot.role), []).append(slot)
        claimed = self.claimed()
        for slots in leftovers.values():
            pool = [each for each in self._search.of_shape(slots[0]) if _is_free(each, claimed)]
            basis = Basis.ELIMINATION if len(pool) == len(slots) else Basis.GUESS
            for slot in slots:
                if found := self._search.nearest(slot, pool):
                    self._record(slot, found.candidate, basis)
                    pool.remove(found.candidate)
                    claimed.update(tensor.name for tensor in found.candidate.sources)


def _place(slot: Slot) -> tuple[str, Role, Shape]:
    return module_path(slot.node), slot.role, slot.shape


def _module(candidate: Candidate) -> str:
    return candidate.name.rpartition(".")[0]


def _is_free(candidate: Candidate, claimed: set[str]) -> bool:
    is_optional = TASK_HEAD.search(candidate.name) and not OUTPUT_HEAD.search(candidate.name)
    return not is_optional and claimed.isdisjoint(tensor.name for tensor in candidate.sources)
