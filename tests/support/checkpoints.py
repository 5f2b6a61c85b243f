"""Safetensors checkpoints for tests: the real tools' fixtures, edits to them, and small models built in code."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import deserialize, safe_open
from safetensors.numpy import save_file

from validator.engine import check_pairs
from validator.settings import Pair, Settings

FIXTURES = Path(__file__).parents[1] / "fixtures" / "safetensors"
BF16 = ml_dtypes.bfloat16
_TYPES = {"BF16": BF16, "F8_E4M3": ml_dtypes.float8_e4m3fn, "F16": "f2", "F32": "f4", "I8": "i1", "U8": "u1"}
_TYPES |= {"I32": "i4", "U32": "u4", "I64": "i8"}


def load(path):
    """Read a file with the safetensors package."""
    entries = deserialize(Path(path).read_bytes())
    return {name: np.frombuffer(each["data"], _TYPES[each["dtype"]]).reshape(each["shape"]) for name, each in entries}


SOURCE = load(FIXTURES / "source" / "model.safetensors")
CONFIG = json.loads((FIXTURES / "source" / "config.json").read_text())


def save(folder, tensors, config=None, name="model.safetensors", metadata=None):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    save_file({key: np.array(values, order="C") for key, values in tensors.items()}, folder / name, metadata)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def copy_fixture(name, parent):
    return Path(shutil.copytree(FIXTURES / name, parent / "model"))


@contextmanager
def edit_tensors(folder):
    tensors = {name: values.copy() for name, values in load(Path(folder, "model.safetensors")).items()}
    with safe_open(Path(folder, "model.safetensors"), "numpy") as file:
        metadata = file.metadata()
    yield tensors
    save(folder, tensors, metadata=metadata)


def edit_config(folder, **changes):
    with edit_json(Path(folder, "config.json")) as config:
        config.update(changes)


@contextmanager
def edit_json(path):
    document = json.loads(path.read_text())
    yield document
    path.write_text(json.dumps(document))


@contextmanager
def edit_declaration(folder):
    with edit_json(folder / "config.json") as config:
        yield config["quantization_config"]


def split_in_two(folder):
    """Turn a checkpoint of one file into two shards with an index, and return the three paths."""
    tensors = load(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    weight_map = {}
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for position, shard in enumerate(shards):
        names = sorted(tensors)[position::2]
        save(folder, {name: tensors[name] for name in names}, name=shard)
        weight_map |= dict.fromkeys(names, shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder / shards[0], folder / shards[1], index


class Checked:
    """The report on one checkpoint, as tests ask about it."""

    def __init__(self, model, source=FIXTURES / "source", **settings):
        self.report = check_pairs([Pair(model, source, Settings(**settings))])
        self.status = self.report.status
        self.steps = {str(step.step): step for step in self.report.models[0].steps}
        self.findings = [finding for step in self.steps.values() for finding in step.findings]
        self.errors = {finding.rule for finding in self.findings if finding.severity == "error"}
        self.warnings = {finding.rule for finding in self.findings if finding.severity == "warning"}

    @property
    def verified(self):
        return self.steps["weights"].facts["verified_fraction"]

    def subjects(self, rule):
        return {name for found in self.findings if found.rule == rule for name in (found.subject, *found.also)}

    def message(self, rule):
        return next(finding.message for finding in self.findings if finding.rule == rule)


def compressed_tensors_config(bits, group_size=None, ignore=("lm_head",)):
    weights = {"num_bits": bits, "strategy": "group" if group_size else "channel", "group_size": group_size}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    declared = {"quant_method": "compressed-tensors", "format": "int-quantized", "quantization_status": "compressed"}
    return declared | {"config_groups": groups, "ignore": ignore}


def round_to_nearest(tensors, bits, group_size=None, ignore=("lm_head",)):
    """Quantize every matrix but embeddings and those in `ignore`, in compressed-tensors' layout of one code a byte."""
    stored = {}
    for name, values in tensors.items():
        module = name.removesuffix(".weight")
        if values.ndim != 2 or module in ignore or "embed" in name:
            stored[name] = values.astype(BF16)
            continue
        groups = values.astype(BF16).astype(np.float32).reshape(len(values), -1, group_size or values.shape[1])
        largest = 2 ** (bits - 1) - 1
        scale = np.maximum(np.abs(groups).max(axis=2, keepdims=True) / largest, 1e-9).astype(BF16)
        codes = np.rint(groups / scale.astype(np.float32)).clip(-largest - 1, largest)
        stored[name] = codes.astype(np.int8).reshape(values.shape)
        stored[f"{module}.weight_scale"] = scale[..., 0]
    return stored


def write_adapter(folder, tensors, size, **settings):
    """Write a LoRA adapter for each projection, and give what it adds, which is about `size` times the weight."""
    random = np.random.default_rng(0)
    stored, changes = {}, {}
    for name in sorted(name for name in tensors if name.endswith("_proj.weight")):
        outputs, inputs = tensors[name].shape
        down = random.normal(0, size * tensors[name].astype("f4").std() / 4, (4, inputs)).astype("f4")
        up = random.normal(0, 1, (outputs, 4)).astype("f4")
        module = f"base_model.model.{name.removesuffix('.weight')}"
        stored |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        changes[name] = 2 * up @ down
    save(folder, stored, name="adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings))
    return changes
