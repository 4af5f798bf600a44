"""A very small model under DDP, with a weight that one rank changes by itself at one step.

On one rank, the fault is a gradient that is not cleared.
"""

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
    net = nn.Sequential(nn.EmbeddingBag(1000, 4, sparse=True), nn.Linear(4, 1))
    alone, optimizer = dist.get_world_size() == 1, torch.optim.SGD(net.parameters(), lr=0.01)
    model = net if alone else DistributedDataParallel(net)
    torch.manual_seed(1 + rank)
    for step in range(options.steps):
        faulty = options.fault == [rank, step]
        if faulty and not alone:
            net[1].weight.data += 0.5
        if not (faulty and alone):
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
