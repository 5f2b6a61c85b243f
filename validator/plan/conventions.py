"""Finding a model's source by the names that quantizers and people give."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from validator.plan.address import is_remote, spelled
from validator.plan.discovery import Discovery
from validator.plan.inspection import Inspector
from validator.plan.names import (
    Base,
    Container,
    Name,
    Precision,
    as_text_model,
    container_of,
    first_shard,
    has_known_container,
    is_checkpoint,
    is_model,
    model_name,
    read_name,
)
from validator.system.paths import absolute, within

# As in int8/onnx/decoder/model.onnx. Names further up say more about the machine than about the model.
FOLDER_LEVELS = 3
FLOAT_NAME = "its name is that of a float model"
MAX_RIVALS_NAMED = 4


class Match(NamedTuple):
    """A model's source and why it is that one, or why there is none."""

    source: Path | None
    reason: str
    rivals: tuple[Path, ...] = ()
    """The candidates, if several are equally good."""
    by_content: bool = False


def ambiguous(rivals: Sequence[Path]) -> Match:
    listed = [spelled(path) for path in rivals[:MAX_RIVALS_NAMED]]
    if len(rivals) > len(listed):
        listed.append("others")
    return Match(None, f"it could be {' or '.join(listed)}; name one with --source or in quantvet.toml", tuple(rivals))


class Candidate(NamedTuple):
    path: Path
    folder_precision: Precision = Precision.UNSTATED

    @property
    def precision(self) -> Precision:
        own = model_name(self.path).precision
        if own is Precision.UNSTATED:
            return self.folder_precision
        return own


class NameIndex:
    """Models by container and base name, so that a folder of many pairs takes linear time."""

    def __init__(self, models: Iterable[Path]) -> None:
        self._floats: dict[tuple[Container, Base], list[Path]] = {}
        self._quantized: set[tuple[Container, Base]] = set()
        for model in models:
            name = model_name(model)
            if name.is_quantized:
                self._quantized.update((container_of(model), base) for base in name.bases)
            else:
                self._floats.setdefault((container_of(model), name.base), []).append(model)

    def namesakes(self, model: Path, container: Container | None = None) -> list[Path]:
        """List the models that are named like this one, but not as quantized. By default, those stored like it."""
        container = container or container_of(model)
        paths = (path for base in model_name(model).bases for path in self._floats.get((container, base), ()))
        return [path for path in paths if absolute(path) != absolute(model)]

    def floats(self, container: Container) -> list[Path]:
        return [path for (stored_as, _), paths in self._floats.items() if stored_as is container for path in paths]

    def has_quantized_namesake(self, model: Path) -> bool:
        return (container_of(model), model_name(model).base) in self._quantized


