"""Makes one pair: FOLDER/source, FOLDER/F32.gguf and FOLDER/Q8_0.gguf, and says how far it got."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from benchmarks.architectures import checkpoints, converter, runtime
from benchmarks.architectures.forks import ChildError, forked
from benchmarks.architectures.recipes import Recipe

# llama.cpp may exit before its log has said why.
ATTEMPTS = 5


def make(recipe: Recipe, folder: Path) -> dict[str, Any]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        record = forked(lambda: _make(recipe, folder), folder / "log.txt")
    except ChildError as error:
        record = {"stage": "not built", "reason": str(error)}
    return record | {"embeds": recipe.embeds, "defect": recipe.defect}


def _make(recipe: Recipe, folder: Path) -> dict[str, Any]:
    import gguf

    if recipe.skip:
        return {"stage": "not built", "reason": recipe.skip}
    model = checkpoints.build(recipe, folder / "source")
    try:
        convert(recipe, folder, "F32")
        convert(recipe, folder, "Q8_0")
    except ChildError as error:
        return {"stage": "not converted", "reason": str(error)}
    record = {"architecture": gguf.GGUFReader(folder / "F32.gguf").fields["general.architecture"].contents()}
    try:
        found = runtime.behaviour(folder / "F32.gguf", embeds=recipe.embeds, attempts=ATTEMPTS)
    except runtime.RefusedError as error:
        return record | {"stage": "not run", "reason": str(error)[:200]}
    try:
        expected = checkpoints.last_output(model, found.tokens, embeds=recipe.embeds)
    except Exception as error:  # of any kind that a model's own code may raise
        return record | {"stage": "run", "reason": f"torch does not run it: {error}"[:200]}
    return record | {"stage": "run", "decibels": round(runtime.agreement(expected, found.output))}


def convert(recipe: Recipe, folder: Path, kind: str) -> None:
    """Convert FOLDER/source to FOLDER/KIND.gguf."""
    flags = ("--outtype", kind.lower(), "--no-lazy", *recipe.flags)
    paths = (folder / "source", folder / f"{kind}.gguf")
    forked(lambda: converter.convert(*paths, *flags, raw_config=recipe.raw_config), folder / "log.txt")
