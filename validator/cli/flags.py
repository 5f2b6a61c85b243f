"""Click's flags, made from the table of options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from validator.plan.options import LISTS, Declared, Kind, declared_in
from validator.render import FORMATS

Command = Callable[..., int]

_METAVARS = {
    Kind.PATH: "PATH",
    Kind.GLOBS: "GLOB",
    Kind.PART: "I/N",
    Kind.TARGETS: "NAME",
    Kind.RULE_IDS: "ID",
    Kind.QUANT_CONFIG: "JSON|FILE",
}

paths_argument = click.argument("paths", nargs=-1, metavar="[PATH]...")
format_flag = click.option(
    "--format", "format_", type=click.Choice(FORMATS), default="text", show_default=True, help="The report's form."
)
output_flag = click.option("--output", metavar="FILE", help="Write the report here instead of to standard output.")


def flags_of(group: type, *, only: str | None = None) -> Callable[[Command], Command]:
    """Give a command the flags of a group of options, or `only` one. Each is passed under the name of its field."""
    wanted = [each for each in declared_in(group) if each.option.flag and only in (None, each.option.flag)]

    def decorate(command: Command) -> Command:
        for declared in reversed(wanted):
            command = click.option(str(declared.option.flag), declared.name, **_attributes(declared))(command)
        return command

    return decorate


def _attributes(declared: Declared) -> dict[str, Any]:
    option = declared.option
    common = {"help": option.help, "metavar": option.metavar or _METAVARS.get(option.kind)}
    if option.kind in LISTS:
        return {**common, "multiple": True, "help": f"{option.help} Repeatable."}
    match option.kind:
        case Kind.SWITCH:
            return {**common, "is_flag": True}
        case Kind.NUMBER:
            return {**common, "type": float}
        case Kind.CHOICE:
            return {**common, "type": click.Choice(option.choices), "default": declared.default, "show_default": True}
    return {**common, "default": declared.default}
