"""Compiles every mutant of a module into it, each behind a switch, so that trying one costs no import."""

from __future__ import annotations

import ast
import builtins
import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_BOTH_WAYS = {
    "negated": [(ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.In, ast.NotIn), (ast.Lt, ast.GtE), (ast.Gt, ast.LtE)],
    "boundary": [(ast.Lt, ast.LtE), (ast.Gt, ast.GtE)],
    "operator": [(ast.Add, ast.Sub), (ast.Mult, ast.Div), (ast.BitAnd, ast.BitOr), (ast.And, ast.Or)],
    "call": [("min", "max"), ("any", "all"), ("minimum", "maximum")],
}
SWAPS = {kind: {a: b for pair in pairs for a, b in (pair, pair[::-1])} for kind, pairs in _BOTH_WAYS.items()}
SWAPS["operator"] |= {ast.FloorDiv: ast.Mult, ast.Mod: ast.FloorDiv, ast.Pow: ast.Mult}


class Mutant(NamedTuple):
    key: str
    """The place and the change, without a line number, so that it outlasts other edits."""
    line: int


class Switches:
    """Says which mutant is on, and notes which ones a test reaches."""

    def __init__(self) -> None:
        self.mutants: list[Mutant] = []
        self.active = -1
        self.reached: set[int] = set()
        self._left: dict[int, Any] = {}
        vars(builtins).update(_mutant_on=self.is_on, _mutant_left=self.left, _mutant_right=self.right)

    def is_on(self, number: int, is_reached: bool = True) -> bool:
        if is_reached:
            self.reached.add(number)
        return number == self.active

    def left(self, number: int, value: Any) -> Any:
        self._left[number] = value
        return value

    def right(self, number: int, value: Any) -> Any:
        """A moved boundary is reached only by a tie."""
        left = self._left.pop(number, None)
        if number not in self.reached and np.any(left == value):
            self.reached.add(number)
        return value


def thresholds(paths: list[Path]) -> dict[str, list[tuple[Path, int]]]:
    """Find the named numbers, by name."""
    found: dict[str, list[tuple[Path, int]]] = {}
    for path in paths:
        for node in ast.parse(path.read_text()).body:
            match node:
                case ast.Assign([ast.Name(name)], ast.Constant(int() | float()) | ast.BinOp() | ast.UnaryOp()):
                    if name.isupper() and not any(isinstance(each, ast.BitOr | ast.Tuple) for each in ast.walk(node)):
                        found.setdefault(name, []).append((path, node.lineno))
    return found


def _call(name: str, *arguments: ast.expr | int) -> ast.Call:
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Name(name, ast.Load()), nodes, [])


def _with(node: Any, **fields: Any) -> Any:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _changes(node: ast.expr, *, is_condition: bool) -> Iterator[tuple[str, ast.expr, int | None]]:
    """Yield each change in words, the changed expression, and for a boundary which comparison of the chain it moves."""
    match node:
        case ast.Compare():
            for index, op in enumerate(node.ops):
                for kind in ("negated", "boundary"):
                    if other := SWAPS[kind].get(type(op)):
                        ops = [*node.ops[:index], other(), *node.ops[index + 1 :]]
                        yield f"{kind} {other.__name__}", _with(node, ops=ops), index if kind == "boundary" else None
            return
        case ast.UnaryOp(ast.Not() | ast.USub() | ast.Invert(), operand) if not isinstance(operand, ast.Constant):
            yield f"without {type(node.op).__name__}", operand, None
            return
        case ast.BinOp(op=op) | ast.BoolOp(op=op) if type(op) in SWAPS["operator"]:
            other = SWAPS["operator"][type(op)]
            yield f"with {other.__name__}", _with(node, op=other()), None
        case ast.Constant(bool(value)):
            yield str(not value), ast.Constant(not value), None
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in SWAPS["call"]:
            other = SWAPS["call"][name]
            yield f"with {other}", _with(node, func=_with(node.func, id=other, attr=other)), None
    if is_condition and not isinstance(node, ast.Constant):
        yield "negated", ast.UnaryOp(ast.Not(), node), None


