"""Trouble from outside, at any moment: never a pass, never a hang, and the evidence so far still reads."""

import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rig.checks import judge
from rig.store.folder import RunFolder
from rig.store.run import StoredRun
from tests.clusters.needs import need
from tests.launch.test_endings import Troubled, living
from tests.toys import TwoOptimizers, my_rank


class Struck(Troubled):
    def __init__(self, seed, number, pids):
        super().__init__("nothing", pids)
        self.rank, self.delay, self.number = seed % 2, random.Random(seed).uniform(0, 0.6) ** 2, number

    def model(self):
        model = super().model()
        if my_rank() == self.rank:
            threading.Timer(self.delay, os.kill, (os.getpid(), self.number)).start()
        return model


@pytest.mark.parametrize(
    ("seed", "number"), [*((seed, signal.SIGKILL) for seed in range(6)), (6, signal.SIGSTOP), (7, signal.SIGSTOP)]
)
def test_a_rank_is_killed_or_stopped_at_a_random_moment(seed, number, run, tmp_path):
    report = run(Struck(seed, number, tmp_path), steps=10**6, timeout=3 if number == signal.SIGSTOP else 600)
    first = report.findings[0]
    assert (report.exit_code, first.code, first.ranks) == (3, "run.killed", [seed % 2]), str(report)
    assert living(tmp_path) == []
    folder = RunFolder(Path(report.run.out))
    assert judge.judge(StoredRun.open(folder)) == report


class Filling(TwoOptimizers):
    def __init__(self, disk):
        self.disk = disk

    def after_backward(self):
        if self.step == 3 and my_rank() == 0:
            subprocess.run(["dd", "if=/dev/zero", f"of={self.disk}/filler"], check=False, capture_output=True)


@pytest.mark.parametrize("watched", [False, True])
def test_a_full_disk(watched, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=1m none {disk}"
    need(subprocess.run([*private, mount], capture_output=True).returncode == 0, "a small disk needs a mount namespace")
    arguments = f"workload._target_={__name__}.Filling +workload.disk={disk} steps=40 out={disk}/out"
    if watched:
        fill = f"step == 3 and os.system('dd if=/dev/zero of={disk}/filler')"
        arguments = f'watch --out {disk}/out tests/watch/scripts/train.py --steps 40 --out {tmp_path}/end --do "{fill}"'
    rig = f"{sys.executable} -m rig"
    script = f"{mount}; {rig} {arguments}; echo $?; {rig} report {disk}/out --to {tmp_path}/page; echo $?"
    done = subprocess.run([*private, script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert [line for line in done.stdout.splitlines() if line.isdigit()] == ["3", "3"], done
    assert "beyond" in done.stdout  # what was compared before
    assert "the rig itself failed" not in done.stderr
    assert (tmp_path / "end").exists() == watched  # the script trained on
