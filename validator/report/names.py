"""The ids of the steps."""

from enum import StrEnum

# The one step of the entry that stands, in a merged report, for what is wrong with its shards.
MERGE_STEP = "reports"
SHARD_MISSING_ID = "shard_missing"


class StepName(StrEnum):
    """A saved report may hold other steps, so `StepResult.step` is plain text."""

    INTEGRITY = "integrity"
    FUZZY = "fuzzy"
    AUXILIARY = "auxiliary"
    METADATA = "metadata"
    MD5 = "md5"
    INVARIANTS = "invariants"
    WEIGHTS = "weights"
    GRAPH = "graph"
    TARGET = "target"
    OUTPUTS = "outputs"
