"""Damages each tensor of a tiny model, and groups of them, in several ways. The real runtime says what did harm.

The tests run a seeded sample of these edits, and benchmarks/sweep.py all of them.
"""

import json
import shutil
import subprocess
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support import checkpoints, conversions, gguf_models, models
from tests.support.tools import LLAMA
from validator.engine import check_pairs
from validator.settings import Pair, Settings

# Decibels. Two runs of one file agree exactly; 1% of the outputs' size is a change that a user could notice.
HARMLESS_DB = 40
# Share of a tensor's RMS.
NOISE = 0.3
QUANTIZER_FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantizers"


def _noisy(values):
    rms = np.sqrt(np.mean(np.square(values - values.mean() * (values.ndim > 1)))) or 1
    return values + np.random.default_rng(0).normal(0, NOISE * rms, values.shape)


CHANGES = {
    "zeroed": np.zeros_like,
    "negated": np.negative,
    "shifted": lambda values: np.roll(values, 1),
    "rescaled": lambda values: 1.5 * values,
    "noise": _noisy,
}


class Edit(NamedTuple):
    kind: str
    name: str
    """A tensor, or one of the subject's `groups`."""
    other: str = ""
    """The tensor that it is exchanged with."""


def _stored_like(values, like):
    if like.dtype.kind in "iu":
        limits = np.iinfo(like.dtype)
        values = np.rint(values).clip(limits.min, limits.max)
    return np.asarray(values).astype(like.dtype)


class Subject:
    """A sound quantized model. A subclass has its `tensors`, the biases that it is `lacking`, and its `source`."""

    harmless_db = HARMLESS_DB

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def groups(self):
        """Tensors that one broken tool would damage together."""
        names = sorted(self.tensors)
        vectors = [name for name in names if self.tensors[name].ndim == 1 and not name.endswith(("scale", "point"))]
        norms = [name for name in vectors if "norm" in name.replace("BatchNormalization", "").lower()]
        kinds = {
            "biases": [name for name in vectors if "bias" in name and name not in norms],
            "norms": norms,
            "matrices": [name for name in names if self.tensors[name].ndim > 1 and "scale" not in name],
        }
        shares = {"two": slice(2), "half of the": slice(None, None, 2), "all": slice(None)}
        return {f"{share} {kind}": kinds[kind][shares[share]] for kind in kinds for share in shares if kinds[kind][1:]}

    def edits(self):
        found = [Edit("added", name) for name in self.lacking]
        found += [Edit(kind, group) for group in self.groups for kind in CHANGES]
        tensors = dict(sorted(self.tensors.items()))  # the safetensors package gives them in any order
        for name, values in tensors.items():
            found += [Edit(kind, name) for kind in ("dropped", *CHANGES)]
            alike = [
                other for other, each in tensors.items() if (each.shape, each.dtype) == (values.shape, values.dtype)
            ]
            found += [Edit("exchanged", name, other) for other in alike[alike.index(name) + 1 :][:1]]
        return found

    def edited(self, edit):
        tensors = dict(self.tensors)
        if edit.kind == "added":
            tensors[edit.name] = np.random.default_rng(0).normal(0, 0.5, self.lacking[edit.name]).astype(np.float32)
        elif edit.kind == "dropped":
            del tensors[edit.name]
        elif edit.kind == "exchanged":
            tensors |= {edit.name: tensors[edit.other], edit.other: tensors[edit.name]}
        else:
            for name in self.groups.get(edit.name, [edit.name]):
                tensors[name] = _stored_like(CHANGES[edit.kind](tensors[name].astype(np.float64)), tensors[name])
        return tensors

    @cached_property
    def sound_outputs(self):
        outputs = self.run(self.write(self.tensors))
        assert outputs is not None, "the runtime refuses the sound model"
        return outputs

    def status(self, path):
        return check_pairs([Pair(path, self.source, Settings(workspace=self.folder))]).status

    def trial(self, edit):
        """Give the status of the edited model if the edit does harm, and else None."""
        sound = self.sound_outputs
        path = self.write(self.edited(edit))
        outputs = self.run(path)
        is_harmless = outputs is not None and np.sum((outputs - sound) ** 2) <= np.sum(sound**2) / 10 ** (
            self.harmless_db / 10
        )
        return None if is_harmless else self.status(path)