class Mutator(ast.NodeTransformer):
    """Rewrites the expressions inside functions. What runs on import is left as it is."""

    def __init__(self, switches: Switches, numbers: Mapping[str, list[tuple[Path, int]]]) -> None:
        self.switches = switches
        self.numbers = numbers
        self.by_key: dict[str, int] = {}

    def compile(self, path: Path) -> Any:
        self.path = path
        self.scope: list[str] = []
        self.depth = 0
        self.seen: Counter[str] = Counter()
        tree = ast.parse(path.read_text())
        self.conditions = {node.test for node in ast.walk(tree) if isinstance(node, ast.If | ast.IfExp | ast.While)}
        self.conditions |= {test for node in ast.walk(tree) if isinstance(node, ast.comprehension) for test in node.ifs}
        return compile(ast.fix_missing_locations(self.visit(tree)), str(path.resolve()), "exec")

    def _number(self, key: str, line: int) -> int:
        if key not in self.by_key:
            self.by_key[key] = len(self.switches.mutants)
            self.switches.mutants.append(Mutant(key, line))
        return self.by_key[key]

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Assert | ast.pattern):
            return node
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.Lambda):
            return self._definition(node)
        if isinstance(node, ast.AnnAssign):
            return _with(node, value=node.value and self.visit(node.value))
        if not (self.depth and isinstance(node, ast.expr)):
            return self.generic_visit(node)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance" and node not in self.conditions:
            return node
        original = copy.deepcopy(node)
        result = self.generic_visit(node)
        branches = list(self._scaled_thresholds(original))
        for words, changed, tie in _changes(original, is_condition=node in self.conditions):
            key = f"{self.path.as_posix()} {'.'.join(self.scope)}: {ast.unparse(original)[:60].strip()} => {words}"
            self.seen[key] += 1
            number = self._number(key if self.seen[key] == 1 else f"{key} ({self.seen[key]})", node.lineno)
            branches.append((_call("_mutant_on", number, tie is None), changed))
            if tie is not None:
                operands = [result.left, *result.comparators]
                operands[tie] = _call("_mutant_left", number, operands[tie])
                operands[tie + 1] = _call("_mutant_right", number, operands[tie + 1])
                result.left, *result.comparators = operands
        for switch, changed in branches:
            result = ast.IfExp(switch, changed, result)
        return result

    def _definition(self, node: Any) -> Any:
        is_function = not isinstance(node, ast.ClassDef)
        self.scope.append(getattr(node, "name", "lambda"))
        self.depth += is_function
        node.body = list(map(self.visit, node.body)) if isinstance(node.body, list) else self.visit(node.body)
        self.depth -= is_function
        self.scope.pop()
        return node

    def _scaled_thresholds(self, node: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
        """Double and halve a named number, in all the places that use it at once."""
        name = getattr(node, "id", None) or getattr(node, "attr", "")
        places = dict(self.numbers.get(name, ()))
        if not places:
            return
        path = self.path if self.path in places else next(iter(places))
        text = ast.unparse(node)
        changes = {"doubled": f"{text} * 2", "halved": f"{text} // 2 if type({text}) is int else {text} / 2"}
        for words, changed in changes.items():
            number = self._number(f"{path.as_posix()} {name} => {words}", places[path])
            yield _call("_mutant_on", number), ast.parse(changed, mode="eval").body


def install(paths: list[Path]) -> Switches:
    """Make these modules import with their mutants in them."""
    switches = Switches()
    mutator = Mutator(switches, thresholds(paths))
    compiled = {str(path.resolve()): mutator.compile(path) for path in paths}
    get_code = SourceFileLoader.get_code
    SourceFileLoader.get_code = lambda loader, name: compiled.get(loader.path) or get_code(loader, name)
    return switches
