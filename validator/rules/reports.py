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
    "The shards or parts of a merge are not those of one run.",
    "Each shard works out its share alone. If they had different files, settings or versions, or only some had the "
    "list of changes, a model or a tensor can be in no share at all.",
    "Run all shards again, on one commit and with the same inputs.",
)
