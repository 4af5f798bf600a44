"""The loop of the scenario spmm_ddp, for torchrun, with no checks."""

import torch
import torch.distributed as dist

from rig.workloads.spmm import Spmm

dist.init_process_group("gloo")
torch.manual_seed(0)
workload = Spmm()
net = workload.model()
model, optimizer = torch.nn.parallel.DistributedDataParallel(net), workload.optimizers(net)
for step in range(10):
    workload.train_step(model, [optimizer], workload.batch(step, dist.get_rank(), dist.get_world_size()))
dist.barrier()
dist.destroy_process_group()