class Onnx(Subject):
    """The ranges of activations are no weights, and are left alone."""

    def __init__(self, folder, model, source):
        super().__init__(folder)
        self.model = model
        self.source = source if isinstance(source, Path) else models.save(source, folder / "f" / "model.onnx")
        arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.tensors = {name: values for name, values in arrays.items() if _is_weight(name, values, arrays)}
        layers = (node for node in model.graph.node if node.op_type.startswith("MatMul"))
        self.lacking = {f"{node.output[0]}.bias": (1,) for node in layers if node.op_type != "MatMulInteger"}

    def write(self, tensors):
        model = onnx.load_from_string(self.model.SerializeToString())
        for name in self.tensors.keys() - tensors.keys():
            _do_without(model, name)
        for name, values in tensors.items():
            if name in self.lacking:
                _add_bias(model, name, values)
            elif values is not self.tensors[name]:
                models.replace(model, name, values)
        return models.save(model, self.folder / "q" / "model.onnx")

    def run(self, path):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(path, options)
            return np.concatenate([session.run(None, feed)[0].ravel() for feed in self._feeds])
        except Exception:  # its errors have no common base
            return None

    @cached_property
    def _feeds(self):
        """Token ids stay under the smallest vocabulary, and nothing is masked."""
        limits = {"attention_mask": np.ones_like, "token_type_ids": np.zeros_like, "input_ids": lambda ids: ids % 12}
        limits["position_ids"] = lambda ids: np.broadcast_to(np.arange(ids.shape[-1]), ids.shape).copy()
        limits["pixel_values"] = lambda images: np.tile(images[:, :3], (4, 4))
        feeds = models.samples(self.model, 2)
        return [{name: limits.get(name, np.asarray)(values) for name, values in feed.items()} for feed in feeds]


class Ranges(Onnx):
    """The ranges of activations alone. Any change to one rounds the values anew, so only gross harm counts."""

    harmless_db = 15

    def __init__(self, make, folder):
        whole = make(folder)
        super().__init__(folder, whole.model, whole.source)
        arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.model.graph.initializer}
        rounding = (node for node in self.model.graph.node if node.op_type == "QuantizeLinear")
        self.tensors = {node.input[1]: arrays[node.input[1]] for node in rounding if node.input[0] not in arrays}

    def edits(self):
        return [Edit(factor, name) for name in self.tensors for factor in ("0.0625", "0.25", "64")]

    def edited(self, edit):
        return self.tensors | {edit.name: self.tensors[edit.name] * np.float32(edit.kind)}


def _is_weight(name, values, arrays):
    stem = name.removesuffix("_scale")
    is_scale_of_weight = stem != name and f"{stem}_quantized" in arrays
    return is_scale_of_weight or (values.size > 8 and values.dtype != np.int64)


def _do_without(model, name):
    """Leave out an optional input or bypass the arithmetic on it, so that the model still runs if it can."""
    gone = {name} | {
        node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear" and node.input[0] == name
    }
    for node in list(model.graph.node):
        if node.output[0] in gone:
            model.graph.node.remove(node)
        elif node.op_type in ("Add", "Mul") and gone & set(node.input):
            node.op_type = "Identity"
            node.input[:] = [each for each in node.input if each not in gone]
        elif len(node.input) == 3 and node.input[2] in gone:
            del node.input[2]
    model.graph.initializer.remove(models.initializer(model, name))


def _add_bias(model, name, values):
    result = name.removesuffix(".bias")
    at, node = next((at, node) for at, node in enumerate(model.graph.node) if node.output[0] == result)
    node.output[0] = f"{result}.plain"
    model.graph.node.insert(at + 1, helper.make_node("Add", [node.output[0], name], [result], f"{name}.add"))
    model.graph.initializer.append(numpy_helper.from_array(values, name))


def _quantized_onnx(build, quantize, folder):
    return Onnx(folder, quantize(build()), build())


def _onnx_fixture(name, source, folder):
    return Onnx(folder, *(onnx.load(QUANTIZER_FIXTURES / f"{each}.onnx") for each in (name, source)))


def _export(family, quantize, folder):
    checkpoint = conversions.unpack("onnx", family, folder)
    return Onnx(folder, quantize(onnx.load(checkpoint / "optimum.onnx")), checkpoint)


_GGUF_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers.0.input_layernorm": "blk.0.attn_norm",
    "model.layers.0.post_attention_layernorm": "blk.0.ffn_norm",
    "model.layers.0.self_attn.o_proj": "blk.0.attn_output",
    **{f"model.layers.0.self_attn.{part}_proj": f"blk.0.attn_{part}" for part in "qkv"},
    **{f"model.layers.0.mlp.{part}_proj": f"blk.0.ffn_{part}" for part in ("gate", "up", "down")},
}
_GGUF_KEYS = {
    "llama.embedding_length": 64,
    "llama.feed_forward_length": 96,
    "llama.attention.head_count": 2,
    "llama.attention.head_count_kv": 1,
    "llama.attention.layer_norm_rms_epsilon": 1e-6,
    "llama.rope.freq_base": 10000.0,
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.merges": ["0 1"],
    "tokenizer.ggml.tokens": ["<s>", "</s>", "<pad>", *"abcdefghijklmnopqrstuvwxyz01", "01"],
    "tokenizer.chat_template": None,
}


