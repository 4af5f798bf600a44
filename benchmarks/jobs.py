"""Starts `scripts/endless.py` under the rig, for the benchmarks of large and long jobs."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
SCRIPT = Path(__file__).parent / "scripts/endless.py"
RIG = [sys.executable, "-m", "rig"]
WATCH = [*RIG, "watch", "--out", "out"]


def on_two_nodes(ranks: int) -> list[object]:
    """What to put before a command, for a task of it to run for each rank. The test cluster needs root."""
    return [ROOT / "slurm/test_cluster.sh", "run", "srun", "--overcommit", "--nodes=2", f"--ntasks={ranks}"]


@dataclass
class Job:
    process: subprocess.Popen[bytes]
    home: Path

    @property
    def out(self) -> Path:
        return self.home / "out"

    @property
    def temporary(self) -> Path:
        return self.home / "tmp"

    def processes(self) -> list[psutil.Process]:
        try:
            return [first := psutil.Process(self.process.pid), *first.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def output(self) -> str:
        return (self.home / "log").read_text(errors="replace")


@contextlib.contextmanager
def started(command: Sequence[object]) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as name:
        (temporary := (home := Path(name).resolve()) / "tmp").mkdir()
        variables = {"TMPDIR": str(temporary), "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        with (home / "log").open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(list(map(str, command)), cwd=home, env=os.environ | variables, **streams)
        try:
            yield Job(process, home)
        finally:
            process.terminate()
            process.wait()
