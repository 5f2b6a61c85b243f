"""Put one fault at a time into trained models, and count how often an error names the node.

    python -m benchmarks.trained_mutants [--count N] [--seed N] [--quantize] FAMILY[/OPTIMIZER]...

Run it in the project's environment, after benchmarks/trained.py has built the models. With an optimizer, as in
minilm/optimum_o2, its float output is mutated. Each mutant is checked against the family's source. It counts if
onnxruntime runs it and its float outputs have changed. Exits 1 if under 98% of those are named.
"""

import argparse
import logging
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic

import validator
from tests.support.graph_mutations import Mutant, have_changed, mutants, outputs

ROOT = Path(__file__).resolve().parent.parent
MIN_NAMED = 0.98
TOKENS, PADDING, PIXELS = 12, 3, 224
# Larger tensors go to a file that all mutants share. The constants that get mutated are smaller.
SHARED_BYTES = 2**15
NAMED, ELSEWHERE, PASSED = OUTCOMES = ("Named", "Error elsewhere", "No error")


def seeded_inputs(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    mask = np.ones((2, TOKENS), np.int64)
    mask[1, -PADDING:] = 0
    known = {
        "pixels": rng.standard_normal((1, 3, PIXELS, PIXELS), np.float32),
        "input_ids": rng.integers(1000, 30_000, mask.shape),
        "token_type_ids": rng.integers(2, size=mask.shape),
        "attention_mask": mask,
    }
    return {value.name: known[value.name] for value in model.graph.input}


def effective_mutants(original: Path, path: Path, seed: int) -> Iterator[Mutant]:
    """Yield the distinct mutants that change the outputs, each after writing it to `path`."""
    onnx.save(onnx.load(original), path, save_as_external_data=True, location="weights", size_threshold=SHARED_BYTES)
    model = onnx.load(path, load_external_data=False)
    feeds = seeded_inputs(model)
    expected = outputs(path, feeds)
    seen = set()
    for mutant in mutants(model, seed):
        if (mutant.node, mutant.change) in seen:
            continue
        seen.add((mutant.node, mutant.change))
        path.write_bytes(mutant.model.SerializeToString())
        if have_changed(outputs(path, feeds), expected):
            yield mutant


def quantized(path: Path) -> Path:
    target = path.with_name("quantized.onnx")
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(onnx.load(path), target, per_channel=True, weight_type=QuantType.QUInt8, extra_options=options)
    return target


def outcome(mutant: Mutant, path: Path, source: Path) -> str:
    """Only the steps that compare with the source count: a float mutant also fails for not being quantized."""
    (model,) = validator.validate(path, source).models
    findings = [finding for step in ("weights", "graph") for finding in model.step(step).findings]
    errors = [finding.message for finding in findings if finding.severity == "error"]
    if any(map(mutant.is_named_in, errors)):
        return NAMED
    print(f"{mutant.node}, {mutant.change}: {errors[:1] or 'no error'}", file=sys.stderr)
    return ELSEWHERE if errors else PASSED


def tally(name: str, options: argparse.Namespace) -> Counter[str]:
    family, _, optimizer = name.partition("/")
    source = options.cache / family / "source/model.onnx"
    original = options.cache / f"{name}.float.onnx" if optimizer else source
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        for mutant in islice(effective_mutants(original, path, options.seed), options.count):
            counts[outcome(mutant, quantized(path) if options.quantize else path, source)] += 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="FAMILY[/OPTIMIZER]")
    parser.add_argument("--count", type=int, default=50, help="mutants for each name")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quantize", action="store_true", help="pass each mutant through quantize_dynamic")
    parser.add_argument("--cache", type=Path, default=ROOT / ".bench/trained")
    options = parser.parse_args()
    logging.disable(logging.WARNING)

    print(f"| Model | Mutants | {' | '.join(OUTCOMES)} |\n|---|--:|--:|--:|--:|")
    total: Counter[str] = Counter()
    for name in options.names:
        counts = tally(name, options)
        print(f"| {name} | {counts.total()} | {' | '.join(str(counts[kind]) for kind in OUTCOMES)} |", flush=True)
        total += counts
    return int(total[NAMED] < MIN_NAMED * total.total())


if __name__ == "__main__":
    sys.exit(main())
