"""`launcher=slurm` on a real cluster of two nodes, whose MaxArraySize is 3."""

import importlib.util
import json
import re
from types import SimpleNamespace

import pytest

from tests.clusters.needs import wait_until
from tests.clusters.workloads import TARGET

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(400)]

AWKWARD = 'a b "c" $(touch injected) `touch injected` #d \\e\nf'
ACTS = ["overlap", "hang", "hang_once", "killed"]


@pytest.fixture(scope="module")
def sweep(cluster, tmp_path_factory):
    """Four cells on both nodes each. The first drifts. One is cancelled and one requeued, as they run."""
    home = tmp_path_factory.mktemp("arrays") / "it's 100%j $(here)"
    home.mkdir()
    out = home / "out"
    arguments = [
        *("rig", "--multirun", TARGET, f"+workload.act={','.join(ACTS)}", f"+workload.text='{AWKWARD}'"),
        *("device=virtual", "steps=4", "timeout=300", "out=out", "launcher=slurm", "slurm.nodes=2"),
        *("slurm.setup=export FROM_SETUP=$(echo set up)", f"slurm.options.comment='{AWKWARD}'", "slurm.time=20"),
    ]
    # A variable of sbatch's must not override what the rig asks for.
    waiter = cluster.start(*arguments, "slurm.wait=true", cwd=home, SBATCH_TIMELIMIT="1")
    notes = [home / f"{act}-1.text" for act in ("overlap", "hang", "hang_once")]
    wait_until(lambda: all(note.exists() for note in notes) or waiter.poll() is not None)
    assert waiter.poll() is None, waiter.communicate()
    jobs = json.loads((out / "slurm/jobs.json").read_text())
    first = jobs["arrays"][0]["job"]
    shown = cluster.run("scontrol", "show", "job", f"{first}_1").stdout
    twice = cluster.run(*arguments, cwd=home)
    cluster.run("scancel", f"{first}_1")
    cluster.run("scontrol", "requeue", f"{first}_2")
    wait_until(lambda: cluster.states(f"{first}_2") == ["PENDING"])
    cluster.run("scontrol", "update", "job", f"{first}_2", "StartTime=now")
    stdout, stderr = waiter.communicate()
    cluster.wait_for(jobs["report_job"])
    cells = dict(zip(ACTS, json.loads((out / "report.json").read_text())["cells"], strict=True))
    return SimpleNamespace(**locals())


def test_an_array_with_passing_failing_and_cancelled_cells(sweep, cluster):
    """One test, so that parallel test processes do not each run the sweep."""
    cells = sweep.cells
    assert [cell["outcome"] for cell in cells.values()] == ["fail", "incomplete", "pass", "incomplete"]
    assert (sweep.waiter.returncode, sweep.stderr) == (1, "")
    assert [array["cells"] for array in sweep.jobs["arrays"]] == [[0, 1, 2], [3]]
    states = [cluster.states(f"{sweep.first}_{task}") for task in range(3)]
    assert states == [["FAILED"], ["CANCELLED"], ["COMPLETED"]]
    assert "FAIL  4 runs" in (sweep.out / "slurm/report.log").read_text()
    assert cells["hang"]["findings"][0]["message"] == f"Slurm job {sweep.first}_1 was cancelled."
    assert f"Slurm job {sweep.first}_1 was cancelled" in sweep.stdout

    # The first cell went on only once the hanging one had reached its step, with rank 0 on the same node.
    assert {(sweep.home / f"{act}-0.host").read_text() for act in ("overlap", "hang")} == {"n1"}
    assert (cells["overlap"]["run"]["nodes"], cells["overlap"]["findings"][0]["code"]) == (2, "step.gradients-differ")

    assert (sweep.home / "killed-1.host").read_text() == "n2"
    assert [cells["killed"]["findings"][0][key] for key in ("code", "ranks", "step")] == ["run.killed", [1], 2]

    requeued = cells["hang_once"]["folder"]
    assert [path.name for path in (sweep.out / requeued).glob("attempt-*")] == ["attempt-0"]
    assert (sweep.out / "earlier" / requeued / "try-0/attempt-0/rank-1/journal.jsonl").exists()
    assert re.search(r"(?s)DUE TO JOB REQUEUE.*PASS", (sweep.out / f"slurm/{sweep.first}_2.log").read_text())

    assert (sweep.home / "overlap-1.text").read_text() == f"{AWKWARD}|set up"
    assert f"Comment={AWKWARD}" in sweep.shown
    assert "TimeLimit=00:20:00" in sweep.shown
    assert not list(sweep.home.parent.rglob("injected"))

    assert sweep.twice.returncode == 2
    assert "Slurm still has" in sweep.twice.stderr
    again = cluster.run(*sweep.arguments, "slurm.options.hold=true", cwd=sweep.home)
    jobs = json.loads((sweep.out / "slurm/jobs.json").read_text())
    assert (again.returncode, [array["cells"] for array in jobs["arrays"]]) == (0, [[1, 3]])
    assert f"Submitted job {jobs['arrays'][0]['job']}: 2 cells" in again.stdout
    shown = cluster.run("rig", "report", "out", cwd=sweep.home).stdout
    assert "is pending, and will not start by itself: JobHeld" in shown
    cluster.run("scancel", jobs["arrays"][0]["job"])
    cluster.wait_for(jobs["report_job"])
    for cell in (1, 3):
        finding = json.loads((sweep.out / "report.json").read_text())["cells"][cell]["findings"][0]
        assert (finding["code"], "cancelled" in finding["message"]) == ("run.killed", True)


