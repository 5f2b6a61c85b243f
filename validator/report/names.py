"""The ids of the steps."""

from enum import StrEnum

# The one step of the entry that stands, in a merged report, for the shards that never arrived.
MERGE_STEP = "reports"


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
