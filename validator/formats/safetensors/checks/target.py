"""The `target` step for checkpoints: the parts that a server's limits are tested on, with their properties."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from validator.architectures.config import ModelConfig, Setting
from validator.architectures.roles import is_embedding, leaf, parent, serves_another_modality
from validator.formats.safetensors import companions
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.layout import Layout, layout_of
from validator.formats.safetensors.modules import spellings
from validator.formats.safetensors.schemes.base import Fault, SkipListMethod
from validator.formats.safetensors.weight import Weight
from validator.job import Job
from validator.profiles import Scope
from validator.report import StepResult
from validator.steps.target import Part, check_targets
from validator.tensors.tensor import Tensor

# The layers that servers join into one matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FUSED_WITH = {name: group for group in _FUSED for name in group}
# Tensor parallelism divides the inputs of the first kind of layer among the GPUs, and the outputs of the second.
_BY_INPUTS = re.compile(r"o_proj|out_proj|down_proj|dense_4h_to_h|c_proj|fc2|linear_fc2|w2|wo")
_BY_OUTPUTS = re.compile(r"(?:q|k|v|qkv|q_b|kv_b|gate|up|gate_up)_proj|dense_h_to_4h|c_fc|fc1|w[13]")
_EXPERT = re.compile(r"(?P<block>.*\.experts)\.[0-9]+\.\w+")
# NVFP4 rounds to about 20.5 dB, an error of 9%. A wrong factor of 3% adds 0.4 dB to that, and a larger one soon leads.
TOLERATED_SCALE_RATIO = 1.03


@dataclass(frozen=True)
class CheckpointPart:
    model: Checkpoint
    gpus: int

    @cached_property
    def _config(self) -> ModelConfig:
        return ModelConfig(self.model.config)

    @cached_property
    def _declared(self) -> dict[str, object]:
        declaration = self.model.declaration
        return declaration if isinstance(declaration, dict) else {}

    @property
    def name(self) -> str:
        return "config.json"

    @property
    def description(self) -> str:
        heads = self._config.count(Setting.HEADS)
        attention = f", with {heads} heads and {self._config.kv_heads} for keys," if heads else ""
        kind = f"{self.model_type[:40] or 'a model'} in {self.dtype}{attention}"
        return f"config.json declares {kind} and the quant_method {self.method}, at tensor-parallel {self.gpus}"

    @cached_property
    def method(self) -> str | None:
        """As `quant_method` spells it; for a tool that writes none, its own name."""
        method = layout_of(self.model).method
        name = self._declared.get("quant_method") or (method and method.name)
        return str(name).lower()[:40] if name else None

    @property
    def model_type(self) -> str:
        return self._config.model_type

    @property
    def dtype(self) -> str:
        return str(self._config.values.get("dtype") or self._config.values.get("torch_dtype") or "its own type")[:40]

    @property
    def has_activation_scheme(self) -> bool:
        return "activation_scheme" in self._declared

    @property
    def has_presets(self) -> bool:
        groups = self._declared.get("config_groups")
        return isinstance(groups, dict) and any(isinstance(group, list) for group in groups.values())

    @property
    def heads_divide(self) -> bool | None:
        """Each GPU gets whole heads. Fewer heads for keys than GPUs are repeated."""
        heads = self._config.count(Setting.HEADS)
        shared = self._config.kv_heads
        if not heads or not shared:
            return None
        return heads % self.gpus == 0 and (shared % self.gpus == 0 or self.gpus % shared == 0)


@dataclass(frozen=True)
class FilePart:
    name: str
    description: str
    state: str
    """A `companions.State` for Mistral's consolidated copy, or `unindexed`."""


