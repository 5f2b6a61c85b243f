"""`quantvet check`."""

from __future__ import annotations

from typing import Any

import click

from validator.cli.streams import emit
from validator.render import render
from validator.rules import all_rules
from validator.run import Options, run_check


@click.command()
@click.argument("paths", nargs=-1)
@click.option("--source")
@click.option("--quant-config")
@click.option("--ignore-rule", "ignore_rules", multiple=True)
@click.option("--strict", is_flag=True)
@click.option("--run", is_flag=True)
@click.option("--inputs")
@click.option("--custom-op-library")
@click.option("--libggml")
@click.option("--imatrix")
@click.option("--format", "format_", default="text")
@click.option("--output")
def check(format_: str, output: str | None, **flags: Any) -> int:
    """Check quantized models against their sources."""
    report = run_check(Options(**flags))
    emit(render(report, format_, rules=all_rules), output)
    return 0 if report.ok else 1
