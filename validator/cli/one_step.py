"""What the commands for one step share: tagged lines on standard error, the JSON, and the exit code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import click

from validator.api.one_step import View
from validator.cli.streams import emit, say
from validator.render import json_text

Function = TypeVar("Function", bound=Callable[..., int])


@dataclass(frozen=True)
class Log:
    """Standard error, with the prefix by which scripts know the lines of one of Quark's validators."""

    prefix: str

    def line(self, tag: str, text: str) -> None:
        say(f"[{self.prefix}][{tag}] {text}")

    def show(self, tag: str, view: View, only_key: str | None = None) -> int:
        """Log a step's verdict, print its object or one value of it, and return the exit code."""
        values = view.values
        for text in values["errors"]:
            self.line(tag, f"error: {text}")
        for text in values["warnings"]:
            self.line(tag, f"warning: {text}")
        if values.get("skipped"):
            self.line(tag, f"skipped: {values['reason']}")
        elif not view.wrong_call:
            self.line(tag, "ok" if values["ok"] else "FAIL")
        emit(json_text(values[only_key] if only_key else values))
        if view.wrong_call:
            return 2
        return int(not values["ok"])


ONNX_LOG = Log("quant-validation-onnx")
TORCH_LOG = Log("quant-validation")


class OnnxStep(click.Command):
    """Tags even the sentence about a wrong flag, and reads `--ignore A B` as argparse does."""

    log = ONNX_LOG

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any(parameter.name == "ignore" for parameter in self.params):
            args = _one_flag_for_each_glob(args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            self.log.line("usage", " ".join(error.format_message().split()))
            ctx.exit(2)


class TorchStep(OnnxStep):
    log = TORCH_LOG


def _one_flag_for_each_glob(args: list[str]) -> list[str]:
    words = []
    in_list = False
    for word in args:
        if word == "--ignore":
            in_list = True
        elif in_list and not word.startswith("-"):
            words.append(f"--ignore={word}")
        else:
            in_list = False
            words.append(word)
    return words


def auxiliary_options(function: Function) -> Function:
    options = (
        click.option("--source-model-dir", required=True, metavar="DIR"),
        click.option("--quantized-model-dir", required=True, metavar="DIR"),
        click.option("--ignore", multiple=True, metavar="GLOB...", help="Side files to leave out."),
        click.option("--max-examples", type=int, default=50, show_default=True, help="The most files in each list."),
        click.option("--max-hash-bytes", type=int, help="Compare larger files by size only. [default: no limit]"),
    )
    for option in reversed(options):
        function = option(function)
    return function


quant_config_option = click.option(
    "--quant-config", required=True, metavar="JSON|FILE", help="What the quantizer was to leave alone."
)
