"""Will llama.cpp load the model? This needs no source: the keys say which tensors it asks for, and of what shape."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import prod

from validator.formats.gguf.checks.keys import full_name, loadings, shown
from validator.formats.gguf.file.metadata import Metadata
from validator.formats.gguf.file.reader import EMBEDDING, GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.formats.gguf.tokenizer import TOKENS
from validator.loaders.formulas import Undetermined
from validator.loaders.llama_cpp import VERSIONS, Formula, Key, Loading, TensorRule, loaders
from validator.report import Finding, Severity, first_few
from validator.rules import settings as rules
from validator.rules.contents import DECLARED_SIZE_MISMATCH
from validator.system.patterns import name_pattern

LISTED_TENSORS = 4
# llama.cpp looks for these beside any matrix, whatever the architecture.
SCALE_SUFFIXES = (".scale", ".input_scale")
# These only pick which layer's sizes apply, so a message about a size leaves them out.
LAYER_KEYS = ("block_count", "nextn_predict_layers", "attention.sliding_window", "attention.sliding_window_pattern")


def refusals(model: GgufModel) -> Iterator[Finding]:
    """Report why llama.cpp refuses the model. What only some versions refuse is a warning that names them."""
    metadata = model.metadata
    versions = loadings(model)
    if metadata is None or not versions:
        return
    # Image generators and other programs use GGUF too. An architecture that llama.cpp lacks may be one of theirs.
    if not versions[0].loader.tensors and not (EMBEDDING in model.tensors and TOKENS in metadata):
        return
    if len(versions) < len(VERSIONS) and versions[0].loader.tensors:
        message = (
            f"llama.cpp {versions[0].loader.version} knows {metadata.architecture}, and not every version in use does"
        )
        yield rules.LOADER_VERSIONS_DISAGREE.at("general.architecture", message, severity=Severity.NOTE)
    found = {each.loader.version: _Attempt(model, metadata, each).findings() for each in versions}
    refusing = [version for version, findings in found.items() if findings]
    accepting = [version for version in found if version not in refusing]
    for finding in found[refusing[0]] if refusing else ():
        if accepting:
            message = f"llama.cpp {accepting[0]} loads the file, and {refusing[0]} refuses it: {finding.message}"
            yield rules.LOADER_VERSIONS_DISAGREE.at(finding.subject, message, related=finding.related)
        elif not versions[0].loader.tensors:
            yield replace(finding, message=f"{finding.message}, whatever the architecture")
        else:
            yield finding


def are_tensors_followed(metadata: Metadata) -> bool:
    """Tensors without any tokenizer are a part for some other program, such as an image generator's text encoder."""
    return any(key.startswith("tokenizer.") for key in metadata) and bool(loaders(metadata.architecture or ""))


