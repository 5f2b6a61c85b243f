"""How two side files differ, knowing nothing of what they are for."""

from __future__ import annotations

import json
from bisect import bisect_left
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice

from validator.report import Finding
from validator.rules import auxiliary as rules
from validator.steps.side_files.differences import differences
from validator.steps.side_files.folder import MAX_FILE_BYTES, SideFiles
from validator.system.errors import Damage, ReadError
from validator.system.files import SNIFF_BYTES, DataFile, stand_in

CHUNK_BYTES = 2**20
MAX_KEYS_NAMED = 8
LFS_HINT = "Run `git lfs pull`, or check out with `lfs: true`."


@dataclass(frozen=True)
class Outcome:
    """What there is to say about a file that both folders have."""

    finding: Finding
    same_size: bool = False

    @property
    def name(self) -> str:
        return self.finding.subject

    @property
    def is_changed(self) -> bool:
        return self.finding.rule == rules.SIDE_FILE_CHANGED.id

    def excused(self, reason: str) -> Outcome:
        return replace(self, finding=rules.SIDE_FILE_REFORMATTED.at(self.name, reason))


def compare_file(name: str, source: SideFiles, copy: SideFiles, max_bytes: int | None) -> Outcome | None:
    """Compare the two files of this name. Give None if their bytes are the same."""
    with ExitStack() as files:
        try:
            old = files.enter_context(closing(source.open(name)))
        except ReadError as error:
            return Outcome(rules.SIDE_FILE_NOT_COMPARED.at(name, f"the source's copy cannot be read: {error.message}"))
        try:
            new = files.enter_context(closing(copy.open(name)))
            if max_bytes is not None and old.size == new.size > max_bytes:
                message = f"the sizes agree, but its {old.size:,} bytes are above the limit of {max_bytes:,}"
                return Outcome(rules.SIDE_FILE_NOT_COMPARED.at(name, message))
            if same_bytes(old, new):
                return None
            return Outcome(_explain(old, new), same_size=old.size == new.size)
        except ReadError as error:
            return Outcome(rules.SIDE_FILE_CHANGED.at(name, f"this copy cannot be read: {error.message}"))


def same_bytes(one: DataFile, other: DataFile) -> bool:
    spans = ((offset, min(CHUNK_BYTES, one.size - offset)) for offset in range(0, one.size, CHUNK_BYTES))
    return one.size == other.size and all(one.read(*span) == other.read(*span) for span in spans)


def _explain(source: DataFile, copy: DataFile) -> Finding:
    """Describe two files whose bytes are not the same."""
    name = source.name
    for file, whose in ((copy, "this copy"), (source, "the source's copy")):
        if _is_lfs_pointer(file):
            return rules.SIDE_FILE_CHANGED.at(name, f"{whose} is a Git LFS pointer", LFS_HINT)
    sizes = f"{copy.size:,} bytes, the source's has {source.size:,}"
    unexplained = rules.SIDE_FILE_CHANGED.at(name, f"its contents differ from the source's ({sizes})")
    if max(source.size, copy.size) > MAX_FILE_BYTES:
        return unexplained

    old = source.read(0, source.size)
    new = copy.read(0, copy.size)
    old_lines = _lines(old)
    new_lines = _lines(new)
    if old_lines is not None and old_lines == new_lines:
        return _reformatted(name, "line ends or a byte order mark")
    if name.lower().endswith(".json") and (finding := _explain_json(name, old, new)):
        return finding
    if old_lines is None or new_lines is None:
        return unexplained
    line = _first_different_line(old_lines, new_lines)
    return rules.SIDE_FILE_CHANGED.at(name, f"it differs from the source's from line {line} on ({sizes})")


def _is_lfs_pointer(file: DataFile) -> bool:
    found = stand_in(file.read(0, min(file.size, SNIFF_BYTES)))
    return found is not None and found[0] is Damage.LFS_POINTER


def _reformatted(name: str, what: str) -> Finding:
    return rules.SIDE_FILE_REFORMATTED.at(name, f"it differs from the source's only in {what}")


def _lines(data: bytes) -> bytes | None:
    """End each line of text alike; give None for binary data. Other white space stays, as it can be a token."""
    if b"\0" in data:
        return None
    return data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").removesuffix(b"\n") + b"\n"


def _first_different_line(old: bytes, new: bytes) -> int:
    """Bisect for the shared start, since a list of the lines can take forty times the file's size."""
    shared = bisect_left(range(min(len(old), len(new))), True, key=lambda last: not new.startswith(old[: last + 1]))
    return old.count(b"\n", 0, shared) + 1


def _explain_json(name: str, old: bytes, new: bytes) -> Finding | None:
    """Name the keys that differ. Give None if the files cannot be compared as JSON."""
    try:
        before = json.loads(old)
    except (ValueError, RecursionError):
        return None
    try:
        after = json.loads(new)
        changes = (str(found) for found in differences(before, after) if not found.is_stamp)
        named = list(islice(changes, MAX_KEYS_NAMED + 1))
    except RecursionError:
        return None
    except ValueError as error:
        return rules.SIDE_FILE_CHANGED.at(name, f"it is not valid JSON, though the source's is: {error}")
    if len(named) > MAX_KEYS_NAMED:
        named[-1] = "and more"
    if named:
        return rules.SIDE_FILE_CHANGED.at(name, "; ".join(named))
    if stamps := [found.where for found in islice(differences(before, after), MAX_KEYS_NAMED)]:
        return _reformatted(name, f"what a tool records about its own work ({', '.join(stamps)})")
    return _reformatted(name, "the layout of its JSON")
