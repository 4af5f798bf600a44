"""The setting `check` on the command line: in runs, sweeps, Slurm submissions and `rig report`."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from rig.search.manifest import SweepFolder

SAMPLES = Path(__file__).parents[1] / "samples"
DRY = ["launcher=slurm", "slurm.dry_run=true", "slurm.setup=cd /", "out=out"]
MODULE = """
import pathlib
import rig

pathlib.Path("imported").touch()

class Mine(rig.Check):
    codes = [rig.Code("mine.found", "error", cause="A cause.", remedy="A remedy.")]

    def see(self, step):
        yield {}
"""


@pytest.fixture(autouse=True)
def _modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fails.py").write_text(MODULE.format('self.finding("mine.found", "Found it.")'))
    Path("passes.py").write_text(MODULE.format("self.compared()"))
    shutil.copytree(SAMPLES / "run-format-1-passed", "run")


def test_the_flag_is_repeatable_and_takes_any_path(command, tmp_path):
    shown = command("--check", "a.b", "--check=my checks, ${x}.py", "--cfg", "job", "--resolve", "-p", "check").out
    assert yaml.safe_load(shown) == ["a.b", f"{tmp_path}/my checks, \\${{x}}.py"]
    assert "given twice" in command("--check", "a.b", "check=c.d", "--cfg", "job").err


@pytest.mark.parametrize("way", [["out=out"], ["-m", "seed=1,2", "out=out"], DRY, ["-m", *DRY]])
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--check absent.py", "cannot import"),
        ("require=mine", "unknown family 'mine'"),
        ("--check fails.py expect=mine.fuond", "Did you mean mine.found?"),
    ],
)
def test_a_wrong_module_code_or_family_starts_nothing(way, arguments, words, command):
    result = command("+scenario=spmm_dp", *way, *arguments.split())
    assert (result.code, words in result.err, Path("out").exists()) == (2, True, False)


def test_a_slurm_task_gets_an_absolute_path(command, tmp_path):
    assert command("+scenario=spmm_dp", *DRY, "--check", "fails.py", "expect=mine.found", "require=mine").code == 0
    sweep = SweepFolder(tmp_path / "out")
    assert sweep.config(sweep.load().cells[0]).check == [str(tmp_path / "fails.py")]


def test_report_judges_again_and_keeps_the_stored_report(command):
    stored = Path("run/report.json").read_bytes()
    failed = command("report", "run", "--check", "fails.py")
    assert (failed.code, "Found it." in failed.out) == (1, True)
    assert command("report", "run", "--check", "passes.py", "--to", "again").code == 0
    assert json.loads(Path("again/report.json").read_text())["checks"]["mine"]["status"] == "passed"
    assert Path("run/report.json").read_bytes() == stored


def test_report_judges_each_cell_of_a_sweep_again(command):
    shutil.copytree(SAMPLES / "sweep-format-1", "sweep")
    shutil.copytree("run", next(Path("sweep").glob("0-*")), dirs_exist_ok=True)  # the sample's cells have no journals
    assert command("report", "sweep", "--check", "fails.py", "--to", "again").code == 1
    cells = json.loads(Path("again/report.json").read_text())["cells"]
    assert "mine.found" in [finding["code"] for finding in cells[0]["findings"]]
    assert "Slurm job 1_1 reached its time limit." in [finding["message"] for finding in cells[1]["findings"]]


@pytest.mark.parametrize("removed", ["run.json", "attempt-0"])
def test_a_run_without_its_evidence_does_not_pass_again(removed, command):
    Path("run", removed).rename("elsewhere")
    assert (command("report", "run").code, command("report", "run", "--check", "passes.py").code) == (0, 3)


@pytest.mark.parametrize(("code", "status"), [("run.evidence-missing", 3), ("run.check-failed", 0)])
def test_only_a_failed_check_is_forgotten_when_judging_again(code, status, command):
    path = Path("run/report.json")
    finding = {"id": 1, "code": code, "severity": "warning", "message": "No journal shows this.", "fix": ""}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"verdict": "incomplete", "findings": [finding]}))
    assert command("report", "run", "--check", "passes.py").code == status


@pytest.mark.parametrize("finished", [True, False])
def test_report_imports_no_module_that_a_stored_folder_names(finished, command, tmp_path):
    assert command("-m", "+scenario=spmm_dp", *DRY, "--check", "fails.py").code == 0
    Path("imported").unlink()
    # Under a new name, since this process has imported the old one.
    Path("fails.py").rename("unseen.py")
    (path := Path("out/sweep.json")).write_text(path.read_text().replace("fails.py", "unseen.py"))
    with Path("run/config.yaml").open("a") as config:
        config.write(f"check: [{tmp_path}/unseen.py]\n")
    if not finished:
        Path("run/report.json").unlink()
    assert (command("report", "run").code, command("report", "out").code) == (0, 3)
    assert not Path("imported").exists()
