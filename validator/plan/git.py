"""What git knows about the workspace. Paths come back as the working directory sees them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from validator.system.errors import UsageError
from validator.system.paths import absolute

_DIFF = ("diff", "--name-only", "-z", "--no-renames", "--no-relative", "--ignore-submodules=none")


def _checkout_of(folder: Path) -> Path:
    """Find the top of the checkout that a folder lies in, or give the folder itself."""
    start = absolute(folder)
    return next((each for each in (start, *start.parents) if os.path.lexists(each / ".git")), start)


def _git(folder: Path, *words: str, feed: str = "") -> str | None:
    """Run git and return its output, or None if it failed or is not installed."""
    import subprocess

    # In a container the checkout belongs to another user, which git refuses unless it is told otherwise.
    settings = ["-c", f"safe.directory={_checkout_of(folder).as_posix()}", "-c", "core.fsmonitor=false"]
    command = ["git", "--no-optional-locks", *settings, *words]
    try:
        done = subprocess.run(command, cwd=folder, input=os.fsencode(feed), capture_output=True, check=False)
    except (OSError, ValueError):
        return None
    if done.returncode:
        return None
    return os.fsdecode(done.stdout)


def _names(listing: str | None) -> list[str]:
    return [name for name in (listing or "").split("\0") if name]


def _paths(top: Path, *listings: str | None) -> tuple[str, ...]:
    """Turn listings, which start at the top of the checkout, into paths from the working directory."""
    names = {name for listing in listings for name in _names(listing)}
    return tuple(Path(os.path.relpath(top / name)).as_posix() for name in sorted(names))


def fork_point(base: str, workspace: Path) -> str | None:
    """Find the commit at which the branch left `base`."""
    commit = _git(workspace, "rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}")
    if commit is None:
        return None
    # A shallow clone may have no common ancestor. Comparing with `base` itself then errs towards checking more.
    return (_git(workspace, "merge-base", commit.strip(), "HEAD") or commit).strip()


def git_changed_files(base: str, workspace: Path) -> tuple[str, ...]:
    """List the files of the whole checkout that were added, changed or deleted since the branch left `base`."""
    top = _checkout_of(workspace)
    start = fork_point(base, top)
    committed = _git(top, *_DIFF, start, "HEAD", "--") if start else None
    if committed is None:
        raise UsageError(f"git cannot compare this folder with {base}; check that it is installed and has that commit.")
    uncommitted = _git(top, *_DIFF, "HEAD", "--")
    untracked = _git(top, "ls-files", "-z", "--others", "--exclude-standard")
    return _paths(top, committed, uncommitted, untracked)


def pushed_range(environ: Mapping[str, str]) -> tuple[str, str] | None:
    """Give the two refs that pre-commit is comparing, as it does for a push or with `--from-ref`."""
    start = environ.get("PRE_COMMIT_FROM_REF")
    end = environ.get("PRE_COMMIT_TO_REF")
    if start and end:
        return start, end
    return None


def not_passed_to_hook(workspace: Path, pushed: tuple[str, str] | None) -> tuple[str, ...]:
    """List the changes that pre-commit leaves out of a hook's arguments: deletions, submodules, names like flags."""
    top = _checkout_of(workspace)
    if pushed is None:
        listing = _git(top, *_DIFF, "--cached", "--")
    else:
        # As pre-commit does: from the common ancestor, or without one from the ref itself.
        since_fork = _git(top, *_DIFF, "--end-of-options", "...".join(pushed), "--")
        listing = since_fork or _git(top, *_DIFF, "--end-of-options", "..".join(pushed), "--")
    changed = _paths(top, listing)
    return tuple(name for name in changed if name.startswith("-") or os.path.isdir(name) or not os.path.lexists(name))


def ignored(paths: Iterable[Path], workspace: Path) -> set[Path]:
    """Pick the files of the checkout that git ignores, and so never reports as changed."""
    top = _checkout_of(workspace)
    listing = _git(top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    roots = {top / name for name in _names(listing)}
    return {path for path in paths if not roots.isdisjoint((absolute(path), *absolute(path).parents))}


def text_at(commit: str, file: Path) -> str | None:
    """Read a file as it was in a commit."""
    return _git(file.parent, "cat-file", "blob", "--end-of-options", f"{commit}:./{file.name}")


def may_be_tracked(file: Path) -> bool:
    """Tell whether a file lies in a checkout, with or without its history, and git does not call it untracked."""
    if not any(os.path.lexists(folder / name) for folder in absolute(file).parents for name in (".git", ".github")):
        return False
    real = Path(os.path.realpath(file))
    return _git(real.parent, "--literal-pathspecs", "ls-files", "--", real.name) != ""
