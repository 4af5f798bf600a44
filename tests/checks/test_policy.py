"""`silence`, `promote`, `strict` and `expect`."""

import signal

import pytest

import rig
from rig.store.events import Connected, Gradient
from tests.checks.pairs import Found, expect
from tests.checks.stored import BIAS, TABLE, ddp
from tests.faults.gradient import NeverZeroed
from tests.toys import Toy


@pytest.mark.parametrize(
    ("keys", "severities", "exit_code"),
    [
        ({}, ["warning"], 0),
        ({"strict": True}, ["error"], 1),
        ({"promote": ["placement.*:table"]}, ["error"], 1),
        ({"promote": ["placement.needs-gloo:head.*"]}, ["warning"], 0),
        ({"silence": ["placement.needs-gloo"], "strict": True}, [], 0),
        ({"silence": ["placement.needs-gloo:head.*"]}, ["warning"], 0),
        ({"expect": ["placement.needs-gloo"]}, ["warning"], 1),
    ],
)
def test_warnings_can_be_silenced_and_promoted(keys, severities, exit_code):
    report = ddp(**keys).change(Connected, forced_by=(TABLE,)).judge()
    assert ([finding.severity for finding in report.findings], report.exit_code) == (severities, exit_code)


def test_errors_cannot_be_silenced():
    expect(ddp(silence=["*"]).change(Gradient, BIAS, stale=True).judge(), Found("gradient.stale", BIAS))


@pytest.mark.parametrize("keys", [{"silence": ["*"]}, {"promote": ["*"]}, {"strict": True}])
def test_a_run_without_a_verdict_stays_incomplete(keys):
    expect(ddp(**keys).cut().end(-signal.SIGTERM).judge(), Found("run.killed"))


@pytest.mark.parametrize(
    ("codes", "expected"),
    [(["gradient.stale"], True), (["gradient.stale", "run.crash"], False), (["step.skipped"], False), ([], False)],
)
def test_expect_must_match_exactly(codes, expected):
    report = ddp(expect=codes).change(Gradient, stale=True).judge()
    assert (report.verdict, report.expected, report.exit_code) == ("fail", expected, 0 if expected else 1)


def test_a_killed_run_does_not_meet_an_expectation():
    report = ddp(expect=["gradient.stale"]).change(Gradient, stale=True).cut().end(-signal.SIGTERM).judge()
    assert (report.verdict, report.expected, report.exit_code) == ("fail", False, 1)


@pytest.mark.parametrize(
    ("workload", "keys", "severities", "exit_code"),
    [
        (Toy, {"strict": True}, ["error"], 1),
        (Toy, {"promote": ["placement.*:table"]}, ["error"], 1),
        (Toy, {"backend": "gloo"}, [], 0),
        (NeverZeroed, {"silence": ["placement.needs-gloo"], "expect": ["gradient.stale"]}, ["error"], 0),
    ],
)
def test_the_settings_reach_a_launched_run(workload, keys, severities, exit_code, run):
    report = run(workload(), device="virtual", steps=2, **keys)
    found = [finding.severity for finding in report.findings if finding.caused_by is None]
    assert (found, report.exit_code) == (severities, exit_code)


@pytest.mark.parametrize("key", ["expect", "silence", "promote"])
def test_a_misspelt_code_is_refused(key, run):
    with pytest.raises(rig.UsageError, match=rf"{key}: .*Did you mean gradient\.stale"):
        run(Toy(), **{key: ["gradient.stail"]})
