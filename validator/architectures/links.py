"""Which layers of a transformer block can exchange a factor without changing what the block computes.

A checkpoint has no graph, so this goes by the roles that names have across architectures. A norm can pass a factor to
all the matrices that read it. A matrix can pass one to the next if nothing between them bends its channels.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import prod

import numpy as np

from validator.architectures.config import ModelConfig, Setting
from validator.architectures.families import family_of
from validator.architectures.roles import is_embedding, leaf, parent
from validator.tensors.lazy import Array, Shape

_IN_BLOCK = re.compile(r"(?P<block>(?:.*\.)?(?:layers?|h|blocks?|resblocks)\.[0-9]+)\.(?P<module>.+)", re.DOTALL)
# Matrices that are tried as readers of a norm of unknown role. A dense block has fewer.
MAX_CANDIDATES = 16


class _Section(Enum):
    CROSS_ATTENTION = auto()
    ATTENTION = auto()
    FEED_FORWARD = auto()


_SECTION_NAMES = {
    _Section.CROSS_ATTENTION: re.compile("encoder_attn|cross_?att|EncDecAttention"),
    _Section.ATTENTION: re.compile("attn|attention|mixer|mamba", re.IGNORECASE),
    _Section.FEED_FORWARD: re.compile("mlp|moe|ffn|feed_forward|expert|fc[12]|DenseReluDense|intermediate"),
}
# The norm in front of each section. Where a block has several of these, the first is meant.
_NORMS_BEFORE = {
    _Section.CROSS_ATTENTION: ("encoder_attn_layer_norm", "ln_cross_attn", "layer_norm"),
    _Section.ATTENTION: (
        *("ln_attn", "input_layernorm", "attention_norm", "attn_norm", "self_attn_layer_norm", "layernorm_before"),
        *("ln_1", "norm_1", "norm1", "layer_norm1", "layer_norm", "ln", "norm"),
    ),
    _Section.FEED_FORWARD: (
        *("ln_mlp", "pre_feedforward_layernorm", "pre_mlp_layernorm", "pre_ff_layernorm", "ffn_norm"),
        *("final_layer_norm", "layernorm_after", "ln_2", "norm_2", "norm2", "layer_norm2"),
        *("post_attention_layernorm", "layer_norm"),
    ),
}
# Latent attention has norms of its own, each with one reader.
_LATENT_READERS = {"q_a_layernorm": "q_b_proj", "kv_a_layernorm": "kv_b_proj"}
# The matrix that ends a section. Where a module has several of these, the first is meant.
LAST_MATRICES = (
    *("o_proj", "out_proj", "down_proj", "c_proj", "dense_4h_to_h", "fc_out", "fc2", "linear_fc2", "output_linear"),
    *("wo", "Wo", "w2", "o", "dense", "proj"),
)
_QUERIES = ("q_proj", "q", "q_attn", "query")
_VALUES = ("v_proj", "wv", "v", "value")
_VALUES_LAST = ("qkv_proj", "W_pack", "Wqkv", "c_attn", "qkv")
# The linear half of a gated unit, and its gate.
_UPS = {"up_proj": "gate_proj", "w3": "w1", "wi_1": "wi_0"}
_UPS_LAST = ("gate_up_proj", "input_linear")
_BEFORE_ACTIVATION = ("fc1", "c_fc", "wi", "dense_h_to_4h", "fc_in", "up_proj")
_ROUTERS = ("gate", "router", "gate_inp")
_NORM_OF_QUERIES_OR_KEYS = re.compile(r"(q|k|qk|query|key|q_a|kv_a)_?(layer)?(norm|ln)|sinks")
_NORM_AFTER_A_SECTION = re.compile(r"post_\w*norm|\w*[qk]_(layer)?norm")


@dataclass(frozen=True)
class NamedLink:
    """A module whose output channels reach its readers' inputs through operations that keep a positive factor."""

    producer: str
    """A norm or a matrix. Its bias, if it has one, takes the factor too."""
    readers: tuple[str, ...]
    """Every matrix that reads those channels."""
    rows: Array | None = None
    """If the producer is a matrix: for each column of its reader, the row that feeds it. None for a norm.

    Stacks of experts count these through, one expert after the other.
    """
    is_certain: bool = True
    """False where the names do not show that nothing else reads the channels. `readers` are then all that could."""
    transposed: frozenset[str] = frozenset()
    """The stacks of its block that are stored as [experts, inputs, outputs]."""


