"""Rules of the `reports` step, which merges saved reports."""

from validator.report import Rule, Severity
from validator.report.names import SHARD_MISSING_ID

SHARD_MISSING = Rule(
    SHARD_MISSING_ID,
    Severity.ERROR,
    "The report of a shard is missing from a merge.",
    "The models of that shard have no verdict: its job crashed, was cancelled or did not upload its report.",
    "Run the shard's job again, and give each shard's report its own artifact name and folder.",
)

SHARDS_DISAGREE = Rule(
    "shards_disagree",
    Severity.ERROR,
    "The shards of a merge did not divide the same models.",
    "Each shard works out its share alone. If they saw different files, or only some had the list of changes, "
    "a model can be in no share at all.",
    "Run all shards again, on one commit and with the same inputs.",
)
