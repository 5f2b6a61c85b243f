"""Small GGUF models, written by the gguf package and quantized by it or by llama.cpp."""

import subprocess

import gguf
import numpy as np

from tests.support.models import settings_of
from tests.support.tools import LIBGGML, LLAMA, needs_llama  # noqa: F401
from validator.engine import check_pairs
from validator.registry import open_model
from validator.report import Severity
from validator.settings import Override, Pair

Type = gguf.GGMLQuantizationType
UP, GATE, NORM = "blk.0.ffn_up.weight", "blk.0.ffn_gate.weight", "blk.0.ffn_norm.weight"
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
KEYS = {
    "general.name": "tiny",
    # These few tensors are no whole model, so they are not held to what llama.cpp would load.
    "general.type": "fragment",
    "llama.block_count": 1,
    "llama.context_length": 64,
    "llama.embedding_length": 256,
    "llama.feed_forward_length": 32,
    "llama.attention.head_count": 4,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": ["<s>", "</s>", "<pad>", *"abcdefghijklmnopqrstuvwxyz012"],
    "tokenizer.ggml.merges": ["a b", "c d"],
    "tokenizer.ggml.eos_token_id": 1,
    "tokenizer.chat_template": "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}",
}
WHOLE_KEYS = {"general.type": "model", "llama.attention.head_count_kv": 1}


def weights(seed=0, rows=32, width=256):
    """Heavy-tailed like trained weights, and exact in F16."""
    rng = np.random.default_rng(seed)
    names = (EMBEDDING, GATE, UP, OUTPUT)
    found = {name: (rng.standard_t(6, (rows, width)) * 0.02).astype(np.float16).astype(np.float32) for name in names}
    return {**found, NORM: rng.uniform(0.5, 1.5, width).astype(np.float32)}


def whole_weights(layers=1):
    """All that llama.cpp asks of a Llama with `WHOLE_KEYS`: four heads of 64, with one key and value head."""
    tensors = {**weights(), "output_norm.weight": weights(1)[NORM]}
    rows = {"attn_q": 256, "attn_k": 64, "attn_v": 64, "attn_output": 256, "ffn_gate": 32, "ffn_up": 32}
    for layer in range(layers):
        matrices = {name: weights(seed, rows=count)[UP] for seed, (name, count) in enumerate(rows.items(), 2)}
        norms = {"attn_norm": weights(2)[NORM], "ffn_norm": weights(3)[NORM]}
        parts = {**matrices, **norms, "ffn_down": weights(9, rows=256, width=32)[UP]}
        tensors |= {f"blk.{layer}.{name}.weight": values for name, values in parts.items()}
    return tensors


def write(path, tensors, kind="F16", keys=None, architecture="llama", **options):
    """Matrices are encoded as `kind`; a pair of bytes and a type's name is stored as it is. None drops a key."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in {**KEYS, **(keys or {})}.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            counts = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if counts else gguf.GGUFValueType.get_type(value)
            )
    for name, values in tensors.items():
        if isinstance(values, tuple):
            writer.add_tensor(name, values[0], raw_dtype=Type[values[1]])
        else:
            stored = Type[kind] if values.ndim > 1 else Type.F32
            with np.errstate(all="ignore"):
                writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def pair(folder, kind="Q8_0", keys=None, **options):
    """The quantized file and its source."""
    return write(folder / "q.gguf", weights(), kind, keys, **options), write(folder / "source.gguf", weights())


def write_imatrix(path, vectors):
    """Each entry is [matrices, columns]."""
    tensors = {}
    for name, vector in vectors.items():
        tensors[f"{name}.in_sum2"] = np.atleast_2d(vector).astype(np.float32) * 3
        tensors[f"{name}.counts"] = np.full((len(np.atleast_2d(vector)), 1), 3, np.float32)
    keys = {"imatrix.datasets": ["text"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 64}
    return write(path, tensors, "F32", keys)


def llama_quantize(source, target, preset, *flags):
    done = subprocess.run([LLAMA / "bin" / "llama-quantize", *flags, source, target, preset, "1"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return target


def blocks(path, name):
    """A tensor's blocks, as the gguf package finds them. Writing to them changes the file."""
    tensor = next(tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == name)
    return tensor.data.view(np.uint8).reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])


def patch_info(path, name, **fields):
    """Change a matrix's `width`, `code` or `offset` in the header."""
    data = bytearray(path.read_bytes())
    start = data.index(len(name).to_bytes(8, "little") + name.encode()) + 8 + len(name) + 4
    for field, value in fields.items():
        at, size = {"width": (0, 8), "code": (16, 4), "offset": (20, 8)}[field]
        data[start + at : start + at + size] = value.to_bytes(size, "little")
    path.write_bytes(data)


def offset(path, name):
    model = open_model(path)
    model.close()
    return model.tensors[name].offset


REQUANTIZING = (Override("source_already_quantized", None),)


def check(quantized, source=None, **settings):
    return check_pairs([Pair(quantized, source, settings_of(**settings))])


def said(report):
    """The rule and subject of every error and warning."""
    return {(f.rule, f.subject) for f in report.models[0].findings if f.severity is not Severity.NOTE}


def message(report, rule):
    return next(finding.message for finding in report.models[0].findings if finding.rule == rule)


def facts(report, step="weights"):
    return report.models[0].step(step).facts
