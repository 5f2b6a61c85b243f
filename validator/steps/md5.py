"""What the step does for either format: pick the tensors, hash them, and report."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from validator.report import Finding, StepResult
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


def digest(parts: Iterable[Any]) -> str:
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
    """Compare a sample of the named candidates. `known` mismatches were found without reading any data.

    The `uncompared` have no bytes to be compared with, and a note that says why.
    """
    seed = config.random_seed
    if seed is None:
        names = "\n".join(sorted(name for name, _ in candidates))
        seed = int(digest([names.encode(errors="replace")])[:8], 16)
    ordered = sorted(candidates, key=lambda candidate: candidate[0])
    sampled = len(ordered) > config.max_samples
    if sampled:
        ordered = [ordered[i] for i in sorted(random.Random(seed).sample(range(len(ordered)), config.max_samples))]
    failed = {mismatch.name for mismatch in known}
    outcomes = [
        (name, compare(candidate)) for name, candidate in ordered if name not in failed and name not in uncompared
    ]
    mismatches = [*known, *(mismatch for _, mismatch in outcomes if mismatch)]
    patterns = [*config.exclude, *config.nodes_to_exclude]
    found = [*findings, *(mismatch.finding for mismatch in mismatches)]
    if sampled:
        message = f"{len(ordered)} of {len(candidates)} tensors were hashed, picked with seed {seed}"
        found.append(rules.EXCLUDED_TENSORS_SAMPLED.at("quant config", message))
    facts = {
        "candidate_count": len(candidates),
        "checked_count": sum(name not in uncompared or name in failed for name, _ in ordered),
        "sampled": sampled,
        "max_samples": config.max_samples,
        "random_seed": seed,
        "exclude_patterns": patterns,
        "matched_samples": [name for name, mismatch in outcomes if mismatch is None],
        "mismatches": [
            {
                "name": m.name,
                "reason": m.reason,
                **dict(zip(("source_md5", "output_md5"), m.digests or (), strict=False)),
            }
            for m in mismatches
        ],
        "external_data_missing": list(data_missing),
    }
    return StepResult("md5", tuple(found), facts)


def unmatched(patterns: Sequence[str], anything_matched: bool) -> list[Finding]:
    """Findings for the rules that matched nothing: an error if that is all of them, since nothing was checked."""
    if not patterns:
        return []
    if anything_matched:
        return [
            rules.EXCLUDE_RULE_UNUSED.at(pattern, "this rule matches nothing in the source") for pattern in patterns
        ]
    message = f"no tensor or node of the source matches {', '.join(patterns)}, so nothing was compared"
    return [rules.EXCLUDE_RULES_MATCH_NOTHING.at("quant config", message)]
