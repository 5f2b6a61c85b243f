"""Makes every single edit of a model's settings, and counts how many of the harmful ones fail.

    python -m benchmarks.sweep_settings keys MODEL.gguf=SOURCE...    llama.cpp is the judge
    python -m benchmarks.sweep_settings config CHECKPOINT...         transformers is the judge

A false alarm is an error for a default that was written out, or for a dropped setting whose loss changes no output.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from tests.support import config_sweep, key_sweep

DEMANDED = 0.99


def key_trials(pair, scratch):
    """Yield the sound file's behaviour, and then each edit with its errors and a way to ask the judge."""
    model, source = (Path(name).absolute() for name in pair.split("="))
    file = key_sweep.File(model)
    embeds = any(name.endswith((".attention.causal", ".pooling_type")) for name in file.keys)
    yield key_sweep.behaviour(model, embeds), key_sweep.errors(model, source)
    for edit in file.edits():
        path = file.write(scratch / "model.gguf", edit)
        yield edit, key_sweep.errors(path, source), lambda path=path: key_sweep.behaviour(path, embeds)


def config_trials(name, scratch):
    source = Path(name).absolute()
    copy = Path(shutil.copytree(source, scratch / "model", copy_function=shutil.copyfile))
    config = json.loads((source / "config.json").read_text())
    yield config_sweep.behaviour(source), key_sweep.errors(copy, source)
    for edit in config_sweep.edits(config):
        (copy / "config.json").write_text(json.dumps(config_sweep.edited(config, edit)))
        yield edit, key_sweep.errors(copy, source), lambda: config_sweep.behaviour(copy)


def sweep(name, trials, quick):
    counts = Counter()
    sound, sound_errors = next(trials)
    if sound is None or sound_errors:
        print(f"{name}: left out: {sound_errors[0] if sound_errors else 'the judge does not run it'}")
        return counts
    counts["models"] += 1
    for edit, errors, ask_judge in trials:
        counts["edits"] += 1
        if quick and errors and edit.kind in ("changed", "added"):
            continue
        edited = ask_judge()
        if key_sweep.does_harm(sound, edited):
            counts.update(["harmful", "failed"] if errors else ["harmful"])
            if not errors:
                print(f"{name}: missed: {edit}{' (refused)' if edited is None else ''}", flush=True)
        elif edit.kind in ("dropped", "written out") and np.array_equal(sound, edited):
            counts.update(["harmless", "false alarms"] if errors else ["harmless"])
            if errors:
                print(f"{name}: false alarm: {edit}: {errors[0]}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["keys", "config"])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--quick", action="store_true", help="do not ask the judge about a wrong value that fails")
    arguments = parser.parse_args()
    counts = Counter()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            trials = (key_trials if arguments.what == "keys" else config_trials)(name, Path(scratch))
            counts += sweep(name.split("=")[0], trials, arguments.quick)
    print(
        f"{counts['edits']} edits of {counts['models']} models: {counts['failed']} of {counts['harmful']} harmful ones "
        f"fail, and {counts['false alarms']} of {counts['harmless']} harmless ones"
    )
    return counts["failed"] < DEMANDED * counts["harmful"]


if __name__ == "__main__":
    sys.exit(main())
