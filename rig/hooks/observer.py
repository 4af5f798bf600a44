"""All hooks together: what the rig's loop, or any other training code, runs under."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rig.hooks import errors
from rig.hooks.backward import BackwardHooks
from rig.hooks.data_parallel import DataParallelHooks
from rig.hooks.ddp import DDPHooks
from rig.hooks.forward import ForwardHooks
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder
from rig.hooks.tensors import TensorHooks
from rig.hooks.updates import UpdateHooks
from rig.journal.events import Crashed, Event, Finished
from rig.sparse.layouts import layout_name


class Observer:
    def __init__(self, write: Callable[[Event], None]) -> None:
        self.recorder = recorder = Recorder(write)
        self.models = models = Models(recorder)
        self._forward = ForwardHooks(recorder, models)
        self._backward = BackwardHooks(recorder, models)
        self._ddp = DDPHooks(recorder, models)
        self._data_parallel = DataParallelHooks(recorder, models, self._forward)
        self._updates = UpdateHooks(recorder, models, self._ddp)
        self._tensors = TensorHooks(recorder, self._data_parallel.name_module)

    @contextmanager
    def installed(self) -> Iterator[None]:
        groups = (self.models, self._forward, self._backward, self._ddp, self._data_parallel, self._updates)
        with ExitStack() as stack:
            for hooks in (*groups, self._tensors):
                hooks.install(stack)
            yield

    def journal_final(self) -> None:
        """Read every weight in full. The models must still be alive."""
        self.recorder.phase("the final check")
        self._updates.journal_final()

    def journal_finish(self) -> None:
        self.recorder.emit(Finished())

    def journal_crash(self, error: BaseException) -> None:
        replicas, splits = errors.attached(error)
        crash = Crashed(errors=replicas or [errors.outline(error)], splits=splits, in_join=self.recorder.joining)
        with self.recorder.observing("the tensors at the crash", "run"):
            holdings = self.models.holdings()
            self.models.journal(holdings)
            crash.errors = replicas or [errors.describe(error, holdings)]
            crash.ungraded = self._backward.ungraded
            for held in holdings:
                if held.trainable and held.tensor.grad is not None:
                    crash.gradients[held.name] = layout_name(held.tensor.grad)
                sparse = held.trainable and held.table is not None and held.table.sparse
                if sparse and id(held.table) not in self._forward.tables_called:
                    crash.unused_tables.append(held.name)
        self.recorder.emit(crash)
