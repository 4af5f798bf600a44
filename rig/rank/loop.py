"""The training loop over a Workload."""

import math
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import Store  # type: ignore[attr-defined]
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from rig.config.hunt_case import Case
from rig.config.schema import MAX_SEED, Config
from rig.hooks.model_tensors import TABLES
from rig.hooks.observer import Observer
from rig.patterns import matches_any
from rig.rank import devices
from rig.rank.edge_cases import Rewriting
from rig.replay.parity_runner import ParityRunner
from rig.replay.restart import InitialWorkload
from rig.replay.resume import Resume
from rig.replay.snapshot import gradient_hooks
from rig.store.events import MAKING_THE_BATCH, Connected, Loss
from rig.training.randomness import GlobalState, seed_everything
from rig.training.setup import Setup, Training
from rig.training.strategies import RankInfo
from rig.training.workload import Workload


class Loop:
    def __init__(self, workload: Workload, config: Config, rank_info: RankInfo, observer: Observer) -> None:
        self._workload, self._config, self._rank_info, self._observer = workload, config, rank_info, observer
        self._recorder, self._setup = observer.recorder, Setup(config, rank_info)
        self._own_group: dist.ProcessGroup | None = None
        self._initial_workload = None if config.resume is None else InitialWorkload(workload, config.workload)
        self._setup.prepare(workload)

    def run(self, store: Store | None) -> None:
        config, rank_info, setup = self._config, self._rank_info, self._setup
        model = self._build() if store is None else self._connect_and_build(store)
        self._observer.models.adopt(model)
        setup.initialise_lazy_layers(self._workload, model)
        watchers = self._rewriting(model)
        training, added = Training(self._workload, model, model), set[int]()
        for phase, stage in setup.stages():
            self._recorder.phase(phase)
            earlier = gradient_hooks(model.parameters())
            stage(training)
            if stage == setup.wrap:
                added = gradient_hooks(model.parameters()).keys() - earlier.keys()
        if rank_info.strategy == "dp" and not training.data_parallel():
            self._recorder.unchecked("placement", "tensors on replicas", "`wrap` returned no DataParallel")
        global_state = GlobalState(rank_info.gpus, dict.fromkeys(map(type, (self._workload, *model.modules()))))
        resume = Resume(setup, training, self._observer, global_state, self._own_group, self._step_unwatched)
        with ExitStack() as stack:
            if config.parity:
                parity_runner = ParityRunner(setup, training, self._observer, global_state, self._own_group, added)
                watchers.append(stack.enter_context(closing(parity_runner)))
            seed_everything((config.seed + 1 + rank_info.rank) % (MAX_SEED + 1))  # so that dropout differs by rank
            for step in range(config.steps):
                self._recorder.begin_step(step)
                with (
                    resume.around(step, self._initial_workload)
                    if self._initial_workload and step == config.resume
                    else nullcontext()
                ):
                    self._step(step, training, watchers)
        self._observer.journal_final()
        if self._own_group is not None:
            # A rank that exited now would break the connections of one that is still receiving.
            self._recorder.phase("waiting for the other ranks to finish")
            dist.barrier(self._own_group)

    def _step(self, step: int, training: Training, watchers: list[Any]) -> None:
        self._recorder.phase(MAKING_THE_BATCH)
        with ExitStack() as stack:
            for watcher in watchers:
                stack.enter_context(watcher.watching(step))
            loss = _number(
                training.step(self._setup.batch(self._workload, step, self._rank_info.rank, self._rank_info.ranks))
            )
            if loss is not None:
                self._recorder.emit(Loss(value=loss if math.isfinite(loss) else None))
        for scheduler in training.schedulers:
            self._advance(scheduler, loss)

    def _step_unwatched(self, step: int, training: Training) -> None:
        with ExitStack() as stack:
            for rewriting in self._rewriting(training.model):
                stack.enter_context(rewriting.watching(step))
            loss = _number(
                training.step(self._setup.batch(training.workload, step, self._rank_info.rank, self._rank_info.ranks))
            )
        for scheduler in training.schedulers:
            self._advance(scheduler, loss)

    def _rewriting(self, model: nn.Module) -> list[Any]:
        case = self._config.hunt_case
        return [] if case is None else [Rewriting(Case.parse(case), model, self._rank_info, self._recorder)]

    def _build(self) -> nn.Module:
        self._recorder.phase("building the model")
        return self._setup.model(self._workload)

    def _connect_and_build(self, store: Store) -> nn.Module:
        """`model()` may need a process group, and the right back end depends on the model: so gloo comes first."""
        asked, timeout = self._config.backend, self._config.timeout
        backend = "gloo" if asked == "auto" else asked
        self._recorder.phase("connecting to the other ranks")
        devices.connect(self._rank_info, backend, store, timeout)
        undecided = asked == "auto" and self._rank_info.device.type == "cuda"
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
                devices.connect(self._rank_info, "nccl", store, timeout)
                model = self._build()
        self._own_group = dist.new_group(backend="gloo")
        return model

    def _sparse_tables(self, model: nn.Module) -> tuple[str, ...]:
        """The weights whose sparse gradients DDP will have to reduce."""
        tables = {id(m.weight) for m in model.modules() if isinstance(m, TABLES) and m.sparse}
        ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ())]
        names = [name for name, weight in model.named_parameters() if id(weight) in tables and weight.requires_grad]
        return tuple(name for name in names if name not in ignored and not matches_any(name, self._workload.rank_local))

    def _advance(self, scheduler: LRScheduler, loss: float | None) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
            return
        if loss is None:
            raise TypeError("ReduceLROnPlateau needs the loss, and Workload.train_step returned None")
        total = torch.tensor(loss, dtype=torch.float64)
        if self._own_group is not None:  # each rank's own loss would make the learning rates diverge
            dist.all_reduce(total, group=self._own_group)
        scheduler.step(total.item() / self._rank_info.ranks)


def _number(loss: Any) -> float | None:
    if isinstance(loss, Tensor):
        return loss.detach().float().mean().item()
    return float(loss) if isinstance(loss, int | float) else None
