"""What every quantization method offers, and the checked access to a module's tensors that they share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from validator.formats.safetensors.config import ConfigError, Section, SkipList
from validator.formats.safetensors.file.header import describe, spelling
from validator.formats.safetensors.modules import Module
from validator.formats.safetensors.recipe import Recipe
from validator.system.documents import parse_object
from validator.system.errors import ReadError
from validator.tensors.dtypes import BFLOAT16, DOUBLE, FLOAT, FLOAT8E4M3FN, FLOAT16, UINT8, DType
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Lazy, Shape
from validator.tensors.tensor import Tensor
from validator.weights.pair import Hypothesis

FLOATS = (FLOAT, FLOAT16, BFLOAT16, DOUBLE)
MAX_TEXT_BYTES = 4096


class Fault(Enum):
    MISSING = auto()
    LEFT_OVER = auto()
    UNDECLARED = auto()
    EXEMPT_BUT_QUANTIZED = auto()
    LEFT_FLOAT = auto()
    DRAFT_LEFT_FLOAT = auto()
    """The same, in the layers that only speculative decoding reads."""
    PACKING = auto()
    SCALE = auto()
    ZERO_POINT = auto()
    GROUP_INDEX = auto()
    UNREADABLE = auto()
    """A consequence of damage that is reported by itself."""
    UNSUPPORTED = auto()
    """It may be sound, but there is no decoder for it."""


class LayoutError(Exception):
    """A module is not stored as the config declares it."""

    def __init__(self, fault: Fault, subject: str, message: str) -> None:
        super().__init__(message)
        self.fault = fault
        self.subject = subject
        self.message = message


@dataclass(frozen=True, slots=True)
class Layer:
    """A quantized weight, decoded lazily."""

    encoded: Encoded
    """[outputs, inputs], with a Linear's matrices one below the other. A stack of experts has its float shape."""
    scheme: str
    """Such as `INT4 g128`."""
    scales: tuple[Tensor, ...]
    """The float tensors that the decoding multiplies or divides by."""
    symmetric_zeros: Lazy | None = None
    """Stored zero points that the config declares to be the middle code, which fast kernels take on trust."""
    remark: str = ""
    """Where the config is wrong in a way that loaders overlook."""
    hypotheses: Callable[[], Sequence[Hypothesis]] = tuple
    """Other ways to read the same bytes, which would explain a mismatch."""
    global_scale: Tensor | None = None
    """NVFP4's scale for the whole tensor."""
    lacks_shape: bool = False
    """The file does not record the weight's shape. `encoded` has its values in their order, a group to a row."""
    block: Shape = ()
    """The rows and columns that the config declares to share a scale, if it declares blocks."""
    has_act_order: bool = False
    """The config declares that a tensor gives each column its group."""


@dataclass(frozen=True)
class StaticScale:
    """A tensor that calibration fixes for an activation."""

    name: str
    is_per_tensor: bool = True
    alias: str = ""
    """Another name that loaders take for it."""


@dataclass(frozen=True)
class ActivationFormat:
    """What a runtime rounds an activation to, once it has divided it by its static scale, if it has one."""

    dtype: DType
    group: int | None = None
    """So many neighbouring values share a scale that is computed at run time; 0 or -1 for a whole token."""
    scale_type: DType | None = None
    """What that scale is rounded to."""


