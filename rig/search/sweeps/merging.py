"""Reads a run, a sweep or a tree of folders with runs into one summary."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from rig.errors import UsageError
from rig.launch import plans, verdicts
from rig.report import files
from rig.report.model import Report
from rig.report.summary import Entry, Merged, Summary
from rig.search.manifest import ALONE, Cell, SweepFolder
from rig.search.slurm import reasons
from rig.store import loading
from rig.store.folder import RENDEZVOUS_PREFIX, RunFolder
from rig.store.records import Plan

_DEEPEST = 6  # so that naming a home folder by mistake does not read a whole disk


def read(path: Path) -> Summary:
    """Nothing is written."""
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long.
        raise UsageError(f"{path} is not a folder. Name the `out` of a run or of a sweep.")
    if os.path.lexists(SweepFolder(path).manifest):
        return of_sweep(SweepFolder(path), store_reasons=False)
    if _is_run(path):
        return Summary(path, [Entry(ALONE, {}, verdicts.live(RunFolder(path)))], alone=True)
    if not (entries := _of_tree(path, (path.resolve(),))):
        raise UsageError(f"{path} holds no run and no sweep. Name the `out` of one, or the folder above several.")
    return Summary(path, entries)


def of_sweep(sweep: SweepFolder, *, store_reasons: bool) -> Summary:
    """With `store_reasons`, store why Slurm ended a cell, since squeue lists an ended job only briefly."""
    cells = sweep.load().cells
    reports = {index: _of_cell(sweep, cell) for index, cell in enumerate(cells)}
    for index, report in reasons.explain(sweep, reports).items():
        reports[index], folder = report, sweep.cell(cells[index])
        if store_reasons and report.final and _may_replace(folder):
            folder.path.mkdir(exist_ok=True)
            verdicts.store(folder, report)
    entries = [Entry(cell.folder, cell.settings, reports[index]) for index, cell in enumerate(cells)]
    return Summary(sweep.path, entries, alone=cells[0].folder == ALONE)


def begin(sweep: SweepFolder, cells: Iterable[Cell]) -> None:
    """Mark these cells as not started, and replace the merged report, so that no stale verdict remains."""
    for cell in cells:
        sweep.mark_waiting(cell)
    sweep.jobs.unlink(missing_ok=True)
    files.write(of_sweep(sweep, store_reasons=False), sweep.path)


def _may_replace(folder: RunFolder) -> bool:
    """False for a verdict that was stored meanwhile, and for a file that this release cannot read."""
    try:
        stored = verdicts.stored(folder)
    except UsageError:
        return not os.path.lexists(folder.report)
    return not stored.final or stored.verdict == "incomplete"


def _of_cell(sweep: SweepFolder, cell: Cell) -> Report:
    folder = sweep.cell(cell)
    try:
        return verdicts.current(folder)
    except loading.NewerFormat:
        raise
    except UsageError as error:
        reason = str(error) if _is_run(folder.path) else "The run left no result."
        return verdicts.pending(folder, plans.plan(sweep.config(cell)), reason)


def _of_tree(path: Path, parents: tuple[Path, ...]) -> list[Entry]:
    """Empty if there is no run below. `parents` holds this folder and those above, to skip links to them."""
    children = [child for child in sorted(path.iterdir()) if child.is_dir() and not child.name.startswith(".")]
    entries = [entry for child in children if child.resolve() not in parents for entry in _of_child(child, parents)]
    # A folder whose runs are all damaged counts too. One that holds only another program's empty folders does not.
    runs = any(entry.report.run.id for entry in entries)
    begun = len(parents) > 1 and any(os.path.lexists(RunFolder(child).plan) for child in children)
    return entries if runs or begun else []


def _of_child(path: Path, parents: tuple[Path, ...]) -> Iterator[Entry]:
    """An empty folder stands for a run that was expected and never began."""
    below: list[Entry] = []
    try:
        if os.path.lexists(SweepFolder(path).manifest):
            below = of_sweep(SweepFolder(path), store_reasons=False).entries
        elif _is_run(path):
            yield Entry(path.name, {}, verdicts.live(RunFolder(path)))
        elif all(each.name.startswith(RENDEZVOUS_PREFIX) for each in path.iterdir()):
            yield _unknown(path, "The run left no result.")
        elif len(parents) < _DEEPEST:
            below = _of_tree(path, (*parents, path.resolve()))
    except (UsageError, OSError) as error:
        yield _unknown(path, str(error))
    yield from (replace(entry, folder=str(Path(path.name, entry.folder))) for entry in below)


def _unknown(path: Path, reason: str) -> Entry:
    plan = Plan(run_id="", name=path.name, ranks=0, strategy="unknown", world_size=0, device="", dtype="")
    return Entry(path.name, {}, verdicts.pending(RunFolder(path), plan, reason))


def _is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return os.path.lexists(folder.plan) or (os.path.lexists(folder.report) and not loading.holds(folder.report, Merged))
