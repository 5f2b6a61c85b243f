"""What each tensor of a GGUF file should hold, worked out from the checkpoint. It judges nothing."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from validator.architectures.config import ModelConfig, Setting
from validator.architectures.families import family_of
from validator.architectures.llama_cpp.catalogue import ARCHITECTURES, Architecture
from validator.architectures.llama_cpp.names import generated, layer_of, place_of, respelt
from validator.architectures.llama_cpp.operations import span
from validator.architectures.llama_cpp.transforms import SPLIT_EXPERTS, Split, Transform
from validator.architectures.roles import parent, predicts_further_tokens, serves_another_modality
from validator.bridges.gguf.by_value import match_by_value
from validator.bridges.gguf.converter.computed import computed_tensors, constant_gains
from validator.bridges.gguf.converter.converted import Converted
from validator.bridges.gguf.converter.dense import dense_layers
from validator.bridges.parameters import parameters
from validator.formats.gguf.file.reader import EMBEDDING, OUTPUT, GgufModel
from validator.formats.gguf.tokenizer import TOKENS
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.loaders.transformers import effective_config
from validator.tensors.lazy import Array, Joined, Shape
from validator.tensors.tensor import Tensor

_RERANKER_HEAD = "cls.output.weight"
_BY_TOKEN = (EMBEDDING, OUTPUT, "per_layer_token_embd.weight")
# The parts of multimodal models whose names do not say what they serve.
_TOWER = re.compile(
    r"^(model\.)?(mlp|vit[._]|vpm\.|siglip2\.|conformer\.|merger\.|resampler\.|sound_)"
    r"|(talker|token2wav|code2wav|projector)\.|pre_mm_projector|view_seperator|patch_(embed|merge)"
)
# Tensors that a converter joins on request, the parts that it joins, and along which axis.
_FUSIONS = (
    ("attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
    ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
)


@dataclass(frozen=True)
class Conversion:
    config: ModelConfig
    """With the defaults of transformers."""
    is_known: bool
    """Otherwise all of this is a guess from the names and values."""
    tensors: dict[str, Converted] = field(default_factory=dict)
    """By GGUF name. The file must have each."""
    computed: dict[str, Array] = field(default_factory=dict)
    """Those that come from config.json."""
    keys: dict[str, list[Tensor]] = field(default_factory=dict)
    """Keys that list the values of small tensors."""
    dropped: list[Tensor] = field(default_factory=list)
    """Those of the checkpoint that a sound file does without."""
    unplaced: list[Tensor] = field(default_factory=list)
    """Those for which no GGUF tensor is known."""


def conversion_of(checkpoint: Checkpoint, model: GgufModel) -> Conversion:
    """Follow the converter. The file shows which of its options were chosen."""
    name = (model.metadata and model.metadata.architecture) or ""
    config = ModelConfig(effective_config(checkpoint.config))
    # Without config.json, the head counts that the transforms need are not known either.
    known = ARCHITECTURES.get(name) if config.values else None
    stored = {tensor.name: tensor.shape for tensor in model.tensors.values()}
    conversion = Conversion(config, is_known=known is not None, computed=dict(computed_tensors(config)))
    architecture = known or Architecture()
    convert(conversion, parameters(checkpoint).values(), name, architecture, stored)
    conversion.computed.update(constant_gains(config, architecture.constant_gains, conversion.tensors))
    conversion.tensors.update((name, Converted.copy_of(each)) for name, each in dense_layers(checkpoint, stored))
    _follow_head(conversion, model)
    if known is None:
        # Where llama.cpp has the architecture, it says itself whether the embedding and the head are needed.
        _match_the_rest_by_value(conversion, model, () if name in generated()["architectures"] else (EMBEDDING, OUTPUT))
    if known is None or known.resizes_embedding:
        _resize_embedding(conversion, model)
    return conversion


def convert(
    conversion: Conversion,
    sources: Iterable[Tensor],
    name: str,
    architecture: Architecture,
    stored: Mapping[str, Shape],
) -> None:
    """Fill in the tensors of a conversion. `stored` are the file's shapes."""
    _place(conversion, sources, name, architecture, has_mtp=any(".nextn." in each for each in stored))
    _drop(conversion, _left_out(conversion, architecture, stored))
    _take_shared_expert_for_dense(conversion.tensors)
    for step in (*architecture.steps, SPLIT_EXPERTS):
        if isinstance(step, Split):
            _split(conversion, step, stored)
        else:
            _transform(conversion, step)
    for kind, part_kinds, axis in _FUSIONS:
        for fused in [each for each in {**stored, **conversion.tensors} if f".{kind}." in each]:
            _fuse_as_stored(conversion.tensors, fused, [fused.replace(kind, part) for part in part_kinds], axis, stored)