@dataclass(frozen=True)
class LayerPart:
    """A Linear layer, quantized or not."""

    weight: Weight
    checkpoint: CheckpointPart
    is_float_draft: bool

    @cached_property
    def name(self) -> str:
        return parent(self.weight.name)

    @property
    def scheme(self) -> str:
        return self.weight.layer.scheme if self.weight.layer else "float"

    @property
    def description(self) -> str:
        text = f"{self.name} is {self.scheme} with {self.weight.shape[1]} inputs and {self.weight.shape[0]} outputs"
        if self._shares != (1, 1):
            outputs, inputs = (size / count for size, count in zip(self.weight.shape, self._shares, strict=True))
            text += f", so {inputs:g} and {outputs:g} at tensor-parallel {self.checkpoint.gpus}"
        return text

    @property
    def method(self) -> str | None:
        return self.checkpoint.method

    @property
    def is_expert(self) -> bool:
        return ".experts." in self.name

    @property
    def bits(self) -> int | None:
        return self.weight.encoded.dtype.bits if self.weight.layer else None

    @property
    def is_symmetric(self) -> bool | None:
        return not self.scheme.startswith("UINT") if self.weight.layer else None

    @property
    def has_act_order(self) -> bool | None:
        return self.weight.layer.has_act_order if self.weight.layer else None

    @cached_property
    def _shares(self) -> tuple[int, int]:
        """Into how many parts its outputs and its inputs are divided."""
        gpus = self.checkpoint.gpus
        kind = leaf(self.name)
        if _BY_INPUTS.fullmatch(kind):
            return 1, gpus
        if kind in ("k_proj", "v_proj") and not serves_another_modality(self.name):
            return min(gpus, ModelConfig(self.checkpoint.model.config).kv_heads or gpus), 1
        return (gpus if _BY_OUTPUTS.fullmatch(kind) else 1), 1

    def _cuts_a_group(self, axis: int) -> bool:
        size = self.weight.shape[axis]
        share = self.weight.encoded.group[axis]
        return size % (self._shares[axis] * share) != 0

    @property
    def cuts_a_group(self) -> bool | None:
        """The inputs on one GPU are no whole number of groups. None unless a row has several."""
        group = self.weight.encoded.group if self.weight.layer else ()
        return self._cuts_a_group(1) if group[:1] == (1,) and group[1] < self.weight.shape[1] else None

    @property
    def cuts_a_block(self) -> bool | None:
        """A GPU's share, or this part of a fused layer, ends inside a block. None unless it has blocks."""
        if not (self.weight.layer and self.weight.layer.block):
            return None
        kind = leaf(self.name)
        is_followed = kind in _FUSED_WITH and kind != _FUSED_WITH[kind][-1]
        sizes = zip(self.weight.shape, self._shares, self.weight.layer.block, (is_followed, False), strict=True)
        return any((shares > 1 or must_end) and size % (shares * block) for size, shares, block, must_end in sizes)

    @property
    def is_listed_by_pattern(self) -> bool:
        """It is float, and only a regular expression or a glob on the skip list says so."""
        method = layout_of(self.checkpoint.model).method
        kind = leaf(self.name)
        is_projection = _BY_INPUTS.fullmatch(kind) or _BY_OUTPUTS.fullmatch(kind)
        if self.weight.layer or not is_projection or not isinstance(method, SkipListMethod):
            return False
        is_named = any(map(method.names, spellings(self.name)))
        return method.is_on_skip_list(self.name) and not (is_named or serves_another_modality(self.name))


