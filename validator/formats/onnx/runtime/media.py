"""Images and wav files as the inputs of an ONNX model, prepared as its preprocessor_config.json says."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from validator.formats.onnx.runtime.generated import Generator
from validator.formats.onnx.runtime.input_shapes import Sizes
from validator.formats.onnx.runtime.process import Runtime
from validator.runners.child import media_backend
from validator.runners.failures import Cause, RunFailure
from validator.runners.samples import Sample, as_sample, unreadable_inputs
from validator.runners.side_files import SideFiles, read_json
from validator.runners.worker import Backend
from validator.system.errors import ReadError, UsageError
from validator.system.files import open_model_file

PREPROCESSOR = "preprocessor_config.json"
KINDS = {".wav": "sound", **dict.fromkeys((".jpg", ".jpeg", ".png", ".webp", ".bmp"), "image")}
BACKENDS = {"image": Backend(media_backend, ("PIL",), extra="run"), "sound": Backend(media_backend, ("numpy",))}
# Each is run by up to five models, and its outputs are kept on disk.
MAX_FILES = 1000


def media_files(path: Path) -> list[Path]:
    """List the images or recordings that a path names: one, those of a folder, or those of its folders of classes."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in KINDS else []
    if any(path.glob("*.npz")) or any(path.glob("test_data_set_*")):
        return []
    for pattern in ("*", "*/*"):
        visible = (each for each in path.glob(pattern) if not each.name.startswith("."))
        if found := sorted(each for each in visible if each.suffix.lower() in KINDS):
            return found
    return []


def media_samples(path: Path, generator: Generator, side_files: SideFiles, runtime: Runtime) -> Iterator[Sample]:
    """Yield a sample for each file. Raises UsageError, or RunFailure if Pillow is absent."""
    files = media_files(path)
    kind = KINDS[files[0].suffix.lower()]
    if len(files) > MAX_FILES:
        raise unreadable_inputs(path, f"it holds {len(files):,} files, above the limit of {MAX_FILES:,}")
    takers = [wanted for wanted in generator.inputs if not wanted.is_mask]
    if len(takers) != 1 or not takers[0].dtype.is_float:
        raise UsageError(f"{path.as_posix()} holds {kind}s, but the model takes other inputs: give .npz samples.")
    config = _preprocessor(path, side_files)
    with runtime.other_worker(BACKENDS[kind]) as worker:
        for file in files:
            prepared = runtime.new_path()
            real_path = file.name
            try:
                with closing(open_model_file(file, side_files.workspace)) as opened:
                    real_path = str(opened.path)
                worker.ask(Cause.RUN, "prepare", kind=kind, path=real_path, config=config, output=str(prepared))
            except (ReadError, RunFailure) as error:
                raise unreadable_inputs(file, str(error).replace(real_path, file.name)) from None
            values = np.load(prepared, allow_pickle=False)
            prepared.unlink()
            rows = takers[0].shape[0] if takers[0].shape and isinstance(takers[0].shape[0], int) else 1
            sizes = Sizes(batch=1, sequence=values.shape[-1], past=0)
            sample = generator.sample(1, sizes, may_pad=False) if len(generator.inputs) > 1 else {}
            yield as_sample({**sample, takers[0].name: np.repeat(values, rows, 0)}, generator.inputs, file.as_posix())


def _preprocessor(path: Path, side_files: SideFiles) -> object:
    found = side_files.find(PREPROCESSOR)
    if found is None:
        raise UsageError(
            f"{path.as_posix()} needs a {PREPROCESSOR} beside the model or its source, or give .npz samples."
        )
    try:
        return read_json(found, side_files.workspace)
    except (ReadError, ValueError) as error:
        raise UsageError(f"{found.as_posix()} cannot be read: {str(error).rstrip('.')}.") from None
