"""Does a file's name, such as `model-Q4_K_M.gguf`, say what the file holds?

A name stands for one of llama-quantize's presets. A preset mixes several types, replaces them where rows are too
short, and can be overridden for any tensor. So a name is contradicted only if no matrix has a type that it leads to,
or if the file itself records another mix.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from validator.formats.gguf.file.reader import EMBEDDING, OUTPUT, GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.report import Finding
from validator.rules.contents import NAME_CONTRADICTS_CONTENTS
from validator.rules.gguf import TYPE_FELL_BACK
from validator.steps.contents import Storage, name_contradicted

FLOAT_PRESETS = ("F32", "F16", "BF16")
# The types that a preset gives most matrices, by the start of its name (`llama_ftype_get_default_type` and
# `llama_tensor_get_type` in llama.cpp's llama-quant.cpp). Publishers add suffixes of their own, as in Q4_K_XL.
MAIN_TYPES = {
    **{name: (name,) for name in (*FLOAT_PRESETS, "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q1_0")},
    **{name: (name,) for name in ("Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "TQ2_0", "TQ1_0", "NVFP4")},
    **{name: (name,) for name in ("IQ4_NL", "IQ4_XS", "IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ2_XS", "IQ1_S", "IQ1_M")},
    "IQ3_XS": ("IQ3_S", "IQ3_XXS"),
    "IQ3_M": ("IQ3_S",),
    "IQ2_S": ("IQ2_XS", "IQ2_S"),
    "IQ2_M": ("IQ2_S",),
    "MXFP4": ("MXFP4", "Q8_0"),  # MXFP4_MOE leaves all but the experts in Q8_0
}
# What replaces a type in rows that are no multiple of 256. The other IQ types give way to IQ4_NL.
FALLBACKS = {
    "Q6_K": ("Q8_0",),
    "Q5_K": ("Q5_1",),
    "Q4_K": ("Q5_0",),
    "Q3_K": ("Q4_0", "IQ4_NL"),  # by llama.cpp's version
    "Q2_K": ("Q4_0", "IQ4_NL"),
    "TQ2_0": ("Q4_0",),
    "TQ1_0": ("Q4_0",),
}
SUPER_BLOCK = 256
# These differ only in how many matrices get more bits, so `general.file_type` has to tell them apart.
MIXES = frozenset({"Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "IQ3_S", "IQ3_M"})
_PRESET = re.compile(rf"(?<![A-Z0-9])(?P<preset>{'|'.join(MAIN_TYPES)})(_[SML](?![A-Z0-9_]))?(?![A-Z0-9])")


def misleading_name(model: GgufModel, scheme: str) -> Iterator[Finding]:
    """Report a name whose presets all contradict the contents. `scheme` says what the file holds."""
    matrices = _layer_matrices(model)
    if not matrices or model.gap:
        return
    subject = model.path.as_posix()
    claims = _claimed_presets(model.path.stem)
    if not claims:  # it may yet say `q4` or `int8`
        stored = {storage for tensor in matrices for storage in _storages(tensor)}
        yield from name_contradicted(subject, model.path.stem, stored, scheme)
    elif not any(_is_borne_out(claim, model.preset, matrices) for claim in claims):
        yield NAME_CONTRADICTS_CONTENTS.at(subject, f"the name says {claims[-1].group()}, but the weights are {scheme}")
    else:
        yield from _fell_back(subject, claims[-1], matrices, scheme)


def _fell_back(subject: str, claim: re.Match[str], matrices: list[TensorInfo], scheme: str) -> Iterator[Finding]:
    """Report a name that holds only because of the fallback, which took most of the weights."""
    preset = claim["preset"]
    needs_long_rows = preset in FALLBACKS or (preset.startswith("IQ") and preset != "IQ4_NL")
    short = sum(tensor.size for tensor in matrices if tensor.row_length % SUPER_BLOCK)
    share = short / max(sum(tensor.size for tensor in matrices), 1)
    if needs_long_rows and share > 1 / 2:
        cause = f"{share:.0%} of the layers' weights lie in rows that are no multiple of {SUPER_BLOCK} long"
        yield TYPE_FELL_BACK.at(subject, f"the name says {claim.group()}, but {cause}: it is {scheme}")


def _claimed_presets(name: str) -> list[re.Match[str]]:
    """Find the presets in a name. In `model-bf16-Q4_0`, the float type is that of the source or of the embedding."""
    claims = list(_PRESET.finditer(name.upper()))
    return [claim for claim in claims if claim["preset"] not in FLOAT_PRESETS] or claims


def _layer_matrices(model: GgufModel) -> list[TensorInfo]:
    """List the matrices whose type tells the preset: the quantized ones if there are any, less the two large tables."""
    matrices = [tensor for tensor in model.tensors.values() if len(tensor.shape) > 1]
    if not all(tensor.type.is_known for tensor in matrices):
        return []
    in_layers = [tensor for tensor in matrices if tensor.name not in (EMBEDDING, OUTPUT)]
    return [tensor for tensor in in_layers if tensor.type.is_quantized] or in_layers


def _storages(tensor: TensorInfo) -> Iterator[Storage]:
    """List the widths in bits that a name may claim for a tensor: that in its type's name, and any that it replaces."""
    names = [tensor.type.name]
    if tensor.row_length % SUPER_BLOCK:
        names += [replaced for replaced, fallbacks in FALLBACKS.items() if tensor.type.name in fallbacks]
    for name in names:
        if bits := re.search("[0-9]+", name):
            yield Storage(int(bits[0]))


def _is_borne_out(claim: re.Match[str], recorded_preset: str | None, matrices: list[TensorInfo]) -> bool:
    if claim.group() != recorded_preset and {claim.group(), recorded_preset} <= MIXES:
        return False
    for main_type in MAIN_TYPES[claim["preset"]]:
        fallbacks = FALLBACKS.get(main_type, ("IQ4_NL",) if main_type.startswith("IQ") else ())
        for tensor in matrices:
            fell_back = tensor.row_length % SUPER_BLOCK != 0 and tensor.type.name in fallbacks
            if tensor.type.name == main_type or fell_back:
                return True
    return False
