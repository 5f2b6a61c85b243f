"""What a chat template shows without being run. Parsing evaluates nothing, so it needs no child process."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from jinja2 import TemplateSyntaxError, nodes

from validator.text.child import TextError
from validator.text.worker import MAX_MESSAGE_CHARACTERS, environment

# Published templates have up to 30,000 characters. Parsing this many takes at most a second.
MAX_TEMPLATE_CHARACTERS = 200_000
# Published templates count messages and indents, and nest loops over messages, calls and their arguments.
_ORDINARY_NUMBER = 100
_ORDINARY_LOOP_DEPTH = 4


@lru_cache(maxsize=16)
def parse(template: str) -> nodes.Template:
    """Raises TextError."""
    if len(template) > MAX_TEMPLATE_CHARACTERS:
        raise TextError(f"it has {len(template):,} characters, above the limit of {MAX_TEMPLATE_CHARACTERS:,}")
    try:
        tree = environment().parse(template)
        _loop_depth(tree)  # a long chain of operators parses, and is then too deep for any walk
    except TemplateSyntaxError as error:
        raise TextError(f"line {error.lineno}: {(error.message or '')[:MAX_MESSAGE_CHARACTERS]}") from None
    except RecursionError:
        raise TextError("it is nested too deeply") from None
    except ValueError:
        raise TextError("a number in it is too long") from None
    return tree


def constructs(tree: nodes.Template) -> dict[str, int]:
    """Name each part of Jinja that a template uses, with the line of its first use."""
    found: dict[str, int] = {}
    for node in tree.find_all(nodes.Node):
        for name in _constructs_of(node):
            found.setdefault(name, node.lineno)
    return found


def _constructs_of(node: nodes.Node) -> Iterator[str]:
    if isinstance(node, nodes.Filter):
        yield from _forms_of_call(f"the filter `{node.name}`", node)
    elif isinstance(node, nodes.Test):
        yield f"the test `{node.name}`"
    elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        yield from _forms_of_call(f"the method `{node.node.attr}`", node)
    elif isinstance(node, nodes.BinExpr):
        yield f"the operator `{node.operator}`"
    elif isinstance(node, nodes.For) and node.recursive:
        yield "a recursive loop"
    elif isinstance(node, nodes.Stmt):
        yield f"the statement `{type(node).__name__.lower()}`"


def _forms_of_call(name: str, call: nodes.Filter | nodes.Call) -> Iterator[str]:
    yield name
    if call.args:
        yield f"{name} with {len(call.args)} positional argument{'s' * (len(call.args) > 1)}"
    for keyword in call.kwargs:
        if not (isinstance(keyword.value, nodes.Const) and not keyword.value.value):  # false is the default
            yield f"{name} with `{keyword.key}`"


def literals(tree: nodes.Template) -> set[str]:
    """Give the texts that a template can write, but for its error messages."""
    complaints = (call for call in tree.find_all(nodes.Call) if _is_call_of(call, "raise_exception"))
    unwritten = {id(part) for call in complaints for part in call.find_all(nodes.Const)}
    texts = [node.value for node in tree.find_all(nodes.Const) if id(node) not in unwritten]
    texts += [node.data for node in tree.find_all(nodes.TemplateData)]
    return {text.strip() for text in texts if isinstance(text, str)}


def is_unusual(tree: nodes.Template) -> bool:
    """Whether a template has the means to leave the sandbox or to run for long, or names a filter that Jinja lacks."""
    return _loop_depth(tree) > _ORDINARY_LOOP_DEPTH or any(map(_is_unusual, tree.find_all(nodes.Node)))


def _is_unusual(node: nodes.Node) -> bool:
    match node:
        case nodes.Const(value=int() | float() as number):
            return number > _ORDINARY_NUMBER
        case nodes.Const(value=str() as name) | nodes.Getattr(attr=name):
            return name.startswith("_")
        case nodes.Filter():
            return node.name == "attr" or node.name not in environment().filters
        case nodes.Test():
            return node.name not in environment().tests
        case nodes.Macro():  # published ones that call themselves do so once for each part of a tool's schema
            calls = [call for call in node.find_all(nodes.Call) if _is_call_of(call, node.name)]
            is_on_numbers = any(
                isinstance(argument, nodes.Sub | nodes.Const) for call in calls for argument in call.args[:1]
            )
            return bool(calls) and (is_on_numbers or not any(node.find_all((nodes.If, nodes.For))))
        case nodes.For():
            return node.recursive
        case nodes.Mul():
            return node.find(nodes.Mul) is not None
        case nodes.Assign(target=nodes.NSRef() as target):  # in a loop, `ns.text = ns.text + ns.text` doubles it
            own = [part for part in _summands(node.node) if getattr(part, "attr", None) == target.attr]
            return len(own) > 1 or isinstance(node.node, nodes.Mul)
    return isinstance(node, nodes.Pow | nodes.Include | nodes.Import | nodes.FromImport | nodes.Extends)


def _summands(node: nodes.Node) -> list[nodes.Node]:
    if isinstance(node, nodes.Add | nodes.Concat):
        return [part for child in node.iter_child_nodes() for part in _summands(child)]
    return [node]


def _is_call_of(call: nodes.Call, name: str) -> bool:
    return isinstance(call.node, nodes.Name) and call.node.name == name


def _loop_depth(node: nodes.Node) -> int:
    return isinstance(node, nodes.For) + max((_loop_depth(child) for child in node.iter_child_nodes()), default=0)
