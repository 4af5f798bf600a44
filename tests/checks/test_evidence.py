"""Judging a stored run again, whole and damaged."""

import json
import shutil
from pathlib import Path

import pytest

import rig
from rig.checks import judge
from rig.launch import verdicts
from rig.report.model import load_report
from rig.store.folder import RunFolder
from rig.store.run import StoredRun, load_plan
from tests.toys import Toy

SAMPLES = Path(__file__).parent.parent / "samples"


def judge_again(path):
    folder = RunFolder(path)
    return judge.judge(StoredRun.open(folder))


@pytest.fixture
def copy(tmp_path):
    return RunFolder(shutil.copytree(SAMPLES / "run-format-1-passed", tmp_path / "copy"))


def test_the_stored_report_is_the_returned_one(run):
    report = run(Toy(), steps=3)
    assert load_report(Path(report.run.out, "report.json")) == report == judge_again(Path(report.run.out))


def test_another_runs_pass_does_not_stand_for_this_one(tmp_path):
    failed = shutil.copytree(SAMPLES / "run-format-1", tmp_path / "failed")
    shutil.copy(SAMPLES / "run-format-1-passed/report.json", failed)
    assert verdicts.current(RunFolder(failed)).findings[0].code == "step.hyperparameters-differ"


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda rank: rank.journal.unlink(), "cannot be read"),
        (lambda rank: rank.ending.unlink(), "nothing records how it ended"),
        (lambda rank: rank.ending.write_text("{"), "is not the record"),
        (lambda rank: _edit(rank.journal, '"format":1', '"format":9'), "has format 9"),
        (lambda rank: _edit(rank.journal, '"run_id":"', '"run_id":"x'), "is that of rank 1 of run x"),
        (lambda rank: _edit(rank.ending, '"run_id": "', '"run_id": "x'), "is that of run x"),
        (lambda rank: _edit(rank.journal, "xxh3-64", "sha1"), "its fingerprints are sha1"),
        (lambda rank: _edit(rank.journal, '"kind":"updated"', '"kind":"what"'), "is damaged"),
    ],
)
def test_damaged_evidence_gives_no_verdict(damage, reason, copy):
    damage(copy.rank(0, 1))
    report = judge_again(copy.path)
    assert (report.verdict, report.exit_code, report.findings[0].code) == ("incomplete", 3, "run.evidence-missing")
    assert reason in report.findings[0].message
    with pytest.raises(rig.RunFailed, match="INCOMPLETE"):
        report.raise_on_failure()


def _edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("run-format-*")), ids=lambda path: path.name)
def test_stored_runs_still_open(sample):
    stored, again = load_report(sample / "report.json"), judge_again(sample)
    assert stored.verdict == again.verdict == ("pass" if sample.name.endswith("passed") else "fail")
    assert [(each.code, each.step, each.ranks, each.tensor) for each in again.findings][:1] == [
        (each.code, each.step, each.ranks, each.tensor) for each in stored.findings
    ][:1]
    assert again.losses == stored.losses


@pytest.mark.parametrize("name", ["run-format-1-watched", "run-format-1-watched-parity"])
def test_a_stored_script_keeps_its_comparison_with_one_process(name):
    stored, again = (
        ([(each.code, each.severity) for each in report.findings], report.checks["parity"].status, report.modules)
        for report in (load_report(SAMPLES / name / "report.json"), judge_again(SAMPLES / name))
    )
    assert again == stored


def test_a_newer_report_is_refused_by_name(copy):
    copy.report.write_text(json.dumps({**json.loads(copy.report.read_text()), "format": 7}))
    with pytest.raises(rig.UsageError, match="a report of format 7"):
        load_report(copy.report)


def test_another_runs_met_expectation_does_not_stand_for_this_one(tmp_path):
    failed = RunFolder(shutil.copytree(SAMPLES / "run-format-1-crashed", tmp_path / "failed"))
    other = json.loads((SAMPLES / "run-format-1/report.json").read_text())
    failed.report.write_text(json.dumps(other | {"expect": ["step.hyperparameters-differ"], "expected": True}))
    assert verdicts.current(failed).run.id == load_plan(failed).run_id
