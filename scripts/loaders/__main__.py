"""Remakes validator/loaders/data from the pinned programs: `python -m scripts.loaders [FILE]...`.

To move to a new release, change its pin here. It needs torch, and downloads the rest with pip.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from validator.loaders.facts import DATA

# Each pair is the newest version, then the oldest that users are expected to run.
TRANSFORMERS = ("5.27.1", "4.57.6")
# What each version of transformers needs in place of the environment's own packages.
TRANSFORMERS_NEEDS = {"4.57.6": ("huggingface_hub==0.36.2", "tokenizers==0.22.2")}


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", *words, "--quiet", "--no-deps"], check=True)


def installed(downloads, name, *requirements):
    folder = downloads / name
    if not folder.exists():
        pip("install", "--target", str(folder), *requirements)
    return folder


def probed_transformers(downloads, version):
    needs = TRANSFORMERS_NEEDS.get(version, ())
    folder = installed(downloads, f"transformers-{version}", f"transformers=={version}", *needs)
    script = Path(__file__).with_name("probe_transformers.py")
    environment = {**os.environ, "PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}
    return json.loads(
        subprocess.run([sys.executable, script], env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


def transformers_facts(downloads):
    """Of the older version, keep only the defaults that differ. It spells many as None and fills them in later."""
    newest, older = (probed_transformers(downloads, version) for version in TRANSFORMERS)
    differing = {}
    for name, entry in older["configs"].items():
        old = {**older["base"], **entry.get("defaults", {})}
        new = newest["configs"].get(name, {}).get("defaults", {})
        pairs = {key: (old.get(key), value) for key, value in new.items()}
        if found := {key: was for key, (was, now) in pairs.items() if None not in (was, now) and was != now}:
            differing[name] = found
    return {**newest, "older_version": older["version"], "older_base": older["base"], "older_defaults": differing}


def dumped(value, depth):
    """Write JSON with a line for each entry down to `depth`, so that a refresh makes a readable diff."""
    if not depth or not isinstance(value, dict) or not value:
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    lines = (f"{json.dumps(key)}:{dumped(item, depth - 1)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + "\n}"


FILES = {"transformers": (transformers_facts, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", metavar="FILE", help=f"any of {', '.join(FILES)}; by default all")
    parser.add_argument("--downloads", type=Path, default=Path(".tools/loaders"), help="where downloads are kept")
    arguments = parser.parse_args()
    for name in arguments.files or FILES:
        gather, depth = FILES[name]
        (DATA / f"{name}.json").write_text(dumped(gather(arguments.downloads), depth) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
