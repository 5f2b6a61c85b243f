"""What git knows about the workspace. Paths come back as the working directory sees them."""

from __future__ import annotations

import os
from pathlib import Path

from validator.system.errors import UsageError
from validator.system.paths import absolute


def _git(folder: Path, *words: str) -> str | None:
    """Git's output, or None if it failed or is not installed."""
    import subprocess

    # In a container the checkout belongs to another user, which git refuses unless it is told otherwise.
    settings = ["-c", f"safe.directory={absolute(folder).as_posix()}", "-c", "core.fsmonitor=false"]
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *settings, *words]
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except (OSError, ValueError):
        return None
    return None if done.returncode else os.fsdecode(done.stdout)


def _diff(workspace: Path, *words: str) -> str | None:
    return _git(workspace, "diff", "--name-only", "-z", "--no-renames", "--relative", *words, "--")


def _paths(workspace: Path, *listings: str | None) -> tuple[str, ...]:
    names = {name for listing in listings for name in (listing or "").split("\0") if name}
    return tuple((workspace / name).as_posix() for name in sorted(names))


def git_changed_files(base: str, workspace: Path) -> tuple[str, ...]:
    """The files added, changed or deleted since the branch left `base`, committed or not."""
    commit = (_git(workspace, "rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}") or "").strip()
    # A shallow clone may have no common ancestor. Comparing with `base` itself then errs towards checking more.
    start = commit and (_git(workspace, "merge-base", commit, "HEAD") or commit).strip()
    committed = _diff(workspace, start, "HEAD") if start else None
    if committed is None:
        raise UsageError(f"git cannot compare this folder with {base}; check that it is installed and has that commit.")
    untracked = _git(workspace, "ls-files", "-z", "--others", "--exclude-standard")
    return _paths(workspace, committed, _diff(workspace, "HEAD"), untracked)


def staged_but_not_passed(workspace: Path) -> tuple[str, ...]:
    """What pre-commit leaves out of a hook's arguments: deletions, and names that would be taken for flags."""
    staged = _paths(workspace, _diff(workspace, "--cached"))
    return tuple(name for name in staged if name.startswith("-") or not os.path.lexists(name))


def may_be_tracked(file: Path) -> bool:
    """The file lies in a checkout, with or without its history, and git does not say that it is untracked."""
    if not any(os.path.lexists(folder / name) for folder in absolute(file).parents for name in (".git", ".github")):
        return False
    real = Path(os.path.realpath(file))
    return _git(real.parent, "ls-files", "--", real.name) != ""
