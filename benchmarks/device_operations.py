"""The operations that the hooks add to a step on a GPU, counted on a CPU: python -m benchmarks.device_operations

They are torch's dispatched operations and the launches of the Triton kernel. Views, allocations and the reading of
Adam's step counts, which are on the host, are not counted. The kernel is not run: no hook branches on what it finds.
The host time leaves out the launches. With tables it includes a few large operations that a GPU would run.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from rig.hooks.device_meter import DeviceMeter
from rig.hooks.observer import Observer
from rig.sparse import gpu_kernel
from rig.store.events import Event, Unchecked, Updated

WARM_UP = 17  # steps, in which the hooks read more than they do later
TIMED = 30
LAUNCH = "the Triton kernel"
_FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh", "_indices", "_values"),
    *("is_coalesced", "sparse_dim", "dense_dim", "_nnz"),
}


@dataclass
class Training:
    model: nn.Module
    optimizers: list[Any]
    batch: Tensor

    def step(self) -> None:
        self.model.zero_grad()
        self.model(self.batch).sum().backward()
        for optimizer in self.optimizers:
            optimizer.step()


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.on_host: set[int] = set()  # ids of tensors

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        free = function.is_view or name in _FREE or (name == "coalesce" and args[0].is_coalesced())
        if not free and not (name == "_local_scalar_dense" and id(args[0]) in self.on_host):
            self.counts[name] += 1
        return function(*args, **(kwargs or {}))

    def __getitem__(self, grid: object) -> Callable[..., None]:
        """As a Triton kernel is called."""

        def launch(totals: Tensor, *_: object, **__: object) -> None:
            self.counts[LAUNCH] += 1
            totals.numpy().fill(0)

        return launch


def dense(wrap: Callable[[nn.Module], nn.Module]) -> Training:
    """100 tensors under Adam."""
    model = wrap(nn.Sequential(*(nn.Linear(8, 8) for _ in range(50))))
    return Training(model, [optim.Adam(model.parameters())], torch.ones(2, 8))


class Tables(nn.Module):
    def __init__(self, count: int, tensors: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(70_000, 4, mode="sum", sparse=True) for _ in range(count))
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range((tensors - count) // 2)))

    def forward(self, ids: Tensor) -> Any:
        return self.layers(sum(table(ids) for table in self.tables))


def tables(wrap: Callable[[nn.Module], nn.Module], count: int = 26, tensors: int = 100) -> Training:
    """Some of the tensors are tables under SparseAdam."""
    net = Tables(count, tensors)
    optimizers = [optim.SparseAdam(net.tables.parameters()), optim.Adam(net.layers.parameters())]
    return Training(wrap(net), optimizers, torch.arange(6).view(2, 3))


def _alone(model: nn.Module) -> nn.Module:
    return model


def _ddp(model: nn.Module) -> nn.Module:
    return DistributedDataParallel(model, init_sync=False)


def _fsdp2(model: nn.Module) -> nn.Module:
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


CASES: dict[str, tuple[int, Callable[[], Training]]] = {  # with their ranks
    "one process": (1, lambda: dense(_alone)),
    "DDP": (2, lambda: dense(_ddp)),
    "FSDP2": (2, lambda: dense(_fsdp2)),
    "26 tables, one process": (1, lambda: tables(_alone)),
    "26 tables, DDP": (2, lambda: tables(_ddp)),
}


def added(
    build: Callable[[], Training], light: bool = False, triton: bool = True, warm_up: int = WARM_UP
) -> Counter[str]:
    """By name, what one watched step has beyond a bare one."""
    counting, cpu, events = Counting(), torch.device("cpu"), list[Event]()
    kernel = gpu_kernel.GpuKernel(counting, cpu) if triton else "it is switched off"
    observer = Observer(events.append, DeviceMeter(), in_script=True, light=light)
    observer.recorder.runs_ahead = True
    with patch.dict(gpu_kernel._loaded, {cpu: kernel}), observer.installed():
        watched = _count(build(), counting, warm_up)
    if failed := [each for each in events if isinstance(each, Unchecked) and each.rig_failed]:
        raise RuntimeError(f"a hook failed: {failed[0]}")
    if not any(isinstance(each, Updated) and each.step == warm_up for each in events):
        raise RuntimeError("the step was not read")
    return watched - _count(build(), counting, 2)


def host_seconds(build: Callable[[], Training], triton: bool) -> tuple[float, float]:
    """The mean CPU time of the training's thread in a watched step, and in a bare one."""
    cpu = torch.device("cpu")
    kernel = gpu_kernel.GpuKernel(Counting(), cpu) if triton else "it is switched off"
    observer = Observer(msgspec.json.encode, DeviceMeter(), in_script=True)
    observer.recorder.runs_ahead = True
    with patch.dict(gpu_kernel._loaded, {cpu: kernel}), observer.installed():
        watched = _time(build())
    return watched, _time(build())


def _time(training: Training) -> float:
    for _ in range(WARM_UP):
        training.step()
    began = time.thread_time()
    for _ in range(TIMED):
        training.step()
    return (time.thread_time() - began) / TIMED


def _count(training: Training, counting: Counting, warm_up: int) -> Counter[str]:
    for _ in range(warm_up):
        training.step()
    counting.counts = Counter()
    counting.on_host = {id(state["step"]) for each in training.optimizers for state in each.state.values()}
    with counting:
        training.step()
    return counting.counts.copy()  # more is counted when the model is freed


def _run(rank: int, ranks: int, store: str, names: list[str], triton: bool) -> None:
    torch.set_num_threads(1)
    if ranks > 1:
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    for name, build in ((name, CASES[name][1]) for name in names if CASES[name][0] == ranks):
        counts = [added(build, triton=triton), added(build, light=True, triton=triton)]
        watched, bare = host_seconds(build, triton)
        if rank == 0:
            most = ", ".join(f"{count} {operation}" for operation, count in counts[0].most_common(12))
            host = f"{(watched - bare) * 1e3:.0f} ms, {watched / bare:.1f}x"
            print(f"| {name} | {' | '.join(f'{each.total():,}' for each in counts)} | {host} | {most} |", flush=True)
    if ranks > 1:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {list(CASES)}")
    parser.add_argument("--without-triton", action="store_true")
    given = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print("| 100 tensors | default | `--light` | host time | by default, mostly |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for ranks in (1, 2):
            arguments = ranks, f"{folder}/store", given.cases or list(CASES), not given.without_triton
            torch.multiprocessing.start_processes(_run, arguments, ranks, start_method="fork")


if __name__ == "__main__":
    main()
