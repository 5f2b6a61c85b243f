"""What transformers is given of a checkpoint.

It never sees the checkpoint's folder, whose files could make it run code or open a pickle. It gets a folder of links to
the safetensors files, and a config without the keys that name code.
"""

from __future__ import annotations

import json
from contextlib import closing
from pathlib import Path
from typing import Any

from validator.runners.child import torch_backend
from validator.runners.failures import Blocked
from validator.runners.side_files import read_json
from validator.runners.worker import Backend
from validator.system.errors import ReadError
from validator.system.files import open_model_file

TRANSFORMERS = Backend(
    torch_backend,
    ("torch", "transformers"),
    extra="torch",
    # Parts of torch ask for the user's name, which a container's user may not have.
    environment={"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USER": "quantvet", "USERNAME": "quantvet"},
)
WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
# An index names each tensor, and a mixture of experts has some 100,000.
MAX_INDEX_BYTES = 64 * 2**20
_KEYS_THAT_LOAD_CODE = ("auto_map", "custom_pipelines", "transformers_weights", "quantization_config")


def stage(folder: Path, workspace: Path, staged: Path) -> Path:
    staged.mkdir()
    try:
        config = without_code(read_json(folder / "config.json", workspace))
        if (folder / INDEX_NAME).is_file() and not (folder / WEIGHTS_NAME).is_file():
            _link_shards(folder, workspace, staged)
        else:
            _link(_single_file(folder), workspace, staged / WEIGHTS_NAME)
    except (ReadError, ValueError, RecursionError) as error:
        raise Blocked(f"the checkpoint cannot be given to transformers: {error}") from None
    (staged / "config.json").write_text(json.dumps(config), encoding="ascii")
    return staged


def without_code(config: Any) -> Any:
    """Drop the keys that choose remote code, a kernel from the Hub, or another weights file, in sub-configs too."""
    if not isinstance(config, dict):
        return config
    return {key: without_code(value) for key, value in config.items() if not _may_load_code(key)}


def _may_load_code(key: str) -> bool:
    return key.startswith("_") or "implementation" in key or key in _KEYS_THAT_LOAD_CODE


def _single_file(folder: Path) -> Path:
    files = sorted(folder.glob("*.safetensors"))
    if len(files) == 1:
        return files[0]
    return folder / WEIGHTS_NAME


def _link_shards(folder: Path, workspace: Path, staged: Path) -> None:
    """Link each shard under a name that ends in .safetensors, since transformers unpickles any other."""
    index = read_json(folder / INDEX_NAME, workspace, MAX_INDEX_BYTES)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise ValueError(f"{INDEX_NAME} has no weight_map")
    links: dict[str, str] = {}
    for shard in weight_map.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise ValueError(f"{INDEX_NAME} names a shard that does not lie beside it")
        if shard not in links:
            links[shard] = f"shard-{len(links)}.safetensors"
            _link(folder / shard, workspace, staged / links[shard])
    relinked = {"metadata": {}, "weight_map": {tensor: links[shard] for tensor, shard in weight_map.items()}}
    (staged / INDEX_NAME).write_text(json.dumps(relinked), encoding="ascii")


def _link(path: Path, workspace: Path, link: Path) -> None:
    with closing(open_model_file(path, workspace)) as file:
        try:
            link.symlink_to(file.path)
        except OSError:  # Windows lets few users make symbolic links
            link.hardlink_to(file.path)
