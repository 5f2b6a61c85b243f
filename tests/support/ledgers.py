"""The `weights` step of an ONNX pair, as tests ask about it."""

from tests.support import models


def weights(tmp_path, quantized, source, **settings):
    return models.check(tmp_path, quantized, source, only=["weights"], **settings).steps[0]


def counts(result):
    return {name: row["count"] for name, row in result.facts["classes"].items() if row["count"]}


def assert_sound(result):
    assert (models.rules(result), result.incomplete) == (set(), False)
    assert result.facts["verified_fraction"] > 0.999
