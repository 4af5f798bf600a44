"""`launcher=slurm` against stand-ins for Slurm's programs."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from rig.launch.slurm import commands
from rig.search.manifest import SweepFolder
from rig.search.slurm import jobs

ROOT = Path(__file__).parents[2]
SWEEP = ["-m", "+scenario=spmm_ddp", "launcher=slurm", "slurm.setup=:", "out=out"]
TWO_SHAPES = "world_size=2,4"


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Changes the stand-ins' state, and returns it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("sbatch", "squeue", "scancel"):
        Path(name).write_text(f"#!{sys.executable} -IS\n{(ROOT / 'tests/clusters/fake_slurm.py').read_text()}")
        Path(name).chmod(0o755)
    lists = {"queue": [], "accepted": [], "cancelled": []}
    settings = {"limit": 99, "refusal": "AssocMaxSubmitJobLimit", "routes": "", "drains": 0, "shown": "RUNNING None"}
    (path := Path("slurm.json")).write_text(json.dumps(lists | settings | {"most": 0}))

    def slurm(**changes):
        path.write_text(json.dumps(state := json.loads(path.read_text()) | changes))
        return state

    return slurm


def record():
    return jobs.load(SweepFolder(Path("out")))


@pytest.mark.parametrize("refusal", ["AssocMaxSubmitJobLimit", "QOSMaxSubmitJobPerUserLimit", ""])
def test_a_sweep_over_the_submit_limit_goes_in_parts(refusal, slurm, command):
    slurm(limit=3, refusal=refusal)
    first = command(*SWEEP, "seed=range(5)")
    assert (first.code, "no room for 2 cells" in first.err, slurm()["cancelled"]) == (0, True, [])
    assert [options["array"] for options in slurm()["accepted"]] == ["0-1", "2-2"]
    assert (record().tasks, record().deferred) == ({0: "1_0", 1: "1_1", 2: "2_2"}, [3, 4])
    assert "cells=(0 1 2 3 4)" in Path("out/slurm/array-0.sbatch").read_text()
    assert command("report", "out").code == 3
    messages = [cell["findings"][0]["message"] for cell in json.loads(Path("out/report.json").read_text())["cells"]]
    assert ["no room" in message for message in messages] == [False] * 3 + [True] * 2

    slurm(queue=[])  # the first three ended without a verdict
    assert command(*SWEEP, "seed=range(5)").code == 0
    assert (record().tasks, record().deferred) == ({3: "3_0", 4: "3_1", 0: "4_2"}, [1, 2])
    assert "cells=(3 4 0 1 2)" in Path("out/slurm/array-0.sbatch").read_text()


def test_the_wait_submits_cells_as_others_end(slurm, command):
    slurm(limit=2, drains=1)
    result = command(*SWEEP, "seed=1,2", TWO_SHAPES, "slurm.wait=true", "slurm.throttle=1")
    assert (result.code, sorted(record().tasks), record().deferred) == (3, [0, 1, 2, 3], [])
    sent = [(options["ntasks"], options["array"], options.get("dependency")) for options in slurm()["accepted"]]
    assert sent == [("2", "0-1%1", None), ("4", "0-0%1", "afterany:1"), ("4", "1-1%1", "afterany:2")]
    assert (slurm()["most"], slurm()["cancelled"]) == (2, [])


def test_a_limit_that_leaves_no_room_at_all_is_a_refusal(slurm, command):
    slurm(limit=0)
    result = command(*SWEEP, "seed=1,2", "slurm.wait=true")
    assert (result.code, "AssocMaxSubmitJobLimit" in result.err) == (2, True)


def test_another_accounting_limit_withdraws_the_sweep_from_its_cluster(slurm, command):
    slurm(limit=1, refusal="QOSMaxGRESPerJob")
    result = command(*SWEEP, TWO_SHAPES, "slurm.options.clusters='a,b'")
    assert (result.code, "QOSMaxGRESPerJob" in result.err, slurm()["cancelled"]) == (2, True, [["--clusters=a", "1"]])


def test_a_sweep_stays_on_the_cluster_of_its_first_array(slurm, command):
    assert command(*SWEEP, TWO_SHAPES, "slurm.options.clusters='a,b'").code == 0
    assert slurm()["queue"] == [["a", "1_0"], ["a", "2_0"], ["a", "3_0"]]
    assert "`scancel --clusters=a 1 2 3`" in command(*SWEEP, TWO_SHAPES).err


def test_arrays_that_a_site_routes_to_several_clusters_are_all_followed(slurm, command):
    slurm(routes="a,b")
    assert command(*SWEEP, TWO_SHAPES).code == 0
    assert slurm()["accepted"][-1]["dependency"] == "afterany:1"
    again = command(*SWEEP, TWO_SHAPES)
    assert (again.code, "still has 2 cells" in again.err) == (2, True)
    assert "`scancel --clusters=a 1 3; scancel --clusters=b 2`" in again.err


def test_a_record_with_one_cluster_for_all_arrays(slurm):
    shutil.copytree(ROOT / "tests/samples/sweep-format-1", "out")
    path = Path("out/slurm/jobs.json")
    path.write_text(path.read_text().replace('"cluster": null', '"cluster": "b"'))
    slurm(queue=[["b", "1_1"]])
    assert record().states() == {0: None, 1: commands.State("RUNNING")}
    assert record().cancel_command == "scancel --clusters=b 1 2"


@pytest.mark.parametrize(
    ("shown", "stuck"),
    [
        ("PENDING QOSMinGRES", True),
        ("PENDING QOSMinCpuNotSatisfied", True),
        ("PENDING JobHoldMaxRequeue", True),
        ("PENDING ReservationDeleted", True),
        ("PENDING MaxMemPerLimit", True),
        ("REQUEUE_HOLD JobHoldMaxRequeue", True),
        ("RESV_DEL_HOLD Reservation mine was deleted", True),
        ("SPECIAL_EXIT JobHeldUser", True),
        ("PENDING Reservation", False),
        ("PENDING QOSGrpCPURunMinutesLimit", False),
        ("PENDING QOSMaxJobsPerUserLimit", False),
    ],
)
def test_which_jobs_will_not_start_by_themselves(shown, stuck, slurm):
    slurm(queue=[["", "1_0"]], shown=shown)
    assert commands.states("rig", None)["1_0"].blocked_by == (shown.partition(" ")[2] if stuck else None)


@pytest.mark.parametrize(
    ("causes", "words"),
    [
        (["DUE to SIGNAL Terminated "], "was cancelled"),
        (["DUE TO PREEMPTION ", "DUE to SIGNAL Killed "], "was cancelled"),
        ([""], "was cancelled"),
        (["DUE TO PREEMPTION "], "was preempted"),
        (["DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS "], "lost a node"),
    ],
)
def test_the_notices_in_a_log(causes, words, slurm, command):
    shutil.copytree(ROOT / "tests/samples/sweep-format-1", "out")
    notices = (f"error: *** JOB 1 ON n1 CANCELLED AT 2026-01-02T03:04:05 {cause}***\n" for cause in causes)
    Path("out/slurm/1_1.log").write_text("".join(notices))
    assert f"Slurm job 1_1 {words}." in command("report", "out").out
