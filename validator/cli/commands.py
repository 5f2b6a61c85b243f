"""The commands by name. Each is imported when it is called, so that a commit hook starts quickly."""

from __future__ import annotations

from collections.abc import Callable

from click import Command


def _check() -> Command:
    from validator.cli.check import check

    return check


def _list() -> Command:
    from validator.cli.pairs import list_pairs

    return list_pairs


def _init() -> Command:
    from validator.cli.pairs import init

    return init


def _report() -> Command:
    from validator.cli.report import report

    return report


def _verify() -> Command:
    from validator.cli.verify import verify

    return verify


def _explain() -> Command:
    from validator.cli.explain import explain

    return explain


def _targets() -> Command:
    from validator.cli.targets import targets

    return targets


def _fuzzy() -> Command:
    from validator.cli.single import fuzzy

    return fuzzy


def _auxiliary() -> Command:
    from validator.cli.single import auxiliary

    return auxiliary


def _metadata() -> Command:
    from validator.cli.single import metadata

    return metadata


def _md5() -> Command:
    from validator.cli.single import md5

    return md5


def _torch() -> Command:
    from validator.cli.torch_steps import torch_steps

    return torch_steps


def _self_test() -> Command:
    from validator.cli.selftest import self_test

    return self_test


# In the order of `--help`.
COMMANDS: dict[str, Callable[[], Command]] = {
    "check": _check,
    "list": _list,
    "init": _init,
    "report": _report,
    "verify": _verify,
    "explain": _explain,
    "targets": _targets,
    "fuzzy": _fuzzy,
    "auxiliary": _auxiliary,
    "metadata": _metadata,
    "md5": _md5,
    "torch": _torch,
    "self-test": _self_test,
}