def links_of(shapes: Mapping[str, Shape], config: ModelConfig) -> list[NamedLink]:
    """List a model's links: in each block those of its norms, then those of its matrices.

    `shapes` has the shape of each module's weight by the module's name in the checkpoint, matrices as
    [outputs, inputs] and stacks of experts as [experts, outputs, inputs]. Fused experts may be transposed.
    """
    grouped: defaultdict[str, dict[str, Shape]] = defaultdict(dict)
    for module, shape in shapes.items():
        if place := _IN_BLOCK.fullmatch(module):
            grouped[place["block"]][module] = shape
    family = family_of(config)
    links: list[NamedLink] = []
    for name, members in grouped.items():
        transposed = frozenset(_transposed_stacks(members))
        members.update((module, (shapes[module][0], *shapes[module][:0:-1])) for module in transposed)
        block = _Block(name, members)
        own = []
        if not family.norms_feed_residual(config, set(map(leaf, block.norms))):
            for link in block.norm_links():
                own.append(replace(link, is_certain=False) if leaf(link.producer) in family.unlinked else link)
        own.extend(link for link in block.matrix_links(config) if leaf(link.producer) not in family.unlinked)
        links.extend(replace(link, transposed=transposed) for link in own)
    return links


def _transposed_stacks(shapes: Mapping[str, Shape]) -> Iterator[str]:
    """Gate and up together have twice as many outputs as down has inputs, which shows how both are stored."""
    for module, shape in shapes.items():
        down = f"{parent(module)}.down_proj"
        if (
            leaf(module) == "gate_up_proj"
            and len(shape) == 3
            and shapes.get(down) == (shape[0], shape[2] / 2, shape[1])
        ):
            yield from (module, down)


