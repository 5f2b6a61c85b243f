"""`quantvet fuzzy`, `auxiliary`, `metadata` and `md5`: one step, printed as one JSON object."""

from __future__ import annotations

from typing import Any

import click

from validator.api import compat, one_step
from validator.cli.one_step import ONNX_LOG, OnnxStep, auxiliary_options, quant_config_option


@click.command(cls=OnnxStep)
@click.option("--model-path", required=True, metavar="FILE")
def fuzzy(model_path: str) -> int:
    """Step 4: what is in the graph, and did quantization run?"""
    return ONNX_LOG.show("fuzzy", compat.fuzzy(model_path))


@click.command(cls=OnnxStep)
@auxiliary_options
def auxiliary(**options: Any) -> int:
    """Step 1: did the side files come along unchanged?"""
    return ONNX_LOG.show("aux", one_step.auxiliary(**options))


@click.command(cls=OnnxStep)
@click.option("--source-model-path", required=True, metavar="FILE")
@click.option("--quantized-model-path", required=True, metavar="FILE")
@click.option(
    "--extra-excluded-domain", multiple=True, metavar="DOMAIN", help="An opset domain to leave out. Repeatable."
)
def metadata(source_model_path: str, quantized_model_path: str, extra_excluded_domain: tuple[str, ...]) -> int:
    """Step 3: are header and signature the same?"""
    return ONNX_LOG.show("metadata", compat.metadata(source_model_path, quantized_model_path, extra_excluded_domain))


@click.command(cls=OnnxStep)
@click.option("--source-model-path", required=True, metavar="FILE")
@click.option("--output-model-path", required=True, metavar="FILE")
@quant_config_option
def md5(source_model_path: str, output_model_path: str, quant_config: str) -> int:
    """Step 2: are the excluded tensors byte-identical?"""
    return ONNX_LOG.show("md5", compat.md5(source_model_path, output_model_path, quant_config))
