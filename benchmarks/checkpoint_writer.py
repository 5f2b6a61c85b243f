"""Write a generated model as a BF16 Hugging Face checkpoint, or as llm-compressor quantizes one, in constant memory."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

from benchmarks import llama
from benchmarks.llama import Llama, Weight
from benchmarks.onnx_pairs import COMPENSATION

GROUP_SIZE = 128
FP8_LARGEST = 448
Scheme = Literal["BF16", "W4A16", "FP8", "GPTQ"]

_DTYPE_NAMES = {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float16": "F16", "int32": "I32", "int64": "I64"}
_QUANTIZED_FORMATS = {"W4A16": "pack-quantized", "FP8": "float-quantized"}
_QUANTIZED_WEIGHTS = {
    "W4A16": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP_SIZE},
    "FP8": {"num_bits": 8, "type": "float", "strategy": "channel", "group_size": None},
}


@dataclass(frozen=True)
class Recipe:
    model: Llama
    scheme: Scheme = "BF16"


@dataclass(frozen=True)
class _Stored:
    """A tensor that consists of these `rows` of `table`."""

    name: str
    table: np.ndarray
    rows: np.ndarray

    @staticmethod
    def whole(name: str, values: np.ndarray) -> _Stored:
        return _Stored(name, values, np.arange(len(values)))


def write_checkpoint(folder: Path, recipe: Recipe) -> None:
    for name, contents in _side_files(recipe).items():
        (folder / name).write_text(json.dumps(contents, indent=2))
    tensors = [stored for weight in recipe.model.weights() for stored in _store(weight, recipe.scheme)]
    with (folder / "model.safetensors").open("wb") as file:
        file.write(_header(tensors))
        for tensor in tensors:
            file.writelines(band.tobytes() for band in llama.bands(tensor.table, tensor.rows))


def _header(tensors: list[_Stored]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for tensor in tensors:
        stop = start + len(tensor.rows) * tensor.table[:1].nbytes
        entries[tensor.name] = {
            "dtype": _DTYPE_NAMES[tensor.table.dtype.name],
            "shape": [len(tensor.rows), *tensor.table.shape[1:]],
            "data_offsets": [start, stop],
        }
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _store(weight: Weight, scheme: Scheme) -> Iterator[_Stored]:
    name = weight.checkpoint_name
    if not weight.is_matrix:
        yield _Stored.whole(name, weight.gains().astype(bfloat16))
        return
    rows = weight.tile_rows()
    row_length = weight.shape[1]
    if scheme == "BF16" or weight.layer is None:
        yield _Stored(name, llama.tile(row_length, np.dtype(bfloat16)), rows)
    elif scheme == "FP8":
        codes, scales = _fp8_tile(row_length)
        yield _Stored(name, codes, rows)
        yield _Stored(f"{name}_scale", scales, rows)
    elif scheme == "GPTQ":
        module = name.removesuffix(".weight")
        packed, scales = _gptq_tile(row_length)
        yield _Stored.whole(f"{module}.qweight", packed[rows].T)
        yield _Stored.whole(f"{module}.scales", scales[rows].T)
        yield _Stored.whole(f"{module}.qzeros", np.full((scales.shape[1], len(rows) // 8), 0x77777777, np.int32))
        yield _Stored.whole(f"{module}.g_idx", np.arange(row_length, dtype=np.int32) // GROUP_SIZE)
    else:
        packed, scales = _int4_tile(row_length)
        yield _Stored(f"{name}_packed", packed, rows)
        yield _Stored(f"{name}_scale", scales, rows)
        yield _Stored.whole(f"{name}_shape", np.array(weight.shape, np.int64))


@cache
def _fp8_tile(row_length: int) -> tuple[np.ndarray, np.ndarray]:
    values = llama.tile(row_length, np.dtype(bfloat16)).astype(np.float32)
    scales = (np.abs(values).max(axis=1, keepdims=True) / FP8_LARGEST).astype(bfloat16)
    return _in_steps(values, scales).clip(-FP8_LARGEST, FP8_LARGEST).astype(float8_e4m3fn), scales


@cache
def _int4_tile(row_length: int) -> tuple[np.ndarray, np.ndarray]:
    groups = llama.tile(row_length, np.dtype(bfloat16)).astype(np.float32).reshape(llama.TILE_ROWS, -1, GROUP_SIZE)
    scales = (np.abs(groups).max(axis=2, keepdims=True) / 7.5).astype(bfloat16)
    codes = (np.rint(_in_steps(groups, scales)).clip(-8, 7) + 8).astype(np.uint8).reshape(llama.TILE_ROWS, -1)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).view(np.int32), scales[..., 0]


@cache
def _gptq_tile(row_length: int) -> tuple[np.ndarray, np.ndarray]:
    groups = llama.tile(row_length, np.dtype(bfloat16)).astype(np.float32).reshape(llama.TILE_ROWS, -1, GROUP_SIZE)
    scales = (np.abs(groups).max(axis=2, keepdims=True) / 7.5).astype(np.float16)
    codes = llama.compensated((groups / scales).reshape(llama.TILE_ROWS, -1), COMPENSATION)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).view(np.int32), scales[..., 0]


def _in_steps(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Divide as torch does, whose quotient of two BF16 numbers is BF16 too."""
    return (values / scales.astype(np.float32)).astype(bfloat16).astype(np.float32)


def _side_files(recipe: Recipe) -> dict[str, Any]:
    model = recipe.model
    config: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "hidden_size": model.hidden,
        "intermediate_size": model.feed_forward,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "vocab_size": model.vocabulary,
        "max_position_embeddings": llama.CONTEXT,
        "rms_norm_eps": llama.EPSILON,
        "rope_theta": llama.ROPE_THETA,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    if recipe.scheme != "BF16":
        config["quantization_config"] = _quantization_config(recipe.scheme)
    bos, eos = llama.SPECIAL_TOKENS
    flags = {"special": True, **dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)}
    special = [{"id": index, "content": token, **flags} for index, token in enumerate(llama.SPECIAL_TOKENS)]
    vocabulary = {token: index for index, token in enumerate(model.tokens)}
    tokenizer = {
        "added_tokens": special,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["a", "b"]]},
    }
    return {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"bos_token": bos, "eos_token": eos},
    }


def _quantization_config(scheme: Scheme) -> dict[str, Any]:
    if scheme == "GPTQ":
        return {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": False}
    weights = {**_QUANTIZED_WEIGHTS[scheme], "symmetric": True, "dynamic": False, "observer": "minmax"}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": _QUANTIZED_FORMATS[scheme],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
        "ignore": ["lm_head"],
    }
