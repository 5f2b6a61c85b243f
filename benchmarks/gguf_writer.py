"""Write a generated model as convert_hf_to_gguf.py and llama-quantize would, in constant memory."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import gguf
import numpy as np
from ml_dtypes import bfloat16

from benchmarks import llama
from benchmarks.llama import Llama, Weight
from benchmarks.onnx_pairs import COMPENSATION
from benchmarks.timing import RunError
from validator.formats.gguf.file.types import by_code
from validator.formats.gguf.reference.libggml import Libggml

LLAMA_CPP = Path(os.environ.get("LLAMA_CPP_PREFIX") or Path(__file__).resolve().parent.parent / ".tools")
Type = gguf.GGMLQuantizationType


@dataclass(frozen=True)
class Recipe:
    model: Llama
    preset: str = "F16"
    """Q4_K_M, or a type that every matrix gets."""
    with_imatrix: bool = False
    from_bfloat16: bool = False
    """The weights are those of the BF16 checkpoint, by way of F16."""
    flaw: Literal["", "wrong", "tuned"] = ""
    """Every matrix has the rows of another, or each of a Q4_0 layer has codes that are moved as GPTQ moves them."""


def llama_cpp_file(pattern: str) -> Path:
    found = min(LLAMA_CPP.glob(pattern), default=None)
    if found is None:
        raise RunError(f"this row needs llama.cpp, but {LLAMA_CPP / pattern} does not exist; set LLAMA_CPP_PREFIX")
    return found


def write_model(path: Path, recipe: Recipe) -> None:
    weights = list(recipe.model.weights())
    writer = gguf.GGUFWriter(path, "llama")
    _add_keys(writer, recipe)
    for weight in weights:
        ggml_type = _type_of(weight, recipe)
        shape = gguf.quant_shape_to_byte_shape(weight.shape, ggml_type)
        writer.add_tensor_info(weight.gguf_name, shape, np.dtype(np.uint8), int(np.prod(shape)), ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        for weight in weights:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            file.writelines(band.data for band in _bands(weight, recipe))


def write_imatrix(path: Path, model: Llama) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("imatrix.datasets", ["noise"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", llama.CONTEXT)
    for weight in model.weights():
        if weight.is_matrix and weight.layer is not None:
            writer.add_tensor(f"{weight.gguf_name}.in_sum2", _importance(weight.shape[1])[None])
            writer.add_tensor(f"{weight.gguf_name}.counts", np.ones((1, 1), np.float32))
    save(writer)


def save(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_keys(writer: gguf.GGUFWriter, recipe: Recipe) -> None:
    model = recipe.model
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{recipe.preset}"])
    writer.add_block_count(model.layers)
    writer.add_context_length(llama.CONTEXT)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.feed_forward)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_layer_norm_rms_eps(llama.EPSILON)
    writer.add_rope_freq_base(llama.ROPE_THETA)
    writer.add_rope_dimension_count(llama.HEAD_SIZE)
    writer.add_vocab_size(model.vocabulary)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(model.tokens)
    special = len(llama.SPECIAL_TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL] * special + [gguf.TokenType.NORMAL] * (model.vocabulary - special))
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    if recipe.with_imatrix:
        writer.add_string("quantize.imatrix.file", "imatrix.gguf")


def _type_of(weight: Weight, recipe: Recipe) -> Type:
    if not weight.is_matrix:
        return Type.F32
    if recipe.preset != "Q4_K_M":
        return Type[recipe.preset]
    # The preset gives more bits to the head, and to two matrices in half of the layers.
    is_sensitive = weight.gguf_name.endswith(("attn_v.weight", "ffn_down.weight")) and weight.layer % 2 == 0
    return Type.Q6_K if is_sensitive or weight.gguf_name == "output.weight" else Type.Q4_K


def _bands(weight: Weight, recipe: Recipe) -> Iterable[np.ndarray]:
    if not weight.is_matrix:
        return [weight.gains()]
    rows = weight.tile_rows()
    if weight.gguf_name.endswith(("attn_q.weight", "attn_k.weight")):  # ggml rotates neighbours, not a head's halves
        rows = rows.reshape(-1, 2, llama.HEAD_SIZE // 2).swapaxes(1, 2).reshape(-1)
    if recipe.flaw == "wrong":
        rows = (rows + 1) % llama.TILE_ROWS
    if recipe.flaw == "tuned" and weight.layer is not None:
        return llama.bands(_tuned_tile(weight.shape[1]), rows)
    with_imatrix = recipe.with_imatrix and weight.layer is not None
    encoded = _encoded_tile(
        weight.shape[1], _type_of(weight, recipe), with_imatrix=with_imatrix, from_bfloat16=recipe.from_bfloat16
    )
    return llama.bands(encoded, rows)


@cache
def _encoded_tile(row_length: int, ggml_type: Type, *, with_imatrix: bool, from_bfloat16: bool) -> np.ndarray:
    values = llama.tile(row_length, np.dtype(bfloat16 if from_bfloat16 else np.float16))
    values = values.astype(np.float32).astype(np.float16).astype(np.float32)
    if not with_imatrix and not ggml_type.name.endswith("_K") and not ggml_type.name.startswith("IQ"):
        return gguf.quantize(values, ggml_type)
    importance = _importance(row_length) if with_imatrix else None
    with Libggml(llama_cpp_file("lib/libggml-base.*")) as library:
        return library.encode(by_code(ggml_type), values, importance).reshape(len(values), -1)


@cache
def _tuned_tile(row_length: int) -> np.ndarray:
    blocks = _encoded_tile(row_length, Type.Q4_0, with_imatrix=False, from_bfloat16=False).reshape(-1, 18).copy()
    steps = llama.tile(row_length, np.dtype(np.float16)).astype(np.float32).reshape(-1, 32)
    steps /= blocks[:, :2].copy().view(np.float16)
    codes = llama.compensated(steps.reshape(-1, row_length), COMPENSATION).reshape(-1, 32)
    blocks[:, 2:] = codes[:, :16] | codes[:, 16:] << 4
    return blocks.reshape(llama.TILE_ROWS, -1)


def _importance(row_length: int) -> np.ndarray:
    """Draw column weights that are skewed over three orders of magnitude."""
    return np.exp(np.random.default_rng(row_length).standard_normal(row_length, np.float32))
