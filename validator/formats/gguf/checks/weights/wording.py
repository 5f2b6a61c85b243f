"""The sentences that describe a tensor's bad blocks."""

from __future__ import annotations

import math

import numpy as np

from validator.formats.gguf.blocks.differences import share
from validator.formats.gguf.evidence.flaws import Flaw
from validator.formats.gguf.evidence.tally import Example, Tally
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.formats.gguf.file.types import GgmlType

SHOWN_BYTES = 16

QUANTIZE_AGAIN = (
    "Quantize again from this source with llama-quantize, and leave out any step that rewrites the file afterwards."
)
PASS_THE_IMATRIX = (
    "If it was made with an importance matrix that its metadata does not record, pass that with `--imatrix`."
)
COMPARE_PERPLEXITY = (
    "Check that the source is the model that was quantized, and compare the models with llama-perplexity."
)
GIVE_MORE_BITS = "Give this tensor a type with more bits, with llama-quantize's `--tensor-type`."

_FLAWS = {
    Flaw.ERASED: "with a scale of zero",
    Flaw.NOISY: "with far more error than the type causes",
    Flaw.FAR: "with codes that no rounding of the source gives",
    Flaw.NOT_NEAREST: "with a code that is not the nearest to its source weight",
    Flaw.OFF_REFERENCE: "further from the reference than builds of one encoder differ",
}


def describe_ruin(ggml_type: GgmlType, tally: Tally) -> str:
    """Say what to report of a sound tensor, should its SQNR be too low."""
    if tally.sqnr_db is None:
        return ""
    faithful = f"it is faithful {ggml_type.name}"
    if ggml_type.name.startswith("TQ"):
        faithful += ", which suits only ternary weights"
    return f"{faithful}, but its SQNR is {tally.sqnr_db:.1f} dB"


def describe_bad_blocks(tensor: TensorInfo, tally: Tally, flaws: Flaw, worst: Example) -> str:
    bad = f"{share(tally.count(flaws), tally.blocks)} {tensor.type.name} {tensor.type.unit}"
    return f"{bad} are bad: {_count_by_flaw(tally, flaws)}; {_describe_block(tensor, worst)}{figures(tally)}"


def _count_by_flaw(tally: Tally, flaws: Flaw) -> str:
    """Count each block under its most serious flaw."""
    counts = dict.fromkeys(flaws, 0)
    for combination, count in tally.flawed.items():
        if combination & flaws:
            counts[min(combination & flaws)] += count
    return ", ".join(f"{count:,} {_FLAWS[flaw]}" for flaw, count in counts.items() if count)


def _describe_block(tensor: TensorInfo, block: Example) -> str:
    reference = block.reference
    right = reference.decoded if reference else block.source
    at = block.furthest
    text = f"the worst is {tensor.locate(block.index)}"
    if math.isfinite(block.error_ratio):
        baseline = "the reference" if reference else "plain rounding"
        text += f", with {block.error_ratio:.3g} times the error of {baseline}"
    text += f": weight {at} is {block.decoded[at]:.6g} for a source of {block.source[at]:.6g}"
    if reference:
        differs = np.frombuffer(block.stored, np.uint8) != np.frombuffer(reference.stored, np.uint8)
        start = int(differs.argmax())
        shown = slice(start, start + SHOWN_BYTES)
        text += f" where the reference has {right[at]:.6g}"
        text += f", and from byte {start} it reads {block.stored[shown].hex()} for {reference.stored[shown].hex()}"
    return text


def figures(tally: Tally) -> str:
    """Give the clauses that end a message: how much differs from the reference, and the SQNR."""
    text = ""
    if tally.differences.blocks:
        text += f"; {tally.differences}"
    if tally.sqnr_db is not None:
        text += f"; the SQNR is {tally.sqnr_db:.1f} dB"
    return text
