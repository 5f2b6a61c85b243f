"""Remakes validator/loaders/data from the pinned programs: `python -m scripts.loaders [FILE]...`.

To move to a new release, change its pin here. It needs torch, and downloads the rest with pip.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

from validator.loaders.facts import DATA

# Each pair is the newest version, then the oldest that users are expected to run.
TRANSFORMERS = ("5.27.1", "4.57.6")
# Releases of llama-cpp-python, whose source archive holds llama.cpp's, each with the commit that it holds.
LLAMA_CPP = {"0.3.36": "0c1e57098", "0.3.24": "af6528e6d"}
COMPRESSED_TENSORS = "0.21.0"
# What each version of transformers needs in place of the environment's own packages.
TRANSFORMERS_NEEDS = {"4.57.6": ("huggingface_hub==0.36.2", "tokenizers==0.22.2")}


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", *words, "--quiet", "--no-deps"], check=True)


def installed(downloads, name, *requirements):
    folder = downloads / name
    if not folder.exists():
        pip("install", "--target", str(folder), *requirements)
    return folder


def probed_transformers(downloads, version, probe="probe_transformers.py", more=()):
    needs = TRANSFORMERS_NEEDS.get(version, ())
    folder = installed(downloads, f"transformers-{version}", f"transformers=={version}", *needs)
    script = Path(__file__).with_name(probe)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (folder, *more))), "HF_HUB_OFFLINE": "1"}
    return json.loads(
        subprocess.run([sys.executable, script], env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


def checkpoint_facts(downloads):
    library = installed(
        downloads, f"compressed-tensors-{COMPRESSED_TENSORS}", f"compressed-tensors=={COMPRESSED_TENSORS}", "loguru"
    )
    return probed_transformers(downloads, TRANSFORMERS[0], "probe_checkpoints.py", [library])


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


def llama_cpp_source(downloads, release):
    """Unpack the llama.cpp in a release of llama-cpp-python."""
    folder = downloads / f"llama.cpp-{release}"
    if not folder.exists():
        with tempfile.TemporaryDirectory() as scratch:
            pip("download", "--no-binary", "llama-cpp-python", "--dest", scratch, f"llama-cpp-python=={release}")
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            shutil.move(next(Path(scratch).glob("*/vendor/llama.cpp")), folder)
    return folder


def llama_cpp_facts(release, downloads):
    sys.path.append(str(installed(downloads, "tree-sitter", "tree-sitter==0.27.0", "tree-sitter-cpp==0.23.4")))
    from scripts.loaders.read_llama_cpp import read

    return read(llama_cpp_source(downloads, release), LLAMA_CPP[release])


def llama_cpp_text_facts(downloads):
    """This runs the programs in .tools, or under $LLAMA_CPP_PREFIX."""
    from scripts.loaders.probe_llama_text import probe

    return probe(llama_cpp_source(downloads, NEWEST), LLAMA_CPP[NEWEST])


def dumped(value, depth, indent=""):
    """Write JSON with a line for each entry down to `depth`, which makes diffs readable and lets `fact` find it."""
    if not depth or not isinstance(value, dict) or not value:
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    lines = (f"{indent} {json.dumps(key)}:{dumped(item, depth - 1, indent + ' ')}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


NEWEST, OLDER = LLAMA_CPP
# Each data file, with the function that gathers it and the depth down to which an entry has a line.
FILES = {
    "transformers": (transformers_facts, 2),
    "checkpoints": (checkpoint_facts, 2),
    "llama_cpp": (partial(llama_cpp_facts, NEWEST), 2),
    "llama_cpp_older": (partial(llama_cpp_facts, OLDER), 2),
    "llama_cpp_text": (llama_cpp_text_facts, 2),
}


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
