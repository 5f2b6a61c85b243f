"""`quantvet verify`."""

from __future__ import annotations

import click

from validator.api.receipts import load_receipt
from validator.cli.streams import emit, inert
from validator.report import plural
from validator.system.errors import UsageError
from validator.system.paths import typed_path


@click.command()
@click.argument("receipt")
@click.argument("folder", required=False)
def verify(receipt: str, folder: str | None) -> int:
    """Hold a folder to a receipt from `check --receipt`.

    Exits with 0 only if every file has its digest and the recorded status is success. FOLDER is by default the
    receipt's own. Anybody can write a receipt, so check its signature too.
    """
    path = typed_path(receipt)
    stated = load_receipt(path)
    place = path.parent if folder is None else typed_path(folder)
    if not place.is_dir():
        raise UsageError(f"{place.as_posix()} is not a folder.")
    root = stated.root_in(place)
    if faults := list(stated.faults(root)):
        emit("\n".join(map(inert, [*(f"  {fault}" for fault in faults), f"NOT VERIFIED: {root.as_posix()}"])))
        return 1
    emit(
        inert(f"VERIFIED: {plural(len(stated.digests), 'file')} in {root.as_posix()}, checked with the status success")
    )
    return 0
