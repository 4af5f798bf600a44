"""Getting a user's class to the ranks, and refusing bad input before any starts."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import rig
from rig.cli.main import main
from tests.toys import Toy

MODULE = """
import argparse
import torch
import rig

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=3)
options = parser.parse_args()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Mine(rig.Workload):
    def __init__(self, dim=2):
        self.dim = dim

    def model(self):
        print("built with", self.dim, options.width, DEVICE)
        return torch.nn.Linear(options.width, self.dim)

    def optimizers(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    def batch(self, step, rank, world_size):
        return torch.arange(8.0 * options.width).view(8, -1)[rank::world_size] / 30

    def loss(self, model, batch):
        return model(batch).square().mean()
"""


def test_a_class_whose_module_parses_the_command_line(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["rig", "workload._target_=mine.Mine", "+workload.dim=5", "out=out"])
    assert (main(), capsys.readouterr().err) == (0, "")
    assert "built with 5 3 cuda" in (tmp_path / "out/attempt-0/rank-1/output.log").read_text()
    assert "dim: 5" in (tmp_path / "out/config.yaml").read_text()


def test_a_script_needs_no_guard(tmp_path):
    script = MODULE + "\nprint('main ran')\nprint(rig.run(Mine(), out='out').verdict)\n"
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, "script.py", "--width=4"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split("\n") == ["main ran", "pass", ""], done.stderr
    assert "main ran" not in (tmp_path / "out/attempt-0/rank-0/output.log").read_text()


def test_ranks_get_the_callers_folder_and_environment_of_the_moment(run, tmp_path, monkeypatch):
    class Nosy(Toy):
        def model(self):
            Path(f"seen-{os.environ['RANK']}").write_text(os.environ["COLOUR"])
            return super().model()

    run(Toy())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "teal")
    assert run(Nosy()).verdict == "pass"
    assert [path.read_text() for path in tmp_path.glob("seen-*")] == ["teal", "teal"]


def test_runs_from_two_threads_stay_apart(run):
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda steps: run(Toy(), steps=steps), [3, 30]))
    assert [(report.verdict, report.run.steps) for report in reports] == [("pass", 3), ("pass", 30)]


def test_the_report_is_incomplete_while_the_run_lasts(run, tmp_path):
    class Peeking(Toy):
        def after_backward(self):
            (tmp_path / "seen").write_text((tmp_path / "out/report.json").read_text())

    assert run(Peeking(), strategy="single", out=tmp_path / "out").verdict == "pass"
    assert json.loads((tmp_path / "seen").read_text())["verdict"] == "incomplete"


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"_target_": "nowhere.Thing"}, "does not import: ModuleNotFoundError"),
        ({"_target_": "tests.toys.Toi"}, "Workloads in that module: Toy, TwoOptimizers"),
        ({"_target_": "tests.toys.Net"}, "not a subclass of rig.Workload"),
        ({"_target_": "tests.toys.my_rank"}, "returns is a int, not a rig.Workload"),
        ({"_target_": "rig.Workload"}, "must define batch, loss, model, optimizers"),
        ({"_target_": "tests.toys.Toy", "fixd": 1}, "Did you mean workload.fixed"),
        ({"_target_": "tests.launch.test_endings.Troubled"}, "missing 2 required"),
        (Toy, "takes an instance"),
        (torch.nn.Linear(1, 1), "got a Linear"),
        (Toy(fixed=threading.Lock()), "cannot be sent to the ranks"),
    ],
)
def test_a_bad_workload_is_refused_and_leaves_no_folder(workload, message, tmp_path):
    with pytest.raises(rig.UsageError, match=message):
        rig.run(workload, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_too_few_gpus(run):
    with pytest.raises(rig.UsageError, match=r"device=cuda: this run needs 64 GPU.*device=virtual"):
        run(Toy(), device="cuda", world_size=64)


def test_an_absurd_world_size(run):
    with pytest.raises(rig.UsageError, match="world_size: one machine runs 1 to 64"):
        run(Toy(), world_size=1000)


def test_another_runs_folder_is_refused_untouched(run, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    (tmp_path / "notes.txt").write_text("unrelated files may stay")
    assert run(Toy(), out=tmp_path).verdict == "pass"
    before = contents()
    with pytest.raises(rig.UsageError, match="holds another run"):
        run(Toy(), out=tmp_path)
    assert contents() == before


@pytest.mark.parametrize("out", ["file", "file/below", "/proc/nowhere", "x" * 300])
def test_an_unwritable_out(out, run, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(rig.UsageError, match="out: cannot write"):
        run(Toy(), out=tmp_path / out)


def test_the_default_out_is_fresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outs = {Path(rig.run(Toy(), strategy="single", steps=1).run.out) for _ in range(2)}
    assert outs == set((tmp_path / "outputs").iterdir())
    assert len(outs) == 2
