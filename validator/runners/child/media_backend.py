"""Prepares an image or a wav file as the preprocessor_config.json of a Hugging Face model says."""

from __future__ import annotations

import wave
from typing import Any

import numpy as np

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
BILINEAR = 2
# From this side on, ConvNeXt's processor warps an image instead of cropping it.
WARPED_SIDE = 384
# A longer recording is cut, as Whisper cuts it.
MAX_SECONDS = 30
# Slaney's mel scale is linear up to 1 kHz, which is mel 15, and reaches 6.4 kHz 27 mels later.
MEL_KNEE, MEL_KNEE_HZ, MEL_LOG_STEP = 15, 1000, np.log(6.4) / 27


class Backend:
    def prepare(self, kind: str, path: str, config: dict[str, Any], output: str) -> None:
        """Write one sample, with a batch of one."""
        values = _image(path, config) if kind == "image" else _sound(path, config)
        with open(output, "wb") as file:
            np.save(file, values[None].astype(np.float32))


def _image(path: str, config: dict[str, Any]) -> Any:
    from PIL import Image, ImageOps

    with Image.open(path, formats=("JPEG", "PNG", "WEBP", "BMP")) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    crop = _width_and_height(config.get("crop_size")) if config.get("do_center_crop") else None
    if config.get("do_resize", True):
        size, own_crop = _resized(image.size, config)
        image = image.resize(size, config.get("resample", BILINEAR))
        crop = own_crop or crop
    if crop:
        left, top = ((side - wanted) // 2 for side, wanted in zip(image.size, crop, strict=True))
        image = image.crop((left, top, left + crop[0], top + crop[1]))
    pixels = np.asarray(image, np.float64)
    if config.get("do_rescale", True):
        pixels = pixels * config.get("rescale_factor", 1 / 255)
    if config.get("do_normalize", "image_mean" in config):
        pixels = (pixels - config.get("image_mean", IMAGENET_MEAN)) / config.get("image_std", IMAGENET_STD)
    if config.get("do_flip_channel_order"):
        pixels = pixels[..., ::-1]
    return pixels.transpose(2, 0, 1)


def _width_and_height(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size["width"], size["height"])


def _resized(original: tuple[int, int], config: dict[str, Any]) -> tuple[tuple[int, int], tuple[int, int] | None]:
    """Give the size to resize to, and that of a crop which belongs to the resizing."""
    size = config["size"]
    if isinstance(size, int):  # the older spelling, which is a square unless other keys show that proportions are kept
        keeps_shape = any(config.get(key) for key in ("crop_pct", "do_center_crop", "max_size"))
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")} if keeps_shape else size
    if isinstance(size, int) or "width" in size:
        return _width_and_height(size), None
    side = size.get("shortest_edge")
    crop = None
    if side and config.get("crop_pct"):
        if side >= WARPED_SIDE:
            return (side, side), None
        side, crop = int(side / config["crop_pct"]), (side, side)
    factors = [
        edge / length for edge, length in ((side, min(original)), (size.get("longest_edge"), max(original))) if edge
    ]
    width, height = (int(length * min(factors) + 1e-6) for length in original)
    return (width, height), crop


def _sound(path: str, config: dict[str, Any]) -> Any:
    samples = _read_wav(path, config["sampling_rate"])
    kind = config.get("feature_extractor_type", "")
    if kind == "WhisperFeatureExtractor":
        return _log_mel(samples, config)
    if config.get("feature_size", 1) != 1:
        raise NotImplementedError(f"{kind or 'this feature extractor'} is not known: give .npz samples")
    if config.get("do_normalize", True):
        return (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
    return samples


def _read_wav(path: str, rate: int) -> Any:
    """Read integer PCM as one channel between -1 and 1, at this rate."""
    with wave.open(path) as file:
        channels, width, own_rate = file.getnchannels(), file.getsampwidth(), file.getframerate()
        octets = np.frombuffer(file.readframes(MAX_SECONDS * own_rate), np.uint8).reshape(-1, width)
    words = np.zeros((len(octets), 4), np.uint8)
    words[:, 4 - width :] = octets ^ 0x80 if width == 1 else octets  # only 8-bit samples are unsigned
    samples = (words.view("<i4") / 2**31).reshape(-1, channels).mean(axis=1)
    if own_rate == rate:
        return samples
    length = round(len(samples) * rate / own_rate)
    return np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples)


def _log_mel(samples: Any, config: dict[str, Any]) -> Any:
    """Whisper's features: 80 dB of a mel spectrogram of the padded recording, scaled to about -1 to 1."""
    rate, frame, hop = config["sampling_rate"], config.get("n_fft", 400), config.get("hop_length", 160)
    length = config.get("chunk_length", MAX_SECONDS) * rate
    padded = np.pad(np.pad(samples[:length], (0, max(0, length - len(samples)))), frame // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, frame)[::hop][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(frame + 1)[:-1])) ** 2

    mels = np.linspace(0, MEL_KNEE + np.log(8000 / MEL_KNEE_HZ) / MEL_LOG_STEP, config.get("feature_size", 80) + 2)
    corners = MEL_KNEE_HZ * np.where(mels < MEL_KNEE, mels / MEL_KNEE, np.exp(MEL_LOG_STEP * (mels - MEL_KNEE)))
    frequencies = np.fft.rfftfreq(frame, 1 / rate)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    filters = np.array([np.interp(frequencies, each, (0, 2 / (each[2] - each[0]), 0)) for each in triangles])
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8) + 4) / 4