class _Block:
    """The modules of one numbered block, with the shapes of their weights."""

    def __init__(self, name: str, shapes: Mapping[str, Shape]) -> None:
        self.name = name
        self.shapes = shapes
        self.norms = [module for module, shape in shapes.items() if len(shape) == 1]
        self.matrices = [module for module, shape in shapes.items() if len(shape) > 1 and not is_embedding(module)]
        self.children: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for module in self.matrices:
            self.children[parent(module)][leaf(module)] = module

    def _section(self, module: str) -> _Section | None:
        path = module.removeprefix(self.name)
        return next((section for section, names in _SECTION_NAMES.items() if names.search(path)), None)

    def _child(self, owner: str, names: Iterable[str]) -> str | None:
        children = self.children[owner]
        return next((children[name] for name in names if name in children), None)

    def _last_matrix(self, owner: str) -> str | None:
        return self._child(owner, LAST_MATRICES)

    def _reads_section_input(self, module: str, section: _Section) -> bool:
        if section is _Section.CROSS_ATTENTION:  # its keys and values read the encoder
            return leaf(module) in _QUERIES
        return module != self._last_matrix(parent(module)) and leaf(module) not in _LATENT_READERS.values()

    def _norm_before(self, section: _Section) -> str | None:
        own = {leaf(norm): norm for norm in self.norms if parent(norm) == self.name}
        if "post_feedforward_layernorm" in own:  # then the `post` norms follow their sections, as in OLMo 2
            own.pop("post_attention_layernorm", None)
        found = next((own[name] for name in _NORMS_BEFORE[section] if name in own), None)
        is_parallel = section is _Section.FEED_FORWARD and len(own) == 1  # as in Cohere, Falcon and Phi
        if found is None and is_parallel:
            return self._norm_before(_Section.ATTENTION)
        return found

    def _readers(self) -> dict[str, list[str]]:
        """List the matrices behind each norm whose role is known."""
        norms = {section: self._norm_before(section) for section in _Section}
        readers: defaultdict[str, list[str]] = defaultdict(list)
        for module in self.matrices:
            section = self._section(module)
            if section and (norm := norms[section]) and self._reads_section_input(module, section):
                readers[norm].append(module)
        for norm in self.norms:
            if latent := self._child(parent(norm), [_LATENT_READERS.get(leaf(norm), "")]):
                readers[norm].append(latent)
        return readers

    def norm_links(self) -> Iterator[NamedLink]:
        readers = self._readers()
        strange = [
            norm for norm in self.norms if norm not in readers and not _NORM_AFTER_A_SECTION.fullmatch(leaf(norm))
        ]
        # Such a norm may be the one that some of those matrices read.
        rival_shapes = {self.shapes[norm] for norm in strange if parent(norm) == self.name}
        for norm in self.norms:
            if norm in readers:
                own = self._as_wide_as(norm, readers[norm])
                yield NamedLink(
                    norm, own, is_certain=self.shapes[norm] not in rival_shapes and not self._lacks_experts(own)
                )
            elif norm in strange:
                yield NamedLink(norm, self._as_wide_as(norm, self.matrices[:MAX_CANDIDATES]), is_certain=False)

    def _lacks_experts(self, readers: Sequence[str]) -> bool:
        """What a router reads, its experts read too. They may be in a layout that is not among the shapes."""
        has_router = any(leaf(module) in _ROUTERS for module in readers)
        return has_router and not any(".experts." in module or len(self.shapes[module]) == 3 for module in readers)

    def _as_wide_as(self, norm: str, matrices: list[str]) -> tuple[str, ...]:
        return tuple(module for module in matrices if self.shapes[module][-1] == self.shapes[norm][0])

    def matrix_links(self, config: ModelConfig) -> Iterator[NamedLink]:
        inner_norms = (norm for norm in self.norms if not _NORM_OF_QUERIES_OR_KEYS.fullmatch(leaf(norm)))
        with_inner_norm = set(map(parent, inner_norms)) - {self.name}  # which undoes a factor, as BitNet's do
        for owner in list(self.children):
            consumer = self._last_matrix(owner)
            if consumer is None or len(self.shapes[consumer]) > 3 or owner in with_inner_norm:
                continue
            if self._section(consumer) is _Section.FEED_FORWARD:
                link = self._feed_forward_link(owner, consumer, config)
            else:
                link = self._attention_link(owner, consumer, config) if len(self.shapes[consumer]) == 2 else None
            if link is None or link.rows is None:
                continue
            experts = self.shapes[consumer][:-2]
            if (
                self.shapes[link.producer][:-2] == experts
                and len(link.rows) == prod(experts) * self.shapes[consumer][-1]
            ):
                yield link

    def _feed_forward_link(self, owner: str, consumer: str, config: ModelConfig) -> NamedLink | None:
        """The `up` half of a gated unit is linear. Without a gate, only ReLU lets a factor through."""
        if config.values.get("swiglu_limit") or config.values.get("swiglu_limits"):
            return None
        gated = (up for up, gate in _UPS.items() if gate in self.children[owner])
        producer = self._child(owner, (*gated, *_UPS_LAST))
        if producer is None and "relu" in (config.values.get(key) for key in ("activation_function", "hidden_act")):
            producer = self._child(owner, _BEFORE_ACTIVATION)
        if producer is None:
            return None
        *experts, rows, _ = self.shapes[producer]
        first = rows // 2 if leaf(producer) in _UPS_LAST else 0
        by_expert = np.arange(prod(experts) * rows).reshape(prod(experts), rows)
        return NamedLink(producer, (consumer,), by_expert[:, first:].ravel())

    def _attention_link(self, owner: str, consumer: str, config: ModelConfig) -> NamedLink | None:
        """Attention mixes positions and leaves channels alone. Several heads may share the values of one."""
        producer = self._child(owner, (*_VALUES, *_VALUES_LAST, "kv_b_proj", "query_key_value"))
        if producer is None or config.values.get("clip_qkv"):
            return None
        rows = self.shapes[producer][0]
        columns = self.shapes[consumer][1]
        if leaf(producer) in _VALUES and rows == columns:
            return NamedLink(producer, (consumer,), np.arange(rows))
        heads = config.count(Setting.HEADS)
        if not heads or not columns or columns % heads:
            return None
        by_head = _value_rows(leaf(producer), rows, columns, heads)
        if by_head is None or heads % len(by_head):
            return None
        return NamedLink(producer, (consumer,), np.repeat(by_head, heads // len(by_head), axis=0).ravel())


def _value_rows(producer: str, rows: int, columns: int, heads: int) -> Array | None:
    """Give the rows that compute the values, as [value heads, head size]."""
    head_size = columns // heads
    if producer in ("kv_b_proj", "query_key_value"):  # each head has its keys, and then its values
        if rows % heads or (rows < 2 * columns if producer == "kv_b_proj" else rows != 3 * columns):
            return None
        return np.arange(rows).reshape(heads, -1)[:, -head_size:]
    count = rows if producer in _VALUES else (rows - columns) // 2
    if count <= 0 or count % head_size:
        return None
    return np.arange(rows - count, rows).reshape(-1, head_size)


def is_in_block(name: str) -> bool:
    return _IN_BLOCK.fullmatch(name) is not None
