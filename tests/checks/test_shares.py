"""Light mode's journals: readings of different shares are never compared, and those of one share always are."""

import pytest

from rig.store import events as e
from tests.checks.packed import digest, long
from tests.checks.stored import BIAS, TABLE, WEIGHT, unwrapped
from tests.checks.test_steady import few_first_steps, judged, sharded  # noqa: F401

FIRST, LATE, LATER = 4, 18, range(18, 30)


def light(run, names=(TABLE, WEIGHT)):
    for step in range(FIRST, 30):
        for name in names:
            run.change(e.BeforeUpdate, name, step=step, share=step % 16)
            run.change(e.Reduction, name, step=step, share=step % 16)
    return run


def codes(report):
    return [each.code for each in report.findings if each.caused_by is None]


def skipped(report, family):
    return " ".join(f"{each.what}: {each.reason}." for each in report.checks[family].skipped)


def test_a_healthy_run_passes_and_repeats_and_the_report_names_the_share(tmp_path):
    report, repeated = judged(light(long(light=True)), tmp_path)
    assert (report.verdict, report.findings) == ("pass", [])
    assert repeated >= 18
    assert all("15 of every 16 rows" in skipped(report, family) for family in ("gradient", "reduction", "step"))
    assert "16 rows" not in skipped(long(light=True).judge(), "step")


def test_the_report_says_that_all_weights_were_read_at_the_end_only_if_they_were():
    assert "All weights were read" in skipped((run := light(long(light=True))).judge(), "step")
    assert "All weights were read" not in skipped(run.change(e.FinalParameter, TABLE, weights=None).judge(), "step")


def read_otherwise(run, **share):
    """Rank 2 has other values of one weight at one step."""
    where = {"rank": 2, "step": LATE}
    run.change(e.BeforeUpdate, WEIGHT, **where, swept=digest("a"), **share)
    run.change(e.Gradient, WEIGHT, **where, fingerprint=digest("b"))
    run.change(e.AfterUpdate, WEIGHT, **where, weights=digest("c"))
    return run.change(e.Reduction, WEIGHT, **where, local=[9.0] * 5, **share)


def test_a_rank_that_reads_other_rows_is_not_compared_and_the_others_are(tmp_path):
    assert "step.weights-differ" in codes(read_otherwise(light(long(ranks=3))).judge())
    report, _ = judged(run := read_otherwise(light(long(ranks=3)), share=None), tmp_path)
    assert report.findings == []
    assert all("read different rows" in skipped(report, family) for family in ("reduction", "step"))
    assert codes(run.change(e.AfterUpdate, WEIGHT, rank=1, step=LATE, weights="d").judge()) == ["step.weights-differ"]


def test_copies_that_are_equal_in_one_share_have_not_been_averaged():
    run = light(long(unwrapped))
    for step in (each for each in range(FIRST, 30) if each != LATE):
        run.change(e.BeforeUpdate, WEIGHT, rank=1, step=step, swept=digest(f"own {step}"))
        run.change(e.AfterUpdate, WEIGHT, rank=1, step=step, weights=digest(f"own {step + 1}"))
    assert codes(run.judge()) == ["step.unsynchronised"]


def test_updates_are_undone_only_if_their_shares_were_read_again_as_they_were(tmp_path):
    run = light(long()).change(e.BeforeUpdate, WEIGHT, step=range(FIRST), swept=digest("start"))
    run.change(e.BeforeUpdate, WEIGHT, step=range(FIRST + 1, 30), since_last="undone")
    assert codes(judged(run, tmp_path / "always")[0]) == ["step.update-undone"]
    run.change(e.BeforeUpdate, WEIGHT, step=15, since_last="kept")
    assert codes(judged(run, tmp_path / "not always")[0]) == []


def test_a_share_in_which_shards_seem_scaled_unequally_needs_other_tensors_to_confirm_it():
    def scaled(run, *names):
        for each in run.find(e.Rescaled, rank=1, step=LATE)[0].gradients:
            each.reduced = [(1.1 if each.name in names else 1) * value for value in each.reduced]
        return run.judge()

    assert codes(scaled(sharded(), TABLE)) == ["step.shards-scaled-unequally"]
    assert codes(report := scaled(light(sharded()), TABLE)) == []
    assert "too few rows" in skipped(report, "step")
    assert codes(scaled(light(sharded()), TABLE, WEIGHT, BIAS)) == ["step.shards-scaled-unequally"]


@pytest.mark.parametrize(("steps", "found"), [(range(10, 26), [10]), (range(10, 25), []), (range(5, 30, 2), [])])
def test_or_else_it_needs_all_other_shares_to(steps, found, tmp_path):
    run = light(sharded())
    for step in steps:
        [table] = [each for each in run.find(e.Rescaled, rank=1, step=step)[0].gradients if each.name == TABLE]
        table.reduced = [1.1 * value for value in table.reduced]
    findings = judged(run, tmp_path)[0].findings
    assert [(each.code, each.step) for each in findings] == [("step.shards-scaled-unequally", each) for each in found]


def test_an_optimizer_that_reduces_the_gradients_itself_may_leave_a_share_unchanged():
    def idle(run):
        run.change(e.Updating, custom=True).change(e.Gradient, WEIGHT, rank=1, step=LATE, fingerprint=digest("own"))
        return run.change(e.BeforeUpdate, WEIGHT, step=LATE, swept="a").change(
            e.AfterUpdate, WEIGHT, step=LATE, weights="a"
        )

    assert codes(idle(long()).judge()) == ["step.gradients-differ"]
    assert codes(idle(light(long())).judge()) == []
