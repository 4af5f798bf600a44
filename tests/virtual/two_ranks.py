"""Spawns two ranks under virtual GPUs. Each writes the result or the error of every case to FOLDER/RANK.json."""

import datetime
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP

from rig.virtual import device_of, suspended, virtual_gpus

GPUS_AT_IMPORT = torch.cuda.device_count()


def train(rank, *, sparse=False, group=None, hook=None, steps=3, **options):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Embedding(4, 2, sparse=sparse), nn.BatchNorm1d(2), nn.Linear(2, 1)).cuda()
    ddp = DDP(model, device_ids=[rank], process_group=group, **options)
    if hook:
        ddp.register_comm_hook(group, hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Join([ddp], enable=steps != 3):
        for _ in range(steps):
            optimizer.zero_grad()
            ddp(torch.tensor([rank, 2, 3])).square().sum().backward()
            with suspended():
                devices = {device_of(parameter.grad) for parameter in model.parameters()}
            optimizer.step()
    return {"devices": sorted(devices), "weights": model[0].weight.tolist()}


def summed(tensor, group=None):
    dist.all_reduce(tensor, group=group)
    return [device_of(tensor), tensor.to_dense().tolist()]


def gathered(rank):
    objects = [None, None]
    dist.all_gather_object(objects, rank)
    dist.barrier()
    return objects


def sync_batch_norm():
    return nn.SyncBatchNorm(2).cuda()(torch.ones(2, 2).cuda())


def cases(rank):
    gloo, clashing = dist.new_group(backend="gloo"), dist.new_group()
    return {
        "gpus at import": lambda: GPUS_AT_IMPORT,
        "backends": lambda: [dist.get_backend(group) for group in (None, gloo, clashing)],
        "objects": lambda: gathered(rank),
        "nccl ddp": lambda: train(rank),
        "nccl ddp with views": lambda: train(rank, gradient_as_bucket_view=True, find_unused_parameters=True),
        "nccl ddp with a hook": lambda: train(rank, hook=default_hooks.fp16_compress_hook),
        "nccl ddp with join": lambda: train(rank, hook=default_hooks.allreduce_hook, steps=1 + 3 * rank),
        "gloo sparse ddp": lambda: train(rank, sparse=True, group=gloo),
        "gloo sparse sum": lambda: summed(torch.ones(1).cuda().to_sparse(), gloo),
        "gloo cpu sum": lambda: summed(torch.ones(1), gloo),
        "nccl cpu sum": lambda: summed(torch.ones(1)),
        "nccl sparse ddp": lambda: train(rank, sparse=True),
        "sync batch norm": sync_batch_norm,
        "one gpu for two ranks": lambda: share_a_gpu(rank, clashing),
    }


def share_a_gpu(rank, group):
    """Rank 0 claims the GPU first, by a send that nobody receives, since its peer's error would leave a sum waiting."""
    tensor = torch.ones(1, device="cuda:0")
    if rank == 0:
        pending = dist.isend(tensor, 1, group)
    dist.barrier()
    return pending is not None if rank == 0 else dist.recv(tensor, 0, group)


def main(rank, folder, handed):
    torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=30)
    dist.init_process_group("nccl", f"file://{folder}/store", timeout, 2, rank, device_id=torch.device(rank))
    results = {"handed tensor": device_of(handed)}
    for name, case in cases(rank).items():
        try:
            results[name] = case()
        except Exception as error:
            results[name] = f"{type(error).__name__}: {error}"
    dist.barrier()
    dist.destroy_process_group()
    with virtual_gpus(3):
        results["own entry"] = torch.cuda.device_count()
    Path(folder, f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    with virtual_gpus(2):
        torch.multiprocessing.spawn(main, (sys.argv[1], torch.ones(1).cuda(1)), nprocs=2)
