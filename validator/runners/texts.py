"""Sample inputs as text, one sample a line."""

from __future__ import annotations

import io
import json
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from validator.runners.child import tokenizer_backend
from validator.runners.samples import unreadable_inputs
from validator.runners.worker import Backend
from validator.system.errors import ReadError, UsageError
from validator.system.files import open_model_file
from validator.system.limits import enforce

TOKENIZERS = Backend(tokenizer_backend, ("tokenizers",))
TEXT_SUFFIXES = (".txt", ".jsonl")
# Each sample is run by up to five models, and its outputs are kept on disk.
MAX_TEXTS = 1000
MAX_TEXT_BYTES = 16 * 2**20
TEXT_KEYS = ("text", "sentence", "prompt", "content")

Text = list[str]
"""One text, or the two of a pair."""


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]


def is_text(path: Path) -> bool:
    return path.suffix.lower() in TEXT_SUFFIXES and not path.is_dir()


def read_texts(path: Path, workspace: Path) -> list[Text]:
    """Read a .txt or a .jsonl file, passing over empty lines. Raises UsageError."""
    samples = _samples(_read(path, workspace), path)
    if len(samples) > MAX_TEXTS:
        raise unreadable_inputs(
            path, f"the number of its samples is {len(samples):,}, above the limit of {MAX_TEXTS:,}"
        )
    return samples


def read_prose(path: Path, workspace: Path) -> list[str]:
    """Read the samples for a language model, however many there are. A pair is two lines. Raises UsageError."""
    samples = ["\n".join(parts).strip() for parts in _samples(_read(path, workspace), path)]
    if not any(samples):
        raise unreadable_inputs(path, "it holds no text")
    return list(filter(None, samples))


def _read(path: Path, workspace: Path) -> str:
    try:
        with closing(open_model_file(path, workspace)) as file:
            enforce("its size in bytes", file.size, MAX_TEXT_BYTES)
            data = file.read(0, file.size)
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except ReadError as error:
        raise unreadable_inputs(path, error.message) from None
    except UnicodeDecodeError:
        raise unreadable_inputs(path, "the text is neither UTF-8 nor UTF-16; save it as UTF-8") from None
    if not text.strip():
        raise unreadable_inputs(path, "it holds no text")
    return text


def _samples(text: str, path: Path) -> list[Text]:
    lines = {number: line for number, line in enumerate(map(str.strip, text.split("\n")), 1) if line}
    if path.suffix.lower() == ".txt":
        return [[line] for line in lines.values()]
    return [_parse_line(line, f"{path.as_posix()}, line {number}") for number, line in lines.items()]


def _parse_line(line: str, place: str) -> Text:
    try:
        parts = _parts(json.loads(line))
    except (ValueError, RecursionError):
        raise UsageError(f"{place}: this is not valid JSON; a .jsonl file has one whole value on each line.") from None
    if len(parts) in (1, 2) and all(isinstance(part, str) for part in parts):
        return parts
    raise UsageError(f'{place}: expected a string, a list of two strings, or an object with a string under "text".')


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        return [value]
    fields = {key.strip().lower(): item for key, item in value.items() if item is not None}
    first = next((fields[key] for key in TEXT_KEYS if key in fields), None)
    if "text_pair" in fields:
        return [first, fields["text_pair"]]
    return [first]
