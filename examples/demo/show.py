"""`make demo`: checks a sound model and a damaged one, and succeeds if the first passes and the second fails."""

import subprocess
import sys
from pathlib import Path

CASES = (
    ("int8", 0, "A small CNN, quantized to INT8 by onnxruntime."),
    ("broken", 1, "The same file with 36 bytes zeroed. It passes onnx.checker, loads and runs."),
)


def main():
    for folder, expected, story in CASES:
        words = ["check", f"{folder}/model.onnx", "--source", "fp32/model.onnx"]
        print(f"\n# {story}\n$ quantvet {' '.join(words)}\n", flush=True)
        command = [sys.executable, "-c", "from validator.cli import main; main()", *words]
        status = subprocess.run(command, cwd=Path(__file__).parent, check=False).returncode
        if status != expected:
            sys.exit(f"expected exit status {expected}, got {status}")


if __name__ == "__main__":
    main()