def _layer_count(config: ModelConfig) -> int | None:
    """Nemotron-H lists its layers, and need not count them."""
    listed = config.values.get("layers_block_type")
    return config.count(Setting.LAYERS) or (len(listed) if isinstance(listed, list) else None)


def _place(
    conversion: Conversion, sources: Iterable[Tensor], name: str, architecture: Architecture, *, has_mtp: bool
) -> None:
    layers = _layer_count(conversion.config)
    stacks: dict[str, dict[int, Tensor]] = {}
    for tensor in sorted(sources, key=lambda tensor: layer_of(tensor.name) or 0):
        spelling = respelt(tensor.name, architecture.renames, layers)
        key = next((key for ending, key in architecture.keys.items() if spelling.endswith(ending)), None)
        if key:
            conversion.keys.setdefault(key, []).append(tensor)
        elif _is_dropped(spelling, architecture):
            conversion.dropped.append(tensor)
        elif (place := place_of(spelling, name, architecture.places)) is None:
            is_spare = not has_mtp and predicts_further_tokens(tensor.name, conversion.config)
            (conversion.dropped if is_spare else conversion.unplaced).append(tensor)
        elif place.position is not None:
            stacks.setdefault(place.name, {})[place.position] = tensor
        elif place.name in conversion.tensors:
            is_second_copy = tensor.same_bytes(conversion.tensors[place.name].sources[0])
            (conversion.dropped if is_second_copy else conversion.unplaced).append(tensor)
        else:
            is_bare = f".{architecture.unsuffixed}." in place.name
            conversion.tensors[parent(place.name) if is_bare else place.name] = Converted.copy_of(tensor)
    for target, parts in stacks.items():
        if sorted(parts) == list(range(len(parts))) and len({part.shape for part in parts.values()}) == 1:
            conversion.tensors[target] = Converted.stack_of([parts[position] for position in range(len(parts))])
        else:
            conversion.unplaced.extend(parts.values())


def is_of_a_tower(name: str) -> bool:
    """Tell the tensors of vision and audio towers, which go into a file of their own."""
    return serves_another_modality(name) or _TOWER.search(name) is not None


def _is_dropped(spelling: str, architecture: Architecture) -> bool:
    if is_of_a_tower(spelling):
        return True
    return architecture.dropped is not None and re.match(architecture.dropped, spelling) is not None


def _left_out(conversion: Conversion, architecture: Architecture, stored: Mapping[str, Shape]) -> list[str]:
    """Name what is optional, and absent.

    The layers for multi-token prediction follow the last block. The converter writes them with the blocks, leaves them
    out (`--no-mtp`), or writes them without the blocks (`--mtp`).
    """
    layers = _layer_count(conversion.config)

    def part_of(name: str) -> str | None:
        number = layer_of(name) if name.startswith("blk.") else None
        if number is None or layers is None:
            return None
        return "blocks" if number < layers else "mtp"

    present = set(map(part_of, stored))
    absent = {"blocks"} - present if "mtp" in present else {"mtp"}
    optional = re.compile(architecture.optional or "$")
    return [
        name for name in conversion.tensors if name not in stored and (part_of(name) in absent or optional.match(name))
    ]


def _drop(conversion: Conversion, names: Iterable[str]) -> None:
    for name in names:
        conversion.dropped.extend(conversion.tensors.pop(name).sources)


def _take_shared_expert_for_dense(tensors: dict[str, Converted]) -> None:
    """In a model without routed experts, Granite's shared expert is the whole feed-forward part."""
    if not any("_exps." in name for name in tensors):
        for name in [name for name in tensors if "_shexp." in name and "shared_mlp" in tensors[name].sources[0].name]:
            tensors[name.replace("_shexp", "")] = tensors.pop(name)


def _transform(conversion: Conversion, transform: Transform) -> None:
    for name, converted in list(conversion.tensors.items()):
        if converted.values.shape and transform.covers(name, converted.sources[0].name):
            if result := converted.transformed(transform, conversion.config):
                conversion.tensors[name] = result
            else:
                conversion.unplaced.extend(conversion.tensors.pop(name).sources)


def _split(conversion: Conversion, split: Split, stored: Mapping[str, Shape]) -> None:
    tensors = conversion.tensors
    for name in [name for name in tensors if f".{split.kind}." in name and tensors[name].values.shape]:
        cuts = {name.replace(split.kind, kind): cut for kind, cut in split.parts.items()}
        if name in stored and stored.keys().isdisjoint(cuts):
            continue
        fused = tensors[name] if name in stored else tensors.pop(name)
        parts = {part: fused.moved(partial(cut, config=conversion.config), "split") for part, cut in cuts.items()}
        if all(parts.values()):
            tensors.update((part, converted) for part, converted in parts.items() if converted)
        else:
            conversion.unplaced.extend(fused.sources)


