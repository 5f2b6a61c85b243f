"""How two side files differ."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from validator.system.errors import Damage
from validator.system.files import SNIFF_BYTES, DataFile, stand_in

CHUNK_BYTES = 2**20
# The largest tokenizer.json files have about 35 MB. Past this, a difference is reported without being explained.
MAX_EXPLAINED_BYTES = 64 * 2**20
MAX_KEYS_NAMED = 8
# Keys under which a library records its own version, or where it loaded the model from.
STAMPS = frozenset(
    {"transformers_version", "optimum_version", "_diffusers_version", "__version__", "_commit_hash"}
    | {"_name_or_path", "name_or_path", "_attn_implementation_autoset", "_from_model_config"}
)
# Keys that a quantizer adds to describe its own work.
ADDED_STAMPS = frozenset({"quantization_config", "quantization"})
_ABSENT = object()


class Difference(NamedTuple):
    matters: bool
    message: str
    hint: str | None = None


def same_bytes(one: DataFile, other: DataFile) -> bool:
    spans = ((offset, min(CHUNK_BYTES, one.size - offset)) for offset in range(0, one.size, CHUNK_BYTES))
    return one.size == other.size and all(one.read(*span) == other.read(*span) for span in spans)


def explain(source: DataFile, copy: DataFile) -> Difference:
    """Describe two files whose bytes are not the same."""
    for file, whose in ((copy, "this copy"), (source, "the source's copy")):
        found = stand_in(file.read(0, min(file.size, SNIFF_BYTES)))
        if found and found[0] is Damage.LFS_POINTER:
            return Difference(
                True, f"{whose} is a Git LFS pointer", "Run `git lfs pull`, or check out with `lfs: true`."
            )
    sizes = f"{copy.size:,} bytes, the source's has {source.size:,}"
    if max(source.size, copy.size) > MAX_EXPLAINED_BYTES:
        return Difference(True, f"its contents differ from the source's ({sizes})")
    old, new = source.read(0, source.size), copy.read(0, copy.size)
    old_text, new_text = _text(old), _text(new)
    if old_text is not None and old_text == new_text:
        return Difference(False, "it differs from the source's only in line ends or a byte order mark")
    if source.name.lower().endswith(".json") and (difference := _explain_json(old, new)):
        return difference
    if old_text is None or new_text is None:
        return Difference(True, f"its contents differ from the source's ({sizes})")
    lines = old_text.split("\n"), new_text.split("\n")
    same = next((i for i, (a, b) in enumerate(zip(*lines, strict=False)) if a != b), min(map(len, lines)))
    return Difference(True, f"it differs from the source's from line {same + 1} on ({sizes})")


def _text(data: bytes) -> str | None:
    """Other white space stays: in a vocabulary it is a token."""
    try:
        return None if b"\0" in data else data.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError:
        return None


def _explain_json(old: bytes, new: bytes) -> Difference | None:
    stamps: list[str] = []
    try:
        before = json.loads(old, parse_constant=str)
    except (ValueError, RecursionError):
        return None
    try:
        changes = list(islice(_changes(before, json.loads(new, parse_constant=str), "", stamps), MAX_KEYS_NAMED + 1))
    except RecursionError:
        return None
    except ValueError as error:
        return Difference(True, f"it is not valid JSON, though the source's is: {error}")
    if changes:
        return Difference(
            True, "; ".join(changes[:MAX_KEYS_NAMED]) + ("; and more" if changes[MAX_KEYS_NAMED:] else "")
        )
    what = f"a tool's stamp ({', '.join(stamps[:MAX_KEYS_NAMED])})" if stamps else "the layout of its JSON"
    return Difference(False, f"it differs from the source's only in {what}")


def _changes(old: Any, new: Any, where: str, stamps: list[str]) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
            path = f"{where}.{key}" if where else key
            # A vocabulary may hold any word as a key, with a number as its value.
            stamp = key in STAMPS or (key in ADDED_STAMPS and before is _ABSENT)
            if not stamp or int in (type(before), type(after)):
                yield from _changes(before, after, path, stamps)
            elif before != after:
                stamps.append(path)
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield f"{_short(where) or 'the list'} has {len(new):,} items, but {len(old):,} in the source"
        else:
            for index, (before, after) in enumerate(zip(old, new, strict=True)):
                yield from _changes(before, after, f"{where}[{index}]", stamps)
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield f"{_short(where) or 'the value'} is {_shown(new)}, but {_shown(old)} in the source"


def _short(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return "absent" if value is _ABSENT else _short(json.dumps(value, ensure_ascii=False))
