"""The one-process run of a script that names its own world size."""

import runpy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from rig import virtual
from rig.launch.watch import variables
from rig.launch.watch.parity import with_limits
from rig.patching import Patches
from rig.replay.script import one_process, recompile, world_size
from rig.store.parity import Mismatch, ParityResult

# Stand-ins that start nothing. `seen` gets what each rank would work with.
LAUNCHERS = """
import os, types
seen, OTHER = [], 2
def spawn(fn, args=(), nprocs=1):
    for rank in range(nprocs):
        fn(rank, *args)
def Process(target, args):
    target(*args)
def init_process_group(backend, rank, world_size):
    seen.append(world_size)
def train(rank, size):
    init_process_group("gloo", rank=rank, world_size=size)
    seen.append(derived())
"""
SCRIPTS = {
    "global": "W = 2\nD = 8 // W\nderived = lambda: D\nspawn(train, (W,), nprocs=W)",
    "literals": "derived = lambda: 8\nspawn(train, (2,), 2)",
    "attribute": "a = types.SimpleNamespace(n=int('2'))\nderived = lambda b=a: 8 // b.n\nspawn(train, (a.n,), a.n)",
    "key": "c = {'n': 2}\nD = 8 // c['n']\nderived = lambda: D\nspawn(train, (c['n'],), c['n'])",
    "parameter": "W, B = 2, 4\nderived = lambda: 8 // W\ndef run(f, n):\n  assert n >= 2\n  spawn(f, (n,), n)\n"
    "run(train, W)",
    "list": "G = [0, 1]\nderived = lambda: 8 // len(G)\nspawn(train, (len(G),), len(G))",
    "call": "n = lambda: 2\nD = 8 // n()\nderived = lambda: D\nspawn(train, (n(),), n())",
    "loop": "W = 2\nderived = lambda: 8 // W\nfor r in range(W):\n  Process(target=train, args=(r, W))",
    "import": "from rank_counts import W as N, D\nderived = lambda: D\nspawn(train, (N,), N)",
    "module": "import rank_counts as s\nderived = lambda: s.D\nspawn(train, (s.W,), s.W)",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_world_size_and_what_is_derived_from_it_become_one(name, tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text(LAUNCHERS + SCRIPTS[name])
    (tmp_path / "rank_counts.py").write_text("W = 2\nD = 8 // W")
    monkeypatch.syspath_prepend(tmp_path)
    with Patches() as patches:
        patches.callback(sys.modules.pop, "rank_counts", None)
        recompile.install(patches, world_size.find([str(script)], 2))
        result = runpy.run_path(str(script))
    assert (result["seen"], result["OTHER"]) == ([1, 8], 2)
    assert not list(tmp_path.rglob("*.pyc"))


@pytest.mark.parametrize(
    ("nprocs", "line", "is_suspect"),
    [("2", "grad /= 2", True), ("2", "grad.div_(N)", True), ("2", "grad /= 3", False), ("N", "grad /= N", False)],
)
def test_a_number_that_may_be_the_world_size_is_named_and_raises_no_alarm(nprocs, line, is_suspect, tmp_path):
    (script := tmp_path / "train.py").write_text(
        f"N = 2\ndef train(rank):\n  all_reduce(grad)\n  {line}\nspawn(train, nprocs={nprocs})"
    )
    found = world_size.find([str(script)], 2)
    doubled = ParityResult(mismatches=[Mismatch(kind="scaled", step=0, factors=(2.0, 2.0))])
    mismatch, match = (with_limits(each, found, starts_ranks=True) for each in (doubled, ParityResult()))
    assert (mismatch.no_verdict is not None, not mismatch.mismatches) == (is_suspect, is_suspect)
    assert (f"`{line}` (train.py:4)" in match.skipped[0].reason) == is_suspect


@pytest.mark.parametrize(
    "start",
    [lambda: mp.spawn(print, nprocs=2), lambda: dist.init_process_group("gloo", "none://", rank=0, world_size=2)],
)
def test_a_one_process_run_that_asks_for_more_ranks_ends_at_once(start):
    with Patches() as patches:
        one_process.install(patches)
        with pytest.raises(RuntimeError, match=r"several ranks.*--parity-args"):
            start()


@pytest.mark.parametrize(
    "call",
    [lambda: dist.send(torch.ones(1), 1), lambda: dist.irecv(torch.ones(1), src=1), lambda: dist.new_group([0, 1])],
)
def test_a_one_process_run_does_not_wait_for_a_peer(call):
    with Patches() as patches:
        one_process.install(patches)
        with pytest.raises(RuntimeError, match=r"several ranks \(.*test_world_size.py:\d+ names rank 1"):
            call()


def test_the_script_counts_one_gpu_and_can_still_use_the_one_that_it_names():
    with virtual.virtual_gpus(2), Patches() as patches:
        one_process.install(patches)
        wrapper = torch.nn.DataParallel(torch.nn.Linear(1, 1).cuda(1), device_ids=[1, 0])
        assert (torch.cuda.device_count(), wrapper.device_ids) == (1, [1])


def test_only_a_launchers_variables_are_dropped(monkeypatch):
    given = {"MASTER_PORT": "29500", "RANKER": "bm25", "SLURM_TMPDIR": "/scratch", "SLURM_PROCID": "3"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert given.items() <= variables.of_extra_run(starts_ranks=True, one_gpu=False).items()
    assert given.keys() & variables.of_extra_run(starts_ranks=False, one_gpu=False) == {"RANKER", "SLURM_TMPDIR"}
