"""From what the user typed to a report. The command, the Action and the library all come through here."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from validator.config.quant import load_quant_config
from validator.engine import check_pairs
from validator.report import Report
from validator.settings import Override, Pair, RunSettings, Settings
from validator.steps.job import Progress, quiet


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `check`, as typed. Relative paths start at the working directory."""

    paths: tuple[str, ...] = ()
    source: str | None = None
    quant_config: str | None = None
    config: str | None = None
    contexts: tuple[str, ...] = ()
    source_model_dir: str | None = None
    quantized_model_dir: str | None = None
    ignore: tuple[str, ...] = ()
    ignore_rules: tuple[str, ...] = ()
    strict: bool = False
    run: bool = False
    inputs: str | None = None
    rtol: float | None = None
    atol: float | None = None
    min_sqnr: float | None = None
    min_cosine: float | None = None
    custom_op_library: str | None = None
    libggml: str | None = None
    imatrix: str | None = None
    changed: tuple[str, ...] | None = None
    """Check only the pairs that these files, present or deleted, belong to. None checks all."""
    shard: str | None = None
    baseline: str | None = None
    fail_on: str = "any"
    """`any` or `new`."""
    workspace: Path = Path()


def run_check(options: Options, progress: Progress = quiet) -> Report:
    """Find the pairs and check them. Raises UsageError if the call is wrong."""

    def path(text: str | None) -> Path | None:
        return Path(text) if text else None

    settings = Settings(
        quant_config=load_quant_config(options.quant_config or "{}"),
        overrides=tuple(Override(rule, None) for rule in options.ignore_rules),
        strict=options.strict,
        run=RunSettings(options.run, path(options.inputs), custom_op_library=path(options.custom_op_library)),
        libggml=path(options.libggml),
        imatrix=path(options.imatrix),
    )
    return check_pairs([Pair(Path(p), path(options.source), settings) for p in options.paths], progress)
