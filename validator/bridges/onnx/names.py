"""What the names in an export say about the checkpoint's tensor that belongs in a slot."""

from __future__ import annotations

import re
from collections.abc import Iterable

from validator.bridges.onnx.candidates import Candidate
from validator.bridges.onnx.slots import Role, Slot
from validator.formats.onnx.file.model import Node
from validator.formats.onnx.file.native import text

# Quantizers, optimizers and the float16 converter add to a name, such as `weight_quantized` or `weight_Q4`.
_ADDED_ENDING = re.compile(r"(?<=\.weight)_.*|(?<=\.bias)_.*|_(quantized|Q[248]|Bnb4)$")
# Spellings that genai's builder, or an older transformers, has for the same module.
_RESPELLINGS = (
    (re.compile(r"\.(MatMul|Add|layernorm)(?=\.(weight|bias)$)"), ""),
    (re.compile(r"\.self_attn\."), ".attn."),
    (re.compile(r"\.gamma$"), ".weight"),
    (re.compile(r"\.beta$"), ".bias"),
)
# The TorchScript exporter marks a module's second call with `_1`.
_REPEATED_CALL = re.compile(r"_[0-9]+$")
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_QUOTED = re.compile(r"'([^']*)'")
# An export wraps the model in a few modules at most, or leaves a few out.
MAX_WRAPPERS = 3


class NameIndex:
    """Finds candidates by name, allowing for wrappers such as `bert.` on either side."""

    def __init__(self, candidates: Iterable[Candidate]) -> None:
        self._whole: dict[str, list[Candidate]] = {}
        self._endings: dict[str, list[Candidate]] = {}
        for candidate in candidates:
            whole, *endings = _endings(_respelt(candidate.name))
            self._whole.setdefault(whole, []).append(candidate)
            for ending in endings:
                self._endings.setdefault(ending, []).append(candidate)

    def find(self, name: str) -> list[Candidate]:
        """Give the best kind of match only. A name may fit several, as in an encoder and a decoder."""
        endings = _endings(_respelt(name))
        for ending in endings:
            if ending in self._whole:
                return self._whole[ending]
        return self._endings.get(endings[0], [])

    def by_constant(self, slot: Slot) -> list[Candidate]:
        return self.find(slot.name) or self.find(_ADDED_ENDING.sub("", slot.name))

    def by_module(self, slot: Slot) -> list[Candidate]:
        """Go by the module that the slot's node was traced in."""
        module = module_path(slot.node)
        if not module or slot.role is Role.OTHER:
            return []
        kind = "bias" if slot.role is Role.BIAS else "weight"
        return self.find(f"{module}.{kind}") or self.find(f"{_REPEATED_CALL.sub('', module)}.{kind}")


def _respelt(name: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        name = pattern.sub(replacement, name)
    return name


def _endings(name: str) -> list[str]:
    """List a name, then the name without its first modules. A number is no wrapper, and a bare `weight` no name."""
    parts = name.split(".")
    endings = [name]
    for dropped in range(1, min(MAX_WRAPPERS, len(parts) - 2) + 1):
        if parts[dropped].isdigit():
            break
        endings.append(".".join(parts[dropped:]))
    return endings


def module_path(node: Node) -> str:
    """Read a node's module, such as `encoder.layer.0.output.dense`, from its name or its metadata."""
    for entry in node.proto.metadata_props:
        if entry.key == _SCOPES_KEY:  # the dynamo exporter's: ['', 'encoder', 'encoder.layer.0', 'linear_1']
            return "".join(_QUOTED.findall(text(entry.value))[-2:-1])
    if not node.name.startswith("/"):
        return ""
    path: list[str] = []
    for scope in node.name.split("/")[1:-1]:
        # A Sequential is a scope of its own, and its members repeat its name: /layer/layer.0/.
        if path and scope.startswith(path[-1] + "."):
            path.pop()
        path.append(scope)
    return ".".join(path)
