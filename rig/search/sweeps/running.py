"""Runs one cell of a sweep, on this machine or in a Slurm task."""

import traceback
from dataclasses import replace

from rig.config.schema import Launcher
from rig.errors import UsageError
from rig.launch import outside, plans, verdicts
from rig.launch.workload import Caller
from rig.report.model import Report
from rig.search import local
from rig.search.manifest import Cell, SweepFolder


def run_cell(sweep: SweepFolder, cell: Cell, launcher: Launcher, progress: bool) -> Report:
    """Any failure is stored in this cell's report, so that the other cells still run."""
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
