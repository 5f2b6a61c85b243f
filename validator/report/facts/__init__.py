"""The figures that each step reports beside its findings: a module and a frozen dataclass for each step.

A field's name is its JSON key, and its annotation is all that writing and reading need. To add a fact, add a field:

    checked_count: int = 0                    # always written
    gguf_version: int | None = None           # left out of the JSON while it is None
    bits_per_weight: float | None = nullable()  # written as null while it is None

A field holds a bool, int, float, str or enum, another `Record`, or a `tuple[X, ...]` or `Mapping[str, X]` of those.
Every field has a default, because a saved report may lack any key. A new step's class also gets a line in `by_step`.
"""
