"""`quantvet torch`: one step at a time for safetensors checkpoints. In spite of the name it needs no torch."""

from __future__ import annotations

from typing import Any

import click

from validator.api import compat_torch
from validator.cli.one_step import TORCH_LOG, TorchStep, auxiliary_options, quant_config_option


@click.group("torch")
def torch_steps() -> None:
    """Run one step on a checkpoint, as Quark's torch validator does."""


@torch_steps.command(cls=TorchStep)
@click.option("--model-path", required=True, metavar="DIR|FILE")
def fuzzy(model_path: str) -> int:
    """Step 4: list the types of the tensors by name pattern."""
    return TORCH_LOG.show("fuzzy", compat_torch.fuzzy(model_path), only_key=compat_torch.PATTERNS)


@torch_steps.command(cls=TorchStep)
@auxiliary_options
def auxiliary(**options: Any) -> int:
    """Step 1: do the side files mean what the source's do?"""
    return TORCH_LOG.show("aux", compat_torch.auxiliary(**options))


@torch_steps.command(cls=TorchStep)
@click.option("--original-config", required=True, metavar="FILE")
@click.option("--quantized-config", required=True, metavar="FILE")
@click.option("--ignore-key-name", multiple=True, metavar="KEY", help="A key to leave out at any depth. Repeatable.")
@click.option("--replace-default-ignores", is_flag=True, help="Compare quantization_config too, unless it is named.")
def config(
    original_config: str, quantized_config: str, ignore_key_name: tuple[str, ...], replace_default_ignores: bool
) -> int:
    """Step 3: do the two config.json files mean the same?"""
    paths = (original_config, quantized_config)
    view = compat_torch.config(*paths, ignore_key_name, replace_default_ignores=replace_default_ignores)
    return TORCH_LOG.show("config", view)


@torch_steps.command(cls=TorchStep)
@click.option("--source-model-dir", required=True, metavar="DIR")
@click.option("--output-model-dir", required=True, metavar="DIR")
@quant_config_option
def md5(source_model_dir: str, output_model_dir: str, quant_config: str) -> int:
    """Step 2: are the excluded tensors byte-identical?"""
    return TORCH_LOG.show("md5", compat_torch.md5(source_model_dir, output_model_dir, quant_config))


@torch_steps.command("self-test", cls=TorchStep)
def self_test() -> int:
    """See each step pass and fail on small checkpoints."""
    from validator.cli.torch_selftest import run

    return run()
