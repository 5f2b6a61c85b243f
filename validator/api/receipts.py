"""A receipt: an unsigned in-toto Statement of what was checked, for whoever has the model and not its source."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from validator.plan.address import is_inside
from validator.plan.names import MODEL_CARD, WEIGHT_SUFFIXES, is_checkpoint_weights, is_loader_file
from validator.plan.provenance import Checked, Identifier, loader_files, sha256_of
from validator.render import json_text
from validator.report import ModelReport, Report
from validator.settings import Pair
from validator.steps.auxiliary.listing import folders_of, home_of, side_file_filter
from validator.system.documents import JsonObject, read_object
from validator.system.errors import ReadError, UsageError
from validator.system.files import DataFile, resolve
from validator.system.output import write_atomically
from validator.system.paths import absolute, walk, within
from validator.version import __version__

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
# Keys may be added under one version. Any other change takes the next, and `verify` keeps reading the earlier ones.
PREDICATE_FAMILY = "urn:quantvet:receipt:"
PREDICATE_TYPE = f"{PREDICATE_FAMILY}v1"
CLAIM = "The status says whether each model is a faithful quantization of its source. It says nothing about safety."


def require_receipt_file(path: Path) -> None:
    is_of_a_model = path.name.lower().endswith(WEIGHT_SUFFIXES) or is_checkpoint_weights(path.name)
    if path.is_dir() or is_of_a_model or is_loader_file(path):
        raise UsageError(f"--receipt takes the receipt's file, which {path.as_posix()} cannot be.")


def write_receipt(path: Path, report: Report, checked: Sequence[Checked], identifier: Identifier) -> None:
    """Name the models' files from the folder that they share. Without any file there is nothing to state."""
    homes = [absolute(home_of(each.pair.quantized)) for each in checked if each.model_files]
    if not homes:
        return
    root = Path(os.path.commonpath([*homes, *(file.parent for each in checked for file in each.model_files)]))

    def digests(model: Path, files: Sequence[Path], pair: Pair, base: Path) -> list[JsonObject]:
        covered = sorted({*files, *_further_files(model, pair)} - {absolute(path)})
        return [_descriptor(os.path.relpath(file, base), file, home_of(model), identifier) for file in covered]

    subjects: dict[str, JsonObject] = {}
    models = []
    for model, (pair, model_files, source_files) in zip(report.models, checked, strict=True):
        own = digests(pair.quantized, model_files, pair, root) if model_files else []
        subjects.update((subject["name"], subject) for subject in own)
        sources = digests(pair.source, source_files, pair, home_of(pair.source)) if pair.source else []
        home = os.path.relpath(home_of(pair.quantized), root) if own else None
        models.append(_entry(model, home, pair.quantized.is_dir(), own, sources))
    workspace = checked[0].pair.settings.workspace
    statement = {
        "_type": STATEMENT_TYPE,
        "subject": [subjects[name] for name in sorted(subjects)],
        "predicateType": PREDICATE_TYPE,
        "predicate": {
            "tool": {"name": "quantvet", "version": __version__},
            "claim": CLAIM,
            "status": report.status,
            "folder": Path(os.path.relpath(root, workspace)).as_posix() if within(root, workspace) else ".",
            "models": models,
        },
    }
    write_atomically(path, json_text(statement))


def _further_files(model: Path, pair: Pair) -> Iterator[Path]:
    """List the side files of a checkpoint, or of a folder that was compared. A model card is edited later."""
    is_side_file = side_file_filter([MODEL_CARD, *pair.settings.ignore])
    home = absolute(home_of(model))
    if model.is_dir():
        yield from filter(_is_weights_or_code, home.glob("*"))
        files = walk(home, pair.settings.workspace, lambda folder: False)
    elif pair.source and not pair.source.is_dir() and not isinstance(folders_of(pair), str):
        files = walk(home, pair.settings.workspace, lambda folder: True)
    else:
        return
    yield from (file for file in files if is_side_file(file.relative_to(home)) and file.is_file())


def _is_weights_or_code(file: Path) -> bool:
    return is_checkpoint_weights(file.name) or file.suffix == ".py"


