"""Figures as a reader sees them. A figure that is absent, or not finite, reads as nothing."""

from __future__ import annotations

import math


def size(count: float | None) -> str:
    """Bytes, to three digits."""
    if count is None:
        return ""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def percent(share: float | None, decimals: int = 1) -> str:
    """Only all reads as 100%, and only none as 0%."""
    if share is None:
        return ""
    least = 10.0 ** -(decimals + 2)
    if 0 < share < 1:
        share = min(max(share, least), 1 - least)
    return f"{share * 100:.{decimals}f}".removesuffix(".0") + "%"


def figure(value: float | None, form: str = "{:.3g}") -> str:
    if value is None or not math.isfinite(value):
        return ""
    return form.format(value)


def with_error(value: float | None, standard_error: float | None) -> str:
    """Two digits, and the first of the standard error."""
    error = figure(standard_error, " ± {:.1g}")
    return figure(value, "{:.2g}" + error)


def decibels(value: float | None) -> str:
    return figure(value, "{:.1f} dB")


def cosine(value: float | None) -> str:
    """Four decimals, since good variants differ only in the last two."""
    return figure(value, "{:.4f}")
