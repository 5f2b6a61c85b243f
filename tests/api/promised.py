"""Every name that a user's script or config can hold, read off the product. `make contract` pins the new ones."""

from pathlib import Path

import click
import yaml

from validator.cli import main
from validator.plan.config import context, project, quant
from validator.profiles import TARGETS
from validator.render import FORMATS
from validator.rules.catalogue import all_rules

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests/fixtures/contract.txt"


def command_names(command, words):
    yield f"command {words}"
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"flag {words} {flag}" for flag in parameter.opts)
    if isinstance(command, click.Group):
        place = click.Context(command)
        for name in command.list_commands(place):
            yield from command_names(command.get_command(place, name), f"{words} {name}")


def load(name):
    return yaml.safe_load((ROOT / name).read_text("utf-8"))


def offered():
    lists = {
        "rule": all_rules(),
        "target": TARGETS,
        "format": FORMATS,
        "key top": project.TOP_KEYS,
        "key models": project.MODEL_KEYS,
        "key run": project.RUN_KEYS,
        "key quant-config": quant.KEYS,
        "key context": context.KEYS,
        "hook": [hook["id"] for hook in load(".pre-commit-hooks.yaml")],
    }
    for path in ("action.yml", "composite/action.yml"):
        lists |= {f"{kind} {path}": load(path)[f"{kind}s"] for kind in ("input", "output")}
    return {*command_names(main, "quantvet"), *(f"{kind} {name}" for kind, names in lists.items() for name in names)}


def pinned():
    return set(PINNED.read_text("utf-8").splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | offered())), "utf-8", newline="\n")
