"""Which towers an mmproj file holds, and what each of its tensors should be. It judges nothing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from validator.architectures.config import ModelConfig
from validator.architectures.llama_cpp.names import Renames, place_of
from validator.architectures.llama_cpp.operations import span
from validator.architectures.llama_cpp.projectors import PROJECTORS, Projector
from validator.architectures.llama_cpp.transforms import Split, Step
from validator.architectures.roles import is_token_embedding
from validator.bridges.gguf.by_value import match_by_value
from validator.bridges.gguf.converter.conversion import Conversion, is_of_a_tower
from validator.bridges.gguf.converter.converted import Converted
from validator.bridges.parameters import parameters
from validator.formats.gguf.checks.companions import towers_of
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.loaders.transformers import effective_config
from validator.steps.side_files.differences import quote
from validator.steps.side_files.folder import SideFiles
from validator.steps.side_files.tokenizer import read_tokenizer
from validator.system.documents import as_object
from validator.tensors.tensor import Tensor

BREAK_EMBEDDING = "v.token_embd.img_break"
_GGUF_NAME = re.compile(r"(v|a|mm)\.")
# The bounds to which Gemma 4 clamps a layer's input and output.
_BOUND = re.compile(r"\.(in|out)put_(min|max)$")
# SigLIP's pooling head, which no multimodal model applies.
_UNUSED = re.compile(r"(vision_model|vision_tower)\.head\.")
_DEEPSTACK = re.compile(r"visual\.deepstack_merger_list\.([0-9]{1,6})\.(?:linear_)?(.+)")


@dataclass(frozen=True)
class Towers:
    kinds: Mapping[str, str]
    """By modality."""
    config: Mapping[str, object]
    """With the defaults of transformers."""

    @classmethod
    def of(cls, model: GgufModel, checkpoint: Checkpoint) -> Towers:
        return cls(towers_of(model.metadata) if model.metadata else {}, effective_config(checkpoint.config))

    @property
    def model_type(self) -> str:
        return ModelConfig(self.config).model_type

    @property
    def known(self) -> list[Projector]:
        """All of the file's projectors, or none if any is not known for this checkpoint."""
        found = [PROJECTORS[kind] for kind in self.kinds.values() if kind in PROJECTORS]
        fitting = [each for each in found if self.model_type in each.model_types and self.settings_of(each)]
        return fitting if [each.modality for each in fitting] == list(self.kinds) else []

    @property
    def why_unknown(self) -> str:
        if not self.model_type:
            return "the checkpoint has no config.json that names its type"
        kinds = " and ".join(quote(kind) for kind in self.kinds.values()) or "such a"
        return f"it is not known how the converter makes {kinds} projector of a {quote(self.model_type)} checkpoint"

    def settings_of(self, projector: Projector) -> Mapping[str, object]:
        return as_object(self.config.get(f"{projector.modality}_config"))


def tower_tensors(checkpoint: Checkpoint) -> list[Tensor]:
    return [tensor for name, tensor in parameters(checkpoint).items() if is_of_a_tower(name)]


def conversion_of(checkpoint: Checkpoint, model: GgufModel, files: SideFiles) -> Conversion:
    towers = Towers.of(model, checkpoint)
    conversion = Conversion(ModelConfig(towers.config), is_known=bool(towers.known))
    if not towers.known:
        _guess(conversion, tower_tensors(checkpoint), model)
    for projector in towers.known:
        config = ModelConfig(towers.settings_of(projector))
        own = Conversion(config, is_known=True, dropped=conversion.dropped, unplaced=conversion.unplaced)
        sources = parameters(checkpoint)
        is_own = re.compile(rf"(model\.)?({projector.tensors})").match
        _place(own, (tensor for name, tensor in sources.items() if is_own(name)), projector.renames)
        for step in projector.steps:
            _apply(own, step)
        if projector.mends_swapped_names:
            _swap_as_stored(own.tensors, model)
        if projector.break_token and (row := _row_of(projector.break_token, sources.values(), files)):
            own.tensors[BREAK_EMBEDDING] = row
        conversion.tensors.update(own.tensors)
    return conversion


