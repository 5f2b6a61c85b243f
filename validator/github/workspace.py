"""The job's workspace: where its checkouts are, what they lack, and the report files written into it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from validator.plan.names import is_model
from validator.report import first_few
from validator.system.errors import UsageError

RUN_CHECKOUT = "Run actions/checkout first, or set quantized-model-path."
# All that the runner mounts in a container Action lies below this.
CONTAINER_MOUNTS = "/github/"


def checkouts() -> list[str]:
    """List the prefixes that turn GitHub's paths into ours. actions/checkout may have been given a `path`."""
    nested = (git.parent for pattern in ("*/.git", "*/*/.git", "*/*/*/.git") for git in Path().glob(pattern))
    return ["", *sorted(f"{folder.as_posix()}/" for folder in nested)]


def require_checked_out(changed: Iterable[str], named: Sequence[str]) -> None:
    """Raise UsageError if a changed model is not here, since no pair would be selected and the job would pass.

    If the job `named` its models, those that lie elsewhere are none of its business.
    """
    if not os.listdir():
        raise UsageError(f"The workspace is empty. {RUN_CHECKOUT}")
    prefixes = checkouts()
    absent = []
    for path in changed:
        spellings = [prefix + path for prefix in prefixes]
        if is_model(Path(path)) and not any(map(os.path.lexists, spellings)) and _is_among(spellings, named):
            absent.append(path)
    if absent:
        raise UsageError(
            f"The workspace lacks {first_few(absent)}, which changed. "
            "Check that out too, or name this job's models in quantized-model-path."
        )


def _is_among(spellings: Sequence[str], named: Sequence[str]) -> bool:
    if not named:
        return True
    places = [place for spelling in spellings for place in (PurePosixPath(spelling), *PurePosixPath(spelling).parents)]
    # `**/` also stands for no folder at all.
    globs = [PurePosixPath(pattern.replace("**/", "*")).as_posix() for pattern in named]
    return any(fnmatch(place.as_posix(), glob) for place in places for glob in globs)


def outside_the_container(message: str, inputs: Iterable[str]) -> bool:
    """Tell whether an error is about a path of the runner's that is not mounted in the container."""
    lines = (line.strip() for value in inputs for line in value.splitlines())
    unmounted = (line for line in lines if line.startswith("/") and not line.startswith(CONTAINER_MOUNTS))
    return any(path in message and not os.path.lexists(path) for path in unmounted)


def require_inside(folder: Path) -> None:
    """The Action runs as root, and a pull request can turn a folder of the workspace into a link."""
    named_inside = Path(os.path.abspath(folder)).is_relative_to(Path.cwd())
    really_inside = Path(os.path.realpath(folder)).is_relative_to(Path.cwd())
    if named_inside and not really_inside:
        raise UsageError(f"{folder} is a symlink that leads out of the workspace, so no report is written there.")


def hand_over(paths: Iterable[Path]) -> None:
    """Give files to the workspace's owner. Later steps and the next checkout could not remove those of root."""
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        owner = Path().stat()
        for path in paths:
            with suppress(OSError):
                os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
