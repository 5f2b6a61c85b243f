"""Writes the demo's three models. Run it from the project's root: `python -m examples.demo.make_models`."""

from pathlib import Path

from tests.support import models

FOLDER = Path(__file__).parent


def main():
    source = models.cnn()
    quantized = models.static(source, activation_type="QUInt8", per_channel=True, reduce_range=True)
    models.save(source, FOLDER / "fp32" / "model.onnx")
    models.save(quantized, FOLDER / "int8" / "model.onnx")
    codes = models.values(quantized, "conv2.weight_quantized")
    codes[5, 4:8] = 0
    models.save(models.replace(quantized, "conv2.weight_quantized", codes), FOLDER / "broken" / "model.onnx")


if __name__ == "__main__":
    main()