@dataclass(frozen=True)
class _Attempt:
    model: GgufModel
    metadata: Metadata
    loading: Loading

    def findings(self) -> list[Finding]:
        """Stop at the first stage that fails, as llama.cpp does: the later ones would only repeat it."""
        later = (self._contradicting_keys, self._tensors) if are_tensors_followed(self.metadata) else ()
        for stage in (self._unreadable_keys, *later):
            if found := list(stage()):
                return found
        return []

    def _subject(self, name: str) -> str:
        return TOKENS if name == "tokens" else full_name(self.metadata, self.loading.loader, name)

    def _unreadable_keys(self) -> Iterator[Finding]:
        for name, key in self.loading.loader.keys.items():
            subject = self._subject(name)
            if name not in self.loading.keys:
                if self.loading.holds(key.required):
                    yield rules.REQUIRED_KEY_MISSING.at(subject, "it is missing, and llama.cpp needs it")
            elif self.loading.holds(key.read) and (wanted := self._wanted_form(subject, key)):
                value = self.metadata[subject]
                found = f"a list of {value.length:,} items" if value.is_array else f"of type {value.type_name}"
                yield rules.KEY_REFUSED.at(subject, f"it is {found}, but llama.cpp needs {wanted}")

    def _wanted_form(self, subject: str, key: Key) -> str | None:
        value = self.metadata[subject]
        if not value.is_array:
            if "one" not in key.forms:  # llama.cpp takes it for absent
                return "a list" if self.loading.holds(key.required) else None
            return key.type if key.type not in (None, value.item_type.name) else None
        if "list" not in key.forms:
            return f"one {key.type or 'value'}"
        if key.length is None or not isinstance(self.loading.keys.get("block_count"), int):
            return None
        is_other_length = self.loading.holds(f"({key.length}) != {value.length}")
        return shown(self.loading.at(key.length)) if is_other_length else None

    def _contradicting_keys(self) -> Iterator[Finding]:
        for condition in self.loading.loader.refusals:
            for layer in self.loading.layers if "layer " in condition else (0,):
                if self.loading.holds(condition, layer):
                    names = self._causes(condition, layer) or ["block_count"]
                    message = f"{self._stated(names)}, and llama.cpp stops when {condition}"
                    yield rules.KEY_REFUSED.at(self._subject(names[0]), message)
                    return

    def _causes(self, formula: Formula, layer: int) -> list[str]:
        """List the keys behind a formula, less absent ones that only pass on another key's value."""
        names = [name for name in self.loading.keys_behind(formula, layer) if name not in LAYER_KEYS]
        return [name for name in names if name in self.loading.keys or not name.endswith("_swa")]

    def _stated(self, names: list[str]) -> str:
        keys = self.loading.keys
        parts = [f"{name} is {shown(keys[name]) if name in keys else 'absent'}" for name in names if name != "tokens"]
        return ", ".join([*parts, f"there are {self.loading.tokens:,} tokens"] if "tokens" in names else parts)

    def _tensors(self) -> Iterator[Finding]:
        tensors = self.model.tensors
        if not tensors:  # a vocabulary alone
            return
        asked: set[str] = set()
        missing: dict[str, None] = {}
        misshapen: dict[str, Finding] = {}
        for name, rule, layer, is_certain in self.loading.asked_tensors():
            asked.add(name)
            if is_certain and name not in tensors and self.loading.holds(rule.required, layer):
                missing[name] = None
            elif is_certain and name in tensors and (finding := self._wrong_shape(tensors[name], rule, layer)):
                misshapen.setdefault(finding.subject, finding)
        yield from misshapen.values()
        if names := list(missing):
            message = f"llama.cpp needs {first_few(names, LISTED_TENSORS)}, which the file lacks"
            yield rules.REQUIRED_TENSOR_MISSING.at(names[0], message, related=names if len(names) > 1 else ())
        unused = [name for name in tensors if name not in asked and not name.endswith(SCALE_SUFFIXES)]
        if unused and not missing and self.loading.loader.names_every_tensor:
            message = f"llama.cpp has no place for {first_few(unused, LISTED_TENSORS)} in a model with these keys"
            # A tensor that the architecture has, and the keys rule out, is nothing that a later version would learn.
            known = {name_pattern(rule.name.replace(".N.", ".0.")) for rule in self.loading.loader.tensors}
            severity = Severity.ERROR if all(name_pattern(name) in known for name in unused) else None
            yield rules.TENSOR_NOT_LOADED.at(unused[0], message, severity=severity, related=unused[1:] and unused)

    def _wrong_shape(self, tensor: TensorInfo, rule: TensorRule, layer: int) -> Finding | None:
        try:
            sizes = [self.loading.at(size, layer) for size in rule.shape]
        except Undetermined:
            return None
        axes = enumerate(zip_longest(sizes, reversed(tensor.shape), fillvalue=1))
        wrong = next((axis for axis, (wanted, found) in axes if wanted != found), None)
        if wrong is None or not sizes or (rule.any_shape and prod(sizes) == tensor.size):
            return None
        message = f"{tensor.name} is {_dimensions(tensor.shape)}, but llama.cpp needs {_dimensions(sizes[::-1])}"
        names = self._causes(rule.shape[wrong], layer) if wrong < len(sizes) else []
        if not names:
            return DECLARED_SIZE_MISMATCH.at(name_pattern(tensor.name), message)
        # Of several keys, a head count is the likeliest to be wrong: a head's size mostly follows from it.
        culprit = next((name for name in reversed(names) if name.startswith("attention.head_count")), names[0])
        return DECLARED_SIZE_MISMATCH.at(self._subject(culprit), f"{message}, since {self._stated(names)}")


def _dimensions(shape: list[int] | tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"
