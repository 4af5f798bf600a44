"""A full or stalled file system under the run's folder costs the verdict, and never the training."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rig
from rig.launch import verdicts
from tests.clusters.needs import need, wait_until
from tests.toys import Net
from tests.watch.test_as_usual import TORCHRUN
from tests.watch.test_inside import train

IMPATIENT = """
from rig.launch.supervisors import joined
from rig.launch.watch import backend
joined.LOST_SECONDS = backend.FOLDER_TIMEOUT_SECONDS = 1
"""
RIG = f"{IMPATIENT}\nimport sys; from rig.cli.main import main; sys.exit(main(sys.argv[2:]))"


@pytest.fixture
def stalling(tmp_path):
    """The variables with which the folders `out*` stall while the file `stalled` exists."""
    need(shutil.which("cc"), "a stalled mount is imitated by a preloaded library, which needs cc")
    source, library = Path(__file__).with_name("stalling.c"), tmp_path / "stalling.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": str(library), "STALL_FOLDER": f"{tmp_path}/out", "STALL_FLAG": f"{tmp_path}/stalled"}


def test_a_stalled_mount_blocks_neither_the_script_nor_a_signal_to_it(start, stalling, tmp_path):
    (tmp_path / "waits.py").write_text(
        "import pathlib, signal, time, train\n"
        "signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path('signalled').touch())\n"
        "train.train()\n"
        "while not pathlib.Path('signalled').exists(): time.sleep(0.05)\n"
    )
    arguments = ("waits.py", "--out", "saved", "--do", "step == 2 and Path('stalled').touch()")
    watched = start(*arguments, launcher=("-c", RIG), **stalling)
    wait_until((tmp_path / "saved").exists, 100)
    watched.process.send_signal(signal.SIGUSR1)
    assert (watched.wait().process.returncode, watched.report.verdict) == (3, "incomplete")
    assert "has not answered for 1 s" in watched.stderr


def test_a_block_ends_on_a_stalled_mount_and_one_that_recovers_loses_nothing(stalling, tmp_path):
    program = f"""{IMPATIENT}
import pathlib, rig, torch
flag, model = pathlib.Path("stalled"), torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for recovers in True, False:
    backend.FOLDER_TIMEOUT_SECONDS = 30 if recovers else 1
    with rig.watch(out=f"out-{{recovers}}") as watch:
        for step in range(6):
            optimizer.zero_grad(); model(torch.randn(3, 2)).sum().backward(); optimizer.step()
            if step == 1: flag.touch()
            if step == 4 and recovers: flag.unlink()
    print(watch.report.verdict, watch.report.run.steps if recovers else watch.report.findings[0].code)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | stalling, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.split()) == (0, ["pass", "6", "incomplete", "run.evidence-missing"]), done


def test_under_torchrun_a_full_quota_ends_no_rank_even_with_a_timeout(start, tmp_path):
    (tmp_path / "impatient.py").write_text(RIG)
    (tmp_path / "slow.py").write_text(
        "import os, pathlib, time, torch, train\n"
        "train.train()\n"
        "pathlib.Path(f'trained-{os.environ[\"RANK\"]}').touch()\n"
        "while not os.path.exists('go'): torch.nn.Linear(1, 1)(torch.ones(1)); time.sleep(0.02)\n"
        "for _ in range(400 * int(os.environ['RANK'] == '0')): torch.nn.Linear(1, 1)(torch.ones(1)); time.sleep(0.02)\n"
        "pathlib.Path(f'ended-{os.environ[\"RANK\"]}').touch()\n"
    )
    watched = start("--timeout", 7, "slow.py", launcher=(*TORCHRUN, "--", "impatient.py"))
    wait_until(lambda: len(list(tmp_path.glob("trained-*"))) == 2, 100)
    for process in watched.survivors():
        process.rlimit(resource.RLIMIT_FSIZE, (0, 0))
    (tmp_path / "go").touch()
    watched.wait()
    assert sorted(path.name for path in tmp_path.glob("ended-*")) == ["ended-0", "ended-1"]
    assert (watched.process.returncode != 0, watched.report.exit_code) == (True, 3)
    assert f"Not all evidence could be written to {watched.out}: File too large" in watched.stderr
    assert "the rig itself failed" not in watched.stderr


def test_a_launch_that_cannot_make_its_files_does_not_leave_the_pass_to_an_earlier_one(watch, tmp_path):
    do = "launch or Path('out-0/attempt-1').touch(); launch and Path(f'trained-{step}').touch()"
    watched = watch("train.py", "--start", "fork", "--launches", 2, "--do", do)
    assert (watched.outcome, (tmp_path / "trained-5").exists()) == (
        (3, [("warning", "run.evidence-missing", None)]),
        True,
    )
    assert "Traceback" not in watched.stderr
    (watched.out / "report.json").unlink()
    assert watched.report.verdict == "incomplete"


def test_a_pass_that_cannot_be_stored_is_no_pass_and_raises_nothing(tmp_path, monkeypatch):
    def full(path, content):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with rig.watch(out=tmp_path) as watch:
        train(Net())
        monkeypatch.setattr(verdicts, "write_atomically", full)
    assert (watch.report.exit_code, "Disk quota exceeded" in watch.report.findings[0].message) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["-m", "rig", "watch", "empty.py"], 3), (["-m", "rig", "watch", "absent.py"], 2), (["block.py"], 0)],
)
def test_a_full_stderr_changes_no_exit_code(arguments, status, tmp_path):
    (tmp_path / "empty.py").touch()
    (tmp_path / "block.py").write_text("import rig\nwith rig.watch(): pass")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, stderr=full)
    assert done.returncode == status
