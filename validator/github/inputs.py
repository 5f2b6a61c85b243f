"""The Action's inputs. One that is absent or empty takes its default here, whatever action.yml says."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from validator.api.run import Options
from validator.system.errors import UsageError

COMMENT_POLICIES = ("always", "failure", "never")


@dataclass(frozen=True)
class Inputs:
    options: Options
    reports: tuple[str, ...]
    changed_only: bool
    comment: str
    comment_key: str
    report_dir: Path
    sarif: bool
    token: str = field(repr=False)


@dataclass(frozen=True)
class _Reader:
    environ: Mapping[str, str]

    def text(self, name: str) -> str | None:
        # The runner keeps hyphens. The composite variant uses underscores, since shells may drop other names.
        key = f"INPUT_{name.upper()}"
        return (self.environ.get(key) or self.environ.get(key.replace("-", "_")) or "").strip() or None

    def lines(self, name: str) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, (self.text(name) or "").split("\n"))))

    def choice(self, name: str, *choices: str) -> str:
        """The first choice is the default."""
        value = self.text(name) or choices[0]
        if value.lower() not in choices:
            raise UsageError(f"The input {name} is {value!r}, not one of {', '.join(choices)}.")
        return value.lower()

    def flag(self, name: str) -> bool:
        return self.choice(name, "false", "true") == "true"

    def number(self, name: str, low: float = -math.inf, high: float = math.inf) -> float | None:
        if (value := self.text(name)) is None:
            return None
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise UsageError(f"The input {name} is {value!r}, not a number.")
        if not low <= number <= high:
            raise UsageError(f"The input {name} is {value}, outside the range from {low:g} to {high:g}.")
        return number

    def path(self, name: str) -> str | None:
        value = self.text(name)
        return value and self._relative(value)

    def paths(self, name: str) -> tuple[str, ...]:
        return tuple(map(self._relative, self.lines(name)))

    def _relative(self, path: str) -> str:
        """Reports name files from the workspace. In a list, the runner leaves the host's path on later lines."""
        roots = [self.environ.get("GITHUB_WORKSPACE")]
        if (host := self.environ.get("RUNNER_WORKSPACE")) and not os.path.exists(host):
            roots.append(f"{host}/{host.rpartition('/')[2]}")
        for root in filter(None, roots):
            if Path(path).is_relative_to(root):
                return Path(path).relative_to(root).as_posix()
        return path


def read_token(environ: Mapping[str, str]) -> str:
    return _Reader(environ).text("github-token") or environ.get("GITHUB_TOKEN", "").strip()


def read_inputs(environ: Mapping[str, str]) -> Inputs:
    read = _Reader(environ)
    options = Options(
        paths=read.paths("quantized-model-path"),
        paths_are_quantized=True,
        source=read.path("source-model-path"),
        quant_config=read.text("quant-config"),
        config=read.path("config"),
        source_model_dir=read.path("source-model-dir"),
        quantized_model_dir=read.path("quantized-model-dir"),
        ignore=read.lines("ignore"),
        ignore_rules=tuple(re.findall(r"[^\s,]+", read.text("ignore-rules") or "")),
        strict=read.flag("strict"),
        run=read.flag("run"),
        inputs=read.path("sample-inputs"),
        rtol=read.number("rtol", 0),
        atol=read.number("atol", 0),
        min_sqnr=read.number("min-sqnr"),
        min_cosine=read.number("min-cosine", -1, 1),
        custom_op_library=read.path("custom-op-library"),
        libggml=read.path("libggml"),
        imatrix=read.path("imatrix"),
        shard=read.text("shard"),
        baseline=read.path("baseline"),
        fail_on=read.choice("fail-on", "any", "new"),
    )
    reports = read.paths("reports")
    if reports and (options.paths or options.shard):
        raise UsageError("The input reports publishes saved results, so it excludes quantized-model-path and shard.")
    return Inputs(
        options,
        reports,
        changed_only=read.flag("changed-only"),
        comment=read.choice("comment", *COMMENT_POLICIES),
        comment_key=read.text("comment-key") or "",
        report_dir=Path(read.path("report-dir") or "."),
        sarif=read.flag("sarif"),
        token=read_token(environ),
    )
