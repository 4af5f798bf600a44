"""All that is put into torch for a watched script: virtual GPUs if it asks for them, and the hooks."""

from collections.abc import Callable
from contextlib import ExitStack

from rig import virtual
from rig.hooks import process_groups
from rig.hooks.meter import DeviceMeter, Meter
from rig.hooks.observer import Observer
from rig.hooks.recorder import paused
from rig.journal.events import Approximated, Collective, Event
from rig.training.script.order import Order


class Hooking:
    def __init__(self, order: Order, write: Callable[[Event], None], on_group: Callable[[int, int], None]) -> None:
        meter = DeviceMeter() if order.on_gpus else Meter()
        self._observer = observer = Observer(write, meter, in_script=True, every=order.every, sketches=order.sketches)
        self._pause = ExitStack()

        def note(what: str, reason: str) -> None:
            observer.recorder.tell(Approximated(what=what, reason=reason))

        with ExitStack() as stack:
            if order.virtual_gpus:
                stack.enter_context(virtual.virtual_gpus(order.virtual_gpus, on_note=note))
            stack.enter_context(observer.installed())
            process_groups.install(stack, observer.recorder, on_group)
            if order.listener is not None:
                process_groups.serve_store_on(stack, order.listener)
            self._stack = stack.pop_all()

    def discover(self) -> None:
        self._observer.models.discover()

    def collective(self) -> Collective | None:
        return process_groups.latest_collective()

    def pause(self) -> None:
        self._pause.enter_context(paused())

    def restart(self) -> None:
        """For a new journal."""
        self._pause.close()
        self._observer.restart()

    def journal_end(self, status: int, error: BaseException | None) -> None:
        if error is not None:
            self._observer.journal_crash(error)
        elif status:
            self._observer.recorder.flush()
        else:
            self._observer.journal_final()
            self._observer.journal_finish()

    def close(self) -> None:
        self._pause.close()
        self._stack.close()
