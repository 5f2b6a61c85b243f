"""Measure the CPU time of the `graph` step: how it grows with the nodes, and what it adds to a published pair.

    python -m benchmarks.graph_cost [--runs N]

Exits 1 if a node of the longest chain costs over 1.5 times one of the shortest, or if the step adds over a third.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

from benchmarks.published import MINILM

NODE_COUNTS = (1_000, 4_000, 16_000)
WIDTH = 16
MAX_GROWTH = 1.5
MAX_SHARE = 1 / 3
# The command, with a clock around the step. The step's modules are imported inside it.
TIMED_COMMAND = """
import atexit, sys, time
from validator.cli import main, process

def timed(job):
    start = time.process_time()
    result = step(job)
    spent = time.process_time() - start
    assert result.facts["compared_fraction"] == 1 and not result.findings, result
    atexit.register(lambda: print(spent, time.process_time(), file=sys.stderr))
    return result

process.prepare_process()
from validator.formats.onnx.checks.table import CHECKS
step, CHECKS["graph"] = CHECKS["graph"], timed
main()
"""


class Seconds(NamedTuple):
    step: float
    rest: float


def measure(model: Path, source: Path, runs: int) -> Seconds:
    """Return the median CPU time of the step, and of all else that the process does."""
    words = [sys.executable, "-c", TIMED_COMMAND, "check", str(model), "--source", str(source), "--format", "json"]
    samples = []
    for _ in range(runs):
        step, whole = map(float, subprocess.run(words, capture_output=True, text=True).stderr.split()[-2:])
        samples.append(Seconds(step, whole - step))
    return Seconds(*map(median, zip(*samples, strict=True)))


def write_chain(path: Path, node_count: int, halving: str) -> Path:
    """Write layers of MatMul, Add, Tanh and a halving, which is spelt with Mul or with Div."""
    rng = np.random.default_rng(0)
    arrays = {"Mul": np.float32(0.5), "Div": np.float32(2)}
    stored = [numpy_helper.from_array(arrays[halving], "factor")]
    nodes = []
    for layer in range(node_count // 4):
        stored.append(numpy_helper.from_array(rng.standard_normal((WIDTH, WIDTH), np.float32), f"w{layer}"))
        stored.append(numpy_helper.from_array(rng.standard_normal(WIDTH, np.float32), f"b{layer}"))
        for op, operands in (("MatMul", [f"w{layer}"]), ("Add", [f"b{layer}"]), ("Tanh", []), (halving, ["factor"])):
            nodes.append(helper.make_node(op, [f"v{len(nodes)}", *operands], [f"v{len(nodes) + 1}"]))
    ends = ([helper.make_tensor_value_info(f"v{end}", onnx.TensorProto.FLOAT, [1, WIDTH])] for end in (0, len(nodes)))
    graph = helper.make_graph(nodes, "chain", *ends, stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def grows_linearly(folder: Path, runs: int) -> bool:
    print("| Nodes | Same structure | Every fourth node rewritten |\n|--:|--:|--:|")
    per_node = []
    for count in NODE_COUNTS:
        source = write_chain(folder / "source.onnx", count, "Div")
        models = [write_chain(folder / f"{halving}.onnx", count, halving) for halving in ("Div", "Mul")]
        seconds = [measure(model, source, runs).step for model in models]
        print(f"| {count:,} | {seconds[0]:.2g} s | {seconds[1]:.2g} s |", flush=True)
        per_node.append(np.array(seconds) / count)
    return bool((per_node[-1] <= MAX_GROWTH * per_node[0]).all())


def adds_little(folder: Path, runs: int) -> bool:
    names = (str(MINILM.quantized), MINILM.source)
    model, source = (shutil.copy(hf_hub_download(MINILM.repository, name), folder) for name in names)
    seconds = measure(Path(model), Path(source), runs)
    share = seconds.step / seconds.rest
    print(f"{MINILM.repository}: the step adds {seconds.step:.2g} s to {seconds.rest:.2g} s, or {share:.0%}")
    return share <= MAX_SHARE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        met = [goal(Path(scratch), options.runs) for goal in (adds_little, grows_linearly)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
