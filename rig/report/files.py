"""Writes the report.json, report.html and junit.xml of a summary."""

import os
from pathlib import Path

from rig.errors import UsageError
from rig.report import junit, page
from rig.report.model import load_report
from rig.report.summary import FORMAT, Merged, Summary
from rig.report.wording import SIGNATURE
from rig.store import loading
from rig.store.folder import RunFolder, encode, write_atomically

_HEAD_BYTES = 300


class InTheWay(UsageError):
    """Another program's file has the name of one of the rig's files."""


def write(summary: Summary, destination: Path) -> Path:
    """Returns the page's path. Only a run's launcher writes the report.json in that run's folder."""
    folder = RunFolder(destination)
    in_place = os.path.realpath(destination) == os.path.realpath(summary.path)
    if not in_place:
        if os.path.lexists(folder.plan) or os.path.lexists(folder.manifest):
            raise UsageError(f"--to: {folder.path} holds another run. Choose another folder.")
        require_room(destination)
    if not (summary.alone and in_place):
        _require_own_report(folder.report)
    destination.mkdir(parents=True, exist_ok=True)
    if not summary.alone:
        write_atomically(folder.report, encode(summary.as_json()))
    elif not in_place:
        write_atomically(folder.report, encode(summary.entries[0].report))
    require_room(destination)  # only now, so that a sweep never keeps a stale verdict
    write_atomically(folder.junit, junit.render(summary))
    write_atomically(folder.page, page.render(summary).encode())
    return folder.page


def require_room(destination: Path) -> None:
    """Other tools call their files report.html and junit.xml too."""
    folder = RunFolder(destination)
    for path in (folder.page, folder.junit):
        if os.path.lexists(path) and not (path.is_file() and _is_signed(path)):
            raise _in_the_way(path)


def _is_signed(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(_HEAD_BYTES)


def _require_own_report(path: Path) -> None:
    try:
        if loading.holds(path, Merged):
            loading.load(path, Merged, FORMAT, "a merged report", loading.MAX_REPORT_BYTES)
        elif os.path.lexists(path) and not os.path.lexists(RunFolder(path.parent).manifest):  # a sweep's may be damaged
            load_report(path)
    except loading.NewerFormat:
        raise
    except UsageError:
        raise _in_the_way(path) from None


def _in_the_way(path: Path) -> InTheWay:
    return InTheWay(f"the rig did not write {path}, and will not overwrite it. Move it, or choose another folder.")