class Gguf(Subject):
    """The checkpoint of the safetensors fixtures, converted as for Llama. Edits come before the rounding."""

    def __init__(self, kind, folder, *, from_checkpoint):
        super().__init__(folder)
        self.kind = kind
        checkpoint = Path(shutil.copytree(checkpoints.FIXTURES / "source", folder / "f"))
        self.tensors = {}
        for name, values in conversions.read_checkpoint(checkpoint).items():
            module, _, part = name.rpartition(".")
            if module.endswith(("q_proj", "k_proj")):  # ggml rotates neighbours, and transformers halves
                values = values.reshape(-1, 2, 16, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
            self.tensors[f"{_GGUF_MODULES[module]}.{part}"] = values
        self.lacking = {"blk.0.ffn_up.bias": (96,), "blk.0.ffn_down.bias": (64,), "blk.0.attn_q_norm.weight": (32,)}
        self.source = checkpoint
        if not from_checkpoint:
            self.source = gguf_models.write(folder / "source.gguf", self.tensors, "F32", _GGUF_KEYS)

    def write(self, tensors):
        return gguf_models.write(self.folder / "model.gguf", tensors, self.kind, _GGUF_KEYS)

    def run(self, path):
        options = [
            "-p",
            "thequickbrownfox",
            "-t",
            "1",
            "-c",
            "64",
            "--no-warmup",
            "--save-logits",
            "--logits-output-dir",
        ]
        command = [LLAMA / "bin" / "llama-debug", "-m", path, *options, self.folder]
        if subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL).returncode:
            return None
        return np.fromfile(self.folder / "llamacpp-model.bin", np.float32)


class Fp8Checkpoint(Subject):
    """transformers decodes this layout on a CPU without any further package."""

    def __init__(self, folder):
        super().__init__(folder)
        self.source = Path(shutil.copytree(checkpoints.FIXTURES / "source", folder / "f"))
        self.tensors = checkpoints.load(checkpoints.FIXTURES / "fp8_block" / "model.safetensors")
        self.lacking = {"model.layers.0.mlp.up_proj.bias": (96,), "lm_head.bias": (32,)}

    def write(self, tensors):
        config = json.loads((checkpoints.FIXTURES / "fp8_block" / "config.json").read_text())
        return checkpoints.save(self.folder / "q", tensors, config)

    def run(self, path):
        import torch
        from transformers import AutoModelForCausalLM

        torch.manual_seed(0)
        try:
            model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
            with torch.no_grad():
                return model(torch.arange(3, 19)[None]).logits.numpy().ravel()
        except (RuntimeError, ValueError, KeyError):
            return None


# By route. The first of each is sampled in the tests.
SUBJECTS = {
    "onnx": {
        "transformer, dynamic": partial(_quantized_onnx, models.transformer, models.dynamic),
        "transformer, 4 bits": partial(_quantized_onnx, models.transformer, models.nbits),
        "transformer, static": partial(_quantized_onnx, models.transformer, models.static),
        "CNN with BatchNorm, static": partial(_quantized_onnx, partial(models.cnn, batch_norm=True), models.static),
        "CNN, Quark with equalization": partial(_onnx_fixture, "cnn_quark_xint8", "cnn"),
        "transformer, Quark's SmoothQuant": partial(_onnx_fixture, "transformer_quark_smoothquant", "transformer"),
        "transformer, NNCF": partial(_onnx_fixture, "transformer_nncf", "transformer"),
    },
    "export": {
        "BERT, dynamic": partial(_export, "bert", models.dynamic),
        "ResNet, dynamic": partial(_export, "resnet", models.dynamic),
    },
    "gguf": {kind: partial(Gguf, kind, from_checkpoint=False) for kind in ("Q8_0", "Q4_0")},
    "conversion": {kind: partial(Gguf, kind, from_checkpoint=True) for kind in ("Q8_0", "Q4_0")},
    "safetensors": {"FP8": Fp8Checkpoint},
}
# What is known to pass without `--run`, and is swept only to say how often.
NOT_CAUGHT = {
    "ranges": {
        title: partial(Ranges, SUBJECTS["onnx"][title])
        for title in ("transformer, static", "CNN with BatchNorm, static", "transformer, NNCF")
    }
}
