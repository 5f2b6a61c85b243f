"""The GGUF files of a release that are loaded along with its model: projectors (mmproj) and LoRA adapters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from validator.formats import Purpose
from validator.formats.safetensors.file.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from validator.plan.address import is_remote, repository_of
from validator.plan.conventions import Match
from validator.plan.discovery import Discovery
from validator.plan.inspection import Inspector
from validator.plan.names import Container, container_of, first_shard, is_model, model_name, purpose_by_name, read_name
from validator.report import Finding, Severity
from validator.rules.sources import PROJECTOR_MISSING
from validator.steps.side_files.folder import SideFiles
from validator.system.documents import as_object
from validator.system.paths import absolute, within

_TOWERS = {"vision_config": "images", "audio_config": "sound"}


class Companions:
    def __init__(self, models: Sequence[Path], discovery: Discovery, inspector: Inspector) -> None:
        self._discovery = discovery
        self._inspector = inspector
        self._checked = {absolute(model) for model in models}
        self._files_in = cache(self._gguf_files_in)
        self._has_projector = cache(self._has_projector_near)
        self.adapters_near = cache(self._adapters_near)

    def purpose(self, model: Path) -> Purpose:
        """Go by the name where a look inside would take a download, or cannot be had."""
        if container_of(model) is not Container.GGUF:
            return Purpose.MODEL
        answer = None if is_remote(model) else self._inspector.purpose(model)
        return answer if isinstance(answer, Purpose) else purpose_by_name(model)

    def text_model_of(self, projector: Path) -> Path | None:
        """Give a file of the model that a projector lies beside, if all there are of one model."""
        models = [file for file in self._files_in(projector.parent) if self.purpose(file) is Purpose.MODEL]
        if len({model_name(model).short_base for model in models}) != 1:
            return None
        return min(models, key=lambda model: model_name(model).is_quantized)

    def adapter_of(self, model: Path) -> Match | None:
        """Find the PEFT adapter that a LoRA file was converted from. The converter writes into its folder."""
        if self._is_adapter(model.parent):
            return Match(model.parent, "the adapter in whose folder it lies")
        candidates = self.adapters_near(model.parent)
        if namesakes := [folder for folder in candidates if read_name(folder.name).base in model_name(model).bases]:
            return Match(namesakes[0], "the adapter of that name")
        if not candidates:
            return None
        from validator.plan.contents import Pool, source_by_content  # it needs numpy

        def pools(container: Container) -> list[Pool]:
            return [Pool(candidates, self._inspector)] if container is Container.CHECKPOINT else []

        match = source_by_content(model, pools, self._inspector)
        return match if match and match.source else None

    def ships_adapter(self, model: Path, source: Path, sources: Mapping[Path, Path]) -> bool:
        """Tell whether the source's adapter may be a LoRA file that is checked along with the model, its base.

        `sources` has the source of each file, by its absolute path. A LoRA file of another adapter does not count.
        """
        if container_of(model) is not Container.GGUF or not self._is_adapter(source):
            return False

        def may_be_its(file: Path) -> bool:
            own = sources.get(absolute(file), source)
            return absolute(own) == absolute(source) or not self._is_adapter(own)

        return self._checks_any(Purpose.ADAPTER, list(filter(may_be_its, self._files_in(model.parent))))

    def _checks_any(self, purpose: Purpose, files: list[Path]) -> bool:
        return any(self.purpose(file) is purpose for file in files if absolute(file) in self._checked)

    def missing_projector(self, model: Path, checkpoint: Path, *, is_release: bool) -> Iterator[Finding]:
        """Report a model that can take no image or sound, unlike its checkpoint, which must be local by now."""
        if container_of(model) is not Container.GGUF or not checkpoint.is_dir():
            return
        config = SideFiles(checkpoint, self._discovery.workspace).json(CONFIG)
        config = as_object(config.get("thinker_config")) or config
        senses = " and ".join(sense for key, sense in _TOWERS.items() if as_object(config.get(key)))
        if senses and self.purpose(model) is Purpose.MODEL and not self._has_projector(model.parent):
            message = f"the checkpoint also takes {senses}, but no mmproj file lies beside the model"
            yield PROJECTOR_MISSING.at("mmproj", message, severity=None if is_release else Severity.NOTE)

    def _has_projector_near(self, folder: Path) -> bool:
        """A release may have a folder for each type, or one for its projectors."""
        above = self._above(folder) if not read_name(folder.name).short_base else None
        places = [folder, *([above] if above else [])]
        places += [inner for place in places for inner in self._folders_in(place) if _only_sorts_files(inner)]
        files = [file for place in places for file in self._files_in(place)]
        return Purpose.PROJECTOR in map(purpose_by_name, files) or self._checks_any(Purpose.PROJECTOR, files)

    def _adapters_near(self, folder: Path) -> list[Path]:
        """List the adapters that a folder is, holds, lies in or lies beside."""
        places = filter(None, (folder, self._above(folder)))
        near = (each for place in places for each in (place, *self._folders_in(place)))
        return list(filter(self._is_adapter, dict.fromkeys(near)))

    def _above(self, folder: Path) -> Path | None:
        """Give the parent folder, unless that leaves the workspace or the repository."""
        if is_remote(folder):
            return None if folder == repository_of(folder).root else folder.parent
        return None if within(self._discovery.workspace, folder) else folder.parent

    def _is_adapter(self, folder: Path) -> bool:
        return {ADAPTER_CONFIG, ADAPTER_WEIGHTS}.issubset(self._discovery.names_in(folder))

    def _folders_in(self, folder: Path) -> list[Path]:
        entries = (entry for entry in self._discovery.entries_of(folder) if not is_model(entry))
        return list(filter(self._discovery.is_folder, entries))

    def _gguf_files_in(self, folder: Path) -> list[Path]:
        files = (first_shard(file) for file in self._discovery.entries_of(folder) if is_model(file))
        return sorted({file for file in files if container_of(file) is Container.GGUF})


def _only_sorts_files(folder: Path) -> bool:
    return read_name(folder.name).short_base in ((), ("mmproj",))
