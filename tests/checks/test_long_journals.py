"""A journal in segments: what it keeps, what happens when records are lost, and judging it as it grows."""

import gc
import io
import os
import random
import sys
from pathlib import Path

import pytest
from msgspec import structs

from rig.checks import first_batches, noise, registry, saved
from rig.checks.follower import Follower
from rig.checks.judge import judge
from rig.checks.registry import BUILT_IN
from rig.store import events as e
from rig.store import packer, writer
from rig.store.folder import RankFolder
from rig.store.reader import has_finished
from rig.store.templates import Template
from tests.checks.packed import Job, comparable, digest, followed, long
from tests.checks.stored import BIAS, ddp, dp, unwrapped

GAP = "run.evidence-missing"


@pytest.fixture
def small_segments(monkeypatch):
    """About two steps to a segment, and five segments on disk."""
    monkeypatch.setattr(packer, "SEGMENT_BYTES", 1500)
    monkeypatch.setattr(packer, "MOST_BYTES", 8000)


def roots(report):
    return [(each.code, each.step) for each in report.findings if each.caused_by is None]


def diverged(step):
    return long().change(e.AfterUpdate, BIAS, rank=1, step=step, weights=digest("other"))


def odd_values():
    run = long(steps=4).change(e.Reduction, BIAS, step=1, local=[None, 1.0, 2.0, 3.0, None], size=1 << 40)
    run.change(e.Reduction, step=2, local=[0.5, -0.0, 1e-300, 1e300, 2.0]).change(e.Gradient, step=2, peak=None)
    settings = {"lr": "1e-08", "betas": "(0.90, 1e5, -3)", "id": "1234567890123456", "kind": "float16", "none": ""}
    return run.change(e.Updating, groups=[settings]).change(e.Loss, step=1, value=None, divisor=3.0)


@pytest.mark.parametrize("build", [ddp, dp, unwrapped, long, odd_values])
def test_events_come_out_of_the_segments_as_they_went_in(build, tmp_path):
    stored = Job(run := build(), tmp_path).end()
    for journal, events in zip(stored.journals(), run.journals, strict=True):
        *read, last = journal
        assert ([*read, structs.replace(last, line=events[-1].line)], journal.problem) == (events, None)
    assert stored.rank(0).segments() == [0]
    assert has_finished(stored.rank(0).journal)


def test_the_step_at_which_a_rank_stopped_keeps_its_last_phase(tmp_path):
    run = long().add(e.Phase(name="forward"), e.Phase(name="waiting"), rank=1, step=9)
    run.cut(rank=1, step=9, after=e.Phase).end(-11, rank=1).cut(rank=0, step=9).end(-9, "peer", rank=0)
    stored = Job(run, tmp_path).end()
    assert comparable(judge(stored)) == comparable(run.judge())
    assert roots(judge(stored)) == [("run.died", 9)]
    assert not has_finished(stored.rank(1).journal)


@pytest.mark.parametrize("seed", range(12))
def test_a_torn_or_changed_record_never_passes(seed, tmp_path):
    draw, stored = random.Random(seed), Job(long(steps=8), tmp_path).end()
    path = (stored.rank(1).segment(0), stored.rank(1).tail)[seed % 2]
    content = bytearray(path.read_bytes())
    at = draw.randrange(len(content))
    content[at] ^= 1 << draw.randrange(8)
    path.write_bytes(content[:at] if seed % 3 else content)
    assert (judge(stored).verdict, roots(judge(stored))[0][0]) == ("incomplete", GAP)


def test_a_line_lost_before_the_segments_never_passes(tmp_path):
    path = (stored := Job(long(steps=8), tmp_path).end()).rank(1).journal
    path.write_bytes(b"".join(line for line in path.read_bytes().splitlines(True) if b'"loss"' not in line))
    assert (judge(stored).verdict, roots(judge(stored))[0][0]) == ("incomplete", GAP)


def test_another_ranks_segment_does_not_count(tmp_path):
    stored = Job(long(steps=8), tmp_path).end()
    stored.rank(1).segment(0).write_bytes(stored.rank(0).segment(0).read_bytes())
    assert judge(stored).verdict == "incomplete"


def test_steps_deleted_before_they_were_judged_are_not_checked(tmp_path, small_segments):
    report = judge(Job(long(), tmp_path).end())
    assert (report.verdict, roots(report)) == ("incomplete", [(GAP, 1)])
    assert {report.checks[each].status for each in ("gradient", "reduction", "step", "data")} == {"not_checked"}


def test_a_fault_after_deleted_steps_is_still_found(tmp_path, small_segments):
    assert roots(judge(Job(diverged(27), tmp_path).end())) == [("step.weights-differ", 27), (GAP, 1)]


