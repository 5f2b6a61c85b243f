"""What the files beside a model say about its inputs: tokenizer.json, genai_config.json and config.json."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from validator.system.documents import JsonObject, parse_object, read_bytes
from validator.system.errors import ReadError
from validator.system.limits import MAX_CONFIG_BYTES


class Dimensions(NamedTuple):
    """Lengths that a language model's graph may leave open. Each is None where no file states it."""

    kv_heads: int | None = None
    head_size: int | None = None
    hidden_size: int | None = None
    max_tokens: int | None = None
    switches: tuple[tuple[str, int], ...] = ()
    """Each key that names a length from which the model attends or rotates in another way, with that length."""
    is_causal: bool = False


@dataclass(frozen=True)
class SideFiles:
    folders: Sequence[Path] = ()
    """Where to look, in this order."""
    workspace: Path = Path()

    @classmethod
    def beside(cls, folders: Sequence[Path], workspace: Path) -> SideFiles:
        """Look in these folders, and then above each one named `onnx`, where model repositories keep such files."""
        above = [folder.absolute().parent for folder in folders if folder.absolute().name.lower() == "onnx"]
        return cls(tuple(dict.fromkeys([*folders, *above])), workspace)

    def find(self, name: str) -> Path | None:
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)

    def dimensions(self) -> Dimensions:
        genai = self._settings("genai_config.json")
        config = self._settings("config.json")
        return Dimensions(
            kv_heads=_length(genai, "model", "decoder", "num_key_value_heads"),
            head_size=_length(genai, "model", "decoder", "head_size"),
            hidden_size=_length(genai, "model", "decoder", "hidden_size"),
            max_tokens=_length(genai, "model", "context_length") or _length(config, "max_position_embeddings"),
            switches=tuple(_switches(config)),
            is_causal=genai is not None or _generates_text(config),
        )

    def _settings(self, name: str) -> Any:
        """Read a JSON file, or give None. The `auxiliary` step reports one that does not parse."""
        path = self.find(name)
        if path is None:
            return None
        try:
            return read_json(path, self.workspace)
        except ReadError:
            return None


def read_json(path: Path, workspace: Path, limit: int = MAX_CONFIG_BYTES) -> JsonObject:
    """Raises ReadError."""
    return parse_object(read_bytes(path, workspace, limit), path.name)


def _switches(config: Any) -> Iterator[tuple[str, int]]:
    if isinstance(config, dict) and config.get("use_sliding_window") is not False:
        for key in ("sliding_window", "attention_chunk_size"):
            if window := _length(config, key):
                yield key, window
    key = "original_max_position_embeddings"
    for section in ("rope_scaling", "rope_parameters"):
        rope = config.get(section) if isinstance(config, dict) else None
        is_longrope = isinstance(rope, dict) and "long_factor" in rope
        if is_longrope and (start := _length(config, key) or _length(rope, key)):
            yield key, start


def _generates_text(config: Any) -> bool:
    classes = config.get("architectures") if isinstance(config, dict) else None
    return isinstance(classes, list) and any(str(name).endswith(("CausalLM", "LMHeadModel")) for name in classes)


def _length(settings: Any, *keys: str) -> int | None:
    for key in keys:
        if not isinstance(settings, dict):
            return None
        settings = settings.get(key)
    if type(settings) is int and settings > 0:
        return settings
    return None
