"""Follows C++ code with formulas in place of values. Whatever it cannot follow is `unknown`, never a guess."""

import math
import re
from collections import ChainMap
from itertools import count

from scripts.loaders import terms
from scripts.loaders.cpp_source import parsed, text_of
from scripts.loaders.terms import LAYER, UNKNOWN, at_layer, binary, both, choice, either, negation

RESULT = "@result"
_LITERALS = {"true": True, "false": False, "null": 0, "nullptr": 0}
_EXITS = ("return_statement", "continue_statement")
_FUNCTIONS = {"std::max": "max", "std::min": "min", "sqrtf": "sqrt", "std::sqrt": "sqrt", "powf": "pow"}
_INTEGER = re.compile(r"\b(u?int(\d+_t)?|size_t)\b")


def field(node, name):
    return node.child_by_field_name(name)


def descendants(node):
    yield node
    for child in node.named_children:
        yield from descendants(child)


class Follower:
    """An array is one formula of `layer`, and a loop over layers is a condition on it. Subclasses add `special`."""

    def __init__(self, source, owner):
        self.source = source
        self.owner = owner
        self.values = {}
        self.types = {}
        self.float_names = set()
        self.locals = ChainMap()
        self.lambdas = {}
        self.in_hparams = False
        self.in_loop = False
        self.path = True
        self._numbers = count()

    def special(self, name, arguments):
        """Follow a call that means something to the subclass; None if it does not."""

    def refuse(self, condition):
        """Be told of a `throw` or an assertion."""

    # Variables

    def variable(self, node):
        name = re.sub(r"\s|^this->", "", text_of(node))
        name = re.sub(r"^layers\[\w+\]", "layer", name)
        if name in self.locals:
            return self.locals[name]
        return f"hparams.{name}" if self.in_hparams else name

    def declare(self, name, kind, value):
        self.locals[name] = variable = f"{name}#{next(self._numbers)}"
        self.types[variable] = kind
        self.values[variable] = self.converted(kind, value)

    def type_of(self, variable):
        return self.types.get(variable) or self.source.fields.get(variable.removeprefix("hparams."), ("",))[0]

    def lookup(self, variable):
        if variable in self.values:
            return self.values[variable]
        if variable.startswith("hparams.") and (known := self.source.fields.get(variable[len("hparams.") :])):
            kind, initial = known
            if not initial or initial.startswith("{"):
                return False if kind == "bool" else 0
            statement = field(parsed(f"void f() {{ return {initial}; }}"), "body").named_children[0]
            return self.expression(statement.named_children[0])
        name = variable.removeprefix("hparams.")
        return self.source.constants.get(name, name if name in self.source.names else UNKNOWN)

    def is_float(self, term):
        return any(
            isinstance(part, float) or part in ("float", "sqrt", "pow", "/") or part in self.float_names
            for part in terms.parts(term)
        )

    def converted(self, kind, value):
        if _INTEGER.search(kind) and self.is_float(value):
            return int(value) if terms.is_constant(value) else terms.call("int", value)
        if kind in ("float", "double") and not self.is_float(value):
            return float(value) if terms.is_constant(value) else terms.call("float", value)
        return value

    # Statements

    def run(self, statements):
        for position, node in enumerate(statements):
            if node.type == "if_statement":
                rest = statements[position + 1 :]
                if self.if_statement(node, rest):
                    return
            elif node.type in _EXITS:
                if node.named_children:
                    self.values[RESULT] = self.expression(node.named_children[0])
                return
            else:
                getattr(self, node.type, self.unfollowed)(node)

    def compound_statement(self, node):
        self.locals = self.locals.new_child()
        self.run(node.named_children)
        self.locals = self.locals.parents

    def if_statement(self, node, rest):
        """Follow both branches. If one leaves, `rest` is followed as part of the other, and the answer is True."""
        clause = field(node, "condition")
        if start := field(clause, "initializer"):
            self.run(start.named_children)
        test = self.expression(field(clause, "value"))
        otherwise = field(node, "alternative")
        branches = [[field(node, "consequence")], otherwise.named_children if otherwise else []]
        branches = [
            [*each[0].named_children] if each and each[0].type == "compound_statement" else each for each in branches
        ]
        leaves = any(each.type in _EXITS for each in descendants(node))
        self.fork(test, *(lambda each=each: self.scoped(each + rest if leaves else each) for each in branches))
        return leaves

    def scoped(self, statements):
        self.locals = self.locals.new_child()
        self.run(statements)
        self.locals = self.locals.parents

    def fork(self, test, chosen, other=lambda: None):
        """Follow two actions, each on its own path, and merge what they assign."""
        if terms.is_constant(test):
            (chosen if test else other)()
            return
        before, path, outcomes = self.values, self.path, []
        for action, condition in ((chosen, test), (other, negation(test))):
            self.values, self.path = dict(before), both(path, condition)
            action()
            outcomes.append(self.values)
        self.values, self.path = before, path
        merged = {}
        for variable in {**outcomes[0], **outcomes[1]}:
            is_new = variable not in before and ("#" in variable or variable == RESULT)
            sides = [side[variable] for side in outcomes if variable in side]
            if not is_new:
                sides = [side[variable] if variable in side else self.lookup(variable) for side in outcomes]
            merged[variable] = choice(test, sides[0], sides[-1])
        self.values = merged

    def forget(self, node):
        """Make unknown the scalars that `node` assigns."""
        for each in descendants(node):
            if each.type in ("assignment_expression", "update_expression"):
                target = field(each, "left") or field(each, "argument")
                if target.type != "subscript_expression":
                    self.values[self.variable(target)] = UNKNOWN

    def unfollowed(self, node):
        """Tensors and keys in code that we cannot follow may or may not be asked for."""
        self.forget(node)
        inner = [each for each in node.named_children if each.type.endswith(("_statement", "_clause", "declaration"))]
        for each in inner:
            self.fork(UNKNOWN, lambda each=each: self.scoped([each]))
        self.forget(node)

    def for_statement(self, node):
        head = text_of(node).split("{")[0]
        found = re.match(r"for ?\(\w+ (\w+) = [^;]+; \1 < [^;]+; (\+\+\1|\1\+\+)\)", head)
        if not found or self.in_loop:
            self.unfollowed(node)
            return
        first = self.expression(field(field(field(node, "initializer"), "declarator"), "value"))
        stop = self.expression(field(field(node, "condition"), "right"))
        self.locals = self.locals.new_child()
        self.declare(found[1], "int", LAYER)
        self.forget(field(node, "body"))
        self.in_loop = True
        self.fork(
            both(first == 0 or binary(">=", LAYER, first), binary("<", LAYER, stop)),
            lambda: self.run([field(node, "body")]),
        )
        self.in_loop = False
        self.forget(field(node, "body"))
        self.locals = self.locals.parents

    def declaration(self, node):
        kind = text_of(field(node, "type"))
        for declarator in node.children_by_field_name("declarator"):
            name = next(text_of(each) for each in descendants(declarator) if each.type == "identifier")
            value = field(declarator, "value")
            if value and value.type == "lambda_expression":
                self.lambdas[name] = value, self.locals
            elif value and value.type == "argument_list" and len(value.named_children) == 1:
                self.declare(name, kind, self.expression(value.named_children[0]))
            elif name != "layer":
                self.declare(name, kind, self.expression(value) if value else UNKNOWN)

    def expression_statement(self, node):
        for each in node.named_children:
            self.expression(each)

    def throw_statement(self, node):
        self.refuse(self.path)

    # Expressions

    def expression(self, node):
        if node.type in _LITERALS:
            return _LITERALS[node.type]
        if node.type in ("identifier", "field_expression"):
            return self.lookup(self.variable(node))
        if node.type == "parenthesized_expression":
            return self.expression(node.named_children[0])
        follow = getattr(self, node.type, None)
        return follow(node) if follow else UNKNOWN

    def number_literal(self, node):
        text = text_of(node).lower().rstrip("ul")
        return int(text, 0) if re.fullmatch(r"-?(0x\w+|\d+)", text) else float(text.rstrip("f"))

    def string_literal(self, node):
        return text_of(node)[1:-1]

    def cast_expression(self, node):
        return self.converted(text_of(field(node, "type")), self.expression(field(node, "value")))

    def subscript_expression(self, node):
        index = self.expression(field(node, "indices").named_children[0])
        return at_layer(self.expression(field(node, "argument")), index)

    def unary_expression(self, node):
        operand = self.expression(field(node, "argument"))
        sign = text_of(field(node, "operator"))
        return negation(operand) if sign == "!" else binary(sign, 0, operand)

    def binary_expression(self, node):
        sign, left = text_of(field(node, "operator")), self.expression(field(node, "left"))
        if sign not in ("&&", "||"):
            return self.arithmetic(sign, left, self.expression(field(node, "right")))
        right = []
        self.fork(left if sign == "&&" else negation(left), lambda: right.append(self.expression(field(node, "right"))))
        return (both if sign == "&&" else either)(left, right[0] if right else UNKNOWN)

    def arithmetic(self, sign, left, right):
        if sign == "/" and not self.is_float(left) and not self.is_float(right):
            sign = "//"
        return binary(sign, left, right)

    def conditional_expression(self, node):
        test, sides = self.expression(field(node, "condition")), {}
        names = ("consequence", "alternative")
        self.fork(test, *(lambda name=name: sides.update({name: self.expression(field(node, name))}) for name in names))
        return choice(test, *(sides.get(name, UNKNOWN) for name in names))

    def assignment_expression(self, node):
        target, value = field(node, "left"), self.expression(field(node, "right"))
        if sign := text_of(field(node, "operator"))[:-1]:
            value = self.arithmetic(sign, self.expression(target), value)
        if target.type == "subscript_expression":
            index = self.expression(field(target, "indices").named_children[0])
            target = field(target, "argument")
            value = value if index == LAYER else choice(binary("==", LAYER, index), value, self.expression(target))
        variable = self.variable(target)
        self.values[variable] = self.converted(self.type_of(variable), value)
        return value

    def call_expression(self, node):
        name = re.sub(r"^this->|(?<=max)<.*>|(?<=min)<.*>", "", text_of(field(node, "function")))
        arguments = field(node, "arguments").named_children
        if (result := self.special(name, arguments)) is not None:
            return result
        if name == "std::fill":
            self.values[self.variable(field(field(arguments[0], "function"), "argument"))] = self.expression(
                arguments[2]
            )
            return UNKNOWN
        values = [self.expression(each) for each in arguments]
        if name == "GGML_ASSERT":
            self.refuse(both(self.path, negation(values[0])))
        elif name in _FUNCTIONS:
            is_root = _FUNCTIONS[name] == "sqrt" and terms.is_constant(values[0])
            return math.sqrt(values[0]) if is_root else terms.call(_FUNCTIONS[name], *values)
        elif name.endswith((".c_str", ".str")):
            return self.expression(field(field(node, "function"), "argument"))
        elif name in ("float", "int") or name.startswith("static_cast"):
            return self.converted(name.removeprefix("static_cast").strip("<>"), values[0])
        elif name in self.lambdas:
            return self.enter(*self.lambdas[name], values, self.in_hparams)
        else:
            of_hparams = self.in_hparams or name.startswith("hparams.")
            if method := self.source.method(
                "llama_hparams" if of_hparams else self.owner, name.removeprefix("hparams.")
            ):
                return self.enter(method, ChainMap(), values, of_hparams)
        return UNKNOWN

    def enter(self, function, visible, arguments, in_hparams):
        """Follow a call. Every default argument in the code that we follow is zero or false."""
        caller = self.locals, self.in_hparams, self.values.pop(RESULT, None)
        self.locals, self.in_hparams = visible.new_child(), in_hparams
        parameters = next(each for each in descendants(function) if each.type == "parameter_list").named_children
        for position, parameter in enumerate(parameters):
            name = re.search(r"\w*$", text_of(parameter).split("=")[0].strip())[0]
            if name not in ("", "layer", "ml"):
                given = arguments[position] if position < len(arguments) else 0
                self.declare(name, text_of(field(parameter, "type")), given)
        self.run(field(function, "body").named_children)
        result = self.values.pop(RESULT, UNKNOWN)
        self.locals, self.in_hparams = caller[:2]
        if caller[2] is not None:
            self.values[RESULT] = caller[2]
        return result
