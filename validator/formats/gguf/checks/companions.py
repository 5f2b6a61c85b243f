"""Will llama.cpp load a projector (mmproj) or a LoRA adapter? This needs no source."""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.gguf.file.metadata import Metadata
from validator.formats.gguf.file.reader import EMBEDDING, GgufModel
from validator.report import Finding, first_few
from validator.rules.contents import DECLARED_SIZE_MISMATCH
from validator.rules.settings import KEY_REFUSED, REQUIRED_KEY_MISSING, REQUIRED_TENSOR_MISSING

DOWN = ".lora_a"
UP = ".lora_b"
ALPHA = "adapter.lora.alpha"
_SIZES = ("embedding_length", "attention.head_count", "feed_forward_length", "block_count", "projection_dim")
_OWN_SIZES = {"vision": ("image_size", "patch_size"), "audio": ("num_mel_bins",)}


def refusals(model: GgufModel) -> Iterator[Finding]:
    if model.metadata is None or model.gap:
        return
    if model.is_adapter:
        yield from _of_adapter(model, model.metadata)
    elif model.is_projector:
        yield from _of_projector(model, model.metadata)


def towers_of(metadata: Metadata) -> dict[str, str]:
    """Give the kind of projector for each modality that an mmproj file declares."""
    modalities = (each for each in _OWN_SIZES if metadata.boolean(f"clip.has_{each}_encoder"))
    shared = metadata.text("clip.projector_type")
    return {each: shared or metadata.text(f"clip.{each}.projector_type") or "" for each in modalities}


def _of_projector(model: GgufModel, metadata: Metadata) -> Iterator[Finding]:
    # Other programs store CLIP models under this architecture too, and name no projector.
    if metadata.text("general.type") != "mmproj":
        return
    towers = towers_of(metadata)
    if not towers and not any(key.startswith("clip.has_") and metadata.boolean(key) for key in metadata):
        yield REQUIRED_KEY_MISSING.at(
            "clip.has_vision_encoder", "the file declares no encoder, so llama.cpp loads none"
        )
    if metadata.boolean("clip.use_gelu") and metadata.boolean("clip.use_silu"):
        yield KEY_REFUSED.at("clip.use_silu", "both it and clip.use_gelu are set, which llama.cpp refuses")
    for modality, kind in towers.items():
        prefix = f"clip.{modality}."
        needed = {prefix + name: metadata.integer(prefix + name) for name in (*_SIZES, *_OWN_SIZES[modality])}
        absent = [key for key, value in needed.items() if value is None]
        if metadata.number(epsilon := f"{prefix}attention.layer_norm_epsilon") is None:
            absent.append(epsilon)
        if modality == "vision":
            absent += [key for key in (f"{prefix}image_mean", f"{prefix}image_std") if (metadata.length(key) or 0) < 3]
        for key in absent if kind else ["clip.projector_type", *absent]:
            if key in metadata:
                yield KEY_REFUSED.at(key, "llama.cpp cannot read a value of its type or length")
            else:
                yield REQUIRED_KEY_MISSING.at(key, "it is missing, and llama.cpp needs it")
        yield from _lost_blocks(model, modality, needed[f"{prefix}block_count"] or 0)


def _lost_blocks(model: GgufModel, modality: str, count: int) -> Iterator[Finding]:
    """A tower that is no transformer has no such tensor in any block."""
    suffix = ".attn_out.weight"
    prefix = f"{modality[0]}.blk."
    if any(name.startswith(prefix) and name.endswith(suffix) for name in model.tensors):
        names = (f"{prefix}{block}{suffix}" for block in range(count))
        if lost := next((name for name in names if name not in model.tensors), None):
            yield DECLARED_SIZE_MISMATCH.at(f"clip.{modality}.block_count", f"it is {count:,}, but {lost} is absent")


def _of_adapter(model: GgufModel, metadata: Metadata) -> Iterator[Finding]:
    kind = metadata.text("adapter.type")
    if kind is None:
        yield REQUIRED_KEY_MISSING.at("adapter.type", "it is missing, and llama.cpp needs it")
    if kind != "lora":
        return
    tensors = model.tensors
    # llama.cpp passes over norms, which some tools put into an adapter.
    if strays := [name for name in tensors if not name.endswith((DOWN, UP, "_norm.weight"))]:
        message = f"its tensors must end in {DOWN} or {UP}, and {first_few(strays)} does not"
        yield KEY_REFUSED.at("adapter.type", message)
    for weight in adapted_weights(model):
        down, up = tensors.get(weight + DOWN), tensors.get(weight + UP)
        if down is None or up is None:
            yield REQUIRED_TENSOR_MISSING.at(weight + (UP if down else DOWN), "the other half of its pair is there")
        elif min(len(down.shape), len(up.shape)) > 1:
            rank = down.shape[-1 if weight == EMBEDDING else -2]
            if rank != up.row_length:
                message = f"its rank is {up.row_length:,}, but that of {down.name} is {rank:,}"
                yield DECLARED_SIZE_MISMATCH.at(up.name, message)


def adapted_weights(model: GgufModel) -> list[str]:
    """Name the tensors of the base that an adapter changes."""
    return list(dict.fromkeys(name.rpartition(".")[0] for name in model.tensors if name.endswith((DOWN, UP))))
