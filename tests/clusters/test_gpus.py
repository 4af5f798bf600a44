"""Which GPUs ranks get on the real cluster, while other jobs hold GPUs 0 and 1 of n1, and 0 of n2."""

import json
import shutil
from pathlib import Path

import pytest

from tests.clusters.needs import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(400)]

ROOT = Path(__file__).parents[2]
FOUR_GPUS = {"PYTHONPATH": f"{Path(__file__).with_name('stand_in')}:{ROOT}"}
NOTE = """import os
names = "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "LOCAL_RANK"
with open(f"rank-{os.environ['RANK']}.gpu", "w") as file:
    file.write(" ".join(str(os.environ.get(name)) for name in names))
"""
WATCH = "python -m rig watch note.py"
SHARED, BOUND = ["n1 2,3 0", "n1 2,3 1"], ["n1 2 0", "n1 3 0"]


@pytest.fixture(scope="module")
def busy(cluster):
    wait_until(lambda: not cluster.run("squeue", "-h", "-t", "running,completing").stdout)
    hold = ["sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 3000"]
    asked = (["-wn1", "--gres=gpu:2"], ["-wn2", "--gres=gpu:1"])
    others = [cluster.run(*hold, *options).stdout.strip() for options in asked]
    wait_until(lambda: [cluster.states(job) for job in others] == [["RUNNING"]] * 2)
    yield cluster
    cluster.run("scancel", *others)


@pytest.fixture(autouse=True)
def _with_the_script(tmp_path):
    (tmp_path / "note.py").write_text(NOTE)


def take_notes(folder):
    paths = sorted(folder.glob("rank-*.gpu"))
    notes = [path.read_text() for path in paths]
    for path in paths:
        path.unlink()
    return notes


@pytest.mark.parametrize(
    ("command", "notes"),
    [
        ("sbatch --gpus-per-task=1 --gpu-bind=none", SHARED),
        ("sbatch --gres=gpu:2 --gpu-bind=closest", SHARED),
        ("sbatch --gpus-per-task=1", BOUND),
        ("srun --gpus-per-task=1", BOUND),
        ("srun --gpus-per-task=1 --gpu-bind=per_task:1", BOUND),
        ("srun --gpus-per-task=1 --gpu-bind=none", SHARED),
    ],
)
def test_a_watched_script_gets_a_gpu_of_its_own_job(command, notes, busy, tmp_path):
    rest = [f"--wrap=srun {WATCH}", "-o", "rig-%j.log"] if command.startswith("sbatch") else WATCH.split()
    start, arguments = command.split()[0], [*command.split()[1:], "-wn1", "-n2", *rest]
    if start == "sbatch":
        done = busy.batch(*arguments, cwd=tmp_path, **FOUR_GPUS)
    else:
        done = busy.run(start, *arguments, cwd=tmp_path, **FOUR_GPUS)
    assert take_notes(tmp_path) == notes, done


def test_the_shipped_file_on_nodes_whose_grants_differ(busy, tmp_path):
    job = busy.batch("--gpu-bind=none", ROOT / "slurm/watch.sbatch", "note.py", cwd=tmp_path, **FOUR_GPUS)
    assert take_notes(tmp_path) == [*SHARED, "n2 1,2 0", "n2 1,2 1"], job.log


def test_a_stored_array_keeps_its_ranks_to_the_jobs_gpus(busy, tmp_path):
    keys = ["world_size=4", "launcher=slurm", "slurm.nodes=2", "slurm.setup=:", "slurm.dry_run=true", "out=out"]
    assert busy.run("rig", "+scenario=spmm_ddp", *keys, cwd=tmp_path).returncode == 0
    script = tmp_path / "out/slurm/array-0.sbatch"
    # Scripts that are stored in users' folders have this very line.
    step = '--gpu-bind=none "$python" -m rig.launchers.slurm run "$sweep" "$cell"'
    assert step in script.read_text()
    busy.batch(script, cwd=tmp_path, **FOUR_GPUS)
    assert take_notes(tmp_path) == ["n1 2,3 0 2", "n1 2,3 1 3", "n2 1,2 0 1", "n2 1,2 1 2"]


def test_a_workload_on_tasks_that_see_one_gpu_each(busy, tmp_path):
    run = ["srun", "-wn1", "-n2", "--gpus-per-task=1", "rig", "+scenario=spmm_ddp"]
    done = busy.run(*run, cwd=tmp_path, **FOUR_GPUS)
    assert take_notes(tmp_path) == ["n1 2 0 2", "n1 3 0 3"], done


def test_a_job_without_gpus_takes_none(busy, tmp_path):
    done = busy.run("srun", "-wn1", "rig", "+scenario=spmm_ddp", "device=cuda", cwd=tmp_path, **FOUR_GPUS)
    assert (done.returncode, "needs 2 GPU(s) and finds 0" in done.stderr, take_notes(tmp_path)) == (2, True, []), done


def test_a_task_that_cannot_learn_its_gpus_does_not_start(busy, tmp_path):
    """A container has no scontrol."""
    python = busy.run("sh", "-c", "command -v python").stdout.strip()
    step = ["srun", "-wn1", "-n2", "--gpus-per-task=1", "--gpu-bind=none", shutil.which("env"), f"PATH={tmp_path}"]
    for number, arguments in enumerate((["+scenario=spmm_ddp", "out=0"], ["watch", "--out", "1", "note.py"])):
        done = busy.run(*step, python, "-m", "rig", *arguments, cwd=tmp_path, **FOUR_GPUS)
        report = (tmp_path / f"{number}/report.json").read_text()
        assert (json.loads(report)["verdict"], take_notes(tmp_path)) == ("incomplete", []), done
        assert "Slurm gave this job 2 of the 4 GPUs on n1" in report


@pytest.mark.parametrize(("shell", "srun"), [("salloc", "srun"), ("srun --pty", "srun --overlap")])
def test_an_interactive_shell_is_no_launch_and_an_srun_in_it_is(shell, srun, busy, tmp_path):
    find = "from rig.launch.outside import find; print(find())"
    lines = f"python -c '{find}' >found\n{srun} python -m rig watch --out out note.py </dev/null\nexit\n"
    (tmp_path / "typed").write_text(lines)
    start = [*shell.split(), "-wn1", "-n2", "--gres=gpu:2", *["bash"] * (shell != "salloc")]
    terminal = 'python -c "import pty, sys; pty.spawn(sys.argv[1:])" "$@" <typed'
    done = busy.run("sh", "-c", terminal, "sh", *start, cwd=tmp_path, SHELL="/bin/bash", HOME=str(tmp_path))
    assert ((tmp_path / "found").read_text(), take_notes(tmp_path)) == ("None\n", SHARED), done
    assert json.loads((tmp_path / "out/run.json").read_text())["ranks"] == 2
