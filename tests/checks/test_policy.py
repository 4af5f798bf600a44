import pytest

import rig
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
        ({"backend": "gloo"}, [], 0),
        ({"expect": ["placement.needs-gloo"]}, ["warning"], 1),
    ],
)
def test_warnings_can_be_silenced_and_promoted(keys, severities, exit_code, run):
    report = run(Toy(), device="virtual", **keys)
    assert ([finding.severity for finding in report.findings], report.exit_code) == (severities, exit_code)


def test_errors_cannot_be_silenced(run):
    assert run(NeverZeroed(), silence=["*"]).exit_code == 1


@pytest.mark.parametrize(
    ("expect", "expected"),
    [(["gradient.stale"], True), (["gradient.stale", "run.crash"], False), (["step.skipped"], False), ([], False)],
)
def test_expect_must_match_exactly(expect, expected, run):
    report = run(NeverZeroed(), expect=expect)
    assert (report.verdict, report.expected, report.exit_code) == ("fail", expected, 0 if expected else 1)


@pytest.mark.parametrize("key", ["expect", "silence", "promote"])
def test_a_misspelt_code_is_refused(key, run):
    with pytest.raises(rig.UsageError, match=rf"{key}: .*Did you mean gradient\.stale"):
        run(Toy(), **{key: ["gradient.stail"]})
