"""A start that cannot write its first files is refused, and leaves its folder free."""

import errno
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import rig
from rig.launch import attempts
from rig.launch.execute import execute
from rig.store.folder import RunFolder
from tests.launch.test_joining import PLAN, Programs
from tests.toys import Toy


@pytest.mark.parametrize("room", [0, 800], ids=["for nothing", "for the plan alone"])
def test_a_watched_script(room, tmp_path, command):
    (tmp_path / "train.py").write_text("print('started')")
    arguments = ["watch", "--out", "deep/run", "train.py"]
    full = subprocess.run(
        [sys.executable, "-B", "-m", "rig", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert (full.returncode, full.stdout, (tmp_path / "deep").exists()) == (2, "", False)
    assert "out: cannot write to" in full.stderr
    assert command(*arguments).stdout == "started\n"


def refuse(monkeypatch, name):
    """Opening works on a full disk, and leaves an empty file."""
    opened = Path.open

    def open_(path, mode="r", *arguments, **keys):
        file = opened(path, mode, *arguments, **keys)
        if name in str(path) and "r" not in mode:
            file.close()
            raise OSError(errno.ENOSPC, "No space left on device")
        return file

    monkeypatch.setattr(Path, "open", open_)


@pytest.mark.parametrize(
    ("name", "hunt"), [("config.yaml", False), ("config.yaml", True), ("ordinary/config.yaml", True)]
)
def test_a_scenario_and_a_hunt(name, hunt, run, tmp_path, monkeypatch):
    refuse(monkeypatch, name)
    with pytest.raises(rig.UsageError, match="No space left"):
        run(Toy(), hunt=hunt, out=tmp_path / "deep/run")
    assert list(tmp_path.iterdir()) == []


def test_a_hunt_that_runs_out_of_room_later_is_incomplete(run, monkeypatch):
    refuse(monkeypatch, "case-0/config.yaml")
    report = run(Toy(), hunt=True)
    assert (report.exit_code, "No space left" in report.findings[0].message) == (3, True)


@pytest.mark.parametrize("name", [".call", "report.json"])
def test_an_outside_launch(name, tmp_path, monkeypatch):
    refuse(monkeypatch, name)
    with pytest.raises(rig.UsageError, match="No space left"):
        execute(Programs(tmp_path / "deep/run", [""], 0))
    assert list(tmp_path.iterdir()) == []


def test_what_was_in_the_folder_stays(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    refuse(monkeypatch, "report.json")
    with pytest.raises(rig.UsageError, match="No space left"):
        attempts.begin(RunFolder(tmp_path), PLAN)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
