"""Sound ONNX pairs to damage, and a check of any bytes beside them. The tests and the fuzzer share these."""

import functools
import json

import onnx

from tests.support import models
from tests.support.specimens import branching, lstm
from validator.engine import check_pairs
from validator.render import render
from validator.rules.catalogue import all_rules
from validator.settings import Pair, QuantConfig, Settings


def _pair(build, quantize, **options):
    return functools.cache(lambda: (build(), quantize(build(), **options)))


def _small_mlp():
    return models.mlp(widths=(32, 40, 4))


def _typed(model):
    """Dynamic quantization, with the values in typed fields."""
    quantized = models.dynamic(model, weight_type="QUInt8")
    for tensor in quantized.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, values.ravel()))
    return quantized


SEEDS = [
    _pair(lambda: models.cnn(batch_norm=True), lambda m: models.static(models.preprocessed(m), per_channel=True)),
    _pair(models.cnn, models.static, quant_format="QOperator", activation_type="QUInt8"),
    _pair(lambda: models.transformer(width=16), models.nbits, op_types_to_quantize=("MatMul", "Gather"), block_size=16),
    _pair(lambda: models.transformer(width=16), models.dynamic),
    _pair(_small_mlp, models.nbits, quant_format="QDQ"),
    _pair(_small_mlp, models.bnb4),
    _pair(_small_mlp, models.float16),
    _pair(models.mlp, _typed),
    _pair(branching, models.dynamic, extra_options={"EnableSubgraph": True}),
    _pair(lstm, models.dynamic, per_channel=True),
]


def check_bytes(folder, seed, data):
    """Check the bytes as the quantized model and, every other time, as the source."""
    paths = [folder / f"{seed}-{side}.onnx" for side in ("source", "quantized")]
    if not paths[0].exists():
        for path, model in zip(paths, SEEDS[seed](), strict=True):
            path.write_bytes(model.SerializeToString())
    damaged = folder / "damaged.onnx"
    damaged.write_bytes(data)
    settings = Settings(QuantConfig(exclude=("*.bias",), op_types_to_quantize=("MatMul",)), workspace=folder)
    pairs = [Pair(damaged, paths[0], settings), Pair(paths[1], damaged, settings)]
    report = check_pairs(pairs[: 1 + len(data) % 2])
    return json.loads(render(report, "json", rules=all_rules))
