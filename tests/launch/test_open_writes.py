"""Which open files keep `--fail-fast` from killing a rank, and for how long."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from rig.launch.open_writes import WriteMonitor
from rig.launch.processes import Rank, is_suspended
from rig.store.folder import RankFolder


@contextmanager
def holding(path, mode):
    path.parent.mkdir(exist_ok=True)
    code = f"file = open({str(path)!r}, {mode!r}); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-S", "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield Rank(process, RankFolder(path.parent))
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("name", "mode", "waits"),
    [("a.pt", "wb", True), ("a.pt", "ab", False), ("a.db", "w+b", False), ("a.csv", "w", False), ("out/a", "w", False)],
)
def test_a_rank_is_suspended_unless_it_is_writing_a_file(name, mode, waits, tmp_path):
    with holding(tmp_path / name, mode) as rank:
        assert WriteMonitor(60, [tmp_path / "out"]).may_stop([rank]) == is_suspended(rank.process) == (not waits)


def test_a_file_that_stays_open_delays_the_end_only_so_long(tmp_path, capfd):
    monitor = WriteMonitor(0, [])
    with holding(tmp_path / "a.pt", "wb") as rank:
        assert [monitor.may_stop([rank]) for _ in range(2)] == [False, True]
    assert "a.pt is still open, and may be left half written" in capfd.readouterr().err
