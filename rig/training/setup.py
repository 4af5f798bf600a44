"""Builds a Workload's model, optimizers and batches, ready to train."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rig.config.schema import Config
from rig.containers import is_instance
from rig.hooks.model_tensors import ModelTensors
from rig.training import strategies
from rig.training.batches import moved
from rig.training.randomness import seed_everything
from rig.training.strategies import RankInfo
from rig.training.workload import Workload

T = TypeVar("T")

_SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.ShardedTensor"  # what a fused optimizer holds
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Training:
    """All that a step reads and changes. A reference works on a copy of it."""

    workload: Workload
    model: nn.Module
    wrapped: nn.Module
    optimizers: list[Optimizer] = field(default_factory=list)
    schedulers: list[LRScheduler] = field(default_factory=list)
    trained: dict[str, Tensor] = field(default_factory=dict)
    fused: list[str] = field(default_factory=list)  # those of `trained` that TorchRec updates during backward

    def name_tensors(self, known: ModelTensors) -> None:
        """Find what the optimizers train, under the names that findings use."""
        groups = [group for optimizer in self.optimizers for group in getattr(optimizer, "param_groups", ())]
        held = (each for group in groups for each in group["params"] if not is_instance(each, _SHARDED_TENSOR))
        fused = [each for each in known if each.shard and each.shard.fused]
        tensors = {id(each): each for each in (*held, *(each.tensor for each in fused))}
        fallbacks = (f"tensor#{number}" for number in range(len(tensors)))
        names = [known.tensors[key].name if key in known.tensors else next(fallbacks) for key in tensors]
        self.trained, self.fused = dict(zip(names, tensors.values(), strict=True)), [each.name for each in fused]

    def data_parallel(self) -> list[nn.DataParallel[Any]]:
        return [module for module in self.wrapped.modules() if isinstance(module, nn.DataParallel)]

    def step(self, batch: Any) -> Any:
        return self.workload.train_step(self.wrapped, self.optimizers, batch)


class UnderAutocast:
    """Replaces `loss` on the instance, so that autocast covers the loss in a custom `train_step`, but not backward."""

    def __init__(self, loss: Callable[..., Tensor], device: str, dtype: torch.dtype) -> None:
        self.loss, self._device, self._dtype = loss, device, dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        with torch.autocast(self._device, self._dtype):
            return self.loss(*args, **kwargs)


class Setup:
    def __init__(self, config: Config, rank_info: RankInfo) -> None:
        self.config, self.rank_info = config, rank_info
        # fp32 casts nothing, so a model that is built in float64 stays so.
        self._cast = None if config.autocast or config.dtype == "fp32" else DTYPES[config.dtype]

    def prepare(self, workload: Workload) -> None:
        if self.config.autocast:
            loss = UnderAutocast(workload.loss, self.rank_info.device.type, DTYPES[self.config.dtype])
            object.__setattr__(workload, "loss", loss)

    def model(self, workload: Workload) -> nn.Module:
        seed_everything(self.config.seed)
        model, device = _require(workload.model(), nn.Module, "model"), self.rank_info.device
        if self.rank_info.shards and any(each.is_meta for each in model.parameters()):  # allocated once sharded
            model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))
        else:
            model = model.to(device)
        return model if self._cast is None else model.to(self._cast)

    def stages(self) -> Sequence[tuple[str, Callable[[Training], None]]]:
        """What remains once the model is built, with a name for each part. Optimizers must hold the shards."""
        stages = [("building the optimizers", self.add_optimizers), ("wrapping the model", self.wrap)]
        return stages[::-1] if self.rank_info.shards else stages

    def add_optimizers(self, training: Training) -> None:
        workload = training.workload
        training.optimizers = _as_list(workload.optimizers(training.model), Optimizer, "optimizers")
        training.schedulers = _as_list(workload.schedulers(training.optimizers) or (), LRScheduler, "schedulers")

    def initialise_lazy_layers(self, workload: Workload, model: nn.Module) -> None:
        """DataParallel and DDP refuse a lazy layer before its first forward pass."""
        if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
            modes = [(module, module.training) for module in model.modules()]
            with torch.no_grad():
                workload.loss(model.eval(), self.batch(workload, 0, self.rank_info.rank, self.rank_info.ranks))
            for module, training in modes:
                module.training = training

    def wrap(self, training: Training) -> None:
        training.wrapped = _require(training.workload.wrap(training.model), nn.Module, "wrap")
        for wrapper in training.data_parallel():
            strategies.use_scatter(wrapper, training.workload.scatter)
            if self.config.autocast:
                strategies.use_autocast_dtype(wrapper, DTYPES[self.config.dtype])

    def batch(self, workload: Workload, step: int, rank: int, ranks: int, dtype: torch.dtype | None = None) -> Any:
        return moved(workload.batch(step, rank, ranks), self.rank_info.device, dtype or self._cast)


def _require(value: Any, kind: type[T], method: str) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"Workload.{method} returned a {type(value).__name__}, where a {kind.__name__} belongs")
    return value


def _as_list(value: Any, kind: type[T], method: str) -> list[T]:
    """Accepts anything with a `step`: not every library's optimizers and schedulers derive from torch's."""
    items = list(value) if isinstance(value, Iterable) else [value]
    return [item if hasattr(item, "step") else _require(item, kind, method) for item in items]
