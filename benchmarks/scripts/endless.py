"""A very small model under DDP, with a weight that one rank changes by itself at one step."""

import argparse
import gc
import os
import time

gc.disable()  # it takes a third of the time of importing torch

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

gc.freeze()
gc.enable()
parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--fault", type=int, nargs=2, metavar=("RANK", "STEP"))
parser.add_argument("--tensors", type=int, default=3, help="more than 3 are trained by Adam")
parser.add_argument("--pause", type=float, default=0.0, help="seconds of sleep in each step")
parser.add_argument("--fork", type=int, metavar="RANKS", help="start the ranks itself")
parser.add_argument("--block", metavar="OUT", help="use `with rig.watch(out=OUT)`")
parser.add_argument("--one-gloo-thread", action="store_true", help="on one host")
options = parser.parse_args()


class OneThreadGloo(dist.ProcessGroupGloo):
    """With its usual two threads, gloo crashes now and then on sparse gradients. See docs/symptoms.md."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: object) -> None:
        settings = dist.ProcessGroupGloo._Options()
        settings._devices, settings._threads, settings._timeout = [self.create_device(interface="lo")], 1, timeout
        super().__init__(store, rank, size, settings)


def train(rank: int) -> None:
    torch.manual_seed(0)
    net = nn.Sequential(nn.EmbeddingBag(1000, 4, sparse=options.tensors == 3), nn.Linear(4, 1))
    net.extend(nn.Linear(1, 1, bias=False) for _ in range(options.tensors - 3))
    for layer in net[2:]:
        nn.init.ones_(layer.weight)
    kind, rate = (torch.optim.SGD, 0.01) if options.tensors == 3 else (torch.optim.Adam, 1e-4)
    model, optimizer = DistributedDataParallel(net), kind(net.parameters(), lr=rate)
    torch.manual_seed(1 + rank)
    for step in range(options.steps):
        if options.fault == [rank, step]:
            net[1].weight.data += 0.5
        optimizer.zero_grad()
        (model(torch.randint(1000, (4, 3))) - torch.rand(4, 1)).square().mean().backward()
        optimizer.step()
        time.sleep(options.pause)
    group = dist.group.WORLD  # it must outlive DDP's reducer
    dist.barrier(group)


def main(rank: int | None = None, store: str | None = None) -> None:
    torch.set_num_threads(1)
    if options.one_gloo_thread:
        dist.distributed_c10d.ProcessGroupGloo = OneThreadGloo
        # Otherwise gloo's threads preempt each other and spin, and a step on two cores takes five times as long.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store, rank=rank, world_size=options.fork)
    if options.block:
        import rig

        with rig.watch(out=options.block):
            train(dist.get_rank())
    else:
        train(dist.get_rank())
    dist.destroy_process_group()


if __name__ == "__main__":
    if options.fork:
        store = f"file://{os.path.abspath('store')}"  # noqa: PTH100
        torch.multiprocessing.start_processes(main, (store,), nprocs=options.fork, start_method="fork")
    else:
        main()
