"""Every single edit of a sound file, labelled by llama.cpp: of those that do harm, how many fail?"""

from __future__ import annotations

import random
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.architectures import runtime
from benchmarks.architectures.checks import verdict

# Two runs of one file agree exactly. An error of 1% of the output's size is one that a user could notice.
HARMLESS_DECIBELS = 40

Change = Callable[[Any], Any]
"""Gives a key's or a tensor's new value, or None to remove it."""

_TENSOR_CHANGES: dict[str, Change] = {
    "removed": lambda _: None,
    "shifted": lambda values: np.roll(values, 1, 0),
    "zeroed": np.zeros_like,
}


@dataclass(frozen=True)
class Edit:
    kind: str
    """`key` or `tensor`."""
    name: str
    label: str
    change: Change


def _other_number(value: float) -> float:
    if isinstance(value, bool):
        return not value
    return value // 2 + 3 if isinstance(value, int) else value * 4


def edits(reader: gguf.GGUFReader) -> Iterator[Edit]:
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            yield Edit("key", key, "removed", lambda _: None)
            if isinstance(field.contents(), int | float):
                yield Edit("key", key, "changed", _other_number)
    first_of_each_kind = {re.sub(r"[0-9]+", "N", each.name): each.name for each in reversed(reader.tensors)}
    for name in first_of_each_kind.values():
        yield from (Edit("tensor", name, label, change) for label, change in _TENSOR_CHANGES.items())


def write_edited(reader: gguf.GGUFReader, path: Path, changes: Mapping[str, Change], renamed: str = "") -> None:
    """Write a copy with changed keys and tensors. `renamed` is another name for its architecture."""
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, renamed or architecture)
    for key, field in reader.fields.items():
        value = changes[key](field.contents()) if key in changes else field.contents()
        if value is not None and key != "general.architecture" and not key.startswith("GGUF."):
            name = renamed + key.removeprefix(architecture) if renamed and key.startswith(f"{architecture}.") else key
            writer.add_key_value(name, value, field.types[0], field.types[-1] if len(field.types) > 1 else None)
    for tensor in reader.tensors:
        values = changes[tensor.name](tensor.data) if tensor.name in changes else tensor.data
        if values is not None:
            writer.add_tensor(tensor.name, np.ascontiguousarray(values), raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def does_harm(sound: runtime.Behaviour, model: Path, *, embeds: bool) -> bool:
    try:
        edited = runtime.behaviour(model, embeds=embeds)
    except runtime.RefusedError:
        return True
    if edited.tokens != sound.tokens or edited.output.shape != sound.output.shape:
        return True
    return runtime.agreement(sound.output, edited.output) < HARMLESS_DECIBELS


def verdict_if_unknown(folder: Path) -> tuple[str, list[str]]:
    """Check the file as if its architecture were newer than we are. Every real converter is a test of that path."""
    with tempfile.TemporaryDirectory() as scratch:
        renamed = Path(scratch, "Q8_0.gguf")
        write_edited(gguf.GGUFReader(folder / renamed.name), renamed, {}, "newer")
        return verdict(renamed, folder / "source")


def sweep(folder: Path, *, embeds: bool, sample: int | None, seed: int) -> list[tuple[str, str, str]]:
    """Give the kind, the description and our status of each harmful edit, of all or of a seeded sample."""
    model = folder / "Q8_0.gguf"
    reader = gguf.GGUFReader(model)
    sound = runtime.behaviour(model, embeds=embeds)
    chosen = list(edits(reader))
    if sample is not None and sample < len(chosen):
        chosen = random.Random(f"{seed} {folder.name}").sample(chosen, sample)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        edited = Path(scratch, model.name)
        for edit in chosen:
            write_edited(reader, edited, {edit.name: edit.change})
            if does_harm(sound, edited, embeds=embeds):
                results.append((edit.kind, f"{edit.name} {edit.label}", verdict(edited, folder / "source")[0]))
    return results
