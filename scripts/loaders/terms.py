"""Formulas while they are being built: a constant, or a tuple of an operator and its operands. Constants are folded."""

import ast
import operator

UNKNOWN = ("name", "unknown")
LAYER = ("name", "layer")
_FOLDS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "<<": operator.lshift,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


def is_constant(term):
    return not isinstance(term, tuple)


def parts(term):
    yield term
    if not is_constant(term):
        for operand in term[1:]:
            yield from parts(operand)


def binary(sign, left, right):
    if UNKNOWN in (left, right) or sign not in _FOLDS:
        return UNKNOWN
    if is_constant(left) and is_constant(right):
        return UNKNOWN if sign in ("/", "//", "%") and not right else _FOLDS[sign](left, right)
    if sign == "&" and not is_constant(left) and left[0] == "if":  # flags: ask each branch for the bit
        return choice(left[1], binary("&", left[2], right), binary("&", left[3], right))
    if sign == "&" and not is_constant(left) and left[0] == "|":
        return either(binary("&", left[1], right), binary("&", left[2], right))
    if sign in ("==", "!=") and right == 0 and is_condition(left):
        return left if sign == "!=" else negation(left)
    if (sign in "+-" and right == 0) or (sign in ("*", "//") and right == 1):
        return left
    return (sign, left, right)


def is_condition(term):
    if is_constant(term):
        return isinstance(term, bool)
    return term[0] in ("not", "and", "or", *_OPPOSITES) or term[:2] in (("call", "has"), ("call", "given"))


def negation(term):
    if is_constant(term):
        return not term
    if term[0] in _OPPOSITES:
        return (_OPPOSITES[term[0]], *term[1:])
    if term[0] == "if" and is_constant(term[2]) and is_constant(term[3]):
        return choice(term[1], not term[2], not term[3])
    return term if term == UNKNOWN else term[1] if term[0] == "not" and is_condition(term[1]) else ("not", term)


def both(left, right):
    if is_constant(left):
        return right if left else False
    if is_constant(right):
        return left if right else False
    return left if left == right else ("and", left, right)


def either(left, right):
    if is_constant(left):
        return True if left else right
    if is_constant(right):
        return True if right else left
    return left if right == left or right[:2] == ("and", left) else ("or", left, right)


def choice(test, chosen, other):
    if is_constant(test):
        return chosen if test else other
    if not is_constant(chosen) and chosen[:2] == ("if", test):
        chosen = chosen[2]
    if not is_constant(other) and other[:2] == ("if", test):
        other = other[3]
    if chosen == other:
        return chosen
    if chosen is True and other is False and is_condition(test):
        return test
    if chosen is False and other is True:
        return negation(test)
    return UNKNOWN if test == UNKNOWN else ("if", test, chosen, other)


def call(name, *arguments):
    return UNKNOWN if UNKNOWN in arguments else ("call", name, *arguments)


def at_layer(term, index):
    return replaced(term, LAYER, index)


def replaced(term, old, new):
    if term == old:
        return new
    if is_constant(term) or term[0] == "name" or old == new:
        return term
    sign, *operands = (replaced(part, old, new) for part in term)
    rebuilt = {"if": choice, "not": negation, "and": both, "or": either}.get(sign)
    if rebuilt:
        return rebuilt(*operands)
    return binary(sign, *operands) if sign in _FOLDS else (sign, *operands)


def written(term):
    """Give a constant as it is, and anything else as the text of a formula."""
    if is_constant(term) and not isinstance(term, str):
        return term
    return ast.unparse(ast.parse(_text(term), mode="eval"))


def _text(term):
    if is_constant(term):
        return repr(term)
    sign, *operands = term
    if sign == "name":
        return operands[0]
    if sign == "item":
        return f"{operands[0]}[{_text(operands[1])}]"
    if sign == "call":
        return f"{operands[0]}({', '.join(map(_text, operands[1:]))})"
    texts = [_text(operand) for operand in operands]
    if sign == "if":
        return f"({texts[1]} if {texts[0]} else {texts[2]})"
    return f"(not {texts[0]})" if sign == "not" else f"({texts[0]} {sign} {texts[1]})"