def _descriptor(name: str, file: Path, home: Path, identifier: Identifier) -> JsonObject:
    try:
        return {"name": Path(name).as_posix(), "digest": {"sha256": identifier.sha256(file, home)}}
    except ReadError as error:
        raise UsageError(f"No receipt was written, since {name} cannot be read: {error.message}.") from None


def _entry(
    model: ModelReport, home: str | None, is_checkpoint: bool, own: list[JsonObject], sources: list[JsonObject]
) -> JsonObject:
    source = {"name": model.source, "commit": model.origin.source_commit, "files": sources}
    return {
        "name": model.quantized,
        "commit": model.origin.quantized_commit,
        "home": home and Path(home).as_posix(),
        "is_checkpoint": is_checkpoint,
        "files": [subject["name"] for subject in own],
        "source": source if model.source else None,
        "status": Report((model,)).status,
        "settings": model.provenance.settings if model.provenance else {},
        "waived": [
            {"rule": finding.rule, "subjects": list(finding.subjects)} for finding in model.findings if finding.waived
        ],
        "ignored": {
            rule: count for step in model.steps for rule, count in step.facts.get("ignored_findings", {}).items()
        },
        "not_checked": [
            {"step": str(step.step), "reason": step.reason} for step in model.steps if step.skipped or step.incomplete
        ],
    }


@dataclass(frozen=True)
class Receipt:
    """What `verify` needs of a Statement."""

    digests: Mapping[str, str]
    statuses: Sequence[str]
    folder: str
    homes: Mapping[str, bool]
    """The folder of each model, and whether it is a checkpoint."""

    def root_in(self, folder: Path) -> Path:
        """Take a folder for the model's own, unless it has the model where the check's workspace had it."""
        below = folder / self.folder
        return below if any(os.path.lexists(below / name) for name in self.digests) else folder

    def faults(self, root: Path) -> Iterator[str]:
        for status in sorted(set(self.statuses) - {"success"}):
            yield f"the receipt records the status {status}"
        for name, digest in self.digests.items():
            try:
                with closing(DataFile(resolve(root / name, root, root), name)) as file:
                    if sha256_of(file) != digest:
                        yield f"{name} has another SHA-256 than the file that was checked"
            except ReadError as error:
                yield f"{name}: {error.message}"
        for path in sorted(set(self._loaded_files(root))):
            name = path.relative_to(root).as_posix()
            if name not in self.digests:
                yield f"{name} was not there when the model was checked, and a loader may read it"

    def _loaded_files(self, root: Path) -> Iterator[Path]:
        for home, is_checkpoint in self.homes.items():
            yield from loader_files(root / home)
            if is_checkpoint:
                yield from filter(_is_weights_or_code, (root / home).glob("*"))


def load_receipt(path: Path) -> Receipt:
    """Read a receipt, or raise UsageError. It comes with a download, so nothing in it is taken on trust."""
    try:
        statement = read_object(path.resolve(), path.resolve().parent)
    except ReadError as error:
        raise UsageError(f"The receipt {path} cannot be read: {error.message}.") from None
    kind = statement.get("predicateType")
    if isinstance(kind, str) and kind.startswith(PREDICATE_FAMILY) and kind != PREDICATE_TYPE:
        raise UsageError(f"The receipt {path} is of a later version than quantvet {__version__} reads; upgrade it.")
    try:
        if (statement["_type"], kind) == (STATEMENT_TYPE, PREDICATE_TYPE):
            return _receipt(statement)
    except (LookupError, TypeError, AttributeError, ValueError):
        pass
    raise UsageError(f"{path} is not a receipt from `quantvet check --receipt`.")


def _receipt(statement: JsonObject) -> Receipt:
    predicate = statement["predicate"]
    models = predicate["models"]
    digests = {subject["name"]: subject["digest"]["sha256"] for subject in statement["subject"]}
    homes = {model["home"]: bool(model["is_checkpoint"]) for model in models if model["home"]}
    named = {name for model in models for name in model["files"]}
    is_whole = named and named == set(digests) and len(digests) == len(statement["subject"])
    if not is_whole or not all(
        is_inside(name) and ":" not in name[:2] for name in (*digests, *homes, predicate["folder"])
    ):
        raise ValueError
    statuses = [str(each["status"]) for each in (predicate, *models)]
    return Receipt(digests, statuses, predicate["folder"], homes)