def _fuse_as_stored(
    tensors: dict[str, Converted], fused: str, names: list[str], axis: int, stored: Mapping[str, Shape]
) -> None:
    """Join what the file has in one tensor, and cut what it has in several."""
    if fused not in tensors:
        if _line_up([tensors[name].values.shape if name in tensors else () for name in names], axis):
            tensors[fused] = Converted.join_of([tensors.pop(name) for name in names], axis)
        return
    shapes = [stored.get(name, ()) for name in names]
    own = tensors[fused].values.shape
    if fused in stored or not _line_up([own, *shapes], axis) or sum(shape[axis] for shape in shapes) != own[axis]:
        return
    converted = tensors.pop(fused)
    start = 0
    for name, shape in zip(names, shapes, strict=True):
        if part := converted.moved(partial(span, axis=axis, start=start, stop=start + shape[axis]), "split"):
            tensors[name] = part
        start += shape[axis]


def _line_up(shapes: list[Shape], axis: int) -> bool:
    """Tell whether arrays of these shapes can be joined along an axis."""
    rests = {(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}
    return len(rests) == 1 and all(len(shape) > axis for shape in shapes)


def _follow_head(conversion: Conversion, model: GgufModel) -> None:
    """Without a head of its own, llama.cpp takes the embedding. A tied head may be stored again all the same."""
    tensors = conversion.tensors
    head = tensors.get(OUTPUT)
    embedding = tensors.get(EMBEDDING)
    if embedding is None:
        return
    if _RERANKER_HEAD in model.tensors and _RERANKER_HEAD not in tensors:
        if answers := _rows_for_yes_and_no(head or embedding, model):
            tensors[_RERANKER_HEAD] = answers
            if OUTPUT not in model.tensors:
                tensors.pop(OUTPUT, None)
    elif head is None:
        if OUTPUT in model.tensors:
            tensors[OUTPUT] = embedding
    elif OUTPUT not in model.tensors:
        if head.sources[0].same_bytes(embedding.sources[0]):
            _drop(conversion, [OUTPUT])
        elif family_of(conversion.config).ties_head(conversion.config):
            # transformers 4 ties it all the same, and version 5 applies it.
            conversion.unplaced.extend(tensors.pop(OUTPUT).sources)


def _rows_for_yes_and_no(head: Converted, model: GgufModel) -> Converted | None:
    """Qwen3's rerankers are language models, of whose head the converter keeps two rows."""
    tokens = (model.metadata and model.metadata.texts(TOKENS)) or []
    unknown = model.metadata and model.metadata.integer("tokenizer.ggml.unknown_token_id")
    rows = [tokens.index(word) if word in tokens else unknown or 0 for word in ("yes", "no")]
    if len(head.values.shape) != 2 or not 0 <= min(rows) <= max(rows) < head.values.shape[0]:
        return None
    return head.moved(lambda values: Joined([span(values, 0, row, row + 1) for row in rows], 0), "cut")


def _resize_embedding(conversion: Conversion, model: GgufModel) -> None:
    """The file may have a row for each token and no more. The settings step sees to it that no token was lost."""
    tokens = model.metadata.length(TOKENS) if model.metadata else None
    for name in _BY_TOKEN:
        if name in model.tensors and name in conversion.tensors:
            shape = model.tensors[name].shape
            converted = conversion.tensors[name]
            differs_in_rows = _line_up([shape, converted.values.shape], 0) and shape != converted.values.shape
            if differs_in_rows and shape[0] and tokens in (None, shape[0]):
                conversion.tensors[name] = converted.with_rows(shape[0])


def _match_the_rest_by_value(conversion: Conversion, model: GgufModel, needed: Container[str]) -> None:
    """The name tables are only a guess here, so a tensor that they put where the file has none is searched for too."""
    tensors = conversion.tensors
    for name in [name for name in tensors if name not in model.tensors and name not in needed]:
        conversion.unplaced.extend(tensors.pop(name).sources)
    spare = [tensor for name, tensor in model.tensors.items() if name not in tensors]
    found = dict(match_by_value(spare, [*conversion.unplaced, *conversion.dropped]))
    tensors.update((name, Converted.copy_of(source)) for name, source in found.items())
    taken = set(found.values())
    for group in (conversion.unplaced, conversion.dropped):
        group[:] = [tensor for tensor in dict.fromkeys(group) if tensor not in taken]
