"""Moves a factor along each certain link of a model, and lets llama.cpp say whether it still computes the same."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

from benchmarks.architectures import runtime
from benchmarks.architectures.checks import open_pair
from benchmarks.architectures.sweep import does_harm, write_edited
from validator.architectures.config import Setting
from validator.architectures.families import family_of
from validator.architectures.gguf_links import gguf_links
from validator.architectures.links import Link, links_of
from validator.bridges.gguf.converter.conversion import conversion_of
from validator.formats.safetensors.file.checkpoint import read_checkpoint

Tensors = dict[str, np.ndarray]


def false_links(folder: Path, *, embeds: bool) -> tuple[int, list[str]]:
    """Count the certain links by the checkpoint's names and by GGUF's, and name each kind that changes the output."""
    checkpoint, model = open_pair(folder)
    config = conversion_of(checkpoint, model).config
    family = family_of(config)
    sound = runtime.behaviour(folder / "F32.gguf", embeds=embeds)
    reader = gguf.GGUFReader(folder / "F32.gguf")

    def harms(tensors: Tensors) -> bool:
        with tempfile.TemporaryDirectory() as scratch:
            edited = Path(scratch, "model.gguf")
            write_edited(
                reader, edited, {name: lambda old, new=new: new.reshape(old.shape) for name, new in tensors.items()}
            )
            return does_harm(sound, edited, embeds=embeds)

    def laid_out(tensors: Tensors) -> Tensors:
        return {name: values.T if family.is_conv1d(name) else values for name, values in tensors.items()}

    def converted(tensors: Tensors) -> Tensors:
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(folder / "source/config.json", scratch)
            contiguous = {name: values.copy() for name, values in laid_out(tensors).items()}
            safetensors.numpy.save_file(contiguous, Path(scratch, "model.safetensors"))
            made = conversion_of(read_checkpoint(Path(scratch), Path(scratch)), model).tensors
            return {name: np.array(each.values.array(), np.float32) for name, each in made.items()}

    source = laid_out({name: tensor.array() for name, tensor in checkpoint.tensors.items()})
    stored = {name: tensor.data.array() for name, tensor in model.tensors.items()}
    by_source = [link for link in links_of(_shapes(source), config) if link.is_certain]
    heads = config.count(Setting.HEADS)
    by_gguf = [link for link in gguf_links(_shapes(stored), heads, model.metadata.architecture) if link.is_certain]
    false = _harmful(by_source, lambda links: harms(converted(_rescaled(source, links, family.gain_offsets))))
    false += _harmful(by_gguf, lambda links: harms(_rescaled(stored, links, lambda name: (0,))))
    return len(by_source) + len(by_gguf), false


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    weights = {name: values for name, values in tensors.items() if name.endswith(".weight")}
    return {name.removesuffix(".weight"): values.shape for name, values in weights.items()}


def _harmful(links: Sequence[Link], harms: Callable[[Sequence[Link]], bool]) -> list[str]:
    if not links or not harms(links):
        return []
    kinds: dict[str, list[Link]] = {}
    for link in links:
        kinds.setdefault(re.sub(r"\.[0-9]+\.", ".N.", link.producer), []).append(link)
    return [kind for kind, members in kinds.items() if harms(members)]


def _rescaled(tensors: Tensors, links: Sequence[Link], offsets: Callable[[str], tuple[float, ...]]) -> Tensors:
    tensors = dict(tensors)
    generator = np.random.default_rng(0)
    for link in links:
        name = f"{link.producer}.weight"
        channels = tensors[name].shape if link.rows is None else tensors[name].shape[:-1]
        factor = np.ones(np.prod(channels), np.float32)
        rows = np.arange(len(factor)) if link.rows is None else link.rows
        factor[rows] = generator.uniform(0.5, 2, len(factor))[rows]
        if link.rows is None:
            offset = offsets(name)[0]
            tensors[name] = (tensors[name] + offset) / factor - offset
        else:
            tensors[name] = tensors[name] / factor.reshape(*channels, 1)
        if (bias := f"{link.producer}.bias") in tensors:
            tensors[bias] = tensors[bias] / factor.reshape(channels)
        for reader in link.readers:
            name = f"{reader}.weight"
            tensors[name] = tensors[name] * factor[rows].reshape(*channels[:-1], 1, -1)
    return tensors
