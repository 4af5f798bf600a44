"""Every finding code has a pair of built runs, and the built runs look like real ones."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from rig.report.codes import CODES
from tests.checks.pairs import PAIRED, expect
from tests.checks.stored import ddp, dp, single, unwrapped

SAMPLES = Path(__file__).parents[1] / "samples"
FILES = [
    "placement",
    "gradient",
    "reduction",
    "step",
    "data",
    "parity",
    "one_process",
    "run",
    "crashes",
    "shards",
    "checkpoints",
    "pipelines",
    "by_hand",
    "fused",
    "samples",
    "changes",
]
WITHOUT_A_PAIR = {
    **dict.fromkeys(
        ["parity.runs-differ", "parity.setup-differs"], "`rig diff` reads no journal: see cli/test_diff.py"
    ),
    "run.check-failed": "the code of a check decides it, and no journal: see test_own_checks.py",
}


def test_every_code_has_a_run_that_gets_it_and_a_near_miss():
    for name in FILES:
        import_module(f"tests.checks.test_{name}")
    assert CODES.keys() - PAIRED == WITHOUT_A_PAIR.keys()


@pytest.mark.parametrize("script", [False, True], ids=["scenario", "script"])
@pytest.mark.parametrize("build", [single, dp, ddp])
@pytest.mark.parametrize("steps", [1, 4])
def test_an_unchanged_run_passes(build, script, steps):
    report = build(script=script, steps=steps).judge()
    expect(report)
    assert (report.run.strategy, report.run.steps) == (build.__name__, steps)
    unchecked = {family for family, result in report.checks.items() if result.status != "passed"}
    assert unchecked == {*["parity"] * script, *["reduction", "data"] * (build is not ddp)}


def test_a_script_that_averages_by_hand_passes():
    report = unwrapped().judge()
    expect(report)
    assert report.checks["reduction"].status == report.checks["step"].status == "passed"


@pytest.mark.parametrize(("sample", "script"), [("passed", False), ("watched-passed", True)])
def test_a_built_step_has_the_events_of_a_real_one_in_their_order(sample, script, tmp_path):
    def kinds(journal):
        events = [event for event in map(json.loads, journal.read_text().splitlines()[1:]) if "step" not in event]
        return list(
            dict.fromkeys(each["kind"] for each in events if each["kind"] not in ("phase", "buffers", "rejoined"))
        )

    real = SAMPLES / f"run-format-1-{sample}/attempt-0/rank-0/journal.jsonl"
    assert kinds(ddp(script=script).store(tmp_path).rank(0).journal) == kinds(real)
