"""A waveform as its spectrum, in which a shift of phase that nobody hears is no error."""

from __future__ import annotations

import numpy as np

from validator.tensors.lazy import Array

# About 40 ms of speech at the usual rates, which is what vocoders are trained to get right.
FRAME = 1024
HOP = FRAME // 4
FEWEST_FRAMES = 4


def may_be_waveform(values: Array) -> bool:
    """One long run of floats for each row of a batch, which swings about zero."""
    is_long_row = values.ndim > 0 and values.shape[-1] >= FEWEST_FRAMES * FRAME and max(values.shape[1:-1] or [1]) == 1
    return is_long_row and values.dtype.kind == "f" and bool(abs(values.mean()) < values.std())


def magnitudes(waveform: Array) -> Array:
    rows = waveform.reshape(-1, waveform.shape[-1]).astype(np.float32)
    padded = np.pad(rows, ((0, 0), (FRAME // 2, FRAME // 2)))
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME, axis=-1)[:, ::HOP]
    return np.abs(np.fft.rfft(frames * np.hanning(FRAME).astype(np.float32)))
