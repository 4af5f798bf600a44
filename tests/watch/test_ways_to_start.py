"""Scripts that start their own ranks, and real Lightning and Accelerate."""

import json

import pytest

DRIFT = "if rank == 1 and step == 2: net[0].weight.data[3] += 1"
DRIFTED = (1, [("error", "step.weights-differ", "0.weight")])


def test_spawned_ranks_get_the_hooks_and_the_virtual_gpus(watch):
    watched = watch("--virtual-gpus", 2, "train.py", "--start", "spawn", "--device", "cuda", "--do", DRIFT)
    assert (watched.outcome, watched.report.emulated, watched.report.findings[0].step) == (DRIFTED, True, 3)


def test_a_later_launch_does_not_hide_an_earlier_ones_fault(watch):
    watched = watch("train.py", "--start", "fork", "--launches", 2, "--do", DRIFT.replace(":", " and launch == 0:"))
    assert (watched.outcome, [each.verdict for each in watched.report.earlier]) == (DRIFTED, ["fail"])
    assert json.loads((watched.out / "attempt-0/report.json").read_text())["verdict"] == "fail"


@pytest.mark.parametrize(
    ("do", "status", "code"),
    [("1 / 0", 1, "run.crash"), ("os.abort()", 1, "run.died"), ("os.kill(os.getpid(), 9)", 3, "run.killed")],
)
def test_the_first_child_to_fail_comes_first(do, status, code, watch):
    watched = watch("train.py", "--start", "fork", "--do", f"if rank == 1 and step == 2: {do}")
    first = watched.report.findings[0]
    assert (watched.process.returncode, first.code, len(watched.outcome[1])) == (status, code, 1)
    assert code == "run.killed" or (first.ranks, first.step) == ([1], 2)


def test_a_killed_child_comes_before_a_peer_that_failed_for_it(watch):
    """The peer ignores its parent's SIGTERM, so it lives to exit with an error of its own."""
    do = "import signal; signal.signal(15, signal.SIG_IGN); rank == 1 and step == 2 and os.kill(os.getpid(), 9)"
    watched = watch("train.py", "--start", "fork", "--do", do)
    first = watched.report.findings[0]
    assert (watched.process.returncode, first.code, first.ranks) == (3, "run.killed", [1])


def test_a_parent_that_fails_after_its_ranks_is_no_pass(watch, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace("None if options.start", "1 / 0 if options.start"))
    watched = watch("train.py", "--start", "fork")
    assert watched.outcome == (1, [("error", "run.died", None)])
    assert "first process exited with status 1" in watched.report.findings[0].message


def test_a_helper_of_a_rank_that_crashes_is_no_rank(watch):
    variables = "os.environ | {'RANK': str(rank), 'WORLD_SIZE': '2'}"
    helper = f"step or __import__('subprocess').run([sys.executable, '-c', 'import absent'], env={variables})"
    watched = watch("train.py", "--start", "fork", "--do", helper)
    assert (watched.outcome, "ModuleNotFoundError" in watched.stderr) == ((0, []), True)


def test_a_script_may_change_the_port_before_it_imports_torch(watch, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os; port = os.environ.pop('MASTER_PORT')\n"
        f"import torch; os.environ['MASTER_PORT'] = port\n{script.read_text()}"
    )
    assert watch("--nproc-per-node", 1, "train.py").outcome == (0, [])


def test_one_process_with_every_third_step_checked(watch):
    report = watch("--every", 3, "train.py").report
    assert (report.verdict, report.run.strategy, report.checks["gradient"].compared) == ("pass", "single", 2 * 3)
    assert "one step in 3" in report.checks["step"].skipped[0].reason


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["with_lightning.py"], ("error", "step.weights-differ", "bag.weight")),
        (["--nproc-per-node", 2, "with_accelerate.py"], ("error", "step.gradients-differ", "0.weight")),
    ],
    ids=["lightning", "accelerate"],
)
@pytest.mark.parametrize("healthy", [True, False])
def test_frameworks(arguments, fault, healthy, watch):
    watched = watch(*arguments, *["--healthy"] * healthy)
    assert (watched.outcome, watched.report.run.world_size) == ((0, []) if healthy else (1, [fault]), 2)
    assert not healthy or all(watched.report.checks[family].status == "passed" for family in ("reduction", "data"))
