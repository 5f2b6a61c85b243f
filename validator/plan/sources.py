"""Finding a model's source by the names that quantizers and people give. Two candidates mean none."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

from validator.plan.discovery import find_models
from validator.plan.names import Base, Kind, first_shard, is_gguf, is_model, model_name, read_name
from validator.registry import open_model
from validator.system.errors import ReadError
from validator.system.files import resolve
from validator.system.paths import absolute, within

# As in int8/onnx/decoder/model.onnx. Names further up say more about the machine than about the model.
FOLDER_LEVELS = 3
FLOAT_NAME = "its name is that of a float model"


class Match(NamedTuple):
    source: Path | None
    claimed: bool
    reason: str


class Candidate(NamedTuple):
    path: Path
    folder_kind: Kind = Kind.PLAIN

    @property
    def kind(self) -> Kind:
        own = model_name(self.path).kind
        return self.folder_kind if own is Kind.PLAIN else own


class Shelf:
    """Models by format and base name, so that a folder of many pairs takes linear time."""

    def __init__(self, models: Iterable[Path]) -> None:
        self.floats: dict[tuple[bool, Base], list[Path]] = {}
        self.quantized: set[tuple[bool, Base]] = set()
        for model in models:
            name = model_name(model)
            if name.kind is Kind.QUANTIZED:
                self.quantized.update((is_gguf(model), base) for base in name.bases)
            else:
                self.floats.setdefault((is_gguf(model), name.bases[0]), []).append(model)

    def namesakes(self, model: Path) -> list[Path]:
        """The models that are named like this one, but not as quantized."""
        bases = dict.fromkeys(model_name(model).bases)
        paths = (path for base in bases for path in self.floats.get((is_gguf(model), base), ()))
        return [path for path in paths if absolute(path) != absolute(model)]


class Finder:
    """Remembers what it has listed, since the models of one run share their folders."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._listing = cache(lambda folder: _listing(folder, workspace))
        self._beside = cache(lambda folder: Shelf(sorted({*map(first_shard, filter(is_model, self._listing(folder)))})))
        self._below = cache(lambda folder: Shelf(find_models(folder, workspace)))
        self._holds_quantization = cache(lambda path: _holds_quantization(path, workspace))

    def by_convention(self, model: Path) -> Match:
        kind = model_name(model).kind
        if self.is_named_as_source(model):
            return Match(None, False, FLOAT_NAME)
        derived = (Kind.QUANTIZED,) if is_gguf(model) else (Kind.QUANTIZED, Kind.HALF)
        if kind in derived:
            beside = map(Candidate, self._beside(model.parent).namesakes(model))
            if match := self._choose(model, Candidate(model), beside, "the float model of that name beside it"):
                return match
        claimed = kind is Kind.QUANTIZED
        for folder in self._folders(model):
            name = read_name(folder.name)
            if name.kind in derived:
                claimed |= name.kind is Kind.QUANTIZED and kind is Kind.PLAIN and not name.bases[-1]
                candidates = self._in_float_folders(model, folder)
                reason = f"the float model of that name next to the folder {folder.name}"
                if match := self._choose(model, Candidate(model, name.kind), candidates, reason, name.mentions_half):
                    return match
        if claimed:
            return Match(None, True, "no float model of that name lies beside it or in a sibling folder")
        return Match(None, False, "its name does not say that it is quantized")

    def is_named_as_source(self, model: Path) -> bool:
        """Its name says float, or says nothing while a quantized model beside it is named after it."""
        name = model_name(model)
        if name.kind is not Kind.PLAIN:
            return name.kind is Kind.FULL
        return (is_gguf(model), name.bases[0]) in self._beside(model.parent).quantized

    def in_folder(self, model: Path, folder: Path, alone: bool) -> Match:
        """The source among those that the user pointed at. `alone` says that no other model looks for one there."""
        shelf = self._below(folder)
        namesakes = shelf.namesakes(model)
        # Of encoder/model.onnx and decoder/model.onnx, take the one whose folders are named as the model's are.
        for depth in range(FOLDER_LEVELS, -1, -1):
            near = [p for p in namesakes if p.parts[-1 - depth : -1] == model.parts[-1 - depth : -1]]
            if match := self._choose(model, Candidate(model), map(Candidate, near), "the source of that name", True):
                return match._replace(claimed=True)
        if alone:
            floats = [path for (gguf, _), paths in shelf.floats.items() if gguf == is_gguf(model) for path in paths]
            floats = [path for path in floats if absolute(path) != absolute(model)]
            if len(floats) == 1:
                return Match(floats[0], True, f"the only float model in {folder.as_posix()}")
        return Match(None, model_name(model).kind is Kind.QUANTIZED, f"{folder.as_posix()} has no model of that name")

    def _choose(
        self, model: Path, own: Candidate, candidates: Iterable[Candidate], reason: str, half: bool = False
    ) -> Match | None:
        name = model_name(model)
        floats = list(candidates)
        for base in name.bases:
            named = [c for c in floats if model_name(c.path).bases[0] == base]
            if not is_gguf(model):
                # ONNX quantizers start from float32, and a float16 file is one more of their products.
                full = [c for c in named if c.kind is not Kind.HALF]
                from_half = own.kind is not Kind.HALF and (half or name.mentions_half)
                named = full or (named if from_half else [])
            if len(named) > 1 or is_gguf(model):
                named = [c for c in named if c.kind is not Kind.PLAIN or not self._holds_quantization(c.path)]
            if len(named) == 1:
                return Match(named[0].path, True, reason)
            if named:
                return Match(None, own.kind is Kind.QUANTIZED, _ambiguous([c.path for c in named]))
        return None

    def _folders(self, model: Path) -> Iterator[Path]:
        for folder in model.parents[:FOLDER_LEVELS]:
            if folder.name in ("", "..") or within(self._workspace, folder):
                return
            yield folder

    def _in_float_folders(self, model: Path, folder: Path) -> Iterator[Candidate]:
        """For int8/, look in fp32/ and in the parent; for bert-int8/, in bert/ and bert-fp32/."""
        bases = read_name(folder.name).bases
        places = [] if bases[-1] else [(folder.parent, Kind.PLAIN)]
        for sibling in self._listing(folder.parent):
            name = read_name(sibling.name)
            if sibling != folder and name.kind is not Kind.QUANTIZED and name.bases[0] in bases:
                places.append((sibling, name.kind))
        for place, kind in places:
            shelf = self._beside(place / model.parent.relative_to(folder))
            yield from (Candidate(path, kind) for path in shelf.namesakes(model))


def _listing(folder: Path, workspace: Path) -> list[Path]:
    try:
        resolve(folder, folder, workspace)
        return [folder / name for name in sorted(os.listdir(folder))]
    except (OSError, ReadError):
        return []


def _holds_quantization(path: Path, workspace: Path) -> bool:
    try:
        with closing(open_model(path, workspace)) as model:
            return model.is_quantized
    except ReadError:
        return False  # it stays a candidate, and the check says what is wrong with it


def _ambiguous(paths: Sequence[Path]) -> str:
    listed = " or ".join(path.as_posix() for path in paths[:4])
    return f"it could be {listed}{' or others' if paths[4:] else ''}; name one with --source or in quantvet.toml"
