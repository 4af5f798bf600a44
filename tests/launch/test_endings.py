"""A rank that raises, dies or stalls ends the run, and leaves no process."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.toys import Toy, my_rank, roots

ROOT = Path(__file__).parents[2]


def fail():
    raise ValueError("the data is bad")


FAULTS = {
    "raise": fail,
    "sys.exit": lambda: sys.exit(0),
    "segfault": lambda: ctypes.string_at(0),
    "exit 7": lambda: os._exit(7),
    "exit 0": lambda: os._exit(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "sleep": lambda: time.sleep(600),
    "nothing": lambda: None,
}


class Troubled(Toy):
    """Each rank starts a process of its own, in another session, and writes down both ids."""

    def __init__(self, fault, pids):
        self.fault, self.pids = fault, Path(pids)

    def model(self):
        orphan = subprocess.Popen(["sleep", "600"], start_new_session=True)
        for pid in (os.getpid(), os.getppid(), orphan.pid):
            (self.pids / f"{'server' if pid == os.getppid() else 'rank'}-{pid}").touch()
        return super().model()

    def zero(self, optimizers):
        super().zero(optimizers)
        if self.step == 2 and my_rank() == 1:
            (self.pids / "reached").touch()
            FAULTS[self.fault]()


def living(pids, kind="rank"):
    found = [int(path.name.partition("-")[2]) for path in pids.glob(f"{kind}-*")]
    assert found
    return [pid for pid in found if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("fault", "code", "exit_code", "says"),
    [
        ("raise", "run.crash", 1, "ValueError: the data is bad"),
        ("sys.exit", "run.crash", 1, "SystemExit"),
        ("segfault", "run.died", 1, "Rank 1 got SIGSEGV at step 2"),
        ("exit 7", "run.died", 1, "Rank 1 exited with status 7"),
        ("exit 0", "run.died", 1, "Rank 1 exited with status 0"),
        ("kill", "run.killed", 3, "Rank 1 got SIGKILL"),
        ("stop", "run.killed", 3, "Rank 1 stayed suspended"),
        ("sleep", "run.stall", 1, "ranks 0, 2: at step 2 (last event: backward)"),
    ],
)
def test_the_first_rank_to_fail_is_named(fault, code, exit_code, says, run, tmp_path):
    report = run(Troubled(fault, tmp_path), world_size=3, timeout=3 if fault in ("stop", "sleep") else 600)
    first = report.findings[0]
    assert [root[1] for root in roots(report)] == [code], str(report)
    assert (first.code, first.ranks, first.step, report.exit_code) == (code, [1], 2, exit_code)
    assert says in first.message
    if fault in ("raise", "segfault", "sleep"):
        assert first.where.startswith("test_endings.py:")
    assert living(tmp_path) == []


def test_a_healthy_run_leaves_nothing_either(run, tmp_path):
    assert run(Troubled("nothing", tmp_path)).verdict == "pass"
    assert living(tmp_path) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_stopped_launcher_takes_its_ranks_with_it(number, tmp_path):
    """Its reader has left too, which must not change the exit code. The sweeps' tests send SIGTERM."""
    target = ["workload._target_=tests.launch.test_endings.Troubled", "+workload.fault=sleep"]
    arguments = [sys.executable, "-m", "rig", *target, f"+workload.pids={tmp_path}", f"out={tmp_path / 'out'}"]

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, cwd=ROOT, preexec_fn=as_in_a_terminal, **pipes) as launcher:
        launcher.stdout.close()
        wait_until(lambda: (tmp_path / "reached").exists() or launcher.poll() is not None)
        launcher.send_signal(number)
        assert launcher.stderr.read() == b""
    wait_until(lambda: not living(tmp_path) and not living(tmp_path, "server"))
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert report["verdict"] == "incomplete"
    assert launcher.returncode == (-number if number == signal.SIGKILL else 3)


def test_a_killed_server_gives_no_verdict_and_is_replaced(run, tmp_path):
    class Patricide(Toy):
        def after_backward(self):
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)

    assert run(Patricide(), strategy="single").verdict == "incomplete"
    assert run(Toy()).verdict == "pass"
