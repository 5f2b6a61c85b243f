"""`hf://ORG/REPO[@REVISION][/PATH]`.

While pairs are chosen, an address is the path `hf:/ORG/REPO@REVISION/PATH`, so that globs, `[[models]]` tables and
pairing by name treat it like any other. Nothing is fetched until a pair has been selected.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

from validator.system.errors import UsageError

SCHEME = "hf://"
_ROOT = "hf:"
_NAME = r"\w[\w.-]{0,95}"
# The revisions of pull requests and conversions hold slashes. Any other slash in a revision is written %2F.
_REVISION = r"refs/(?:pr|convert)/[^/]+|[^/]+"
_ADDRESS = re.compile(
    rf"(?:models/)?(?P<repo>(?:{_NAME}/)?{_NAME})(?:@(?P<revision>{_REVISION}))?(?P<path>/.*)?", re.ASCII
)
# The oldest repositories, such as gpt2, go by one name. In a path this reserved word stands for their organization.
_NO_ORGANIZATION = "models"
_OTHER_KINDS = ("datasets", "spaces", "buckets", "kernels")
_WEB_PAGE = re.compile(rf"https?://(?:huggingface\.co|hf\.co)/(?P<repo>{_NAME}/{_NAME})", re.ASCII)


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None

    @property
    def root(self) -> Path:
        name = self.id if "/" in self.id else f"{_NO_ORGANIZATION}/{self.id}"
        if self.revision is None:
            return Path(_ROOT, name)
        return Path(_ROOT, f"{name}@{quote(self.revision, safe='')}")

    def __str__(self) -> str:
        return spelled(self.root)


def is_address(text: str) -> bool:
    """Tell an address from a path, even after `pathlib` has dropped one of its slashes."""
    return text.lower().startswith("hf:/")


def parse_address(text: str) -> Path:
    found = _ADDRESS.fullmatch(text[len(_ROOT) :].lstrip("/"))
    kind = found["repo"].partition("/")[0] if found else ""
    if kind in _OTHER_KINDS:
        raise UsageError(f"{text} names one of the Hub's {kind}; only its models can be checked.")
    if found and kind != _NO_ORGANIZATION:
        revision = found["revision"] and unquote(found["revision"])
        inner = (found["path"] or "").replace("\\", "/").lstrip("/")
        is_clear = "/" in found["repo"] or revision or not inner  # else the second name is a misspelt repository
        if is_clear and is_inside(inner) and is_inside(revision or ""):
            return Repository(found["repo"], revision).root / inner
    raise UsageError(f"{text} is not an address of the form hf://ORG/REPO[@REVISION][/PATH].")


def is_inside(name: str) -> bool:
    """Tell whether a name stays inside the folder that it is joined to."""
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.is_absolute() and ".." not in path.parts and name.isprintable()


def is_repository_id(text: str) -> bool:
    return re.fullmatch(f"{_NAME}/{_NAME}", text, re.ASCII) is not None


def address_of_page(url: str) -> str | None:
    """Turn the URL of a repository's page on the Hub into its address."""
    found = _WEB_PAGE.match(url)
    if found is None:
        return None
    return SCHEME + found["repo"]


def is_remote(path: Path) -> bool:
    return path.parts[:1] == (_ROOT,)


def repository_of(path: Path) -> Repository:
    _, organization, versioned_name = path.parts[:3]
    name, _, revision = versioned_name.partition("@")
    return Repository(f"{organization}/{name}".removeprefix(f"{_NO_ORGANIZATION}/"), unquote(revision) or None)


def spelled(path: Path) -> str:
    """Write a path or an address as the user would."""
    if is_remote(path):
        return SCHEME + "/".join(path.parts[1:]).removeprefix(f"{_NO_ORGANIZATION}/")
    return path.as_posix()
