"""Freeing closed models in a process whose automatic garbage collection is off, as the command's is."""

import gc


def free_closed_models(*, survivors: bool = False) -> None:
    """Collect the cycles of a closed model's graph. `survivors` includes a model that an earlier call found open."""
    if not gc.isenabled():
        gc.collect(int(survivors))