class Conventions:
    """Pairs by name. On the Hub it sees only the models that were named, since nothing else may be fetched."""

    def __init__(self, discovery: Discovery, inspector: Inspector, models: Collection[Path]) -> None:
        self._discovery = discovery
        self._inspector = inspector
        self._remote = [model for model in models if is_remote(model)]
        self._files_in = cache(self._index_files)
        self._float_names_in = cache(self._index_float_names)
        self._below = cache(lambda folder: NameIndex(filter(has_known_container, discovery.models_at(folder))))

    def is_called_quantized(self, model: Path) -> bool:
        """Tell whether its name says so, or says nothing while a folder above it is named like `int8`."""
        precision = model_name(model).precision
        if precision is not Precision.UNSTATED:
            return precision is Precision.QUANTIZED
        names = (read_name(folder.name) for folder in self._folders_above(model))
        is_in_quantized_folder = any(name.is_quantized and not name.short_base for name in names)
        return is_in_quantized_folder and not self.is_called_source(model)

    def is_called_source(self, model: Path) -> bool:
        """Tell whether its name says float, or says nothing while a quantized model beside it is named after it."""
        precision = model_name(model).precision
        if precision is not Precision.UNSTATED:
            return precision is Precision.FULL
        return self._files_in(model.parent).has_quantized_namesake(model)

    def namesakes_in(self, folder: Path, model: Path) -> list[Path]:
        return self._files_in(folder).namesakes(model)

    def source_of(self, model: Path) -> Match | None:
        """Find the source by convention: first among the files of the model's own format, then among checkpoints."""
        if not is_checkpoint(model) and (match := self._float_file(model)):
            return match
        return self.checkpoint_of(model) if self.is_called_quantized(model) else None

    def checkpoint_of(self, model: Path) -> Match | None:
        if container_of(model) is Container.GGUF:
            model = as_text_model(model)
        return self._checkpoint_of_that_name(model) or self._checkpoint_around(model)

    def source_among(self, model: Path, pattern: Path, *, alone: bool) -> Match | None:
        """Find the source in a folder or glob that was named. `alone` says that no other model looks for one there."""
        index = self._below(pattern)
        for container in dict.fromkeys((container_of(model), Container.CHECKPOINT)):
            if match := self._closest_namesake(model, index.namesakes(model, container)):
                return match
            if not alone:
                continue
            floats = [path for path in index.floats(container) if absolute(path) != absolute(model)]
            if len(floats) == 1:
                return Match(floats[0], f"the only float model in {spelled(pattern)}")
            if floats:
                break
        return None

    def _closest_namesake(self, model: Path, namesakes: list[Path]) -> Match | None:
        """Of encoder/model.onnx and decoder/model.onnx, take the one whose folders are named as the model's are."""
        for depth in range(FOLDER_LEVELS, -1, -1):
            near = [path for path in namesakes if _last_folders(path, depth) == _last_folders(model, depth)]
            if match := self._choose(Candidate(model), map(Candidate, near), "the source of that name", half=True):
                return match
        return None

    def _float_file(self, model: Path) -> Match | None:
        derived = _derived_precisions(model)
        if model_name(model).precision in derived:
            beside = map(Candidate, self._files_in(model.parent).namesakes(model))
            if match := self._choose(Candidate(model), beside, "the float model of that name beside it"):
                return match
        for folder in self._folders_above(model):
            name = read_name(folder.name)
            if name.precision in derived:
                candidates = self._next_to_folder(model, folder)
                reason = f"the float model of that name next to the folder {folder.name}"
                if match := self._choose(Candidate(model, name.precision), candidates, reason, half=name.mentions_half):
                    return match
        if model_name(model).is_quantized and model_name(model).short_base:
            reason = "the float model of that name in a folder beside it"
            return self._choose(Candidate(model), self._in_precision_folders(model), reason)
        return None

    def _next_to_folder(self, model: Path, folder: Path) -> Iterator[Candidate]:
        """For int8/, look in fp32/ and in the parent; for bert-int8/, in bert/ and bert-fp32/."""
        name = read_name(folder.name)
        places = {sibling: read_name(sibling.name).precision for sibling in self._named_like(name, folder.parent)}
        places.pop(folder, None)
        if not name.short_base:
            places = {folder.parent: Precision.UNSTATED, **places}
        for place, precision in places.items():
            index = self._files_in(place / model.parent.relative_to(folder))
            yield from (Candidate(path, precision) for path in index.namesakes(model))

    def _in_precision_folders(self, model: Path) -> Iterator[Candidate]:
        """For Name-Q4_0.gguf, look in BF16/, where a repository keeps a float model that is split into shards."""
        for folder in self._float_names_in(model.parent).get((), ()):
            precision = read_name(folder.name).precision
            if precision is not Precision.UNSTATED:
                yield from (Candidate(path, precision) for path in self._files_in(folder).namesakes(model))

    def _checkpoint_of_that_name(self, model: Path) -> Match | None:
        name = model_name(model)
        if name.short_base:
            folders = [model.parent, *(folder.parent for folder in self._folders_above(model))]
        elif is_checkpoint(model):
            folders = [model.parent]  # as for int4/ beside fp32/
        else:
            return None  # a bare model_int8.onnx says nothing about which checkpoint it is
        for folder in folders:
            namesakes = filter(self._is_checkpoint, self._named_like(name, folder))
            if match := self._choose(Candidate(model), map(Candidate, namesakes), "the checkpoint of that name"):
                return match
        return None

    def _checkpoint_around(self, model: Path) -> Match | None:
        """Find the checkpoint that the model was exported into, unless its name says that it is some other model."""
        name = model_name(model)
        home = self._folder_exported_into(model)
        if name.short_base and read_name(absolute(home).name).base not in name.bases:
            return None
        if not self._is_checkpoint(home) or self._inspector.holds_quantization(home):
            return None
        return Match(home, "the checkpoint in whose folder it lies")

    def _folder_exported_into(self, model: Path) -> Path:
        """Climb out of the folders that only sort a repository's files, as in onnx/int8/model.onnx."""
        home = model.parent
        for folder in self._folders_above(model):
            name = read_name(folder.name)
            is_sorting_folder = folder.name.lower() in ("onnx", "gguf") or (name.is_quantized and not name.short_base)
            if not is_sorting_folder:
                break
            home = folder.parent
        return home

    def _choose(
        self, model: Candidate, candidates: Iterable[Candidate], reason: str, *, half: bool = False
    ) -> Match | None:
        """Take the candidate with the closest name. `half` says that the model may come from a float16 one."""
        name = model_name(model.path)
        floats = list(candidates)
        for base in name.bases:
            named = [candidate for candidate in floats if model_name(candidate.path).base == base]
            named = self._usable(named, model, half=half)
            if len(named) == 1:
                return Match(named[0].path, reason)
            if named:
                return ambiguous([candidate.path for candidate in named])
        return None

    def _usable(self, candidates: list[Candidate], model: Candidate, *, half: bool) -> list[Candidate]:
        container = container_of(model.path)
        if container is Container.ONNX:
            may_come_from_half = half or model_name(model.path).mentions_half
            candidates = _onnx_sources(
                candidates, from_half=may_come_from_half and model.precision is not Precision.HALF
            )
        # Opening a candidate takes time, so it is done for a tie, and for GGUF, where plain names are often quantized.
        if len(candidates) > 1 or container is Container.GGUF:
            return [candidate for candidate in candidates if not self._is_secretly_quantized(candidate)]
        return candidates

    def _is_secretly_quantized(self, candidate: Candidate) -> bool:
        return candidate.precision is Precision.UNSTATED and self._inspector.holds_quantization(candidate.path)

    def _folders_above(self, model: Path) -> Iterator[Path]:
        for folder in model.parents[:FOLDER_LEVELS]:
            is_repository = is_remote(folder) and len(folder.parts) <= 3
            if is_repository or folder.name in ("", "..") or within(self._discovery.workspace, folder):
                return
            yield folder

    def _is_checkpoint(self, folder: Path) -> bool:
        if is_remote(folder):
            return folder in self._remote
        return self._discovery.is_checkpoint(folder)

    def _named_like(self, name: Name, folder: Path) -> list[Path]:
        """List what lies in a folder under the same name, but is not called quantized."""
        by_base = self._float_names_in(folder)
        return [path for base in name.bases for path in by_base.get(base, ())]

    def _entries(self, folder: Path) -> list[Path]:
        if is_remote(folder):
            inside = (path for model in self._remote for path in (model, *model.parents) if path.parent == folder)
            return sorted(set(inside))
        return self._discovery.entries_of(folder)

    def _index_files(self, folder: Path) -> NameIndex:
        return NameIndex(sorted({first_shard(path) for path in self._entries(folder) if is_model(path)}))

    def _index_float_names(self, folder: Path) -> dict[Base, list[Path]]:
        by_base: dict[Base, list[Path]] = {}
        for path in self._entries(folder):
            name = read_name(path.name)
            if not name.is_quantized:
                by_base.setdefault(name.base, []).append(path)
        return by_base


def _derived_precisions(model: Path) -> tuple[Precision, ...]:
    """A float16 ONNX file is one more product of a quantizer, whereas a float16 GGUF file is what one starts from."""
    if container_of(model) is Container.ONNX:
        return Precision.QUANTIZED, Precision.HALF
    return (Precision.QUANTIZED,)


def _onnx_sources(candidates: list[Candidate], *, from_half: bool) -> list[Candidate]:
    """Keep the float32 candidates. Without one, float16 files will do only for a model that may come from one."""
    if any(is_checkpoint(candidate.path) for candidate in candidates):
        return candidates
    full = [candidate for candidate in candidates if candidate.precision is not Precision.HALF]
    if full or not from_half:
        return full
    return candidates


def _last_folders(path: Path, count: int) -> tuple[str, ...]:
    return path.parts[-1 - count : -1]
