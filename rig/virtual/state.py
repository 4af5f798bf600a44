"""The emulation's state, per process and per thread, and its errors and notes."""

import os
import threading
import warnings
from collections.abc import Callable

from rig.devices import EmulationError

OnNote = Callable[[str, str], None]


class NotEmulated(EmulationError):
    """The program did something that may well work on real GPUs, but that virtual ones cannot imitate."""


class UnsupportedTorch(EmulationError):
    """The installed torch lacks, or has changed, something that the emulation relies on."""


class ProcessState:
    def __init__(self) -> None:
        self.count = 0
        self.on_note: OnNote | None = None
        self.noted: set[str] = set()
        self.initialized = False
        self.bad_fork = False
        self.inherited = False
        self._finished = 0
        self.tag_attribute = "_virtual_device_0"

    def begin(self, count: int, on_note: OnNote | None) -> None:
        self.count, self.on_note = count, on_note

    def end(self) -> None:
        self.count, self.on_note, self.noted = 0, None, set()
        self.initialized = self.bad_fork = self.inherited = False
        # Tensors may outlive the emulation. Under a new attribute name they are CPU tensors for the next one.
        self._finished += 1
        self.tag_attribute = f"_virtual_device_{self._finished}"

    def forked(self) -> None:
        self.bad_fork = self.initialized
        self.inherited = self.count > 0

    def use_gpu(self) -> None:
        if self.bad_fork:
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
                "you must use the 'spawn' start method"
            )
        self.initialized = True


class ThreadState(threading.local):
    device = 0
    """What ``torch.cuda.current_device()`` answers."""

    target: int | None = None
    """The ``device=`` of the call in progress. The dispatcher only sees "cpu"."""

    suspended = False

    callers_autocast_dtype: object = None
    """In a DataParallel replica: the dtype of the autocast that the wrapper was called under."""

    in_callback = False
    """Whether C++ called the Python code that is running, and so may have handed it tensors without a tag."""


process = ProcessState()
thread = ThreadState()
os.register_at_fork(after_in_child=process.forked)


def is_active() -> bool:
    """Whether this process is inside ``virtual_gpus``."""
    return process.count > 0


def note(what: str, reason: str) -> None:
    """Say, once, that something was only approximated or could not be checked."""
    if what in process.noted or not process.count:
        return
    process.noted.add(what)
    if process.on_note is None:
        warnings.warn(f"virtual GPUs: {what}: {reason}", stacklevel=2)
    else:
        process.on_note(what, reason)
