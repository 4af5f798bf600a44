"""A script's parity.json becomes findings, and a run without a usable one never passes."""

from typing import get_args

import pytest

from rig.checks.judge import judge
from rig.store.parity import IN_ONE_RUN, Kind, Mismatch
from rig.store.report import Deviation, ModuleErrors, Skipped
from tests.checks.pairs import Found, expect, pair, skipped
from tests.checks.stored import TABLE, WEIGHT, ddp, unwrapped
from tests.checks.test_reduction import scaled

DIFFERS = "parity.one-rank-differs"


def script(kind=None, faulty=True, ranks=2, **fields):
    usual = {"step": 1, "module": "head", "tensor": WEIGHT, "error": 0.5, "threshold": 1e-5, "where": "train.py:9"}
    mismatches = [Mismatch(kind=kind, **usual | fields)] if kind and faulty else []
    return ddp(ranks, script=True, parity=True).compared(*mismatches)


@pair(Found(DIFFERS, WEIGHT, 1, [0, 1], "error", says="0.9 to 1.1 x"))
def test_samples_have_other_weights(faulty):
    return script("weighted", faulty, factors=(0.9, 1.1))


@pair(Found(DIFFERS, WEIGHT, 1, [0, 1], "warning", "If the loss pairs samples", "may be intended"))
def test_another_objective_is_a_warning(faulty):
    return script("objective", faulty, certain=False)


@pair(Found("parity.update-differs", WEIGHT, 1, [0, 1], says="The change is 2 x"))
def test_the_update_differs(faulty):
    return script("update", faulty, factors=(2.0, 2.0))


@pair(Found("parity.none-gradient", WEIGHT, 1, [0, 1], says="zero on the ranks, and None in one process"))
def test_the_ranks_have_zeros_for_none(faulty):
    return script("none", faulty, certain=False)


@pair(Found("parity.schedule-differs", WEIGHT, 1, [0, 1], says="began at 2 x that of one process, and is now 1.5 x"))
def test_the_schedule_takes_another_course(faulty):
    return script("schedule", faulty, certain=False, factors=(2.0, 1.5))


@pair(Found("parity.schedule-differs", None, 1, severity="error", says="a scheduler 2 times, and one process 1"))
def test_the_scheduler_is_stepped_more_often(faulty):
    return script("scheduler-steps", faulty, tensor=None, factors=(2.0, 1.0))


@pytest.mark.parametrize(
    ("kind", "factor", "remedy", "says"),
    [
        ("scaled", 4.0, "If it is too large by the world size", "head: its gradient is 4 x"),
        ("scaled", 0.25, "If it is too small by the world size", "head: its gradient is 0.25 x"),
        ("scaled", 2.0, "If it has another factor", "head: its gradient is 2 x"),
        ("activation", None, "If an output differs", "head: its output differs"),
        ("same-loss", None, "If only the backward pass differs", "head: the loss is equal"),
        ("parameters", None, "If only parameters' gradients differ", "head: only its parameters"),
        ("clipping", 4.0, "If it differs after clipping", "differs after it: it is 4 x"),
        ("clipping", None, "If it differs after clipping", "differs after it."),
        ("unlocated", None, None, "could not be aligned"),
    ],
)
def test_the_remedy_fits_the_kind_and_the_factor(kind, factor, remedy, says):
    report = script(kind, ranks=4, factors=factor and (factor, factor)).judge()
    expect(report, Found(DIFFERS, WEIGHT, 1, [0, 1, 2, 3], "error", remedy, says))
    assert report.findings[0].where == "train.py:9"


@pytest.mark.parametrize("kind", [each for each in get_args(Kind) if "noise" not in each])
def test_a_certain_mismatch_of_any_kind_fails_the_run(kind):
    report = script(kind).judge()
    assert (report.verdict, report.checks["parity"].status, len(report.findings)) == ("fail", "failed", 1)


def test_the_message_says_which_run_has_none():
    report = script("none", certain=False, factors=(0.0, 0.0)).judge()
    expect(report, Found("parity.none-gradient", WEIGHT, says="None on the ranks, and zero in one process"))


