"""Keeps the page of a run in progress current."""

import contextlib
import os

from rig.errors import UsageError
from rig.report import files
from rig.report.model import Report
from rig.report.summary import Entry, Summary
from rig.store.folder import RunFolder


def write(folder: RunFolder, report: Report) -> None:
    """Another program's file is left alone, and no failure matters to the run."""
    with contextlib.suppress(OSError, UsageError):
        files.write(Summary(folder.path, [Entry(".", {}, report)], alone=True), folder.path)


def refresh(folder: RunFolder, report: Report) -> None:
    """Replace a page that was written before the run had its verdict."""
    if os.path.lexists(folder.page):
        write(folder, report)
