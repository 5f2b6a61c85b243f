"""Step 2, as far as it is the same for every format: pick the excluded tensors, hash them, and report."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from validator.report import Finding, StepName, StepResult
from validator.report.facts.md5 import Md5Facts, TensorMismatch
from validator.rules import md5 as rules
from validator.settings import QuantConfig

NO_RULES = "no exclude rules were given"
Candidate = TypeVar("Candidate")


class Mismatch(NamedTuple):
    name: str
    reason: str
    """`missing_in_output`, `header_mismatch`, `read_error` or `md5_mismatch`."""
    finding: Finding
    digests: tuple[str, str] | None = None
    """The source's MD5, then the quantized model's."""

    @property
    def fact(self) -> TensorMismatch:
        source_md5, output_md5 = self.digests or (None, None)
        return TensorMismatch(name=self.name, reason=self.reason, source_md5=source_md5, output_md5=output_md5)


def digest(parts: Iterable[Any]) -> str:
    """Hash a run of buffers."""
    md5 = hashlib.md5(usedforsecurity=False)
    for part in parts:
        md5.update(part)
    return md5.hexdigest()


def check_sample(
    candidates: Sequence[tuple[str, Candidate]],
    compare: Callable[[Candidate], Mismatch | None],
    config: QuantConfig,
    known: Sequence[Mismatch] = (),
    findings: Sequence[Finding] = (),
    data_missing: Sequence[str] = (),
    uncompared: Collection[str] = (),
) -> StepResult:
    """Compare a sample of the named candidates, and make the step's result.

    `known` mismatches were found without reading any data. The `uncompared` have no bytes to be compared with, and a
    note among `findings` that says why.
    """
    seed = _seed(config, [name for name, _ in candidates])
    picked = _pick(candidates, config.max_samples, seed)
    mismatches = list(known)
    failed = {mismatch.name for mismatch in known}
    checked = [(name, candidate) for name, candidate in picked if name in failed or name not in uncompared]
    matched = []
    for name, candidate in checked:
        if name in failed:
            continue
        if mismatch := compare(candidate):
            mismatches.append(mismatch)
        else:
            matched.append(name)

    facts = Md5Facts(
        candidate_count=len(candidates),
        checked_count=len(checked),
        sampled=len(picked) < len(candidates),
        max_samples=config.max_samples,
        random_seed=seed,
        exclude_patterns=(*config.exclude, *config.nodes_to_exclude),
        matched_samples=tuple(matched),
        mismatches=tuple(mismatch.fact for mismatch in mismatches),
        external_data_missing=tuple(data_missing),
    )
    found = [*findings, *(mismatch.finding for mismatch in mismatches)]
    if facts.sampled:
        message = f"{len(picked)} of {len(candidates)} tensors were hashed, picked with seed {seed}"
        found.append(rules.EXCLUDED_TENSORS_SAMPLED.at("quant config", message))
    return StepResult(StepName.MD5, tuple(found), facts)


def _seed(config: QuantConfig, names: list[str]) -> int:
    """Take the user's seed, or derive one from the names so that a rerun picks the same tensors."""
    if config.random_seed is not None:
        return config.random_seed
    text = "\n".join(sorted(names))
    return int(digest([text.encode(errors="replace")])[:8], 16)


def _pick(candidates: Sequence[tuple[str, Candidate]], most: int, seed: int) -> list[tuple[str, Candidate]]:
    by_name = sorted(candidates, key=lambda candidate: candidate[0])
    if len(by_name) <= most:
        return by_name
    return [by_name[index] for index in sorted(random.Random(seed).sample(range(len(by_name)), most))]


def unmatched(patterns: Sequence[str], anything_matched: bool) -> list[Finding]:
    """Report the rules that matched nothing: an error if that is all of them, since nothing was checked."""
    if not patterns:
        return []
    if anything_matched:
        return [
            rules.EXCLUDE_RULE_UNUSED.at(pattern, "this rule matches nothing in the source") for pattern in patterns
        ]
    message = f"no tensor or node of the source matches {', '.join(patterns)}, so nothing was compared"
    return [rules.EXCLUDE_RULES_MATCH_NOTHING.at("quant config", message)]
