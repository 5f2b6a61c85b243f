"""Which terms of the source a term of the quantized model may equal: those that need no layer it has yet to reach."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from math import prod

from validator.formats.onnx.equivalence.clamps import is_clamp
from validator.formats.onnx.equivalence.evaluation.call import NotEvaluated
from validator.formats.onnx.equivalence.evaluation.simulation import Simulation
from validator.formats.onnx.equivalence.terms import TensorType, Term
from validator.formats.onnx.equivalence.view.builder import View

# A value is held against this many of the source's, the latest of its type. That keeps the comparison linear.
_CANDIDATES = 48


class Frontier:
    """It is built when the first term fails to match by structure, so identical graphs never pay for it."""

    def __init__(self, source: View, shared_weights: Container[Term], simulation: Simulation) -> None:
        self._simulation = simulation
        self._readers: dict[Term, list[Term]] = {}
        self._waiting: dict[Term, int] = {}
        """How many inputs of each term are not ready. A layer also waits to be reached."""
        self._layers: dict[Term, dict[Term, None]] = {}
        """For each shared weight, its layers that were not reached yet, in order."""
        self._ready = deque(source.inputs.values())
        self._types: dict[Term, TensorType] = {}
        """Of the ready terms."""
        self._by_type: dict[TensorType, deque[Term]] = {}
        self._by_size: dict[int, deque[Term]] = {}
        self._clamps: deque[Term] = deque(maxlen=_CANDIDATES)
        for term in source.terms:
            computed = {given for given in term.operands if given.inputs}
            for given in computed:
                self._readers.setdefault(given, []).append(term)
            self._waiting[term] = len(computed)
            if (weight := term.weight) is not None and weight in shared_weights:
                self._layers.setdefault(weight, {})[term] = None
                self._waiting[term] += 1
            elif not computed:
                self._ready.append(term)

    def next_layer(self, weight: Term) -> Term | None:
        """Return the first layer with this weight that was not reached yet."""
        return next(iter(self._layers.get(weight, ())), None)

    def reach(self, layer: Term) -> None:
        unreached = self._layers.get(layer.weight or layer, {})
        if layer in unreached:
            del unreached[layer]
            self._release(layer)

    def candidates(self, probe: Term) -> list[Term]:
        """Return the ready terms of a probe's type: those that read its first input, then the latest of all.

        Raises NotEvaluated.
        """
        wanted = self._simulation.type_of(probe)
        self._advance()
        readers = self._readers.get(probe.input(0) or probe, [])[:_CANDIDATES]
        siblings = [term for term in readers if self._types.get(term) == wanted]
        return list(dict.fromkeys([*siblings, *reversed(self._by_type.get(wanted, deque()))]))

    def of_size(self, size: int) -> list[Term]:
        """Return the latest ready terms with this many elements, the latest first."""
        self._advance()
        return list(reversed(self._by_size.get(size, ())))

    def clamps(self, size: int) -> Iterator[Term]:
        """Yield the unmatched ready clamps with this many elements, the latest first."""
        self._advance()
        for clamp in reversed(self._clamps):
            if clamp not in self._simulation.matched and prod(self._simulation.type_of(clamp).shape) == size:
                yield clamp

    def _advance(self) -> None:
        while self._ready:
            term = self._ready.popleft()
            with suppress(NotEvaluated):
                found = self._types[term] = self._simulation.type_of(term)
                self._by_type.setdefault(found, deque(maxlen=_CANDIDATES)).append(term)
                self._by_size.setdefault(prod(found.shape), deque(maxlen=_CANDIDATES)).append(term)
                if is_clamp(term):
                    self._clamps.append(term)
            for reader in self._readers.get(term, ()):
                self._release(reader)

    def _release(self, term: Term) -> None:
        self._waiting[term] -= 1
        if not self._waiting[term]:
            self._ready.append(term)
