"""Which open files keep `--fail-fast` from killing a rank, and for how long."""

import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from rig.launch import open_writes
from rig.launch.open_writes import WriteMonitor
from rig.launch.processes import Rank, is_suspended
from rig.store.folder import RunFolder


@contextmanager
def holding(out, name, mode):
    """A rank of the run in the folder `out`."""
    (path := out / name).parent.mkdir(parents=True, exist_ok=True)
    code = f"file = open({str(path)!r}, {mode!r}); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-S", "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield Rank(process, RunFolder(out).rank(0, 0))
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("name", "mode", "waits"),
    [
        ("a.pt", "wb", True),
        ("a.npz", "w+b", True),
        ("a.pt", "ab", False),
        ("a.db", "w+b", False),
        ("a.csv", "w", False),
        ("a.lock", "w", False),
        ("attempt-0/rank-1/a", "w", False),
        ("spool/a", "w", False),
    ],
)
def test_a_rank_is_suspended_unless_it_is_writing_a_file(name, mode, waits, tmp_path):
    with holding(tmp_path, name, mode) as rank:
        assert WriteMonitor(60, tmp_path / "spool").may_stop([rank]) == is_suspended(rank.process) == (not waits)


def test_a_file_that_stays_open_delays_the_end_only_so_long(tmp_path, capfd):
    monitor = WriteMonitor(0, None)
    with holding(tmp_path, "a.pt", "wb") as rank:
        assert [monitor.may_stop([rank]) for _ in range(2)] == [False, True]
    assert "a.pt is still open, and may be left half written" in capfd.readouterr().err


def test_a_rank_that_does_not_stop_may_be_opening_a_file_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(open_writes, "_FREEZE_SECONDS", 0.05)
    monitor = WriteMonitor(0, None)
    with holding(tmp_path, "a.csv", "w") as other, holding(tmp_path, "b.csv", "w") as busy:
        busy.process = SimpleNamespace(pid=busy.process.pid, send_signal=lambda number: None)
        assert not monitor.may_stop([other, busy])
        assert not is_suspended(other.process)
        assert monitor.may_stop([other, busy])


def test_a_rank_that_has_just_exited_is_not_waited_for(tmp_path):
    with holding(tmp_path, "a.pt", "wb") as rank:
        pass
    assert WriteMonitor(60, None).may_stop([rank])
