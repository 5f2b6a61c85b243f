"""Works out the types and values of terms on demand, for one trial."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from math import prod

import numpy as np

from validator.formats.onnx.equivalence import terms
from validator.formats.onnx.equivalence.evaluation import attributes, reference, samples, shapes
from validator.formats.onnx.equivalence.evaluation.call import Call, NotEvaluated, TooLargeToEvaluate
from validator.formats.onnx.equivalence.evaluation.cost import WORK_PER_CALL, Budget, check_size
from validator.formats.onnx.equivalence.evaluation.kernels import KERNELS, checked_indices
from validator.formats.onnx.equivalence.evaluation.samples import Inputs
from validator.formats.onnx.equivalence.terms import FLOAT, INTEGER, Form, Literal, TensorType, Term
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.system.limits import MAX_RANK
from validator.tensors.lazy import Array, whole

# How many bytes of values are kept. Older ones are computed again if they are needed.
_KEPT_BYTES = 96 * 2**20
# A shared matrix with more elements than this is not read. Both sides multiply by one seeded matrix of low rank.
_LARGEST_READ_MATRIX = 2**16
_STAND_IN_RANK = 16
# A table with more elements than this is read a row at a time.
_LARGEST_READ_TABLE = 2**18
# What numpy raises for attributes or inputs that a kernel was not written for.
_KERNEL_ERRORS = (ValueError, IndexError, KeyError, TypeError, AttributeError, ArithmeticError)


class Simulation:
    """`type_of` and `value_of` raise NotEvaluated."""

    def __init__(self, inputs: Inputs, shared: Container[Term], budget: Budget) -> None:
        self.matched: set[Term] = set()
        """Source terms that the quantized model has too. A layer among them is not run: its result is made up."""
        self.length = inputs.trial.length
        """Of a sequence whose length the model leaves open."""
        self._inputs = inputs
        self._shared_weights = shared
        self._budget = budget
        self._types: dict[Term, TensorType | NotEvaluated] = dict(inputs.types)
        self._inferred: dict[Hashable, TensorType] = {}
        self._values: OrderedDict[Term, Array] = OrderedDict()
        self._kept_bytes = 0
        self._failures: dict[Term, NotEvaluated] = {}
        self._made_up: dict[Term, bool] = {}
        self._starts: dict[Term, Array] = {}

    def from_corners(self, corners: Mapping[Term, TensorType]) -> Simulation:
        """Return a simulation that starts from these terms, at these sizes: their corners, or else noise."""
        small = Simulation(self._inputs, (), self._budget.reserve)
        small._types = dict(corners)
        for term, corner in corners.items():
            small._made_up[term] = False
            if term.literal is not None:
                continue
            try:
                small._starts[term] = self.value_of(term)[tuple(map(slice, corner.shape))]
            except TooLargeToEvaluate:
                if corner.dtype != FLOAT:
                    raise
                small._made_up[term] = True
        return small

    def type_of(self, term: Term) -> TensorType:
        if term not in self._types:
            _resolve(term, self._types.__contains__, self._typed_from, self._settle_type)
        found = self._types[term]
        if isinstance(found, NotEvaluated):
            raise found.with_traceback(None)
        return found

    def value_of(self, term: Term) -> Array:
        self.type_of(term)
        if not self._is_settled(term):
            _resolve(term, self._is_settled, self._computed_from, self._settle_value)
        return self._held(term)

    def is_at_hand(self, term: Term) -> bool:
        return term in self._values

    def _is_settled(self, term: Term) -> bool:
        if term in self._values:
            self._values.move_to_end(term)
            return True
        return term in self._failures

    def _held(self, term: Term) -> Array:
        if term in self._failures:
            raise self._failures[term].with_traceback(None)
        return self._values[term]

    def _typed_from(self, term: Term) -> Iterable[Term | None]:
        if term.op == "If":
            return self._taken_branch(term)
        if term.op in (terms.BODY_INPUT, *traits.CONTROL_FLOW):
            return [_stand_in(term)]
        return term.inputs

    def _taken_branch(self, choice: Term) -> list[Term | None]:
        """Return what an If needs next: its condition, and once that is typed, the branch that it takes."""
        condition = choice.input(0)
        if condition is None or condition not in self._types:
            return [condition]
        try:
            return [choice.input(1 if self.value_of(condition).any() else 2)]
        except NotEvaluated:
            return [condition]

    def _settle_type(self, term: Term) -> None:
        try:
            self._types[term] = self._infer(term)
        except NotEvaluated as failure:
            failure.term = failure.term or term
            self._types[term] = failure

    def _infer(self, term: Term) -> TensorType:
        if term.literal is not None:
            return term.literal.type
        if term.op == terms.UNDEFINED:
            raise NotEvaluated(f"{term.label} has no value that can be read")
        if term.op == terms.INPUT:
            raise NotEvaluated(f"{term.label} is not a numeric tensor of known rank")
        if term.op in (terms.BODY_INPUT, *traits.CONTROL_FLOW):
            return self._control_flow_type(term)
        types = tuple([self.type_of(given) if given else None for given in term.inputs])
        if term.op in reference.SHAPED_BY_VALUES and not term.form.domain:
            if not term.input(0):
                raise NotEvaluated(f"this {term.op} cannot be evaluated")
            inputs = [self.value_of(given) if given else None for given in term.inputs]
            result = self._run(Call(term.form, inputs, term.slot, ()))
            return TensorType(result.shape, FLOAT if result.dtype.kind == "f" else INTEGER)
        values = {
            index: self._setting(given) for index in shapes.shaping_inputs(term.form) if (given := term.input(index))
        }
        key = (term.form, term.slot, types, *(array.tobytes() for array in values.values()))
        if key not in self._inferred:
            self._budget.spend(WORK_PER_CALL)
            self._inferred[key] = _bounded(shapes.result_type(term.form, types, values, term.slot))
        return self._inferred[key]

    def _setting(self, term: Term) -> Array:
        if prod(self.type_of(term).shape) > WORK_PER_CALL:
            raise NotEvaluated(f"{term.label} is too long for a shape")
        return self.value_of(term)

    def _control_flow_type(self, term: Term) -> TensorType:
        if term.op == terms.BODY_INPUT and not term.in_source:
            raise NotEvaluated(f"the {term.form.attributes['owner']} starts from other values than the source's")
        if term.op == "If" and term.inputs[0] is not None:
            self.value_of(term.inputs[0])
        (origin,) = self._typed_from(term)
        if origin is not None:
            found = self.type_of(origin)
            return found._replace(shape=found.shape[1:]) if _is_scanned(term) else found
        if term.op == terms.BODY_INPUT and term.form.attributes["owner"] == "Loop" and term.slot < 2:
            return TensorType((), (INTEGER, terms.BOOL)[term.slot])
        raise NotEvaluated(f"this {term.form.attributes.get('owner', term.op)} cannot be evaluated")

    def _computed_from(self, term: Term) -> Iterable[Term | None]:
        if term.op in traits.SHAPE_ONLY or term in self._starts or self._is_made_up(term):
            return ()
        if term.op in (terms.BODY_INPUT, *traits.CONTROL_FLOW):
            return self._typed_from(term)
        unread = self._unread_constant(term)
        return [given for given in term.inputs if given is not unread]

    def _is_made_up(self, term: Term) -> bool:
        """Decide, once and for all, whether a term gets seeded values in place of its own."""
        if term not in self._made_up:
            is_free = term.op == terms.BODY_INPUT or (term in self.matched and _is_costly_or_unknown(term))
            self._made_up[term] = is_free and self.type_of(term).dtype == FLOAT
        return self._made_up[term]

    def _unread_constant(self, term: Term) -> Term | None:
        """Return the large weight or table that a term does not read whole."""
        if term.op == "MatMul":
            weight = term.input(1)
            if weight is not None and weight in self._shared_weights:
                shape = self.type_of(weight).shape
                return weight if len(shape) == 2 and prod(shape) > _LARGEST_READ_MATRIX else None
        table = term.input(0)
        is_lookup = term.op == "Gather" and not term.form.domain and term.form.attributes["axis"] == 0
        if is_lookup and table and table.literal and prod(table.literal.type.shape) > _LARGEST_READ_TABLE:
            return table
        return None

    def _settle_value(self, term: Term) -> None:
        try:
            found = self.type_of(term)
            check_size(found.shape)
            self._keep(term, self._checked(term, found))
        except NotEvaluated as failure:
            failure.term = failure.term or term
            self._failures[term] = failure

    def _checked(self, term: Term, found: TensorType) -> Array:
        try:
            value = np.asarray(self._compute(term, found))
        except DECODE_ERRORS as error:
            raise NotEvaluated(f"a constant cannot be decoded: {error}") from None
        except _KERNEL_ERRORS as error:
            raise NotEvaluated(f"this {term.op} cannot be evaluated") from error
        if value.shape != found.shape:
            raise NotEvaluated(f"this {term.op} cannot be evaluated")
        return value.astype(found.dtype, copy=False)

    def _keep(self, term: Term, value: Array) -> None:
        while self._kept_bytes > _KEPT_BYTES:
            self._kept_bytes -= self._values.popitem(last=False)[1].nbytes
        self._values[term] = value
        self._kept_bytes += value.nbytes

    def _compute(self, term: Term, found: TensorType) -> Array:
        if term in self._starts:
            return self._starts[term]
        if not prod(found.shape):
            return np.zeros(found.shape)
        if not term.inputs or self._is_made_up(term):
            self._budget.spend(WORK_PER_CALL + prod(found.shape))
        if term.literal is not None:
            values = term.literal.open()
            return values.array() if found == term.literal.type else values.full(whole(found.shape))
        if self._is_made_up(term):
            return samples.floats(found.shape, term.index, self._inputs.trial.spread)
        if term.op == terms.INPUT:
            return self._inputs.value_of(term)
        if term.op in (terms.BODY_INPUT, *traits.CONTROL_FLOW):
            return self._control_flow_value(term, found)
        if term.op in traits.SHAPE_ONLY:
            shape = self.type_of(term.operands[0]).shape
            span = slice(term.form.attributes.get("start"), term.form.attributes.get("end"))
            return np.array(shape[span] if term.op == "Shape" else prod(shape))
        unread = self._unread_constant(term)
        if unread is not None and unread.literal is not None:
            return self._without_reading(term, unread, unread.literal)
        return self._run(
            Call(term.form, [self._held(given) if given else None for given in term.inputs], term.slot, found.shape)
        )

    def _control_flow_value(self, term: Term, found: TensorType) -> Array:
        (origin,) = self._typed_from(term)
        if origin is None:
            return np.ones(found.shape)
        if term.op not in ("If", terms.BODY_INPUT):
            raise NotEvaluated(f"a {term.op} is compared by its body, and is not run")
        value: Array = self._held(origin)[0] if _is_scanned(term) else self._held(origin)
        return value

    def _without_reading(self, term: Term, constant: Term, literal: Literal) -> Array:
        rows, *rest = literal.type.shape
        if term.op == "MatMul":
            data = self._held(term.operands[0])
            check_size((max(rows, *rest), _STAND_IN_RANK))
            check_size((data.size // rows, _STAND_IN_RANK))
            generator = np.random.default_rng(constant.index)
            down = generator.standard_normal((rows, _STAND_IN_RANK), np.float32) / np.float32(rows**0.5)
            up = generator.standard_normal((_STAND_IN_RANK, *rest), np.float32) / np.float32(_STAND_IN_RANK**0.5)
            self._budget.spend(WORK_PER_CALL + data.size + down.size + up.size + data.size // rows * prod(rest))
            product: Array = data @ down @ up
            return product
        indices = checked_indices(self._held(term.operands[1]), rows)
        wanted, places = np.unique(indices, return_inverse=True)
        self._budget.spend(WORK_PER_CALL * len(wanted) + indices.size * prod(rest))
        table = literal.open()
        picked = [table.full(((row, row + 1), *whole(tuple(rest)))) for row in wanted.tolist()]
        return np.concatenate(picked).take(places.reshape(indices.shape), 0)

    def _run(self, call: Call) -> Array:
        form = call.form
        if obstacle := _obstacle(form):
            raise NotEvaluated(obstacle)
        with self._budget.running(call):
            if kernel := KERNELS.get((form.domain, form.op)):
                return kernel(call)
            return reference.evaluate(form, call.inputs, call.slot)


def _obstacle(form: Form) -> str | None:
    """Say why an operator is never evaluated, if it is not."""
    if (form.domain, form.op) not in KERNELS and (form.domain or form.op not in reference.WORK_PER_ELEMENT):
        return f"the operator {form.op} cannot be evaluated"
    if name := attributes.unfollowed(form):
        return f"a {form.op} with this {name} cannot be evaluated"
    return None


def _resolve(
    root: Term,
    is_done: Callable[[Term], bool],
    needs: Callable[[Term], Iterable[Term | None]],
    settle: Callable[[Term], None],
) -> None:
    """Settle a term after all that it needs. Graphs are too deep for recursion."""
    stack = [root]
    while stack:
        term = stack[-1]
        missing = [] if is_done(term) else [given for given in needs(term) if given is not None and not is_done(given)]
        if missing:
            stack.extend(missing)
        elif not is_done(stack.pop()):
            settle(term)


def _bounded(found: TensorType) -> TensorType:
    if len(found.shape) > MAX_RANK or prod(filter(None, found.shape)) >= 2**40:
        raise NotEvaluated("a tensor is too large to evaluate")
    return found


def _is_costly_or_unknown(term: Term) -> bool:
    if term.op == "If" or term.op in traits.SHAPE_ONLY or not term.inputs:
        return False
    return term.weight is not None or term.op in traits.RECURRENCES or _obstacle(term.form) is not None


def _stand_in(term: Term) -> Term | None:
    """Return the term whose type a body's input has, or a state that Loop or Scan puts out."""
    attributes = term.form.attributes
    if term.op == terms.BODY_INPUT:
        is_known = attributes["owner"] in traits.CONTROL_FLOW and not any(attributes.get("scan_input_axes", ()))
        return term.input(0) if is_known else None
    count = attributes["input_count"]
    if term.op == "Loop":
        return term.input(count + 1 + term.slot) if term.slot < count - 2 else None
    return term.input(count + term.slot) if term.slot < count - attributes.get("num_scan_inputs", count) else None


def _is_scanned(term: Term) -> bool:
    scanned = term.form.attributes.get("num_scan_inputs", 0)
    return term.op == terms.BODY_INPUT and term.slot >= term.form.output_count - scanned