def test_events_that_the_spool_gave_up_are_not_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SPOOL_FILE_BYTES", 2500)
    monkeypatch.setattr(writer, "SPOOL_FILES", 3)
    job = Job(long(), tmp_path)
    for step in range(1, 6):
        job.train(step)
    job.train(20, ranks=[0], pack=False)
    assert len(list(job.packers[0]._spool.iterdir())) == 3
    for step in range(6, 30):
        job.train(step, ranks=[1]).train(max(step, 20), ranks=[0])
    report = judge(job.end())
    assert (report.verdict, roots(report)) == ("incomplete", [(GAP, 5)])


def follow(run, path, checks=BUILT_IN):
    """Each step is judged by a new follower, from the state that the last one saved."""
    job = Job(run, path)
    for step in range(1, 30):
        (follower := followed(job.train(step).stored, checks)).save()
        follower.keep_segments()
    return job.end()


def test_a_followed_run_gets_the_whole_report_from_a_bounded_journal(tmp_path, small_segments):
    stored = follow(run := long(), tmp_path)
    assert comparable(judge(stored)) == comparable(run.judge())
    assert len(stored.rank(0).segments()) <= 6 < stored.rank(0).segments()[-1]


def test_the_segment_with_a_finding_stays(tmp_path, small_segments):
    stored = follow(diverged(6), tmp_path)
    assert roots(judge(stored)) == [("step.weights-differ", 6)]
    assert {5, 6} <= (steps := {event.step for event in stored.journals()[1]})
    assert 12 not in steps


@pytest.mark.parametrize("change", [lambda content: content[:-9], lambda content: content.replace(b"1\n", b"2\n", 1)])
def test_without_a_usable_state_deleted_steps_are_not_checked(change, tmp_path, small_segments):
    path = (stored := follow(long(), tmp_path)).folder.judge_state(0)
    path.write_bytes(change(path.read_bytes()))
    assert (judge(stored).verdict, roots(judge(stored))) == ("incomplete", [(GAP, 1)])


def test_the_follower_waits_for_the_slowest_rank(tmp_path):
    job = Job(diverged(6), tmp_path).train(12, ranks=[0]).train(5)
    follower = followed(job.stored)
    assert (follower.step, follower.has_error, follower.report().verdict) == (3, False, "incomplete")
    assert "judged up to step 3" in follower.report().findings[0].message
    job.train(12)
    assert follower.advance(seconds=0)
    assert not follower.advance()
    assert (follower.has_error, follower.report().verdict, follower.report().final) == (True, "fail", False)


OWN = """
import collections, numpy, rig

class Counting(rig.Check):
    codes = [rig.Code("mine.count", "warning", "cause", "remedy")]

    def __init__(self):
        self.steps, self.sums = collections.defaultdict(list), {kept}

    def see(self, step):
        self.steps["all"].append(step.number)

    def finish(self):
        yield self.finding("mine.count", f"{{len(self.steps['all'])}} steps")
"""


def test_a_users_check_sees_every_step_across_resumes(tmp_path, small_segments):
    (module := tmp_path / "mine.py").write_text(OWN.format(kept="(numpy.zeros(3), numpy.float32(1))"))
    stored = follow(long(), tmp_path / "run", checks := registry.load([str(module)]))
    assert [each.message for each in judge(stored, checks).findings] == ["30 steps"]


def test_a_state_that_is_not_plain_data_is_not_saved(tmp_path):
    (module := tmp_path / "mine.py").write_text(OWN.format(kept="iter([])"))
    stored, checks = Job(long(), tmp_path / "run").train(9).stored, registry.load([str(module)])
    (follower := followed(stored, checks)).save()
    assert "list_iterator" in follower.cannot_save
    assert Follower(stored, checks).step == saved.resume(stored, checks).progress.last == -1


def test_a_line_that_is_written_while_the_packer_reads_it_is_not_damaged(tmp_path, monkeypatch):
    job = Job(run := long(), tmp_path).train(5).train(6, pack=False)
    path = writer.spool_file(job.packers[0]._spool, 0)
    content, open_path = path.read_bytes(), Path.open
    os.truncate(path, len(content) - 9)

    class Growing(io.FileIO):
        def readinto(self, buffer):
            if not (length := super().readinto(buffer)):
                with open_path(path, "r+b") as file:
                    file.write(content)
            return length

        read, readall = io.RawIOBase.read, io.RawIOBase.readall

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda p, *a: io.BufferedReader(Growing(p)) if p == path else open_path(p, *a))
        job.packers[0].flush()
    assert comparable(judge(job.end())) == comparable(run.judge())


def test_a_segment_that_is_made_while_the_follower_looks_for_it_is_not_missing(tmp_path, small_segments, monkeypatch):
    monkeypatch.setattr(packer, "MOST_BYTES", 1 << 20)
    job, listed = Job(long(), tmp_path).train(1), RankFolder.segments
    with monkeypatch.context() as patch:
        patch.setattr(RankFolder, "segments", lambda folder: job.train(12) and listed(folder))
        follower = followed(job.stored)
    follower.advance()
    follower.save()
    assert (follower.step, judge(job.end()).verdict) == (10, "pass")