@dataclass(frozen=True)
class FusedPart:
    """Layers that a server runs as one: the projections of one input, or all the experts of a block."""

    layers: Sequence[LayerPart]
    input_scales: Sequence[Tensor] = ()

    @property
    def name(self) -> str:
        return self.layers[0].name

    @cached_property
    def _global_scales(self) -> list[float]:
        scales = (each.weight.layer and each.weight.layer.global_scale for each in self.layers)
        return [float(scale.flat(0, 1)[0]) for scale in scales if scale]

    @property
    def description(self) -> str:
        if self.schemes_differ:
            firsts = {each.scheme: each.name for each in reversed(self.layers)}
            return " and ".join(f"{name} is {scheme}" for scheme, name in sorted(firsts.items()))
        kind, scales = ("global", self._global_scales) if self.global_scales != "same" else ("input", self._inputs)
        listed = ", ".join(f"{leaf(each.name)} {scale:.4g}" for each, scale in zip(self.layers, scales, strict=False))
        return f"{self.name} and the layers beside it have unlike {kind} scales ({listed})"

    @property
    def schemes_differ(self) -> bool:
        return len({each.scheme for each in self.layers}) > 1

    @property
    def global_scales(self) -> str | None:
        """Whether NVFP4's scales for whole tensors are the `same`, `close`, or `apart`."""
        scales = self._global_scales
        if not scales or self.schemes_differ:
            return None
        if min(scales) == max(scales):
            return "same"
        return "apart" if max(scales) > TOLERATED_SCALE_RATIO * min(scales) else "close"

    @cached_property
    def _inputs(self) -> list[float]:
        return [float(scale.flat(0, 1)[0]) for scale in self.input_scales if scale.readable and scale.size == 1]

    @property
    def input_scales_differ(self) -> bool:
        """Of NVFP4 layers whose weights agree."""
        return self.global_scales == "same" and len(set(self._inputs)) > 1


def _layers(checkpoint: CheckpointPart, layout: Layout) -> Iterator[LayerPart]:
    drafts = {error.subject for error in layout.errors if error.fault is Fault.DRAFT_LEFT_FLOAT}
    for name, weight in layout.weights.items():
        if (
            leaf(name) == "weight"
            and weight.has_known_shape
            and len(weight.shape) == 2
            and not is_embedding(parent(name))
        ):
            yield LayerPart(weight, checkpoint, parent(name) in drafts)


def _fused(layers: Sequence[LayerPart], layout: Layout) -> Iterator[FusedPart]:
    joined: defaultdict[tuple[str, object], list[LayerPart]] = defaultdict(list)
    experts: defaultdict[str, list[LayerPart]] = defaultdict(list)
    for layer in layers:
        kind = leaf(layer.name)
        # The queries of cross-attention have another input than its keys and values.
        is_apart = kind in ("q_proj", "query") and re.search("cross_?att|encoder_attn", layer.name)
        if kind in _FUSED_WITH and not is_apart:
            joined[parent(layer.name), _FUSED_WITH[kind]].append(layer)
        if expert := _EXPERT.fullmatch(layer.name):
            experts[expert["block"]].append(layer)
    inputs = {parent(scale.name): scale for scale in layout.static_scales if leaf(scale.name).startswith("input_")}
    for group in joined.values():
        yield FusedPart(group, [inputs[each.name] for each in group if each.name in inputs])
    yield from (part for part in map(FusedPart, experts.values()) if part.schemes_differ)


def _files(model: Checkpoint) -> Iterator[FilePart]:
    if copy := companions.consolidated(model):
        yield FilePart(copy.name, copy.description, copy.state)
    for name in companions.unindexed_files(model):
        yield FilePart(name, f"{name} is no part of the checkpoint, which has no index", "unindexed")


def run(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    model = job.quantized
    layout = layout_of(model)
    checkpoint = CheckpointPart(model, job.settings.tensor_parallel)
    layers = list(_layers(checkpoint, layout))
    parts: dict[Scope, Sequence[Part]] = {
        Scope.CHECKPOINT: [checkpoint],
        Scope.FILE: list(_files(model)),
        Scope.LAYER: layers,
        Scope.FUSED: list(_fused(layers, layout)),
    }
    result = check_targets(job.settings.targets, parts)
    unread = model.gap or next((weight.obstacle for weight in layout.weights.values() if weight.obstacle), None)
    if unread and not result.skipped:
        return replace(result, reason=f"some layers were not tested: {unread}", incomplete=True)
    return result
