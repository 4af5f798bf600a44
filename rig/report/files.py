"""Writes a summary's files."""

import os
from pathlib import Path

from rig.errors import UsageError
from rig.journal.folder import RunFolder, encode, write_atomically
from rig.report import junit, page, storage
from rig.report.summary import FORMAT, Merged, Summary, is_summary


def write(summary: Summary, destination: Path) -> Path:
    """Returns the page. A run's own report.json belongs to its launcher, and is never touched."""
    folder = RunFolder(destination)
    at_home = os.path.realpath(destination) == os.path.realpath(summary.path)
    if not at_home and os.path.lexists(folder.plan):
        raise UsageError(f"--to: {destination} holds another run. Choose another folder.")
    if not (summary.alone and at_home):
        _require_not_newer(folder.report)
    destination.mkdir(parents=True, exist_ok=True)
    if not summary.alone:
        write_atomically(folder.report, encode(summary.as_json()))
    elif not at_home:
        write_atomically(folder.report, encode(summary.entries[0].report))
    write_atomically(folder.junit, junit.render(summary))
    write_atomically(folder.page, page.render(summary).encode())
    return folder.page


def _require_not_newer(path: Path) -> None:
    if is_summary(path):
        storage.load(path, Merged, FORMAT, "a merged report")