def test_a_regrouped_mismatch_does_not_claim_that_one_process_differs():
    found = Found(DIFFERS, WEIGHT, severity="error", says="same samples in other batches")
    expect(script("weighted", regrouped=True).judge(), found)


def test_a_mismatch_follows_from_a_wrong_reduction():
    report = scaled(script("scaled", tensor=TABLE, factors=(2.0, 2.0)), 2).judge()
    expect(report, Found("reduction.not-the-mean", TABLE), leads_to=[DIFFERS])


def test_a_match_passes_and_says_what_was_left_out():
    modules = [ModuleErrors(name="head", output=Deviation(1e-7, 1e-5))]
    report = script().compared(steps=3, modules=modules, skipped=[Skipped(what="dropout", reason="off")]).judge()
    expect(report)
    assert (report.checks["parity"].status, report.checks["parity"].compared, report.modules) == ("passed", 12, modules)
    assert {"dropout", "step 3 and later"} <= {each.what for each in report.checks["parity"].skipped}
    assert "and later" not in skipped(script().judge(), "parity")


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"no_verdict": "the one-process run crashed"}, "the one-process run crashed"),
        ({"compared": 0}, "parity is required"),
        ({"compared": -1}, "parity is required"),
        ({"steps": 0}, "parity is required"),
        ({"run_id": "other"}, "belongs to run other"),
        ({"format": 2}, "of format 2"),
    ],
)
def test_a_result_that_shows_no_comparison_of_this_run_never_passes(fields, says):
    expect(script().compared(**fields).judge(), Found("run.not-checked", says=says))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text(""),
        lambda path: path.write_text("{}"),
        lambda path: path.write_text('{"format": 1, "run_id": "run"}'),
        lambda path: path.write_bytes(path.read_bytes()[:-20]),
        lambda path: path.write_text(path.read_text().replace('"scaled"', '"unknown"')),
        lambda path: path.write_text(path.read_text().replace("0.5", "null")),
        lambda path: (path.unlink(), path.mkdir()),
    ],
    ids=["missing", "empty", "no format", "no result", "cut short", "unknown kind", "null", "a folder"],
)
def test_a_damaged_file_never_passes(damage, tmp_path):
    run = script("scaled").store(tmp_path)
    damage(run.folder.parity)
    expect(judge(run), Found("run.not-checked", says="parity is required"))


def test_a_result_is_ignored_if_the_run_did_not_ask_for_parity():
    report = ddp(script=True).compared().judge()
    assert (report.verdict, report.checks["parity"].status) == ("pass", "not_checked")


def test_a_result_for_fewer_ranks_says_so():
    assert "the extra runs had 2" in skipped(script(ranks=4).compared(world_size=2).judge(), "parity")
    assert "the extra runs had" not in skipped(script(ranks=4).judge(), "parity")


@pytest.mark.parametrize(
    ("factor", "steps", "fields", "warns"),
    [
        (2, range(4), {}, False),
        (2, range(4), {"steps": 1}, False),
        (2, [3], {"steps": 2}, True),
        (2, [1], {"skipped": [Skipped(what="step 1", reason="a gradient is not finite")]}, True),
        (0.5, range(4), {}, True),
        (2, range(4), {"world_size": 8}, True),
        (2, range(4), {"skipped": [Skipped(what=TABLE, reason=IN_ONE_RUN)]}, True),
        (2, range(4), {"no_verdict": "it crashed"}, True),
        (2, range(4), {"run_id": "other"}, True),
    ],
)
def test_a_sum_by_hand_is_right_where_parity_shows_it(factor, steps, fields, warns):
    run = scaled(unwrapped(parity=True).compared(**fields), factor, step=steps)
    assert ("reduction.not-the-mean" in [each.code for each in run.judge().findings]) == warns


def test_a_sum_by_hand_is_wrong_where_parity_differs():
    run = unwrapped(parity=True).compared(Mismatch(kind="scaled", step=1, factors=(2.0, 2.0)))
    assert "reduction.not-the-mean" in [each.code for each in scaled(run, 2).judge().findings]
