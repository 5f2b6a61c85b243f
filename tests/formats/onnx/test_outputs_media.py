"""Images and recordings as inputs, waveforms as outputs, and ranges that do not fit real data."""

import json
import wave

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support import models
from tests.support.cli import write
from tests.support.running import message, outputs, verdict
from tests.support.tools import needs_torch
from validator.runners.child import media_backend
from validator.system.errors import UsageError

STATISTICS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "do_normalize": True}


def picture(path, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 9, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((91, 60), Image.Resampling.BICUBIC).save(path)
    return path


def recording(path, rate=16_000, channels=1):
    time = np.arange(rate // 2) / rate
    samples = np.round(8000 * np.sin(2 * np.pi * 440 * time) + 3000 * np.sin(2 * np.pi * 1700 * time))
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.repeat(samples, channels).astype("<i2").tobytes())
    return samples / 2**15


def prepared(kind, path, config):
    media_backend.Backend().prepare(kind, str(path), config, str(path.with_suffix(".npy")))
    return np.load(path.with_suffix(".npy"))


@needs_torch
@pytest.mark.parametrize(
    ("processor", "config"),
    [
        ("ViT", {"size": 32, "resample": 2}),
        ("ConvNext", {"size": 32, "crop_pct": 0.875, "resample": 3}),
        ("CLIP", {"size": {"shortest_edge": 40}, "do_center_crop": True, "crop_size": 32, "resample": 3}),
    ],
)
def test_an_image_is_prepared_as_transformers_prepares_it(tmp_path, processor, config):
    import transformers

    path = picture(tmp_path / "image.png")
    theirs = getattr(transformers, f"{processor}ImageProcessorPil")(**config, **STATISTICS)(Image.open(path))
    np.testing.assert_allclose(prepared("image", path, config | STATISTICS), theirs["pixel_values"], atol=1e-5)


@needs_torch
@pytest.mark.parametrize("extractor", ["WhisperFeatureExtractor", "Wav2Vec2FeatureExtractor"])
def test_a_recording_is_prepared_as_transformers_prepares_it(tmp_path, extractor):
    import transformers

    samples = recording(tmp_path / "sound.wav")
    theirs = getattr(transformers, extractor)()
    (expected,) = theirs(samples, sampling_rate=16_000).values()
    np.testing.assert_allclose(prepared("sound", tmp_path / "sound.wav", theirs.to_dict()), expected, atol=1e-3)


def test_a_stereo_recording_at_another_rate_gives_the_same_samples(tmp_path):
    expected = recording(tmp_path / "plain.wav")
    recording(tmp_path / "stereo.wav", rate=44_100, channels=2)
    found = prepared("sound", tmp_path / "stereo.wav", {"sampling_rate": 16_000, "do_normalize": False})
    np.testing.assert_allclose(found[0], expected, atol=1e-3)


@pytest.fixture
def photos(tmp_path):
    for index in range(6):
        (tmp_path / f"photos/class {index % 2}").mkdir(parents=True, exist_ok=True)
        picture(tmp_path / f"photos/class {index % 2}/{index}.JPG", index)
    side = models.cnn().graph.input[0].type.tensor_type.shape.dim[-1].dim_value
    write(tmp_path / "q/preprocessor_config.json", json.dumps({"size": side, **STATISTICS}))
    return tmp_path / "photos"


def test_a_folder_of_images_is_run(tmp_path, photos):
    result = outputs(tmp_path, models.static(models.cnn()), models.cnn(), None, inputs=photos)
    assert (verdict(result), result.facts["inputs"], result.facts["num_samples"]) == ({}, "given", 6)


def test_a_damaged_image_is_named(tmp_path, photos):
    (photos / "class 0/0.JPG").write_bytes(b"not an image")
    with pytest.raises(UsageError, match=r"0\.JPG cannot be read"):
        outputs(tmp_path, models.cnn(), models.cnn(), None, inputs=photos)


def test_a_calibration_on_other_data_is_an_error(tmp_path):
    source = models.cnn()
    louder = [{name: 20 * values for name, values in sample.items()} for sample in models.samples(source)]
    assert verdict(outputs(tmp_path, models.static(source), source, louder))["activation_range_clips"] == "error"


def test_one_inner_range_that_is_too_small_is_named(tmp_path):
    model = models.static(models.cnn())
    scale = [node.input[1] for node in model.graph.node if node.op_type == "QuantizeLinear"][2]
    models.replace(model, scale, models.values(model, scale) * np.float32(0.45))
    result = outputs(tmp_path, model, models.cnn(), 16)
    assert verdict(result) == {"activation_range_clips": "error"}
    assert "without this range" in message(result, "activation_range_clips")


def voice(pitch, phase):
    return onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]> voice (float[1, samples] time) => (float[1, samples] audio)
        <float pitch = {{{pitch}}}, float phase = {{{phase}}}>
        {{ turned = Mul(time, pitch) \n shifted = Add(turned, phase) \n audio = Sin(shifted) }}
    """)


@pytest.mark.parametrize(("pitch", "phase", "is_same"), [(0.3, 2, True), (0.5, 0, False)])
def test_a_waveform_is_compared_by_its_spectrum(tmp_path, pitch, phase, is_same):
    result = outputs(tmp_path, voice(pitch, phase), voice(0.3, 0), [{"time": np.arange(2**17)[None]}])
    (detail,) = result.facts["output_details"]
    assert detail["sqnr_db"] < 3
    assert (detail["spectrum_sqnr_db"] > 20, result.ok) == (is_same, is_same)
