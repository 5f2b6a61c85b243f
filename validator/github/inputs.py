"""The Action's inputs. One that is absent or empty takes its default here, whatever action.yml says."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from validator.plan.config.layers import words_of
from validator.plan.options import Commenting, Declared, Kind, Option, Options, declared_in
from validator.system.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Inputs(Commenting):
    """The options of the check, and those that only the Action has."""

    options: Options
    changed_only: Annotated[
        bool,
        Option(
            Kind.SWITCH,
            "Check only the pairs whose model, source, data, side files or config changed.",
            input="changed-only",
        ),
    ] = False
    reports: Annotated[
        tuple[str, ...],
        Option(
            Kind.PATHS,
            "Saved JSON reports to merge and publish instead of checking models, as files, folders or globs.",
            input="reports",
        ),
    ] = ()
    token: Annotated[
        str,
        Option(Kind.TEXT, "The token for the comment and for the list of changed files.", input="github-token"),
    ] = field(default="", repr=False)
    report_dir: Annotated[
        Path,
        Option(Kind.PATH, "The folder that receives validation_report.md, .json and .html.", input="report-dir"),
    ] = Path()
    sarif: Annotated[bool, Option(Kind.SWITCH, "Write validation_report.sarif there too.", input="sarif")] = False


def action_inputs() -> list[Declared]:
    """List every input that action.yml must declare."""
    return [declared for group in (Options, Inputs) for declared in declared_in(group) if declared.option.input]


def read_token(environ: Mapping[str, str]) -> str:
    return _text(environ, "github-token") or environ.get("GITHUB_TOKEN", "").strip()


def read_inputs(environ: Mapping[str, str]) -> Inputs:
    options = Options(**_given(environ, Options), paths_are_quantized=True)
    own = _given(environ, Inputs)
    own["token"] = read_token(environ)
    own["report_dir"] = Path(own.get("report_dir", "."))
    inputs = Inputs(**own, options=options)
    if inputs.reports and any((options.paths, options.shard, options.tensor_shard)):
        raise UsageError("The input reports publishes saved results, so it excludes quantized-model-path and shard.")
    if inputs.reports and options.receipt:
        raise UsageError("A receipt is written by the job that reads the models, so the input reports excludes it.")
    return inputs


def _given(environ: Mapping[str, str], group: type) -> dict[str, Any]:
    """Read those inputs of a group of options that the workflow sets, by the name of their field."""
    values = {}
    for declared in declared_in(group):
        option = declared.option
        if option.input and (text := _text(environ, option.input)):
            values[declared.name] = _value(option, text, environ)
    return values


def _text(environ: Mapping[str, str], name: str) -> str:
    # The runner keeps hyphens. The composite variant uses underscores, since shells may drop other names.
    variable = f"INPUT_{name.upper()}"
    return (environ.get(variable) or environ.get(variable.replace("-", "_"), "")).strip()


def _value(option: Option, text: str, environ: Mapping[str, str]) -> Any:
    lines = tuple(line.strip() for line in text.split("\n") if line.strip())
    match option.kind:
        case Kind.SWITCH:
            return _choice(option, text, ("false", "true")) == "true"
        case Kind.CHOICE:
            return _choice(option, text, option.choices)
        case Kind.NUMBER:
            return _number(option, text)
        case Kind.PATH:
            return _from_workspace(text, environ)
        case Kind.PATHS:
            return tuple(_from_workspace(line, environ) for line in lines)
        case Kind.GLOBS:
            return lines
        case Kind.RULE_IDS | Kind.TARGETS:
            return words_of(lines)
    return text


def _choice(option: Option, text: str, choices: tuple[str, ...]) -> str:
    if text.lower() not in choices:
        raise UsageError(f"The input {option.input} is {text!r}, not one of {', '.join(choices)}.")
    return text.lower()


def _number(option: Option, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"The input {option.input} is {text!r}, not a number.")
    if not option.low <= number <= option.high:
        raise UsageError(
            f"The input {option.input} is {text}, outside the range from {option.low:g} to {option.high:g}."
        )
    return number


def _from_workspace(path: str, environ: Mapping[str, str]) -> str:
    """Make a path relative to the workspace, as reports name files.

    The runner rewrites the host's path into the container's only on the first line of an input.
    """
    roots = [environ.get("GITHUB_WORKSPACE")]
    on_host = environ.get("RUNNER_WORKSPACE")
    if on_host and not os.path.exists(on_host):
        roots.append(f"{on_host}/{on_host.rpartition('/')[2]}")
    for root in roots:
        if root and Path(path).is_relative_to(root):
            return Path(path).relative_to(root).as_posix()
    return path
