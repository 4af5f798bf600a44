"""Small experiments on two virtual GPUs, one for each behaviour of torch that the emulation relies on.

None draws a random number or starts autograd's engine, so a fork server may run them.
"""

import warnings
from collections.abc import Callable

import torch

from rig.virtual import kernels
from rig.virtual.modes import suspended
from rig.virtual.tags import device_of


def _tags_persist() -> bool:
    tensor = torch.ones(4, device="cuda:1")
    return str((tensor + 1)[1:].detach().device) == "cuda:1" and tensor.cpu().is_cpu


def _sparse_tags_persist() -> bool:
    with warnings.catch_warnings(action="ignore"):  # torch 2.11 warns of unchecked invariants, whatever is asked for
        tensor = torch.sparse_coo_tensor(torch.tensor([[0]]), torch.ones(1), (2,), check_invariants=False).to(1)
    return device_of(tensor) == device_of(tensor._indices()) == "cuda:1"


def _mixing_is_refused() -> bool:
    try:
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")
    except RuntimeError as error:
        return "same device" in str(error)
    return False


def _modes_can_be_suspended() -> bool:
    tensor = torch.ones(2, device="cuda:1")
    with suspended():
        plain = tensor.is_cpu
    return plain and tensor.is_cuda


class _ReportsDevices(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return batch * self.weight * (self.weight.get_device() + torch.cuda.current_device())


def _data_parallel_runs() -> bool:
    result: torch.Tensor = torch.nn.DataParallel(_ReportsDevices().cuda())(torch.ones(2))
    return result.tolist() == [0, 2] and device_of(result) == "cuda:0"


PROBES: dict[str, Callable[[], bool]] = {
    "a tensor keeps its device through operations and views": _tags_persist,
    "a sparse tensor keeps its device, with its indices": _sparse_tags_persist,
    "tensors on two devices do not mix": _mixing_is_refused,
    "the modes can be suspended": _modes_can_be_suspended,
    "DataParallel runs a replica on each device": _data_parallel_runs,
    "torchgen lists the CUDA kernels": lambda: "SparseCUDA" in kernels.BACKENDS.get("mm", ()),
}
