"""The verdict on a script that --max-steps stopped, on built journals."""

from signal import SIGKILL

import pytest

from rig.checks.judge import judge
from rig.report import terminal
from rig.store.events import Final, FinalParameter, Finished, Unchecked, Updated, Updating
from rig.store.folder import encode
from tests.checks.stored import BIAS, ddp, ending
from tests.toys import roots

LINE = "not checked: later steps: the script was stopped after 4 steps"


def stopped():
    return ddp(script=True, max_steps=4, timeout=5.0).change(Finished, stopped=True).end(-SIGKILL, "max-steps")


def outcome(run):
    report = run.judge()
    return report.verdict, [code for _, code, _ in roots(report)]


def with_fewer_steps():
    """Rank 1 ends by itself after two steps."""
    run = stopped()
    run.journals[1] = ddp(script=True, steps=2).journals[1]
    return run.end(0, rank=1)


def test_a_stopped_run_gets_the_checks_of_a_finished_one():
    report, finished = stopped().judge(), ddp(script=True).judge()
    assert (report.verdict, report.run.steps) == ("pass", 4)
    assert report.checks | {"run": None} == finished.checks | {"run": None}
    assert terminal.render(report).plain.count(LINE) == 1


def test_other_notes_do_not_hide_that_it_was_stopped():
    run = stopped().add(*(Unchecked(family="run", what=str(number), reason="why") for number in range(5)))
    assert LINE in terminal.render(run.judge()).plain


def test_a_script_that_ends_earlier_is_judged_as_without_the_limit():
    assert ddp(script=True, max_steps=9).judge().checks == ddp(script=True).judge().checks


def test_the_final_weights_are_compared():
    assert outcome(stopped().change(FinalParameter, BIAS, rank=1, weights="other")) == ("fail", ["step.weights-differ"])


@pytest.mark.parametrize("status", [0, 1, -SIGKILL])
def test_how_a_rank_ends_after_its_steps_does_not_count(status):
    assert outcome(stopped().end(status, rank=0)) == ("pass", [])


def test_a_rank_that_was_stopped_before_its_journal_ended_is_no_pass():
    assert outcome(stopped().cut(rank=1, step=3, after=Updated)) == ("incomplete", ["run.evidence-missing"])


def test_a_rank_that_stalls_in_its_last_step_fails():
    assert outcome(stopped().cut(rank=1, step=3).end(-SIGKILL, "stall")) == ("fail", ["run.stall"])


def test_a_rank_that_ends_with_fewer_steps_is_no_pass():
    verdict, codes = outcome(with_fewer_steps())
    assert verdict != "pass"
    assert "run.not-checked" in codes


def test_a_rank_may_run_out_of_data_inside_join():
    run = with_fewer_steps().change(Updating, in_join=True).change(Finished, stopped=True).drop(Final, rank=1)
    assert outcome(run) == ("pass", [])


def test_to_lose_a_peer_that_failed_after_its_steps_is_no_fault():
    run, whole = stopped(), stopped()
    run.crash("[gloo/transport/tcp/pair.cc:534] Connection closed by peer", rank=1, step=3)
    run.journals[0] = whole.journals[0]
    assert outcome(run.end(0, rank=0)) == ("fail", ["run.peer-lost"])
    assert outcome(run.end(1, rank=0)) == ("incomplete", ["run.not-checked"])


@pytest.mark.parametrize(("cause", "verdict"), [("max-steps", "pass"), ("itself", "incomplete")])
def test_the_script_that_started_the_ranks_is_stopped_with_them(cause, verdict, tmp_path):
    run = stopped().store(tmp_path)
    run.folder.ranks(0).symlink_to("2")
    (script := run.folder.script(0)).path.mkdir()
    script.ending.write_bytes(encode(ending(-SIGKILL, cause)))
    assert judge(run).verdict == verdict
