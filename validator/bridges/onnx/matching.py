"""Decides which of the checkpoint's tensors each slot of an export should hold. It judges nothing.

A name says where a tensor belongs, so it goes first: values alone would not notice two weights that changed places.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from validator.architectures.config import ModelConfig
from validator.architectures.families import family_of
from validator.architectures.roles import is_tied_copy, is_token_embedding, task_head
from validator.bridges.onnx.batch_norms import BatchNorms
from validator.bridges.onnx.candidates import Candidate, find_candidates
from validator.bridges.onnx.folding import Folds
from validator.bridges.onnx.names import NameIndex, module_path
from validator.bridges.onnx.search import Search
from validator.bridges.onnx.slots import Role, Slot, find_slots
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.match.layers import Layer, Layers
from validator.tensors.lazy import Shape
from validator.tensors.tensor import Tensor

_TABLE = re.compile(r"emb|wte|wpe|shared|position|table|codebook")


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
        self.family = family_of(config)
        self._is_tied = self.family.ties_head(config)
        norms = BatchNorms(parameters, config)
        candidates = [*find_candidates(parameters, config), *norms.frozen()]
        self.names = NameIndex(candidates)
        self._search = Search(candidates, config)
        self._folds = Folds(layers, parameters, norms, self._search)
        self._heads = [candidate for candidate in candidates if _is_output_head(candidate.name)]
        self._first_bias = _first_biases(self.slots)
        self._by_place = _constants_by_place(self.slots)

        for slot in self.slots:
            if slot not in self.matches:
                self._match(slot)
        self._match_leftovers()

    @cached_property
    def spare_gains(self) -> dict[Node | None, Slot]:
        """The Mul and Div nodes whose constant comes from no tensor of the checkpoint."""
        gains = (slot for slot in self.unmatched if slot.role is Role.GAIN)
        return {slot.node: slot for slot in gains if slot.layer.kind in traits.SCALINGS}

    @property
    def unmatched(self) -> list[Slot]:
        return [slot for slot in self.slots if slot not in self.matches]

    def claimed(self) -> set[str]:
        """Name the checkpoint's tensors that went into some slot."""
        return {tensor.name for match in self.matches.values() for tensor in match.candidate.sources}

    def placed(self) -> set[str]:
        """Name those of the claimed tensors whose slot is more than a guess."""
        known = (match for match in self.matches.values() if match.basis is not Basis.GUESS)
        return {tensor.name for match in known for tensor in match.candidate.sources}

    def _match(self, slot: Slot) -> None:
        named = self._named(slot)
        if self._match_with_norm(slot, named):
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
        # A bare Mul or Add may apply a parameter that is neither its module's weight nor its bias, as a layer scale is.
        is_bare = slot.layer.kind in ("Mul", "Add")
        if is_bare and by_constant and not by_constant[0].name.endswith((".weight", ".bias")):
            return by_constant
        by_module = [] if self._has_rival(slot) else self._search.fitting(self.names.by_module(slot), slot)
        in_module = {candidate.name for candidate in by_module}
        agreed = [candidate for candidate in by_constant if candidate.name in in_module]
        return agreed or by_module or by_constant or self._named_by_bias(slot)

    def _has_rival(self, slot: Slot) -> bool:
        """GroupNorm is exported with two gains, one of them all ones. Its module does not say which is its weight."""
        return not slot.is_layer_weight and len(self._by_place[_place(slot)]) > 1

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
        if self._is_tied or slot.role is not Role.MATRIX or not is_token_embedding(candidate.name):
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

    def _match_with_norm(self, slot: Slot, named: Sequence[Candidate]) -> bool:
        """Match a weight and its bias to a layer with a BatchNorm folded in, if that is what they are."""
        bias = self._first_bias.get(slot.layer)
        if not self._folds.may_have_one(slot, bias):
            return False
        fold = self._folds.choose(slot, bias, named or self._search.of_shape(slot))
        if fold is None or not (fold.fits or named):
            return False
        basis = Basis.NAME if named else Basis.VALUE
        self.matches[slot] = Match(slot, fold.weight, basis)
        if bias:
            self.matches[bias] = Match(bias, fold.bias, Basis.NAME)
        return True

    def _match_leftovers(self) -> None:
        """Pair anonymous weights that resemble nothing with the tensors that nothing else stands for."""
        leftovers: dict[tuple[Shape, Role], list[Slot]] = {}
        for slot in self.unmatched:
            if slot.is_layer_weight:
                leftovers.setdefault((slot.shape, slot.role), []).append(slot)
        claimed = self.claimed()
        for slots in leftovers.values():
            pool = [each for each in self._search.of_shape(slots[0]) if _is_free(each, claimed)]
            if slots[0].role is Role.TABLE:  # a table may be computed, as sinusoidal positions are
                pool = [each for each in pool if _TABLE.search(each.name)]
            basis = Basis.ELIMINATION if len(pool) == len(slots) else Basis.GUESS
            for slot in slots:
                if found := self._search.nearest(slot, pool):
                    self._record(slot, found.candidate, basis)
                    pool.remove(found.candidate)
                    claimed.update(tensor.name for tensor in found.candidate.sources)


def _first_biases(slots: Sequence[Slot]) -> dict[Layer, Slot]:
    biases = [slot for slot in slots if slot.role is Role.BIAS and slot.layer.weight]
    return {slot.layer: slot for slot in reversed(biases)}


def _constants_by_place(slots: Sequence[Slot]) -> dict[tuple[str, Role, Shape], set[Value]]:
    found: dict[tuple[str, Role, Shape], set[Value]] = {}
    for slot in slots:
        found.setdefault(_place(slot), set()).add(slot.constant.stored)
    return found


def _place(slot: Slot) -> tuple[str, Role, Shape]:
    return module_path(slot.node), slot.role, slot.shape


def _is_output_head(name: str) -> bool:
    return is_tied_copy(name) and not is_token_embedding(name)


def _is_free(candidate: Candidate, claimed: set[str]) -> bool:
    is_optional = task_head(candidate.name) and not _is_output_head(candidate.name)
    return not is_optional and claimed.isdisjoint(tensor.name for tensor in candidate.sources)