def test_a_job_that_was_given_gpus_and_finds_none(cluster, tmp_path):
    keys = "scenario='spmm_dp', world_size=2, launcher='slurm', slurm={'setup': ':'}, out='out'"
    call = f"import rig; print(rig.run({keys}).exit_code)"
    done = cluster.run("python", "-c", call, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (done.stdout, report["verdict"], report["emulated"]) == ("3\n", "incomplete", False), done.stderr
    assert "Slurm gave this job GPUs" in report["findings"][0]["message"]


def test_a_terminal_shows_the_wait_and_a_failing_set_up_line_leaves_no_pass(cluster, tmp_path):
    slurm = ["launcher=slurm", "slurm.wait=true", "slurm.setup=sleep 2; no-such-module load"]
    terminal = ["python", "-c", "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"]
    run = ["rig", "+scenario=spmm_single", "device=cpu", *slurm]
    done = cluster.run(*terminal, *run, cwd=tmp_path, TERM="xterm", COLUMNS="500")
    assert done.returncode == 3
    assert re.search(r"cell .*1/1", done.stdout)
    assert "left no result" in done.stdout
    assert "no-such-module: command not found" in done.stdout


def test_the_wait_says_why_a_job_does_not_start(cluster, tmp_path):
    slurm = ["launcher=slurm", "slurm.wait=true", "slurm.setup=exit", "slurm.options.hold=true"]
    waiter = cluster.start("rig", "+scenario=spmm_single", *slurm, cwd=tmp_path)
    said = re.match(
        r"rig: Slurm job (\d+)_0 is pending, and will not start by itself: JobHeld", waiter.stderr.readline()
    )
    cluster.run("scancel", said[1])
    assert (waiter.communicate()[1], waiter.returncode) == ("", 3)


def test_a_refused_array_withdraws_the_others(cluster, tmp_path):
    slurm = ["launcher=slurm", "slurm.setup=sleep 600", "slurm.options.job-name=withdrawn"]
    done = cluster.run("rig", "-m", "+scenario=spmm_dp", "world_size=2,8", *slurm, cwd=tmp_path)
    assert done.returncode == 2
    assert re.fullmatch(r"rig: sbatch refused .*array-1.sbatch: .*node configuration is not available\n", done.stderr)
    wait_until(lambda: cluster.run("squeue", "-h", "-n", "withdrawn").stdout == "", 60)


def test_a_dry_runs_script_can_be_submitted_by_hand(cluster, tmp_path):
    comment = AWKWARD.replace("\n", " ")
    slurm = ["launcher=slurm", "slurm.dry_run=true", "slurm.setup=:", f"slurm.options.comment='{comment}'"]
    assert cluster.run("rig", "+scenario=spmm_ddp", "out=o", *slurm, cwd=tmp_path).returncode == 0
    job = cluster.run("sbatch", "--parsable", "--hold", tmp_path / "o/slurm/array-0.sbatch").stdout.strip()
    shown = cluster.run("scontrol", "show", "job", job).stdout
    cluster.run("scancel", job)
    assert f"Comment={comment}" in shown
    assert "TresPerTask=gres:gpu:1" in shown.replace("gres/gpu", "gres:gpu").replace("gpu=1", "gpu:1")


@pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")
def test_torchrec_puts_each_shard_on_its_ranks_gpu(cluster, tmp_path):
    """Rank 1 is the first on its node, and its GPU is not cuda:0."""
    arguments = "device=virtual", "steps=2", "out=out", "launcher=slurm", "slurm.nodes=2", "slurm.wait=true"
    result = cluster.run("rig", "+scenario=dlrm_torchrec", *arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
