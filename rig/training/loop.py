"""The training loop over a Workload."""

import math
import random
from collections.abc import Iterable
from functools import wraps
from typing import Any, TypeVar

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import Store  # type: ignore[attr-defined]
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from rig.config.schema import MAX_SEED, Config
from rig.hooks.holdings import TABLES
from rig.hooks.observer import Observer
from rig.journal.events import MAKING_THE_BATCH, Connected, Loss
from rig.patterns import matches_any
from rig.training import devices, strategies
from rig.training.batches import moved
from rig.training.strategies import Seat
from rig.training.workload import Workload

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Loop:
    def __init__(self, workload: Workload, config: Config, seat: Seat, observer: Observer) -> None:
        self._workload, self._config, self._seat, self._observer = workload, config, seat, observer
        self._recorder = observer.recorder
        # fp32 casts nothing, so a model that is built in float64 stays so.
        self._cast = None if config.autocast or config.dtype == "fp32" else DTYPES[config.dtype]
        self._own_group: dist.ProcessGroup | None = None
        if config.autocast:
            self._run_loss_under_autocast()

    def run(self, store: Store | None) -> None:
        workload, config, seat = self._workload, self._config, self._seat
        model = self._build() if store is None else self._connect_and_build(store)
        self._observer.models.adopt(model)
        self._initialise_lazy_layers(model)
        self._recorder.phase("building the optimizers")
        optimizers = _several(workload.optimizers(model), Optimizer, "optimizers")
        schedulers = _several(workload.schedulers(optimizers) or (), LRScheduler, "schedulers")
        self._recorder.phase("wrapping the model")
        wrapped = self._wrap(model)
        seed_everything((config.seed + 1 + seat.rank) % (MAX_SEED + 1))  # so that dropout differs by rank
        for step in range(config.steps):
            self._recorder.begin_step(step)
            self._recorder.phase(MAKING_THE_BATCH)
            loss = _number(workload.train_step(wrapped, optimizers, self._batch(step)))
            if loss is not None:
                self._recorder.emit(Loss(value=loss if math.isfinite(loss) else None))
            for scheduler in schedulers:
                self._advance(scheduler, loss)
        self._observer.journal_final()
        if self._own_group is not None:
            # A rank that left now would break the connections of one that is still receiving.
            self._recorder.phase("waiting for the other ranks to finish")
            dist.barrier(self._own_group)

    def _build(self) -> nn.Module:
        self._recorder.phase("building the model")
        seed_everything(self._config.seed)
        model = _require(self._workload.model(), nn.Module, "model").to(self._seat.device)
        return model if self._cast is None else model.to(self._cast)

    def _connect_and_build(self, store: Store) -> nn.Module:
        """`model()` may need a process group, and the right back end depends on the model: so gloo comes first."""
        asked, timeout = self._config.backend, self._config.timeout
        backend = "gloo" if asked == "auto" else asked
        self._recorder.phase("connecting to the other ranks")
        devices.connect(self._seat, backend, store, timeout)
        undecided = asked == "auto" and self._seat.device.type == "cuda"
        if not undecided:
            self._recorder.emit(Connected(backend=backend))
        model = self._build()
        if undecided:
            tables = self._sparse_tables(model)
            count = torch.tensor(len(tables))
            dist.all_reduce(count)
            self._recorder.emit(Connected(backend="gloo" if count else "nccl", forced_by=tables))
            if not count:
                del model
                devices.connect(self._seat, "nccl", store, timeout)
                model = self._build()
        self._own_group = dist.new_group(backend="gloo")
        return model

    def _sparse_tables(self, model: nn.Module) -> tuple[str, ...]:
        """The weights whose sparse gradients DDP will have to reduce."""
        tables = {id(m.weight) for m in model.modules() if isinstance(m, TABLES) and m.sparse}
        ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ())]
        names = [name for name, weight in model.named_parameters() if id(weight) in tables and weight.requires_grad]
        return tuple(name for name in names if name not in ignored and not matches_any(name, self._workload.rank_local))

    def _initialise_lazy_layers(self, model: nn.Module) -> None:
        """Neither wrapper takes a lazy layer that has not yet seen an input."""
        if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
            modes = [(module, module.training) for module in model.modules()]
            with torch.no_grad():
                self._workload.loss(model.eval(), self._batch(0))
            for module, training in modes:
                module.training = training

    def _wrap(self, model: nn.Module) -> nn.Module:
        wrapped = _require(self._workload.wrap(model), nn.Module, "wrap")
        replicated = [module for module in wrapped.modules() if isinstance(module, nn.DataParallel)]
        for wrapper in replicated:
            strategies.use_scatter(wrapper, self._workload.scatter)
            if self._config.autocast:
                strategies.use_autocast_dtype(wrapper, DTYPES[self._config.dtype])
        if self._seat.strategy == "dp" and not replicated:
            self._recorder.unchecked("placement", "tensors on replicas", "`wrap` returned no DataParallel")
        return wrapped

    def _batch(self, step: int) -> Any:
        seat = self._seat
        return moved(self._workload.batch(step, seat.rank, seat.ranks), seat.device, self._cast)

    def _advance(self, scheduler: LRScheduler, loss: float | None) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
            return
        if loss is None:
            raise TypeError("ReduceLROnPlateau needs the loss, and Workload.train_step returned None")
        total = torch.tensor(loss, dtype=torch.float64)
        if self._own_group is not None:  # each rank's own loss would part the learning rates
            dist.all_reduce(total, group=self._own_group)
        scheduler.step(total.item() / self._seat.ranks)

    def _run_loss_under_autocast(self) -> None:
        """On the instance, so that a `train_step` of the user's gets it too, and its backward pass does not."""
        loss = self._workload.loss

        @wraps(loss)
        def under_autocast(*args: Any, **kwargs: Any) -> Tensor:
            with torch.autocast(self._seat.device.type, DTYPES[self._config.dtype]):
                return loss(*args, **kwargs)

        object.__setattr__(self._workload, "loss", under_autocast)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def _require(value: Any, kind: type[T], method: str) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"Workload.{method} returned a {type(value).__name__}, where a {kind.__name__} belongs")
    return value


def _several(value: Any, kind: type[T], method: str) -> list[T]:
    """Anything with a `step` will do: not every library's optimizers and schedulers derive from torch's."""
    items = list(value) if isinstance(value, Iterable) else [value]
    return [item if hasattr(item, "step") else _require(item, kind, method) for item in items]


def _number(loss: Any) -> float | None:
    if isinstance(loss, Tensor):
        return loss.detach().float().mean().item()
    return float(loss) if isinstance(loss, int | float) else None
