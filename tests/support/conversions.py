"""Checkpoints beside their real conversions, and ways to edit both."""

import json
import zipfile
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from validator.engine import check_pairs
from validator.report import Severity
from validator.settings import Pair, Settings
from validator.tensors.dtypes import FLOAT
from validator.tensors.tensor import Tensor

FIXTURES = Path(__file__).parents[1] / "fixtures" / "conversions"


def families(archive):
    with zipfile.ZipFile(FIXTURES / f"{archive}.zip") as files:
        return sorted({name.split("/")[0] for name in files.namelist()})


def unpack(archive, family, folder):
    """Give the checkpoint's folder, which also holds the conversions."""
    with zipfile.ZipFile(FIXTURES / f"{archive}.zip") as files:
        files.extractall(folder, [name for name in files.namelist() if name.startswith(f"{family}/")])
    return folder / family


def tensor(name, values):
    return Tensor(name, FLOAT, np.shape(values), np.asarray(values, np.float32).tobytes())


def read_checkpoint(folder):
    stored = safetensors.deserialize((folder / "model.safetensors").read_bytes())
    types = {"BF16": ml_dtypes.bfloat16, "F32": np.float32, "I64": np.int64}
    arrays = {name: np.frombuffer(each["data"], types[each["dtype"]]).reshape(each["shape"]) for name, each in stored}
    return {
        name: array.copy() if array.dtype == np.int64 else array.astype(np.float32) for name, array in arrays.items()
    }


def write_checkpoint(folder, tensors):
    contiguous = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    safetensors.numpy.save_file(contiguous, folder / "model.safetensors")


def edit_checkpoint(folder, **changes):
    """Each keyword is a tensor's name with `__` for its dots. Give new values, a function of the old, or None."""
    tensors = read_checkpoint(folder)
    for key, change in changes.items():
        name = key.replace("__", ".")
        tensors[name] = change(tensors[name]) if callable(change) else change
    write_checkpoint(folder, {name: array for name, array in tensors.items() if array is not None})


def edit_json(path, **changes):
    """None drops a key."""
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in {**values, **changes}.items() if value is not None}))


def read_gguf(path):
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return keys, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def edit_gguf(path, keys=None, tensors=None):
    """Write the file again with these keys and tensors. None drops one."""
    old_keys, old_tensors = read_gguf(path)
    keys = {**old_keys, **(keys or {})}
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, values in {**old_tensors, **(tensors or {})}.items():
        if values is not None:
            writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def check(model, checkpoint, only=None, named_quantized=False, **settings):
    pair = Pair(model, checkpoint, Settings(workspace=checkpoint.parent, **settings), named_quantized=named_quantized)
    return check_pairs([pair], only=only).models[0]


def errors(report):
    found = [finding for finding in report.findings if finding.severity is Severity.ERROR]
    return {(finding.rule, subject) for finding in found for subject in (finding.subject, *finding.also)}


def warnings(report):
    return {finding.rule for finding in report.findings if finding.severity is Severity.WARNING}


def is_clean(report):
    return not (errors(report) or warnings(report) or report.incomplete)


def messages(report):
    return " ".join(finding.message for finding in report.findings if finding.severity is not Severity.NOTE)


def verified(report):
    return report.step("weights").facts["verified_fraction"]
