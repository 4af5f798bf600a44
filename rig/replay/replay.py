"""Reruns a Workload's step in this process alone, on a copy of the state from before the step."""

import gc
import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.optim import Optimizer

from rig.patching import Patches
from rig.replay import isolation, world_size, wrapper_stubs
from rig.replay.exact_check import ExactCheck
from rig.replay.rerun_activations import RerunActivations
from rig.replay.snapshot import Snapshot
from rig.replay.trace import Listener, Trace
from rig.training.randomness import GENERATORS, GlobalState, State, read_generator
from rig.training.setup import Setup, Training, UnderAutocast

SMALL = 32 << 20  # bytes; a state of this size may be copied several times, and cast to float64
_RANDOM = "dropout or other random numbers"


class NotApplicable(Exception):
    """A reference cannot be computed, or would prove nothing. The message says why."""


class _StopStep(BaseException):
    """Ends a step early. The user's `except Exception` cannot catch it."""


@dataclass(frozen=True)
class GradientsOnly(Listener):
    """Stops a step once its gradients are known: the rest may need the other ranks, or write to large tables."""

    updates: int = 1
    backward_passes: float = math.inf

    def after_backward(self, trace: Trace) -> None:
        if trace.updates or len(trace.losses) >= self.backward_passes:
            raise _StopStep

    def before_update(self, trace: Trace, optimizer: Optimizer) -> None:
        if len(trace.updates) >= self.updates:
            raise _StopStep
        for name in trace.updates[-1].gradients:
            trace.trained[name].grad = None  # so that this optimizer changes nothing


@dataclass(frozen=True)
class _Fused(Listener):
    """The rest of the step must not see the gradients of tables that the run updates during backward."""

    names: list[str]

    def after_backward(self, trace: Trace) -> None:
        for name in self.names:
            trace.trained[name].grad = None


@dataclass(frozen=True)
class Conditions:
    """How a rerun differs from the run."""

    eval_mode: bool = False
    dtype: torch.dtype | None = None
    reset_world_size: bool = False  # set the variables that store the world size to 1
    ieee: bool = False  # no TF32, which cuDNN uses by default


SAME_AS_RUN = Conditions()


@dataclass
class Rerun:
    copy: Training
    trace: Trace
    batch_effects: set[str]  # what makes a sample's result depend on the rest of its batch


class Replay:
    def __init__(
        self,
        setup: Setup,
        step: int,
        snapshot: Snapshot,
        global_state: GlobalState,
        states: Sequence[State],
        solo_group: dist.ProcessGroup | None,
    ) -> None:
        """`states` has each rank's global state before the step. `solo_group` contains only this rank."""
        self._setup, self._step, self._snapshot = setup, step, snapshot
        self._global_state, self._states, self._solo_group = global_state, states, solo_group
        self.small = snapshot.nbytes <= SMALL

    def run(
        self,
        rank: int | None,
        listener: Listener,
        conditions: Conditions = SAME_AS_RUN,
        exact_checks: list[ExactCheck] | None = None,
        last: bool = False,
        activations: RerunActivations | None = None,
    ) -> Rerun:
        """Rerun one rank's step, or with `None` the global batch's. With `exact_checks`, add one for this rerun."""
        trace = Trace({})
        with self._restored(rank, conditions, last, lambda: not trace.optimizer_steps.depth) as copy:
            batch = self._batch(copy, rank, conditions.dtype)
            check = None
            if exact_checks is not None:
                exact_checks.append(check := ExactCheck(copy.model, self._setup.config.tolerance))
            trace = Trace(copy.trained, *filter(None, (check, activations, _Fused(copy.fused), listener)))
            intercepting = check.intercepting() if check else nullcontext()
            recording = activations.recording(copy.model, trace) if activations else nullcontext()
            with (
                self._detecting_batch_effects(copy) as effects,
                trace.recording(),
                intercepting,
                recording,
                suppress(_StopStep),
            ):
                copy.step(batch)
        return Rerun(copy, trace, effects | {_RANDOM} if check and check.saw_generator else effects)

    def batch(self, rank: int | None) -> Any:
        """One rank's batch, or with `None` the global batch."""
        with self._restored(rank, SAME_AS_RUN, False, lambda: True) as copy:
            return self._batch(copy, rank, None)

    def _batch(self, copy: Training, rank: int | None, dtype: torch.dtype | None) -> Any:
        return self._setup.batch(copy.workload, self._step, rank or 0, 1 if rank is None else len(self._states), dtype)

    @contextmanager
    def _restored(
        self, rank: int | None, conditions: Conditions, last: bool, may_communicate: Callable[[], bool]
    ) -> Iterator[Training]:
        ranks, state = len(self._states), self._states[rank or 0]
        group = isolation.unconnected_group(rank, ranks) if rank is not None and ranks > 1 else self._solo_group
        if last:
            gc.collect()  # while an earlier copy is alive, writing to a table would copy the table again
        try:
            stub = wrapper_stubs.unwrapped if rank is None else wrapper_stubs.chunked
            copy = self._snapshot.restore(stub, group, conditions.dtype, last)
            if conditions.eval_mode:
                copy.model.eval(), copy.wrapped.eval()
            if conditions.dtype and isinstance(copy.workload.loss, UnderAutocast):
                object.__setattr__(copy.workload, "loss", copy.workload.loss.loss)
            if conditions.reset_world_size:
                state = world_size.reset_variables(copy, state, self._setup.rank_info.world_size)
            self._global_state.write(state)
            precision = _full_precision() if conditions.ieee else nullcontext()
            methods = _dtensor_methods() if self._setup.rank_info.shards else nullcontext()
            with isolation.isolated(group, may_communicate), _silenced(), precision, methods:
                yield copy
        except isolation.NeedsPeers:
            raise NotApplicable("the step communicates with other ranks") from None
        except (Exception, SystemExit) as error:
            message = str(error).strip().partition("\n")[0][:200]
            raise NotApplicable(f"in one process the step raises {type(error).__name__}: {message}") from None

    @contextmanager
    def _detecting_batch_effects(self, copy: Training) -> Iterator[set[str]]:
        effects: set[str] = set()
        generators = Snapshot(copy, find=GENERATORS).found if self._snapshot.contains(GENERATORS) else []

        def random_states() -> Any:
            return self._global_state.read().generators, [read_generator(each) for each in generators]

        def batch_norm(original: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("training", len(args) > 5 and args[5]):
                effects.add("batch statistics")
            return original(*args, **kwargs)

        before = random_states()
        with Patches() as patches:
            patches.wrap(F, "batch_norm", batch_norm)
            yield effects
        if random_states() != before:
            effects.add(_RANDOM)


@contextmanager
def _full_precision() -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with Patches() as patches:
        for kernels in (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
            if kernels.fp32_precision not in ("none", "ieee"):
                patches.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
                kernels.fp32_precision = "ieee"
        yield


@contextmanager
def _dtensor_methods() -> Iterator[None]:
    """A step that was written for shards calls these, as on the result of `clip_grad_norm_`."""
    with Patches() as patches:
        for name in ("full_tensor", "to_local"):
            patches.set(torch.Tensor, name, lambda tensor, **options: tensor, create=True)
        yield


@contextmanager
def _silenced() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield
