"""What all hooks share: the step, the journal, and the guard that keeps their faults from the training."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

from rig import virtual
from rig.journal.events import Event, Phase, Unchecked

_pauses: list[None] = []


@contextmanager
def paused() -> Iterator[None]:
    """No hook of this process sees what runs inside, on any thread: for the rig's own reference runs."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def is_off() -> bool:
    """Whether hooks must do nothing now. Traced by `torch.compile`, they would break its graph."""
    return torch.compiler.is_compiling() or bool(_pauses)


class Recorder:
    def __init__(self, write: Callable[[Event], None]) -> None:
        self.step = 0
        self.joining = False  # inside torch's Join, where ranks may make different numbers of updates
        self._write = write
        self._said: set[tuple[str, str]] = set()
        self._step_listeners: list[Callable[[], None]] = []

    def emit(self, event: Event) -> None:
        event.step, event.time = self.step, time.time()
        self._write(event)

    def phase(self, name: str) -> None:
        self.emit(Phase(name=name))

    def unchecked(self, family: str, what: str, reason: str, *, rig_failed: bool = False) -> None:
        if (family, what) not in self._said:
            self._said.add((family, what))
            self.emit(Unchecked(family=family, what=what, reason=reason, rig_failed=rig_failed))

    def on_step(self, listener: Callable[[], None]) -> None:
        self._step_listeners.append(listener)

    def begin_step(self, step: int) -> None:
        self.step = step
        for listener in self._step_listeners:
            listener()

    @contextmanager
    def observing(self, what: str, *families: str) -> Iterator[None]:
        """Look at tensors unseen by autograd and the virtual GPUs. A failure leaves `families` not checked."""
        try:
            with virtual.suspended(), torch.no_grad():
                yield
        except Exception as error:
            if (families[0], what) not in self._said:
                traceback.print_exc(file=sys.stderr)
            for family in families:
                reason = f"the rig's hook failed: {type(error).__name__}: {error}"
                self.unchecked(family, what, reason, rig_failed=True)


def around(stack: ExitStack, owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Until `stack` closes, calls of `owner.name` go to the decorated function, with the original as first argument."""

    def install(hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if is_off():
                return original(*args, **kwargs)
            return hook(original, *args, **kwargs)

        replace(stack, owner, name, hooked)

    return install


def replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        stack.callback(setattr, owner, name, vars(owner)[name])
    else:
        stack.callback(delattr, owner, name)
    setattr(owner, name, value)
