"""Will a loader find what the checkpoint holds: its files, each tensor by its name, and every head that is declared?"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from validator.architectures.config import ModelConfig, first_number
from validator.architectures.roles import is_tied_copy, predicts_further_tokens
from validator.formats.safetensors.config import shown
from validator.formats.safetensors.dispensable import ties_embeddings
from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.layout import Layout, layout_of
from validator.formats.safetensors.modules import numbers_starred, spellings, unwrapped
from validator.formats.safetensors.schemes.base import Fault
from validator.formats.safetensors.schemes.compressed_tensors import CompressedTensors
from validator.job import Job
from validator.loaders.checkpoints import ModelClass, model_class, version
from validator.report import Finding, Severity, first_few
from validator.rules import safetensors as rules

# The key of config.json that makes transformers load a file of another name.
_WEIGHTS_KEY = "transformers_weights"
# The keys by which vLLM counts the layers for multi-token prediction.
DRAFT_LAYER_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
# A variant, such as model.fp16.safetensors, is loaded on request.
_FOUND_BY_TRANSFORMERS = re.compile(r"(?:model(?:\.\w+)?\.safetensors|pytorch_model\.bin)(?:\.index(?:\.\w+)?\.json)?")
# Wrappers such as `base_model.model._orig_mod.` put this many parts before a name, at most.
_MAX_PREFIX_PARTS = 5
# Servers take these from the model itself, where its draft layers have no copy.
_SHARED_WITH_THE_MODEL = re.compile(r"embed_tokens|shared_head\.head")


def findings(job: Job[Checkpoint, Checkpoint]) -> Iterator[Finding]:
    model = job.quantized
    layout = layout_of(model)
    if layout.method and layout.method.has_own_loader:
        return
    if not model.gap:
        yield from _lost_drafts(model, layout, job.source)
    yield from _float_drafts(layout)
    if not model.config.get("architectures"):  # then it is no model of transformers'
        return
    if not model.gap:
        yield from _misnamed(model, layout, job.source)
    for finding in (*_files_not_found(model), *_status(layout), *_unwritten_head(model, layout)):
        # vLLM takes all of these, so they need not stop a model that is meant for it.
        yield replace(finding, severity=Severity.WARNING) if "vllm" in job.settings.targets else finding


def unread_weights(model: Checkpoint) -> str | None:
    """Say so if transformers is told to load another file than the one that was checked."""
    named = model.config.get(_WEIGHTS_KEY)
    checked = model.index.name if model.index else model.shards[0].name
    if named in (None, checked):
        return None
    return f"{checked} was checked, but `{_WEIGHTS_KEY}` in {names.CONFIG} makes transformers load {shown(named)}"


def _files_not_found(model: Checkpoint) -> Iterator[Finding]:
    index = model.index
    if index and not index.has_metadata and len(index.shard_names) == len(model.shards):
        hint = 'Add `"metadata": {}` to it, or save the checkpoint with `save_pretrained`.'
        yield rules.INDEX_MISMATCH.at(index.name, "it has no `metadata`, so transformers stops with a KeyError", hint)
    first = model.shards[0].name
    is_found = any(map(_FOUND_BY_TRANSFORMERS.fullmatch, model.file_names)) or model.config.get(_WEIGHTS_KEY)
    lacks_only_its_index = names.index_name(first) == names.index_name(names.WEIGHTS)  # which has its own finding
    if not (is_found or lacks_only_its_index or names.is_consolidated(first)):
        yield rules.WEIGHTS_NOT_FOUND.at(
            first, f"transformers looks for {names.WEIGHTS} or its index, and finds neither"
        )


def _status(layout: Layout) -> Iterator[Finding]:
    method = layout.method
    if not isinstance(method, CompressedTensors) or not any(layout.layers):
        return
    status = method.config.values.get("quantization_status")
    if status != "compressed":
        message = (
            f"it is {'absent' if status is None else shown(status)}, but the weights are stored compressed, so "
            "transformers drops the codes or takes them for weights, and runs"
        )
        yield rules.CONFIG_INVALID.at(f"{method.config.path}.quantization_status", message, 'Set it to "compressed".')


def _unwritten_head(model: Checkpoint, layout: Layout) -> Iterator[Finding]:
    """A tied head is not saved, and is a Linear all the same."""
    method = layout.method
    loaded = model_class(model.config)
    if model.gap or not (method and method.quantizes_head and any(layout.layers) and ties_embeddings(model)):
        return
    is_named = loaded and model.config["architectures"] == [loaded.name]
    heads = sorted(each for each in loaded.linear if is_tied_copy(f"{each}.weight")) if loaded and is_named else []
    if loaded is None and "ForCausalLM" in str(model.config["architectures"]):
        heads = ["lm_head"] if not any("head" in name or "output" in name for name in layout.weights) else []
    for head in heads:
        ending = head.rpartition(".")[2]
        is_stored = any(name.endswith(f"{ending}.weight") for name in layout.weights)
        is_listed = any(entry.endswith(ending) for entry in method.exempt_names)
        if not (is_stored or is_listed) and all(map(method.expects_codes, spellings(head))):
            message = (
                "it is tied to the embedding and was not saved, but the config does not exempt it, so transformers "
                "builds it quantized and has no codes or scales for it"
            )
            yield rules.IGNORE_LIST_MISMATCH.at(head, message, f"Add `{head}` to the config's ignore list.")


def _misnamed(model: Checkpoint, layout: Layout, source: Checkpoint | None) -> Iterator[Finding]:
    """Find tensors that have no place under their names, while the place that they are meant for stays empty."""
    loaded = model_class(model.config)
    if loaded is None:
        yield from _renamed_for_unknown_code(layout, source)
        return
    if all(map(loaded.place_of, {numbers_starred(name): name for name in layout.weights}.values())):
        return  # one name of each pattern is enough to tell, and most of a large model's are alike
    places = {name: loaded.place_of(name) for name in layout.weights}
    strays = [name for name, place in places.items() if place is None]
    filled = set(filter(None, places.values()))
    if source:
        meant = _meant_for(strays, _lost_from(source, loaded, filled))
    else:
        empty = loaded.modules - {loaded.pattern(place) for place in filled}
        wanted = {unwrapped(f"{module}.{part}"): f"{module}.{part}" for module in empty for part in ("weight", "bias")}
        own = (name for name in strays if not predicts_further_tokens(name, ModelConfig(model.config)))
        starred = _meant_for(map(numbers_starred, own), wanted)
        meant = {name: starred[numbers_starred(name)] for name in strays if numbers_starred(name) in starred}
    if meant:
        first = min(meant)
        message = (
            f"transformers {version()} does not look for this name, so it drops {len(meant):,} tensors and leaves "
            f"their layers random; {loaded.name} reads it as {meant[first]}"
        )
        severity = Severity.ERROR if source or loaded.describes(model.config) else Severity.WARNING
        yield rules.TENSOR_MISNAMED.at(first, message, severity=severity, related=sorted(meant))


def _lost_from(source: Checkpoint, loaded: ModelClass, filled: set[str]) -> dict[str, str]:
    """List the source's tensors whose places the model leaves empty, by their unwrapped names."""
    places = {name: loaded.place_of(name) for name in source.tensors}
    return {unwrapped(name): name for name, place in places.items() if place and place not in filled}


