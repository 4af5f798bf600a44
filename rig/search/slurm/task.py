"""What the sbatch scripts call: `clear SWEEP CELL`, `run SWEEP CELL` and `report SWEEP`. It is not public."""

import sys
from pathlib import Path

from rig.launch import outside
from rig.report import files, matrix, terminal
from rig.search.sweeps import merging, running
from rig.search.sweeps.manifest import SweepFolder


def main(action: str, path: str, index: str = "0") -> int:
    sweep = SweepFolder(Path(path))
    if action == "report":
        summary = merging.of_sweep(sweep, settle=True)
        try:
            page = files.write(summary, sweep.path)
        except files.InTheWay as error:
            print(f"rig: {error}", file=sys.stderr)
            page = None
        terminal.show_text(matrix.render(summary, page))
        return summary.exit_code
    cell = sweep.load().cells[int(index)]
    if action == "clear":
        sweep.clear(cell)
        return 0
    report = running.run_cell(sweep, cell, "local", progress=False)
    if (place := outside.find()) is None or place.rank == 0:
        terminal.show(report)
    return report.exit_code
