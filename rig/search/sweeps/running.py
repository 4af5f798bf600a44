"""Runs a sweep's cells on this machine, one after the other."""

import traceback
from collections.abc import Callable
from dataclasses import replace

from rig.config.schema import Launcher
from rig.errors import UsageError
from rig.launch import interrupts, outside, plans, verdicts
from rig.launch.workload import Caller
from rig.report.model import Report
from rig.search import local
from rig.search.sweeps import merging
from rig.search.sweeps.manifest import Cell, SweepFolder


def run_all(
    sweep: SweepFolder, cells: list[Cell], launcher: Launcher, ended: Callable[[Cell, Report], None], progress: bool
) -> None:
    with interrupts.deferred() as arrived:
        if cells:
            merging.begin(sweep, cells)
        for cell in cells:
            if arrived:
                return
            sweep.clear(cell)
            ended(cell, run_cell(sweep, cell, launcher, progress))


def run_cell(sweep: SweepFolder, cell: Cell, launcher: Launcher, progress: bool) -> Report:
    """Whatever goes wrong ends in this cell's report, so that the others go on."""
    config, folder = replace(sweep.config(cell), launcher=launcher), sweep.cell(cell)
    try:
        return local.run(config, None, Caller(progress))
    except UsageError as error:
        report = replace(verdicts.unstarted(folder, plans.plan(config), str(error)), refused=True)
    except Exception:
        report = verdicts.without_verdict(folder, plans.plan(config), "run.rig-failed", traceback.format_exc())
    if (place := outside.find()) is None or place.rank == 0:
        folder.path.mkdir(exist_ok=True)
        verdicts.store(folder, report)
    return report