def _meant_for(strays: Iterable[str], wanted: Mapping[str, str]) -> dict[str, str]:
    """Pair each name with a wanted one that it ends in, once the wrappers are taken off both."""
    pairs = {}
    for name in strays:
        parts = unwrapped(name).split(".")
        endings = (".".join(parts[start:]) for start in range(min(len(parts) - 1, _MAX_PREFIX_PARTS)))
        if found := next(filter(None, map(wanted.get, endings)), None):
            pairs[name] = found
    return pairs


def _renamed_for_unknown_code(layout: Layout, source: Checkpoint | None) -> Iterator[Finding]:
    """All that is known of its loader is that it reads the source, and adds or drops one leading part of a name."""
    if source is None:
        return
    renamed = {unwrapped(name): name for name in source.tensors if name not in layout.weights}
    pairs = ((name, renamed.get(unwrapped(name))) for name in layout.weights if name not in source.tensors)
    moved = {new: old for new, old in pairs if old and old != new.partition(".")[2] and new != old.partition(".")[2]}
    if moved:
        first = min(moved)
        message = (
            f"the source has it as {moved[first]}, and it is not known whether this model's code reads the new name "
            f"({len(moved):,} tensors)"
        )
        yield rules.TENSOR_MISNAMED.at(first, message, severity=Severity.WARNING, related=sorted(moved))


def _drafts(tensor_names: Iterable[str], config: ModelConfig) -> dict[str, str]:
    """List the tensors for multi-token prediction by their unwrapped names, but for those that may be regrouped."""
    drafts = (name for name in tensor_names if predicts_further_tokens(name, config))
    return {
        unwrapped(name): name for name in drafts if not (".experts." in name or _SHARED_WITH_THE_MODEL.search(name))
    }


def _lost_drafts(model: Checkpoint, layout: Layout, source: Checkpoint | None) -> Iterator[Finding]:
    config = ModelConfig(model.config)
    declared = first_number(config.values, *DRAFT_LAYER_KEYS)
    is_declared = declared is not None and declared.value > 0
    kept = _drafts(layout.weights, config)
    if source is None:
        if is_declared and not kept:
            yield rules.DRAFT_HEAD_LOST.at(names.CONFIG, f"{declared}, but the checkpoint has no MTP layer")
        return
    originals = _drafts(source.tensors, ModelConfig(source.config))
    lost = sorted(name for key, name in originals.items() if key not in kept)
    if lost and not layout.no_decoder and (declared is None or is_declared):
        message = f"the model lacks {len(lost):,} tensors of the source's MTP layers ({first_few(lost)})"
        if is_declared:
            message += f", although {declared}"
        severity = Severity.WARNING if is_declared or kept else Severity.NOTE
        yield rules.DRAFT_HEAD_LOST.at(lost[0], message, severity=severity, related=lost)


def _float_drafts(layout: Layout) -> Iterator[Finding]:
    if modules := sorted(error.subject for error in layout.errors if error.fault is Fault.DRAFT_LEFT_FLOAT):
        message = (
            f"{len(modules):,} Linear layers of the MTP head are float, but the config does not exempt them, so a "
            "server that drafts with them expects codes"
        )
        yield rules.IGNORE_LIST_MISMATCH.at(modules[0], message, severity=Severity.WARNING, related=modules)
