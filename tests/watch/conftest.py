import itertools
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from rig.launch import verdicts
from rig.store.folder import RunFolder
from rig.store.reader import latest_step
from tests.clusters.needs import wait_until
from tests.toys import roots

SCRIPTS = Path(__file__).parent / "scripts"


@dataclass
class Watched:
    process: subprocess.Popen
    out: Path
    stdout: str = ""
    stderr: str = ""

    @property
    def report(self):
        return verdicts.current(RunFolder(self.out))

    @property
    def outcome(self):
        return self.process.returncode, roots(self.report)

    def wait(self):
        self.stdout, self.stderr = self.process.communicate()
        print(self.stdout, self.stderr)
        wait_until(lambda: not self.survivors(), 10)
        return self

    def await_step(self, step, ranks=2):
        journals = [RunFolder(self.out).rank(0, rank).journal for rank in range(ranks)]
        wait_until(lambda: min(map(latest_step, journals)) >= step, 120)

    def survivors(self):
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get("WATCH_TEST") == str(self.out)]


def heed_ctrl_c():
    """A shell's background job inherits SIGINT as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def start(tmp_path):
    """Starts `rig watch ARGUMENTS` in `tmp_path`, which holds the scripts."""
    shutil.copytree(SCRIPTS, tmp_path, dirs_exist_ok=True)
    numbers, started = itertools.count(), []

    def start(*arguments, launcher=("-m",), **variables):
        out = tmp_path / f"out-{next(numbers)}"
        command = [sys.executable, *launcher, "rig", "watch", "--out", out, *map(str, arguments)]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "WATCH_TEST": str(out), **variables}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, preexec_fn=heed_ctrl_c, **pipes)
        started.append(Watched(process, out))
        return started[-1]

    yield start
    for watched in started:
        watched.process.kill()


@pytest.fixture
def watch(start):
    return lambda *arguments, **options: start(*arguments, **options).wait()
