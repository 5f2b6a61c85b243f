"""The keys that llama.cpp's converter wrote for a recorded architecture, against its config. No weight is needed."""

from contextlib import closing
from types import SimpleNamespace

import gguf

from tests.support.conversions import tensor
from tests.support.fingerprints import recorded, values_for
from validator.architectures.llama_cpp.catalogue import CONFIRMED
from validator.bridges.gguf.keys import compare_keys
from validator.bridges.gguf.source_settings import SourceSettings
from validator.loaders.llama_cpp import Loading, common_loader, loaders
from validator.registry import open_model
from validator.steps.side_files.folder import SideFiles


def settings(architecture, config, keys=None, stored=(), tensors=None):
    """A config beside a file that has only these keys, and tensors of these names."""
    loader = (loaders(architecture) or [common_loader()])[0]
    return SourceSettings(config, tensors or {}, Loading(loader, keys or {}, dict.fromkeys(stored, (1,)), None))


def small_tensors(record):
    shapes = {name: shape for name, shape in record["shapes"].items() if "act_fn." in name or "mtp." in name}
    return {name: tensor(name, values_for(name, shape)) for name, shape in shapes.items()}


def findings(folder, name, config=None, keys=None, architecture=None):
    """Change settings and keys, where None drops one, and compare. Keys are named without the architecture."""
    record = recorded()[name]
    own = record["keys"]["general.architecture"]
    architecture = architecture or own
    stored = {key.removeprefix(f"{own}."): value for key, value in record["keys"].items() if "general." not in key}
    writer = gguf.GGUFWriter(folder / "keys.gguf", architecture)
    for key, value in {**stored, **(keys or {})}.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key if key.startswith("xielu.") else f"{architecture}.{key}", value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    values = {key: value for key, value in {**record["config"], **(config or {})}.items() if value is not None}
    checkpoint = SimpleNamespace(config=values, tensors=small_tensors(record))
    shapes = {name: SimpleNamespace(shape=tuple(each[0])) for name, each in record["tensors"].items()}
    with closing(open_model(folder / "keys.gguf")) as file:
        model = SimpleNamespace(metadata=file.metadata, tensors=shapes)
        return list(compare_keys(model, checkpoint, SideFiles(folder, folder), is_followed=architecture in CONFIRMED))
