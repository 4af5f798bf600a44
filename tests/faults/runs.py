import time

import torch
import torch.distributed as dist

from tests.faults.cases import fault
from tests.toys import Net, Toy, my_rank


@fault("run.stall", None, says="rank 0: at step 1", timeout=2, fixed_keys={"timeout": 60})
class BarrierOnOneRank(Toy):
    def after_backward(self):
        if self.step == 1 and (self.fixed or my_rank() == 0):
            dist.barrier(self.group)

    def model(self):
        self.group = dist.new_group(backend="gloo")
        return Net()


@fault("run.stall", None, says="for 1 s", strategy="single", timeout=1, steps=1, fixed_keys={"timeout": 60})
class SlowStep(Toy):
    def after_backward(self):
        time.sleep(3)


@fault("run.nothing-compared", None, says="No update", attributes={"how": "no step"})
@fault("run.nothing-compared", None, says="was zero", attributes={"how": "no gradient"})
class NothingLearnt(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch) * (self.fixed or self.how != "no gradient")

    def update(self, optimizers):
        if self.fixed or self.how != "no step":
            super().update(optimizers)


@fault("run.not-emulated", None, says="Half", strategy="single", dtype="fp16", fixed_keys={"dtype": "fp32"})
class KernelMissingOnCpu(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch) + torch.pdist(model(batch[0])).mean()
