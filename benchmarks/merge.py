"""How long `rig report` takes on a sweep of 1,000 cells, against only parsing their report.json files."""

import contextlib
import io
import json
import shutil
import tempfile
import time
from pathlib import Path

import rig
from rig.cli.main import main
from rig.config.sweep import expand
from rig.search import manifest

CELLS = 1000


def measure(home: Path) -> None:
    """Every cell is a copy of one real run: 3 ranks that part in step 3 of 200."""
    rig.run(scenario="rank_drift", steps=200, out=home / "run")
    sweep = manifest.SweepFolder(home / "sweep")
    began = time.perf_counter()
    wanted = manifest.describe(expand(["+scenario=rank_drift", f"seed=range({CELLS})"]))
    print(f"composing {CELLS:,} cells: {time.perf_counter() - began:.2f} s")
    with sweep.opened(wanted):
        for cell in wanted.cells:
            sweep.cell(cell).path.mkdir()
            shutil.copy(home / "run/report.json", sweep.cell(cell).report)
    began = time.perf_counter()
    for cell in wanted.cells:
        json.loads(sweep.cell(cell).report.read_bytes())
    baseline = time.perf_counter() - began
    with contextlib.redirect_stdout(io.StringIO()):
        main(["report", str(sweep.path)])
    merging = time.perf_counter() - began - baseline
    size = (sweep.path / "report.html").stat().st_size / 1e6
    print(
        f"json.loads: {baseline:.2f} s   rig report: {merging:.2f} s ({merging / baseline:.1f}x)   page: {size:.1f} MB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch))
