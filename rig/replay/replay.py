"""Makes a step again, in this process alone, on a copy of the state from which the run made it."""

import gc
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from rig.patching import Patches
from rig.replay import exemptions, isolation, wrapper_stubs
from rig.replay.copies import Snapshot
from rig.replay.exact_check import ExactCheck
from rig.replay.trace import Trace
from rig.training.randomness import GENERATORS, GlobalState, State, read_generator
from rig.training.setup import Setup, Training, UnderAutocast

SMALL = 32 << 20  # bytes of state that may be held twice over, and widened


class NotApplicable(Exception):
    """A reference cannot be computed, or would prove nothing. The message says why."""


class Enough(BaseException):
    """Ends a `train_step` early. No `except Exception` of the user's can swallow it."""


@dataclass(frozen=True)
class Conditions:
    """A variation under which shards and the global batch are held to each other."""

    evaluating: bool = False
    dtype: torch.dtype | None = None
    forgetting: bool = False  # variables that keep the world size are 1
    ieee: bool = False  # float32 kernels keep all their bits, where cuDNN's use TF32 by default


AS_THE_RUN = Conditions()


@dataclass
class Pass:
    copy: Training
    trace: Trace
    quirks: dict[str, None] = field(default_factory=dict)  # what ties a sample's result to its place in the batch


class Replay:
    def __init__(
        self,
        setup: Setup,
        step: int,
        snapshot: Snapshot,
        global_state: GlobalState,
        states: Sequence[State],
        alone: dist.ProcessGroup | None,
    ) -> None:
        self._setup, self._step, self._snapshot = setup, step, snapshot
        self._global_state, self._states, self._alone = global_state, states, alone
        self.small = snapshot.nbytes <= SMALL

    def run(
        self,
        rank: int | None,
        steer: Callable[[Pass], None],
        conditions: Conditions = AS_THE_RUN,
        exact_checks: list[ExactCheck] | None = None,
        last: bool = False,
    ) -> Pass:
        """One rank's step, or with `None` the global batch's. `steer` sets the trace's callbacks."""
        with self._opened(rank, conditions, last) as made:
            copy, trace = made.copy, made.trace
            batch = self._batch(copy, rank, conditions.dtype)
            steer(made)
            exact_check = None if exact_checks is None else ExactCheck(copy.model, self._setup.config.tolerance)
            if exact_check is not None and exact_checks is not None:
                exact_checks.append(exact_check)
                steered = trace.on_backward

                def after_backward() -> None:
                    exact_check.check_gradients()
                    steered()

                trace.on_backward = after_backward
            catching = exact_check.catching() if exact_check else nullcontext()
            with self._noting_quirks(made), catching, trace.following(), suppress(Enough):
                copy.step(batch)
            if exact_check is not None and exact_check.drew:
                made.quirks["random numbers"] = None
        return made

    def batches(self) -> tuple[Any, list[Any]]:
        """The global batch, and each rank's."""
        made = []
        for rank in (None, *range(len(self._states))):
            with self._opened(rank, AS_THE_RUN, last=False) as opened:
                made.append(self._batch(opened.copy, rank, None))
        return made[0], made[1:]

    def _batch(self, copy: Training, rank: int | None, dtype: torch.dtype | None) -> Any:
        return self._setup.batch(copy.workload, self._step, rank or 0, 1 if rank is None else len(self._states), dtype)

    @contextmanager
    def _opened(self, rank: int | None, conditions: Conditions, last: bool) -> Iterator[Pass]:
        ranks, group = len(self._states), self._alone
        if rank is not None and ranks > 1:
            group = isolation.lone_rank(rank, ranks)
        if last:
            gc.collect()  # while an earlier copy lives, writing to a table would copy it again
        try:
            copy = self._snapshot.open(
                wrapper_stubs.unwrapped if rank is None else wrapper_stubs.chunked, group, conditions.dtype, last
            )
            made = Pass(copy, Trace(copy.trained))
            if conditions.evaluating:
                copy.model.eval(), copy.wrapped.eval()
            if conditions.dtype and isinstance(copy.workload.loss, UnderAutocast):
                object.__setattr__(copy.workload, "loss", copy.workload.loss.loss)
            state = self._states[rank or 0]
            if conditions.forgetting:
                state = exemptions.forget_world_size(copy, state, self._setup.rank_info.world_size)
            self._global_state.write(state)
            precision = _full_precision() if conditions.ieee else nullcontext()
            with isolation.isolated(group, allowed=lambda: not made.trace.in_optimizer), _silenced(), precision:
                yield made
        except isolation.NeedsPeers:
            raise NotApplicable("the step communicates with other ranks") from None
        except (Exception, SystemExit) as error:
            said = str(error).strip().partition("\n")[0][:200]
            raise NotApplicable(f"in one process the step raises {type(error).__name__}: {said}") from None

    @contextmanager
    def _noting_quirks(self, made: Pass) -> Iterator[None]:
        holds_any = any(issubclass(kind, GENERATORS) for kind in self._snapshot.kinds)
        named = Snapshot(made.copy, seeking=GENERATORS).found if holds_any else []

        def random_states() -> Any:
            return self._global_state.read().generators, [read_generator(each) for each in named]

        before = random_states()

        def batch_norm(original: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("training", len(args) > 5 and args[5]):
                made.quirks["batch statistics"] = None
            return original(*args, **kwargs)

        with Patches() as patches:
            patches.wrap(F, "batch_norm", batch_norm)
            yield
        if random_states() != before:
            made.quirks["random numbers"] = None


def until_backward(passes: int) -> Callable[[Pass], None]:
    """Stop after so many backward passes: what follows may need the reduced gradient, or the other ranks."""

    def steer(made: Pass) -> None:
        trace = made.trace

        def after_backward() -> None:
            if len(trace.losses) >= passes:
                raise Enough

        trace.on_backward = after_backward
        until_update(made)

    return steer


def until_update(made: Pass) -> None:
    def stop(*_: Any) -> None:
        raise Enough

    made.trace.on_update = stop


@contextmanager
def _full_precision() -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as stack:
        for kernels in (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
            if kernels.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
                kernels.fp32_precision = "ieee"
        yield


@contextmanager
def _silenced() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
