"""Reads the config and tokenizer files of one folder, within limits."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from validator.system.documents import parse_object
from validator.system.errors import Damage, ReadError
from validator.system.files import SNIFF_BYTES, DataFile, resolve, stand_in

JsonObject = Mapping[str, Any]

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
GENAI_CONFIG = "genai_config.json"
MODULES = "modules.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
BPE_VOCABULARY = "vocab.json"
BPE_MERGES = "merges.txt"
WORDPIECE_VOCABULARY = "vocab.txt"
SENTENCEPIECE_MODELS = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
CHAT_TEMPLATE = "chat_template.jinja"
PROCESSOR_CHAT_TEMPLATE = "chat_template.json"
NAMED_CHAT_TEMPLATES = "additional_chat_templates"
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")

VOCABULARY_FILES = (TOKENIZER, BPE_VOCABULARY, WORDPIECE_VOCABULARY, *SENTENCEPIECE_MODELS)
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    BPE_MERGES,
    CHAT_TEMPLATE,
    PROCESSOR_CHAT_TEMPLATE,
)
KNOWN_FILES = (CONFIG, GENERATION_CONFIG, GENAI_CONFIG, *TOKENIZER_FILES, *PROCESSOR_CONFIGS)

# The largest tokenizer.json files have about 35 MB.
MAX_FILE_BYTES = 64 * 2**20


def is_of_tokenizer(name: str) -> bool:
    return name in TOKENIZER_FILES or name.startswith(f"{NAMED_CHAT_TEMPLATES}/")


class SideFiles:
    """A folder's side files. One that is absent or damaged reads as empty, and `problems` says what was damaged."""

    def __init__(self, root: Path, workspace: Path) -> None:
        self.root = root
        self.workspace = workspace
        self.problems: dict[str, ReadError] = {}

    def has(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    @property
    def has_vocabulary(self) -> bool:
        return any(map(self.has, VOCABULARY_FILES))

    def open(self, name: str) -> DataFile:
        """Open a file, or raise ReadError."""
        return DataFile(resolve(self.root / name, self.root, self.workspace), name)

    def names_in(self, subfolder: str) -> list[str]:
        try:
            return sorted(os.listdir(resolve(self.root / subfolder, self.root, self.workspace)))
        except (OSError, ReadError):
            return []

    def data(self, name: str) -> bytes | None:
        if not self.has(name):
            return None
        try:
            with closing(self.open(name)) as file:
                return _contents(file)
        except ReadError as error:
            self.problems[name] = error.with_traceback(None)
            return None

    def text(self, name: str) -> str | None:
        data = self.data(name)
        if data is None:
            return None
        return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")

    def json(self, name: str) -> JsonObject:
        data = self.data(name)
        if data is None:
            return {}
        try:
            return parse_object(data, "it")
        except ReadError as error:
            self.problems[name] = error.with_traceback(None)
            return {}


def _contents(file: DataFile) -> bytes:
    if file.size > MAX_FILE_BYTES:
        raise ReadError(Damage.LIMIT, f"it is above the limit of {MAX_FILE_BYTES // 2**20} MiB", file.name)
    data = file.read(0, file.size)
    damage, message = stand_in(data[:SNIFF_BYTES]) or (None, "")
    if damage is Damage.LFS_POINTER:
        raise ReadError(damage, message, file.name)
    return data
