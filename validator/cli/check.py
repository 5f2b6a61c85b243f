"""`quantvet check`."""

from __future__ import annotations

import os
from typing import Any

import click

from validator.api.run import run_check
from validator.cli.flags import options_from, report_flags, selection_flags
from validator.cli.progress import progress_display
from validator.cli.streams import say, show
from validator.plan.names import MODEL_SUFFIXES
from validator.system.errors import UsageError


@click.command()
@selection_flags
@click.option("--quant-config", metavar="JSON|FILE", help="What the quantizer was told to leave alone.")
@click.option("--source-model-dir", metavar="DIR", help="Where the source's side files are. [default: its folder]")
@click.option("--quantized-model-dir", metavar="DIR", help="Where their copies are. [default: the model's folder]")
@click.option("--ignore", metavar="GLOB", multiple=True, help="Side files to leave out. Repeatable.")
@click.option("--ignore-rule", "ignore_rules", metavar="ID", multiple=True, help="Turn a rule off. Repeatable.")
@click.option("--strict", is_flag=True, help="Make warnings fail.")
@click.option("--run", is_flag=True, help="Also run both models and compare their outputs.")
@click.option("--inputs", metavar="PATH", help="Sample inputs for --run: an .npz, or a folder of samples.")
@click.option("--rtol", type=float, help="With --run, demand outputs within this relative tolerance.")
@click.option("--atol", type=float, help="With --run, demand outputs within this absolute tolerance.")
@click.option("--min-sqnr", type=float, metavar="DB", help="With --run, demand this SQNR of every output.")
@click.option("--min-cosine", type=float, help="With --run, demand this cosine similarity of every output.")
@click.option("--custom-op-library", metavar="PATH", help="With --run, load this library of operators.")
@click.option("--libggml", metavar="PATH", help="Use llama.cpp's library as the reference encoder for GGUF.")
@click.option("--imatrix", metavar="FILE", help="The importance matrix that the GGUF model was quantized with.")
@report_flags
def check(format_: str, output: str | None, **flags: Any) -> int:
    """Check quantized models against their sources.

    A PATH is a quantized model, a folder or a glob. Without one, the models are those of quantvet.toml, or else all
    below the working directory. Without --source, each is paired by its name; `quantvet list` shows how.
    """
    if output is not None and (not output or os.path.isdir(output) or output.lower().endswith(MODEL_SUFFIXES)):
        raise UsageError(f"--output takes the report's file, which {output!r} cannot be.")
    options = options_from(**flags)
    with progress_display() as progress:
        report = run_check(options, progress)
    to_file = output not in (None, "-")
    if format_ == "text" and not to_file and not report.models and options.changed is not None:
        return 0
    show(report, format_, output)
    if to_file and not report.ok:
        say(f"quantvet: {report.summary}; see {output}")
    return 0 if report.ok else 1