def joined_unevenly(last):
    """After that step, rank 1 has counted two steps fewer than rank 0."""
    run = long().add(e.Rejoined(), step=last, after=e.Updated)
    for event in run.journals[0][next(at for at, each in enumerate(run.journals[0]) if each.step > last) - 1 :]:
        event.step += 2
    for rank in range(2):
        run.find(e.Rejoined, rank=rank)[0].step = last + 1 + 2 * (rank == 0)
    return run


@pytest.mark.parametrize("last", [1, 9], ids=["Join ends before them", "Join ends in them"])
def test_ranks_are_not_compared_at_the_wrong_steps_after_deleted_ones(last, tmp_path, small_segments):
    assert joined_unevenly(last).judge().verdict == "pass"
    followed((job := Job(joined_unevenly(last), tmp_path).train(8)).stored).save()
    report = judge(job.end())
    assert (report.verdict, {each.code for each in report.findings}) == ("incomplete", {GAP})
    assert "were deleted" in report.findings[0].message


def test_ranks_are_not_compared_inside_join_after_deleted_steps(tmp_path, small_segments):
    run = joined_unevenly(2).drop(e.Reduced).change(e.Updating, in_join=True)
    assert {each.code for each in judge(Job(run, tmp_path).end()).findings} == {GAP}


@pytest.mark.parametrize(("counted", "found"), [(6, {GAP}), (3, {GAP, "step.weights-differ"})])
def test_a_model_that_began_in_deleted_steps_is_not_taken_for_the_last_one(counted, found, tmp_path, small_segments):
    run = diverged(27).change(e.Updating, first_updates=3).change(e.Updating, step=range(5, 30), first_updates=counted)
    report = judge(Job(run, tmp_path).end())
    assert {each.code for each in report.findings} == found
    assert ("the start of a new model" in str(report.findings)) == (counted == 6)


@pytest.mark.parametrize("has_exited", [True, False])
def test_the_follower_goes_on_after_a_rank_has_finished(has_exited, tmp_path, monkeypatch):
    monkeypatch.setattr(first_batches, "_STEPS", 4)
    monkeypatch.setattr(noise, "_MOST_STARTS", 4)
    run = long()
    run.journals[1] = [*(each for each in run.journals[1] if each.step < 20), e.Finished(step=19)]
    job = Job(run, tmp_path).train(ranks=[1]).train(28, ranks=[0])
    if not has_exited:  # it may yet record a crash
        job.stored.rank(1).ending.unlink()
    follower = followed(job.stored)
    assert follower._evaluation.repeated > 8
    assert follower.step == 26 if has_exited else follower.step < 19
    follower.save()
    resumed = comparable(judge(stored := job.end()))
    stored.folder.judge_state(0).unlink()
    assert resumed == comparable(judge(stored))


def test_the_state_does_not_grow_with_a_pass_that_never_ends(tmp_path):
    run = long().add(e.Pass(number=1, trains=True, dataset=0, view=0, size=1000), after=e.Inspected)
    job, sizes = Job(run.add(e.Loaded(number=1, size=1000, indices=[*range(1000)]), step=range(30)), tmp_path), []
    for step in (15, 25):
        followed(job.train(step).stored).save()
        sizes.append(len(saved.resume(job.stored, BUILT_IN).context.passes.reads[0, 1].indices))
    assert sizes[0] == sizes[1] > 2000


@pytest.mark.parametrize("place", ["Counting.steps", "STEPS"])
def test_a_users_check_with_state_outside_its_instance_is_not_saved(place, tmp_path):
    source = OWN.format(kept=0).replace('self.steps["all"]', place) + "\nCounting.steps, STEPS = [], []\n"
    (module := tmp_path / "mine.py").write_text(source)
    stored, checks = Job(long(), tmp_path / "run").train(9).stored, registry.load([str(module)])
    (follower := followed(stored, checks)).save()
    assert place in follower.cannot_save
    assert Follower(stored, checks).step == -1


def test_a_state_is_that_of_the_source_as_it_was_loaded(tmp_path, monkeypatch):
    (module := tmp_path / "mine.py").write_text(OWN.format(kept=0))
    stored, checks = Job(long(), tmp_path / "run").train(9).stored, registry.load([str(module)])
    module.write_text(OWN.format(kept=1))
    followed(stored, checks).save()
    assert Follower(stored, checks).step == 7
    monkeypatch.delitem(sys.modules, str(module.resolve()))  # as in another process
    assert Follower(stored, registry.load([str(module)])).step == -1


def test_templates_that_are_no_longer_in_use_are_freed(tmp_path):
    run = long(steps=40)
    for step in range(40):
        run.change(e.Updating, step=step, where=f"train.py:{step}")
    follower = followed(Job(run, tmp_path).end())
    assert follower.step == 39
    assert sum(type(each) is Template for each in gc.get_objects()) < 30
