"""Rules of the `reports` step, which merges saved reports."""

from validator.report import Rule, Severity

SHARD_MISSING = Rule(
    "shard_missing",
    Severity.ERROR,
    "The report of a shard is missing from a merge.",
    "The models of that shard have no verdict: its job crashed, was cancelled or did not upload its report.",
    "Run the shard's job again, and give each shard's report its own artifact name and folder.",
)