def _place(conversion: Conversion, sources: Iterable[Tensor], renames: Renames) -> None:
    for tensor in sources:
        name = _gguf_name(tensor.name, renames, conversion.config)
        if _UNUSED.search(tensor.name):
            conversion.dropped.append(tensor)
        elif name is None or name in conversion.tensors:
            conversion.unplaced.append(tensor)
        else:
            conversion.tensors[name] = Converted.copy_of(tensor if tensor.shape else tensor.reshaped((1,)))


def _gguf_name(name: str, renames: Renames, config: ModelConfig) -> str | None:
    name = name.removeprefix("model.")
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    if _GGUF_NAME.match(name):
        return name
    if found := _DEEPSTACK.fullmatch(name):  # the file numbers these by the block whose output they read
        blocks = config.values.get("deepstack_visual_indexes")
        is_listed = isinstance(blocks, list) and int(found[1]) < len(blocks)
        return f"v.deepstack.{blocks[int(found[1])]}.{found[2]}" if blocks and is_listed else None
    bound = _BOUND.search(name)
    place = place_of(_BOUND.sub(".weight", name), "clip", {})
    if place is None or place.position is not None:
        return None
    return place.name.removesuffix(".weight") + bound[0] if bound else place.name


def _apply(conversion: Conversion, step: Step) -> None:
    for name, converted in list(conversion.tensors.items()):
        if isinstance(step, Split) and step.kind in name:
            cuts = {name.replace(step.kind, kind): cut for kind, cut in step.parts.items()}
            made = {
                part: converted.moved(partial(cut, config=conversion.config), "split") for part, cut in cuts.items()
            }
        elif not isinstance(step, Split) and step.covers(name, converted.sources[0].name):
            made = {name: converted.transformed(step, conversion.config)}
        else:
            continue
        del conversion.tensors[name]
        if all(made.values()):
            conversion.tensors.update((part, each) for part, each in made.items() if each)
        else:
            conversion.unplaced.extend(converted.sources)


def _swap_as_stored(tensors: dict[str, Converted], model: GgufModel) -> None:
    for up_name in [name for name in tensors if name.endswith(".ffn_up.weight")]:
        block = up_name.removesuffix("up.weight")
        stored_down = model.tensors.get(f"{block}down.weight")
        shape = tensors[up_name].values.shape
        if stored_down and stored_down.shape == shape != shape[::-1]:
            swapped = {
                f"{block}{new}.{part}": tensors.pop(f"{block}{old}.{part}")
                for old, new in (("up", "down"), ("down", "up"))
                for part in ("weight", "bias")
                if f"{block}{old}.{part}" in tensors
            }
            tensors.update(swapped)


def _row_of(token: str, sources: Iterable[Tensor], files: SideFiles) -> Converted | None:
    embedding = next((tensor for tensor in sources if is_token_embedding(tensor.name)), None)
    row = next((number for number, text in read_tokenizer(files).tokens.items() if text == token), None)
    if embedding is None or row is None or len(embedding.shape) != 2 or not 0 <= row < embedding.shape[0]:
        return None
    return Converted.copy_of(embedding).moved(lambda values: span(values, 0, row, row + 1), "split")


def _guess(conversion: Conversion, sources: list[Tensor], model: GgufModel) -> None:
    """Go by the converter's name tables where they point to a tensor of the file, and by values for the rest."""
    _place(conversion, sources, ())
    tensors = conversion.tensors
    for name in [name for name in tensors if name not in model.tensors]:
        conversion.unplaced.extend(tensors.pop(name).sources)
    spare = [tensor for name, tensor in model.tensors.items() if name not in tensors]
    found = dict(match_by_value(spare, conversion.unplaced))
    tensors.update((name, Converted.copy_of(source)) for name, source in found.items())
    taken = set(found.values())
    conversion.unplaced[:] = [tensor for tensor in conversion.unplaced if tensor not in taken]
