"""What a quantizer did to the weights besides rounding them, as far as the checkpoint tells."""

from __future__ import annotations

import re
from dataclasses import dataclass

from validator.weights.pair import Rounding

RECIPE_FILE = "recipe.yaml"

# llmcompressor writes Python tags into the file, which a safe YAML loader refuses. Only these keys matter here.
_MODIFIER = re.compile(r"\b(\w{1,64})Modifier['\"]?:")
_RESCALING = frozenset({"SmoothQuant", "LogarithmicEqualization", "AWQ"})
_ROUNDING_TO_NEAREST = frozenset({"Quantization", "SmoothQuant", "LogarithmicEqualization"})
_TUNING = frozenset({"GPTQ", "AWQ", "AutoRound"})
_ROTATING = frozenset({"QuIP", "SpinQuant"})


@dataclass(frozen=True)
class Recipe:
    rounding: Rounding = Rounding.UNKNOWN
    rescales: bool = False
    """It may have moved per-channel factors between layers, as SmoothQuant and AWQ do."""
    rewrite: str = ""
    """A change that leaves the weights far from the source's by design, such as a rotation."""


def llmcompressor_recipe(text: str | None) -> Recipe:
    modifiers = frozenset(_MODIFIER.findall(text or ""))
    if not modifiers:
        return Recipe()
    rounding = Rounding.NEAREST if modifiers <= _ROUNDING_TO_NEAREST else Rounding.TUNED
    return Recipe(rounding, rescales=bool(modifiers & _RESCALING), rewrite=_rewrite(modifiers))


def _rewrite(modifiers: frozenset[str]) -> str:
    if rotations := sorted(modifiers & _ROTATING):
        return f"{rotations[0]} rotated the weights"
    if others := sorted(modifiers - _ROUNDING_TO_NEAREST - _TUNING):
        return f"the recipe's {others[0]}Modifier may have pruned or trained the weights"
    return ""
