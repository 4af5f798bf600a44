"""What a process learns of its launch and its GPUs from the environment."""

import os
import shutil
import subprocess
import sys

import pytest

from rig.launch import environment, outside
from rig.launch.slurm import allocation
from rig.launch.watch import variables
from tests.clusters.needs import need
from tests.clusters.workloads import TARGET


def task(rank, tasks, **further):
    """Task `rank` of an srun on one node."""
    numbers = {"PROCID": rank, "LOCALID": rank, "STEP_ID": 0, "STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": tasks}
    return {f"SLURM_{name}": str(value) for name, value in numbers.items()} | further


def in_a_container(rank, tasks):
    """With what enroot's hook for PyTorch adds."""
    return task(rank, tasks, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(tasks), MASTER_ADDR="n1")


@pytest.mark.parametrize(
    ("given", "found"),
    [
        (in_a_container(0, 1), None),
        ({"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "n1"}, None),
        (in_a_container(1, 4), ("srun", 1, 4, 4)),
        (in_a_container(0, 1) | {"TORCHELASTIC_RUN_ID": "x"}, ("torchrun", 0, 1, 1)),
        (in_a_container(0, 1) | {"WORLD_SIZE": "2"}, ("torchrun", 0, 2, 1)),
    ],
)
def test_a_containers_copy_of_slurms_variables_is_no_torchrun(given, found):
    place = outside.find(given)
    assert (place and (place.launcher, place.rank, place.ranks, place.local_ranks)) == found


@pytest.mark.parametrize(
    ("seen", "on_node", "gpus", "needed"),
    [
        (["0,1", "2,3"], 4, [0, 0], 1),  # --gpus-per-task=2
        (["0,1", "0,1", "2,3", "2,3"], 4, [0, 1, 0, 1], 1),  # --gpu-bind=closest on two sockets
        (["0", "0"], 2, [0, 0], 1),  # --gpus-per-task=1 under ConstrainDevices
        (["3", "3"], 1, [0, 1], 2),  # too few
    ],
)
def test_a_tasks_gpu_follows_from_what_it_sees(seen, on_node, gpus, needed):
    places = [
        outside.find(task(rank, len(seen), CUDA_VISIBLE_DEVICES=listed, SLURM_GPUS_ON_NODE=str(on_node)))
        for rank, listed in enumerate(seen)
    ]
    assert [(place.gpu, place.gpus_needed) for place in places] == [(gpu, needed) for gpu in gpus]


@pytest.mark.parametrize(("flags", "offered", "needed"), [(["--virtual-local-rank"], "2,3", "1"), ([], "2", "2")])
def test_torchrun_workers_that_see_one_gpu_each(flags, offered, needed, tmp_path):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-id=test", "--local-addr=127.0.0.1"]
    program = "from rig.launch.outside import find; p = find(); open(f'{p.rank}', 'w').write(f'{p.gpus_needed}')"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, *flags]
    given = {"CUDA_VISIBLE_DEVICES": offered, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    worker = ["--no-python", sys.executable, "-c", program]
    subprocess.run([*torchrun, *worker], cwd=tmp_path, env=os.environ | given, check=True)
    assert [(tmp_path / rank).read_text() for rank in "01"] == [needed] * 2


JOBS = """JobId=8 ArrayJobId=7 ArrayTaskId=0 JobName=rig
     Nodes=n1 CPU_IDs=0-1 Mem=0 GRES=gpu:3(IDX:4-6)

JobId=7 ArrayJobId=7 ArrayTaskId=1 JobName=rig
     Nodes=n2 CPU_IDs=0-1 Mem=0 GRES=gpu:3(IDX:0-2)
     Nodes=n[1,3] CPU_IDs=2-3 Mem=0 GRES=gpu:a100:2(IDX:1,3),nic:1(IDX:0),gpu:v100:1(IDX:7)
"""


@pytest.fixture
def on_n1(monkeypatch):
    """A task of job 7 with 4 CPUs, for which Slurm has set no CUDA_VISIBLE_DEVICES."""

    def on_n1(granted, reachable, node=""):
        answers = {"job": JOBS, "node": node, "n2": "n2\n", "n[1,3]": "n1\nn3\n"}
        monkeypatch.setattr(allocation.commands, "show", lambda kind, name: answers.get(kind, answers.get(name)))
        monkeypatch.setattr(allocation, "_count_reachable", lambda: reachable)
        given = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "SLURM_CPUS_ON_NODE": "4"}
        monkeypatch.setattr(os, "environ", given | ({"SLURM_GPUS_ON_NODE": str(granted)} if granted else {}))
        return environment.gpus("auto").get("CUDA_VISIBLE_DEVICES")

    return on_n1


def test_the_gpus_of_an_arrays_last_task_and_of_its_reference_run(on_n1):
    assert on_n1(granted=3, reachable=8) == "1,3,7"
    assert variables.of_extra_run(starts_ranks=False, one_gpu=True)["CUDA_VISIBLE_DEVICES"] == "1"


def test_gpus_that_a_cgroup_has_renumbered_are_left_alone(on_n1):
    assert on_n1(granted=3, reachable=3) is None


@pytest.mark.parametrize(
    ("node", "visible"),
    [("CPUTot=8 Gres=gpu:a100:4(S:0)", ""), ("CPUTot=8 Gres=(null)", None), ("CPUEfctv=4 CPUTot=6 Gres=gpu:4", None)],
)
def test_a_job_without_gpus_keeps_those_that_no_other_job_can_get(node, visible, on_n1):
    assert on_n1(granted=0, reachable=4, node=node) == visible


def test_a_run_on_a_file_system_without_locks(command, tmp_path):
    need(shutil.which("cc"), "there is no C compiler")
    source = "#include <errno.h>\nint flock(int file, int operation) { errno = ENOSYS; return -1; }\n"
    library = tmp_path / "noflock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=source, text=True, check=True)
    arguments = [TARGET, "+workload.act=listen", "strategy=ddp", "device=cpu", "steps=4", "out=out"]
    done = command(*arguments, LD_PRELOAD=str(library), PYTHONPATH=os.pathsep.join(sys.path))
    assert (done.returncode, "ddp x 2" in done.stdout) == (0, True), done
    assert set((tmp_path / "listening").read_text().split()) - {"::1"} == {"127.0.0.1"}
