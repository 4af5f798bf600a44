"""The settings, optimizer, loss and scatter that most built-in workloads share."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from rig.training.workload import Workload
from rig.workloads import arguments
from rig.workloads.batches import split_inputs
from rig.workloads.optimizers import adam


class Supervised(Workload):
    """Trains all parameters with Adam. The loss is `criterion` on a `Batch`, in float32."""

    criterion: Any = staticmethod(F.mse_loss)

    def __init__(self, lr: float = 0.01) -> None:
        self.lr = arguments.learning_rate("lr", lr)

    def optimizers(self, model: Any) -> Optimizer | Sequence[Optimizer]:
        return adam(model.parameters(), self.lr)

    def loss(self, model: Any, batch: Any) -> Tensor:
        loss: Tensor = batch.weight * self.criterion(model(*batch.inputs).float(), batch.target.float())
        return loss


class Jagged(Supervised):
    """Has bags or lists among its inputs, which torch's own scatter would split in the wrong places."""

    def scatter(self, inputs: tuple[Any, ...], n: int) -> Sequence[Sequence[Any]]:
        return split_inputs(inputs, n)
