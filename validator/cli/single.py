"""`quantvet fuzzy`, `auxiliary`, `metadata` and `md5`: one step, printed as one JSON object."""

from __future__ import annotations

import click

from validator.api import compat
from validator.cli.streams import emit, say
from validator.render import json_text


def tagged(tag: str, line: str) -> None:
    say(f"[quant-validation-onnx][{tag}] {line}")


def _show(tag: str, view: compat.View) -> int:
    values = view.values
    for line in values["errors"]:
        tagged(tag, f"error: {line}")
    for line in values["warnings"]:
        tagged(tag, f"warning: {line}")
    if not view.wrong_call:
        tagged(tag, f"skipped: {values['reason']}" if values.get("skipped") else "ok" if values["ok"] else "FAIL")
    emit(json_text(values))
    return 2 if view.wrong_call else 0 if values["ok"] else 1


class _Step(click.Command):
    """Tags even the sentence about a wrong flag, since scripts filter standard error by the tag."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            tagged("usage", " ".join(error.format_message().split()))
            ctx.exit(2)


class _ManyGlobs(_Step):
    """Reads `--ignore A B` as argparse does, which click has no option for."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words, listing = [], False
        for word in args:
            if word.startswith("-"):
                listing = word == "--ignore"
                words += [] if listing else [word]
            else:
                words.append(f"--ignore={word}" if listing else word)
        return super().parse_args(ctx, words)


@click.command(cls=_Step)
@click.option("--model-path", required=True, metavar="FILE")
def fuzzy(model_path: str) -> int:
    """Step 4: what is in the graph, and did quantization run?"""
    return _show("fuzzy", compat.fuzzy(model_path))


@click.command(cls=_ManyGlobs)
@click.option("--source-model-dir", required=True, metavar="DIR")
@click.option("--quantized-model-dir", required=True, metavar="DIR")
@click.option("--ignore", multiple=True, metavar="GLOB...", help="Side files to leave out.")
@click.option("--max-examples", type=int, default=50, show_default=True, help="The most files in each list.")
@click.option("--max-hash-bytes", type=int, help="Compare larger files by size only. [default: no limit]")
def auxiliary(
    source_model_dir: str,
    quantized_model_dir: str,
    ignore: tuple[str, ...],
    max_examples: int,
    max_hash_bytes: int | None,
) -> int:
    """Step 1: did the side files come along unchanged?"""
    return _show("aux", compat.auxiliary(source_model_dir, quantized_model_dir, ignore, max_examples, max_hash_bytes))


@click.command(cls=_Step)
@click.option("--source-model-path", required=True, metavar="FILE")
@click.option("--quantized-model-path", required=True, metavar="FILE")
@click.option(
    "--extra-excluded-domain", multiple=True, metavar="DOMAIN", help="An opset domain to leave out. Repeatable."
)
def metadata(source_model_path: str, quantized_model_path: str, extra_excluded_domain: tuple[str, ...]) -> int:
    """Step 3: are header and signature the same?"""
    return _show("metadata", compat.metadata(source_model_path, quantized_model_path, extra_excluded_domain))


@click.command(cls=_Step)
@click.option("--source-model-path", required=True, metavar="FILE")
@click.option("--output-model-path", required=True, metavar="FILE")
@click.option("--quant-config", required=True, metavar="JSON|FILE", help="What the quantizer was to leave alone.")
def md5(source_model_path: str, output_model_path: str, quant_config: str) -> int:
    """Step 2: are the excluded tensors byte-identical?"""
    return _show("md5", compat.md5(source_model_path, output_model_path, quant_config))
