"""Streaming a pair from a Hub on loopback, beside downloading it."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import table
from benchmarks.jobs import SCRIPTS
from benchmarks.measuring import Method
from benchmarks.pairs import Pair
from benchmarks.table import Goal, Result
from benchmarks.timing import Job, RunError, alternate, execute
from tests.support.hub_stand_in import HubStandIn

DELAY_SECONDS = 0.05
SHARDS = 4
TIMES_THE_DOWNLOAD = 1.3
TIMES_THE_BYTES = 1.2
MEMORY_MIB = 300
DISK_MB = 100
DOWNLOAD = "import sys, huggingface_hub as hub; [hub.hf_hub_download(*name.split(':')) for name in sys.argv[1:]]"
# Each command gets an empty cache, which is removed once its size is noted.
IN_NEW_CACHE = 'mkdir "$HF_HOME" && "$@"; code=$?; du -sk "$HF_HOME" >"$HF_HOME.size"; rm -r "$HF_HOME"; exit $code'


@dataclass(frozen=True)
class StreamRow:
    title: str
    write: Callable[[], Pair]

    def measure(self, method: Method) -> Result:
        pair = self.write()
        with closing(HubStandIn(DELAY_SECONDS)) as hub, TemporaryDirectory(dir=pair.folder) as scratch:
            return _measure(pair, hub, Path(scratch), method.runs)


def _measure(pair: Pair, hub: HubStandIn, scratch: Path, runs: int) -> Result:
    for side in (pair.quantized, pair.source):
        folder = Path(side).parts[0]
        hub.publish(f"bench/{folder}", pair.folder / folder, copy=False)
    files = [file for repository in hub.repositories.values() for file in repository.revisions["main"][1].values()]
    for file in files:
        file.xet_hash  # noqa: B018  # the real Hub has it at hand
    home = scratch / "home"
    unset = [f"-u{name}" for name in os.environ if name.startswith("HF_")]
    user = ["env", *unset, f"HF_ENDPOINT={hub.url}", f"HF_HOME={home}", f"TMPDIR={home}", "sh", "-c", IN_NEW_CACHE, "-"]
    quantvet = str(SCRIPTS / "quantvet")
    check = [*user, quantvet, "check", f"hf://bench/{pair.quantized}", "--source", f"hf://bench/{pair.source}"]
    check += ["--stream", "--format", "json", "--output"]
    names = [f"bench/{name.replace('/', ':', 1)}" for name in pair.files()]
    download = Job(scratch, [[*user, str(SCRIPTS / "python"), "-c", DOWNLOAD, *names]])
    theirs, ours = alternate(runs, download, Job(scratch, [[*check, "whole.json"]]))
    disk_mb = int(Path(f"{home}.size").read_text().split()[0]) * 1024 / 1e6
    size = sum(file.size for file in files)
    whole = hub.sent.total() / runs / size

    hub.sent.clear()
    for index in range(1, SHARDS + 1):
        execute([*check, f"parts/{index}.json", "--tensor-shard", f"{index}/{SHARDS}"], scratch)
    if execute([quantvet, "report", "parts", "--format", "json"], scratch) != (scratch / "whole.json").read_text():
        raise RunError("the parts do not merge to the report of the unsplit run")
    goals = [
        table.within(
            "downloading it, in wall time", " / ".join(table.cells(theirs)), ours.wall / theirs.wall, TIMES_THE_DOWNLOAD
        ),
        table.within("its bytes", "", whole, TIMES_THE_BYTES),
        table.within(f"its bytes, in {SHARDS} parts", "", hub.sent.total() / size, TIMES_THE_BYTES),
        Goal("memory", "", f"{ours.peak_mib:.0f} MiB", f"under {MEMORY_MIB} MiB", ours.peak_mib < MEMORY_MIB),
        Goal("disk", "", f"{disk_mb:.1f} MB", f"under {DISK_MB} MB", disk_mb < DISK_MB),
    ]
    return Result(table.cells(ours), goals)
