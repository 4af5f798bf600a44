"""The private commands that the sbatch scripts call: `clear SWEEP CELL`, `run SWEEP CELL` and `report SWEEP`."""

from pathlib import Path

from rig.cli.report import present
from rig.launch import outside
from rig.report import terminal
from rig.search.manifest import SweepFolder
from rig.search.sweeps import merging, running


def main(action: str, path: str, index: str = "0") -> int:
    sweep = SweepFolder(Path(path))
    if action == "report":
        return present(merging.of_sweep(sweep, store_reasons=True), sweep.path)
    cell = sweep.load().cells[int(index)]
    if action == "clear":
        sweep.clear(cell)
        return 0
    report = running.run_cell(sweep, cell, "local", progress=False)
    if (place := outside.find()) is None or place.rank == 0:
        terminal.show(report)
    return report.exit_code
