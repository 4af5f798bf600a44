"""Each file in slurm/ and launch/, on the real cluster."""

import json
from pathlib import Path

import pytest

from tests.clusters.needs import wait_until
from tests.clusters.workloads import TARGET

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(400)]

ROOT = Path(__file__).parents[2]


def submit(cluster, folder, *arguments):
    job = cluster.run("sbatch", "--parsable", *arguments, "device=virtual", "steps=4", cwd=folder).stdout.strip()
    wait_until(lambda: cluster.is_done_with(job), 300)
    return job


def read(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize(
    ("script", "act", "state"),
    [("multi_node.sbatch", "pass", "COMPLETED"), ("multi_node_torchrun.sbatch", "drift", "FAILED")],
)
def test_two_nodes_of_two_ranks(script, act, state, cluster, tmp_path):
    job = submit(cluster, tmp_path, ROOT / "slurm" / script, TARGET, f"+workload.act={act}")
    log = (tmp_path / f"rig-{job}.log").read_text()
    assert cluster.states(job) == [state], log
    assert log.count("ddp x 4  2 nodes") == 1
    assert sorted(path.read_text() for path in tmp_path.glob("*.host")) == ["n1", "n1", "n2", "n2"]
    (out,) = (tmp_path / "outputs").iterdir()
    errors = [(each["code"], each["ranks"]) for each in read(out)["findings"] if each["severity"] == "error"]
    assert errors[:1] == ([("step.gradients-differ", [3])] if act == "drift" else [])


def test_the_array_over_scenarios(cluster, tmp_path):
    job = submit(cluster, tmp_path, "--array=2", ROOT / "slurm/scenarios.sbatch")
    done = cluster.run("rig", "report", f"outputs/scenarios-{job}", cwd=tmp_path)
    assert (cluster.states(job), done.returncode) == (["COMPLETED"], 3)
    outcomes = {cell["folder"]: cell["outcome"] for cell in read(tmp_path / f"outputs/scenarios-{job}")["cells"]}
    assert outcomes == {"dlrm_ddp": "incomplete", "gcn_ddp": "incomplete", "spmm_dp_attribute": "reproduced"}


def test_one_node_agrees_on_one_fresh_folder(cluster, tmp_path):
    arguments = ["+scenario=rank_drift", "expect=[]", "steps=2", "out=runs/${now:%f}", "--config-dir", "."]
    done = cluster.run(ROOT / "launch/one_node.sh", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout.count("PASS  rank_drift  ddp x 2")) == (0, 1), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert [read(out)["verdict"] for out in (tmp_path / "runs").iterdir()] == ["pass"]


def test_several_nodes_keep_an_elastic_restart_apart(cluster, tmp_path):
    command = ["srun", "-N2", ROOT / "launch/multi_node.sh", TARGET, "+workload.act=crash_once", "steps=4", "out=out"]
    done = cluster.run(*command, cwd=tmp_path, RANKS="1", HEAD="n1:29400", RESTARTS="1")
    report = read(tmp_path / "out")
    assert (done.returncode, report["verdict"], report["run"]["nodes"]) == (0, "pass", 2), done.stderr
    assert report["earlier"] == [{"number": 0, "verdict": "fail", "codes": ["run.crash"]}]
    assert any("In attempt 0: " in each["message"] and "hiccuped" in each["message"] for each in report["findings"])
    logs = [(tmp_path / f"out/attempt-{attempt}/rank-1/output.log").read_text() for attempt in (0, 1)]
    assert ["hiccuped" in log for log in logs] == [True, False]