class Parts:
    """Hands out a module's tensors once type and shape are as declared, and remembers which were asked for."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.used: dict[str, Tensor] = {}

    def __contains__(self, part: str) -> bool:
        return part in self.module.parts

    def error(self, fault: Fault, part: str, message: str) -> LayoutError:
        return LayoutError(fault, self.module.name_of(part), message)

    def invalid(self, part: str, error: ConfigError) -> LayoutError:
        """Blame a tensor for a setting that it carries."""
        return self.error(Fault.PACKING, part, f"its `{error.key.rpartition('.')[2]}` is not valid: {error.message}")

    def settings(self, text: bytes | str, part: str) -> Section:
        try:
            return Section(parse_object(text, "its text"))
        except ReadError as error:
            raise self.error(Fault.PACKING, part, error.message) from None

    def json(self, part: str, because: str) -> Section:
        """Get the settings that a tensor holds as JSON text."""
        tensor = self.take(part, Fault.PACKING, (UINT8,), because)
        return self.settings(tensor.octets(0, min(tensor.size, MAX_TEXT_BYTES)).tobytes(), part)

    def pass_over(self, *parts: str) -> None:
        """Accept tensors that belong to the layout, and that the decoding does not read."""
        self.used.update((part, self.module.parts[part]) for part in parts if part in self)

    def unsupported(self, what: str) -> LayoutError:
        return LayoutError(Fault.UNSUPPORTED, self.module.name, f"there is no decoder for {what}")

    def take(self, part: str, fault: Fault, types: Collection[DType], because: str) -> Tensor:
        """Get a tensor of one of these types. `because` names the setting that calls for it."""
        tensor = self.module.parts.get(part)
        if tensor is None:
            raise self.error(Fault.MISSING, part, f"the checkpoint lacks this tensor, which {because} needs")
        if tensor.problem:
            raise self.error(Fault.UNREADABLE, part, tensor.problem.message)
        if tensor.dtype not in types:
            expected = " or ".join(map(spelling, types))
            raise self.error(fault, part, f"it is {describe(tensor)}, but {because} needs {expected}")
        self.used[part] = tensor
        return tensor

    def matrix(self, part: str, types: Collection[DType], because: str) -> Tensor:
        """Get the codes, as two axes. Further leading axes, as of stacked experts, are merged into the rows."""
        tensor = self.take(part, Fault.PACKING, types, because)
        if len(tensor.shape) < 2 or not tensor.size:
            raise self.error(Fault.PACKING, part, f"it is {describe(tensor)}, but {because} needs a matrix")
        columns = tensor.shape[-1]
        return tensor.reshaped((tensor.size // columns, columns))

    def shaped(self, part: str, fault: Fault, types: Collection[DType], shape: Shape, because: str) -> Tensor:
        """Get a tensor in this shape. Axes of length 1 may be left out, and the rows may be stacked."""
        tensor = self.take(part, fault, types, because)
        if not _same_layout(tensor.shape, shape):
            raise self.error(fault, part, f"it is {describe(tensor)}, but {because} needs {list(shape)}")
        return tensor.reshaped(shape)


def _same_layout(stored: Shape, expected: Shape) -> bool:
    if stored == expected:
        return True
    if len(stored) == 3 and len(expected) == 2:
        stored = (stored[0] * stored[1], stored[2])
    return [size for size in stored if size != 1] == [size for size in expected if size != 1]


class Method(ABC):
    """One value of `quant_method`: what its config declares of each module, and how to decode one."""

    name: str
    covers_every_linear = False
    """A loader quantizes every Linear that the config does not exempt, also outside the repeated blocks."""
    renames_modules = False
    """The tool saves under its own names, and leaves out what its runtime does not use."""
    stores_floats = False
    """The config says that weights are saved unrounded, or rounded but not packed."""
    decodes_stacks = False
    """It knows experts that share one tensor, such as `experts.gate_up_proj`."""
    needs_config_key = True
    """Its loaders look for it in config.json, and not only in a file of its own."""
    has_own_loader = False
    """Neither transformers nor vLLM is meant to load it."""
    marks: Collection[str] = ()
    """The parts that only say how the checkpoint is stored."""

    def __init__(self, config: Section) -> None:
        """Read the config, or raise ConfigError."""
        self.config = config

    @abstractmethod
    def recipe(self, recipe_yaml: str | None) -> Recipe:
        """Say what the quantizer did to the weights, given the text of the folder's recipe.yaml."""

    def exemption(self, name: str) -> str | None:
        """Say why loaders expect this module in float, if they do."""
        return None

    def expects_codes(self, name: str) -> bool:
        """Tell whether every loader expects this module quantized, given that it is a Linear."""
        return False

    def is_cast(self, module: Module) -> bool:
        """Tell a module whose float8 weight needs no scale."""
        return False

    @abstractmethod
    def decode(self, parts: Parts) -> Layer:
        """Decode a module that is stored quantized, or raise LayoutError."""

    @property
    def builds_by_config(self) -> bool:
        """vLLM goes by the config alone to tell which layers are quantized, and not by the stored types."""
        return self.covers_every_linear

    @property
    def quantizes_head(self) -> bool:
        """transformers quantizes the output head too, unless the config exempts it."""
        return self.covers_every_linear and self.needs_config_key

    @property
    def exempt_names(self) -> Sequence[str]:
        """The config's list of modules that stay float, as it spells them."""
        return ()

    def is_listed(self, name: str) -> bool:
        """Tell whether `exempt_names` covers a module."""
        return False

    def activation_scales(self, name: str) -> Sequence[StaticScale]:
        """List what a quantized module needs to round its inputs and outputs."""
        return ()

    def input_format(self, name: str) -> ActivationFormat | None:
        """Say how a quantized module rounds its inputs, if it does. Raises ConfigError."""
        return None

    def cache_format(self) -> ActivationFormat:
        """Say how keys and values are rounded, if they have scales."""
        return ActivationFormat(FLOAT8E4M3FN)

    def cache_scales(self, module: Module) -> Sequence[StaticScale]:
        """List what the KV cache needs, if this module computes its keys. The module itself may be float."""
        return ()


class SkipListMethod(Method):
    """A method that quantizes every Linear but those in one list of its config."""

    def __init__(self, config: Section, *, skip_key: str) -> None:
        super().__init__(config)
        self._skipped = SkipList(config.texts(skip_key), skip_key)

    @property
    def exempt_names(self) -> Sequence[str]:
        return self._skipped.entries

    def is_listed(self, name: str) -> bool:
        return self.is_on_skip_list(name)

    def is_on_skip_list(self, name: str) -> bool:
        return self._skipped.surely_covers(name)

    def names(self, name: str) -> bool:
        """Tell whether an entry of the list is a part of this name, as it stands."""
        return self._skipped.names(name)

    def exemption(self, name: str) -> str | None:
        return f"`{self._skipped.key}` lists it" if self.is_listed(name) else None

    def expects_codes(self, name: str) -> bool:
        return not self._skipped.may_cover(name)
