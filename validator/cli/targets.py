"""`quantvet targets`."""

from __future__ import annotations

import click

from validator.cli.streams import emit
from validator.plan.config.layers import unknown_target
from validator.profiles import TARGETS, Limit, Profile, load_profile
from validator.system.errors import UsageError

_BASIS = {True: "measured", False: "read in its documents"}


@click.command()
@click.argument("name", required=False)
def targets(name: str | None) -> int:
    """List the runtimes that --target takes.

    With a NAME, list that runtime's limits and their sources.
    """
    if name is None:
        emit(_table([load_profile(each) for each in TARGETS]))
    elif cause := unknown_target(name):
        raise UsageError(f"`{name}` {cause}")
    else:
        profile = load_profile(name)
        emit("\n\n".join(_paragraph(profile, limit) for limit in profile.limits))
    return 0


def _table(profiles: list[Profile]) -> str:
    rows = [(each.name, each.title, each.versions, _BASIS[each.tested]) for each in profiles]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _paragraph(profile: Profile, limit: Limit) -> str:
    return (
        f"{profile.title} {limit.says}.\n"
        f"  Otherwise: {limit.effect}\n"
        f"  Versions:  {limit.versions}, {_BASIS[limit.measured]}\n"
        f"  Source:    {limit.source}\n"
        f"  Fix:       {limit.fix}"
    )
