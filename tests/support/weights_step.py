"""Runs the `weights` step on pairs that were built in memory."""

from pathlib import Path
from types import SimpleNamespace

from validator.settings import Settings
from validator.weights.correspond import Correspondence, Counterpart
from validator.weights.step import check_weights
from validator.weights.summary import FileSizes

SIZES = FileSizes(0, 0)


def correspondence(*pairs, **found):
    counterparts = [pair if isinstance(pair, Counterpart) else Counterpart.of(pair) for pair in pairs]
    return Correspondence(pairs=counterparts, sizes=SIZES, **found)


def checked(*pairs, settings=None, **found):
    model = SimpleNamespace(path=Path("model"))
    job = SimpleNamespace(settings=Settings(**settings or {}), quantized=model, progress=lambda *_: None)
    return check_weights(job, correspondence(*pairs, **found))


def rules(result):
    return [finding.rule for finding in result.findings]
