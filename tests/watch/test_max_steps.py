"""`--max-steps` on real ranks. The fixture `watch` also asserts that no process is left."""

import pytest

from rig.checks.judge import judge
from rig.store.folder import RunFolder
from rig.store.run import StoredRun
from tests.watch.test_as_usual import TORCHRUN

pytestmark = pytest.mark.slow

ENDLESS = ("train.py", "--steps", 10**9)
STOPPED = "the script was stopped after"


def assert_passed(watched, steps):
    report = watched.report
    assert (watched.outcome, report.run.steps, STOPPED in watched.stderr) == ((0, []), steps, True)
    assert judge(StoredRun.open(RunFolder(watched.out))).checks == report.checks
    assert "Traceback" not in watched.stderr


def test_the_stop_neither_starts_a_save_nor_interrupts_one(watch, tmp_path):
    watched = watch("--max-steps", 2, "saving.py")
    assert_passed(watched, 2)
    assert (watched.stdout, (tmp_path / "checkpoint").read_text()) == ("step 1\nstep 2\n", "first\nsecond\n")
    assert not (tmp_path / "saved-at-exit").exists()


def test_under_torchrun_a_rank_waits_for_one_that_validates(watch):
    do = "if rank == 0 and step == 2:\n with torch.no_grad(): net(ids); __import__('time').sleep(4)"
    watched = watch("--max-steps", 3, "--every", 2, *ENDLESS, "--do", do, launcher=(*TORCHRUN, "-m", "--"))
    assert_passed(watched, 3)
    assert "did not pause" not in watched.stderr


def test_a_fault_after_the_limit_does_not_count(watch):
    assert_passed(watch("--max-steps", 3, *ENDLESS, "--start", "fork", "--do", "assert step < 3"), 3)


def test_a_fault_in_the_last_update_shows_in_the_final_weights(watch):
    do = "if rank == 1 and step == 2: net[0].weight.data[3] += 1"
    watched = watch("--max-steps", 3, *ENDLESS, "--start", "fork", "--do", do)
    assert [each[1:] for each in watched.outcome[1]] == [("step.weights-differ", "0.weight")]


def test_a_rank_that_never_completes_its_last_step_stalls(watch):
    do = "if rank == 1 and step == 2: __import__('time').sleep(600)"
    watched = watch("--max-steps", 3, "--timeout", 6, *ENDLESS, "--start", "fork", "--do", do)
    assert (watched.outcome, watched.report.findings[0].ranks) == ((1, [("error", "run.stall", None)]), [1])


@pytest.mark.parametrize(("batches", "all_are_read"), [((20, 2), False), ((3, 1), True)])
def test_join_with_uneven_inputs(batches, all_are_read, watch):
    watched = watch("--max-steps", 5, "--nproc-per-node", 2, "uneven.py", *batches)
    assert_passed(watched, 5)
    assert (watched.report.checks["step"].skipped == []) == all_are_read


def test_steps_that_one_rank_makes_before_ddp_count_for_all(watch, tmp_path):
    alone = """
    first = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(2 if rank == 0 else 0):
        net(torch.ones(1, 3, dtype=int)).sum().backward()
        first.step()
        net.zero_grad()
    del first
    model = """
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace("\n    model = ", alone))
    assert_passed(watch("--max-steps", 5, *ENDLESS, "--start", "fork"), 5)


def test_lightning(watch):
    assert_passed(watch("--max-steps", 4, "with_lightning.py", "--healthy"), 4)
