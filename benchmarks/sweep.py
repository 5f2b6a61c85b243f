"""Damage each tensor of tiny models in each way, on all five routes, and count the harmful edits that fail.

    python benchmarks/sweep.py [onnx | export | gguf | conversion | safetensors | ranges]...

onnxruntime, llama.cpp and transformers say which edits do harm. An edit that does none on these few inputs may still
do some on others, so those are not counted as false alarms. Exits 1 if under 99% of the harmful edits fail, if one of
them is `success`, or if a sound model fails. `ranges` edits the ranges of activations, which need `--run`: it is left
out by default, and exits 1.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.support.sweep import NOT_CAUGHT, SUBJECTS

DEMANDED = 0.99


def main(routes: list[str]) -> int:
    totals: Counter[str | None] = Counter()
    print("| Route | Model | Sound | Edits | Harmful | Failed | Partial | Success |\n|---|---|---|--:|--:|--:|--:|--:|")
    for route in routes:
        for title, make in (SUBJECTS | NOT_CAUGHT)[route].items():
            with tempfile.TemporaryDirectory() as folder:
                subject = make(Path(folder))
                sound = subject.status(subject.write(subject.tensors))
                statuses = {edit: subject.trial(edit) for edit in subject.edits()}
            counts = Counter(statuses.values())
            totals.update([*statuses.values(), f"sound {sound}"])
            figures = (
                len(statuses),
                len(statuses) - counts[None],
                counts["failed"],
                counts["partial"],
                counts["success"],
            )
            print("", route, title, sound, *figures, "", sep=" | ", flush=True)
            for edit, status in statuses.items():
                if status in ("partial", "success"):
                    print(f"{title}: {' '.join(edit)}: {status}", file=sys.stderr)
    harmful = totals["failed"] + totals["partial"] + totals["success"]
    print(f"\n{totals['failed']:,} of {harmful:,} harmful edits fail, and {totals['success']} are `success`.")
    return int(totals["failed"] < DEMANDED * harmful or totals["success"] > 0 or totals["sound failed"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(SUBJECTS)))
