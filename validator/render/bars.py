"""The worst layers as a bar chart in text, for the terminal and for Markdown."""

from __future__ import annotations

from collections.abc import Iterable

from validator.render import units
from validator.render.escape import printable
from validator.render.view.types import WorstLayer

TITLE = "Worst layers, by signal to quantization noise (longer is better)"
BAR_CELLS = 20
# A full bar is what rounding to 8 bits gives at best (6.02 dB a bit, plus 1.76), so charts of two models compare.
FULL_BAR_DB = 50
MAX_LABEL = 60


def bar_chart(layers: Iterable[WorstLayer]) -> list[str]:
    """Draw a line for each layer. The lines are printable, and a name never starts one."""
    lines = []
    for layer in layers:
        share = min(max((layer.sqnr_db or 0) / FULL_BAR_DB, 0), 1)
        bar = "FAILED".ljust(BAR_CELLS) if layer.failed else ("█" * round(share * BAR_CELLS)).ljust(BAR_CELLS, "░")
        line = f"{units.decibels(layer.sqnr_db) or '-':>8} {bar} {printable(layer.name, MAX_LABEL)}"
        if layer.among > 1:
            line += f" (worst of {layer.among:,}{' that failed' if layer.failed else ''})"
        lines.append(line)
    return lines
