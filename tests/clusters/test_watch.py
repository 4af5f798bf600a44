import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(400)]

ROOT = Path(__file__).parents[2]


def test_a_watched_script_on_two_nodes(cluster, tmp_path):
    script = [ROOT / "tests/watch/scripts/train.py", "--do", "if rank == 3 and step == 4: net[2].bias.data += 1"]
    job = cluster.batch(ROOT / "slurm/watch.sbatch", "--parity", "--parity-args=--batch 16", *script, cwd=tmp_path)
    assert (job.states, job.log.count("FAIL  train.py  ddp x 4  2 nodes")) == (["FAILED"], 1), job.log
    report = json.loads((tmp_path / f"outputs/job-{job.id}/report.json").read_text())
    first = report["findings"][0]
    assert (first["code"], first["tensor"], first["ranks"], first["step"]) == ("step.weights-differ", "2.bias", [3], 5)
    assert report["checks"]["parity"]["compared"] >= 5 * 3


def test_max_steps_stops_the_ranks_of_both_nodes(cluster, tmp_path):
    script = [ROOT / "tests/watch/scripts/train.py", "--steps", 10**9]
    job = cluster.batch(ROOT / "slurm/watch.sbatch", "--max-steps", 3, *script, cwd=tmp_path)
    assert (job.states, job.log.count("the script was stopped after 3 steps")) == (["COMPLETED"], 1), job.log
    assert "Traceback" not in job.log


def test_only_the_real_run_can_submit_a_job(cluster, tmp_path):
    do = "assert (os.system('sbatch --test-only --wrap true') != 0) == ('RIG_TRACE' in os.environ)"
    flags = ["--nproc-per-node", 2, "--max-steps", 2, "--parity-args=--batch 8"]
    checked = cluster.run(
        "python", "-m", "rig", "check", *flags, ROOT / "tests/watch/scripts/train.py", "--do", do, cwd=tmp_path
    )
    assert checked.returncode == 0, checked.stderr
