"""What all hooks share: the step, the journal, and the guard that keeps a failing hook from ending the training."""

import math
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch

from rig import devices
from rig.errors import from_signal_handler
from rig.hooks import activities, capture
from rig.hooks.device_meter import DeviceMeter
from rig.hooks.event_queue import EventQueue, Failures
from rig.hooks.meter import Meter
from rig.patching import Function, Patches, forget_own_frames
from rig.store.events import DEVICE_FAILED, Event, Measuring, Phase, Unchecked, Unwatched

_HEARTBEAT_SECONDS = 0.2
_VALUES = "values from the device", "step", "gradient", "placement"  # what fails with a transfer

Families = str | tuple[str, ...]

_pauses: list[None] = []


@contextmanager
def paused() -> Iterator[None]:
    """Switch off every hook of this process, on all threads, for the rig's own reference runs."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def is_off() -> bool:
    """Whether hooks must do nothing now. They would break, or become part of, a graph that is being recorded."""
    if torch.compiler.is_compiling() or _pauses or torch._C._is_tracing():
        return True
    return torch._C._are_functorch_transforms_active() or capture.is_under_way()


class Recorder:
    def __init__(self, write: Callable[[Event], None], meter: Meter, every: int = 1, light: bool = False) -> None:
        self.meter = meter
        self.light = light  # most steps read only a share of the rows
        self.step = 0
        self.sampled = True  # whether this step is checked
        self.joining = False  # inside torch's Join, where ranks may make different numbers of updates
        self.reductions = 0  # forward passes of this step that armed a reducer
        self.no_sync = False  # DDP's latest forward pass was under `no_sync`
        self.device_failure: Exception | None = None  # after which no value can be read from the device
        self.runs_ahead = False  # a step may begin before the last one's values are here. It needs `write_arrived`
        self._last_write = time.monotonic()
        self._write, self._every, self._origin = write, every, 0
        self._queue = self._new_queue()
        self._reported: set[tuple[str, str]] = set()
        self.on_step: list[Callable[[], None]] = []
        self.on_device_failure: list[Callable[[], None]] = []

    def emit(self, event: Event | None) -> None:
        """Journal an event, which may be `Pending`."""
        if self._queue is not None:
            self._queue.add(event, self.step)
        elif event is not None:
            self.tell(event)
        self.heartbeat(activities.current())  # a supervisor sees only what is written

    def tell(self, event: Event) -> None:
        """Journal an event that holds nothing from the meter, ahead of this step's queued ones."""
        self._last_write = time.monotonic()
        if self._queue is not None:
            self._queue.tell(event, self.step)
        else:
            event.step, event.time = self.step, time.time()
            self._write(event)

    def flush(self) -> None:
        """Wait for the device, and write every event."""
        if self._queue is not None:
            self._queue.send(wait_before=math.inf)

    def send(self) -> None:
        """The step is most likely over. If its values leave now, they may be here when the next one begins."""
        if self._queue is not None and self.runs_ahead:
            self._queue.send()

    def write_arrived(self) -> None:
        """Another thread calls this, so that a rank that hangs does not keep the events of its last step."""
        if self._queue is not None:
            self._queue.poll_from_outside()

    def phase(self, name: str) -> None:
        activities.begin(name)
        self.tell(Phase(name=name))

    def heartbeat(self, name: str) -> None:
        """Show progress in work that has no other events."""
        activities.begin(name)
        if self._queue is not None:
            self._queue.poll()
        if time.monotonic() - self._last_write > _HEARTBEAT_SECONDS:
            self.phase(name)

    def unchecked(
        self, families: Families, what: str, reason: str, rig_failed: bool = False, whole: bool = False
    ) -> None:
        for family in (families,) if isinstance(families, str) else families:
            if (family, what) not in self._reported:
                self._reported.add((family, what))
                self.tell(Unchecked(family=family, what=what, reason=reason, rig_failed=rig_failed, whole=whole))

    def note_kernel(self) -> None:
        """On a GPU it is known only once a tensor has been read."""
        name, reason = self.meter.kernel
        if ("kernel", name) not in self._reported:
            self._reported.add(("kernel", name))
            self.tell(Measuring(kernel=name, reason=reason))

    def step_in_graph(self, graph: str) -> None:
        """The optimizer's step is in a graph. Any steps that warmed it up are too few for a verdict."""
        if ("step", what := f"the updates in {graph}") in self._reported:
            return
        self.unchecked(("step", "gradient"), what, "no hook can run there", whole=True)
        advice = "For a verdict, run the script with `optimizer.step()` outside the graph."
        self.tell(Unwatched(what=f"The optimizer's step is in {graph}, where no update can be checked. {advice}"))

    def begin_step(self, step: int) -> None:
        if self._queue is not None:
            self._queue.send(wait_before=self.step if self.runs_ahead else math.inf)
        if self.device_failure is not None:  # the step has lost events, and must not count as complete
            return
        self.step, self.sampled, self.reductions = step, (step - self._origin) % self._every == 0, 0
        for listener in self.on_step:
            listener()

    def restart(self) -> None:
        self._queue, self._reported, self._origin, self.device_failure = self._new_queue(), set(), 0, None
        self.begin_step(0)

    def sample_from_here(self) -> None:
        """The ranks have just synchronised. Their step counts may differ, but they must sample the same steps."""
        self._origin, self.sampled = self.step, True

    def observing(self, what: str, *families: str) -> "_Observation":
        """Read tensors with autograd and the emulator off. If the block fails, `families` are reported as not checked.

        The same happens during a CUDA graph's capture, where finalizers and tensor hooks can run despite `is_off`.
        """
        return _Observation(self, what, families)

    def caught(self, what: str, families: tuple[str, ...], error: Exception) -> bool:
        """False if the exception is the script's, and must reach it."""
        if from_signal_handler(error):
            self.unchecked(families[0], f"{what}, once", "a signal handler raised an exception")
            return False
        self.failed(what, families, error)
        return True

    def failed(self, what: str, families: tuple[str, ...], error: Exception) -> None:
        if isinstance(error, capture.Refused):
            self.unchecked(families, what, "a CUDA graph was being captured")
            return
        first = (families[0], what) not in self._reported
        self.note_device_failure(error)
        if first:  # cuBLAS has its own message for a failed device, and a transfer shows the cause
            self.flush()
        if self.device_failure is not None:
            return
        if first:
            traceback.print_exception(error, file=sys.stderr)
        self.unchecked(families, what, f"the rig's hook failed: {type(error).__name__}: {error}", rig_failed=True)

    def note_device_failure(self, error: BaseException) -> None:
        """Any CUDA call can be the first to raise for a kernel of the script's, and all later ones raise too."""
        if self.device_failure is None and isinstance(error, RuntimeError) and re.search(DEVICE_FAILED, str(error)):
            self.device_failure = error
            for listener in self.on_device_failure:
                listener()

    def _new_queue(self) -> EventQueue | None:
        if not isinstance(self.meter, DeviceMeter):
            return None
        guard, handle = partial(self.observing, *_VALUES), partial(self.caught, _VALUES[0], _VALUES[1:])
        return EventQueue(self._write, self.meter, Failures(guard, handle, lambda: self.device_failure is not None))


class _Observation:
    """A class, since this is entered a dozen times a step and a generator costs several times as much."""

    def __init__(self, recorder: Recorder, what: str, families: tuple[str, ...]) -> None:
        self._recorder, self._what, self._families = recorder, what, families

    def __enter__(self) -> None:
        self._suspension = devices.current.suspended() if devices.current.emulated else None
        if self._suspension is not None:
            self._suspension.__enter__()
        self._grad_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        self._refusal = capture.Refusing() if capture.is_under_way() else None
        if self._refusal is not None:
            self._refusal.__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if self._refusal is not None:
            self._refusal.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        torch._C._set_grad_enabled(self._grad_enabled)
        if self._suspension is not None:
            self._suspension.__exit__(None, None, None)
        return isinstance(error, Exception) and self._recorder.caught(self._what, self._families, error)


def around(patches: Patches, owner: Any, name: str, hook: Function) -> None:
    """`patches.wrap` for a hook, which must be skipped while the hooks are off."""

    def decorator(original: Function) -> Function:
        @wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # dynamo cannot resume after a graph break inside `try`
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs) if is_off() else hook(original, *args, **kwargs)
            except BaseException as error:
                forget_own_frames(error)
                raise

        return hooked

    patches.decorate(owner, name, decorator)
