"""The properties of a model, its inputs and its nodes that a profile may test. None means that one is not known."""

from __future__ import annotations

from dataclasses import dataclass

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.graph.value_types import ValueType
from validator.formats.onnx.schemes import float_inputs, operator_of
from validator.formats.onnx.schemes.linear import QUARK_DOMAINS
from validator.system.files import DataFile

MIB = 2**20
_CONV_ATTRIBUTES = frozenset({"kernel_shape", "strides", "pads", "dilations", "group"})
_GROUP_INDEX_INPUT = 4


@dataclass(frozen=True)
class ModelPart:
    model: OnnxModel
    name: str

    @property
    def description(self) -> str:
        return f"{self.name} takes {self.size_mib:,.0f} MiB, and its largest file {self.largest_file_mib:,.0f} MiB"

    @property
    def size_mib(self) -> float:
        return self.model.size / MIB

    @property
    def largest_file_mib(self) -> float:
        files = [self.model.file, *self.model.external.files.values()]
        return max(file.size for file in files if isinstance(file, DataFile)) / MIB


@dataclass(frozen=True)
class InputPart:
    model: OnnxModel
    value: Value

    @property
    def name(self) -> str:
        return self.value.name

    @property
    def description(self) -> str:
        return f"the input {self.name} is {self._type.shape_label}"

    @property
    def is_dynamic(self) -> bool:
        shape = self._type.shape
        return shape is None or not all(isinstance(dim, int) for dim in shape)

    @property
    def is_language_model(self) -> bool:
        """The model takes a cache of keys and values."""
        return self.model.derived(_takes_cache)

    @property
    def _type(self) -> ValueType:
        return self.model.derived(Inference).type_of(self.value)


def _takes_cache(model: OnnxModel) -> bool:
    return any(value.name.startswith("past") for value in model.graph.inputs)


@dataclass(frozen=True)
class NodePart:
    model: OnnxModel
    node: Node

    @property
    def name(self) -> str:
        return self.node.label

    @property
    def description(self) -> str:
        return f"{self.name} has the operator {self.op}"

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def family(self) -> str | None:
        """`QDQ`, `QOperator`, `dynamic`, `weight-only` or `block float`."""
        operator = operator_of(self.node)
        if operator is None:
            return None
        return operator.family.value

    @property
    def is_quark(self) -> bool:
        return self.node.domain in QUARK_DOMAINS

    @property
    def has_constant_weight(self) -> bool:
        constants = self.model.derived(Constants)
        return any(constants.get(value) for value in float_inputs(self.node)[1:2])

    @property
    def has_group_index(self) -> bool:
        """For MatMulNBits: it has `g_idx`."""
        return self.node.input(_GROUP_INDEX_INPUT) is not None

    @property
    def has_all_attributes(self) -> bool:
        """For Conv: it leaves no attribute to its default."""
        return self.node.attributes.keys() >= _CONV_ATTRIBUTES
