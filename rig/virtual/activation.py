"""Entering and leaving the emulation."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from rig import devices
from rig.patching import Patches
from rig.virtual import (
    backward,
    data_parallel,
    dtensor,
    fbgemm,
    functions,
    generators,
    inheritance,
    legacy,
    process_groups,
    runtime,
    storages,
    streams,
)
from rig.virtual.modes import covered, suspended
from rig.virtual.probes import PROBES
from rig.virtual.state import OnNote, UnsupportedTorch, process, thread
from rig.virtual.tags import device_of, stamp, tag_of

MAX_GPUS = 127  # torch.device keeps its index in a signed byte

_PARTS = (
    *(runtime, streams, generators, legacy, storages, functions, backward),
    *(data_parallel, process_groups, dtensor, fbgemm),
)
_entering = threading.RLock()
_current: list[Patches] = []


class _EmulatedDevices(devices.Devices):
    emulated = True
    device_of = staticmethod(device_of)
    suspended = staticmethod(suspended)

    def place_like(self, copy: Tensor, original: Tensor) -> Tensor:
        return copy if (tag := tag_of(original)) is None else stamp(copy, tag)


@contextlib.contextmanager
def virtual_gpus(count: int, *, on_note: OnNote | None = None) -> Iterator[None]:
    """Give this process ``count`` devices, ``cuda:0`` and up, in place of any real ones.

    ``on_note(what, reason)`` is called once for each thing that was only approximated or could not be checked.
    Without it, each is a warning.
    """
    if isinstance(count, bool) or not isinstance(count, int):
        raise TypeError(f"the number of virtual GPUs must be an int, not {count!r}")
    if not 1 <= count <= MAX_GPUS:
        raise ValueError(f"the number of virtual GPUs must be from 1 to {MAX_GPUS}, not {count}")
    with _entering:
        if process.inherited:
            _current[0].close()
        if process.count:
            raise RuntimeError(f"virtual_gpus() cannot be nested: this process already has {process.count}")
        self_test()
        patches = _activate(count, on_note)
    with patches:
        inheritance.note_older_threads()
        yield


@functools.cache
def self_test() -> None:
    """Raise ``UnsupportedTorch`` unless the emulation works with the installed torch."""
    with _entering, _activate(2, lambda what, reason: None) as patches:
        # Called by a hook at the end of `import torch`, this thread still holds the module's lock. A probe's threads
        # would wait for it for ever, unless torch counts as imported.
        patches.set(torch.__spec__, "_initializing", False, create=True)
        for claim, probe in PROBES.items():
            problem = f"virtual GPUs do not work with torch {torch.__version__}: it is not true that {claim}"
            try:
                holds = probe()
            except Exception as error:
                raise UnsupportedTorch(f"{problem} ({type(error).__name__}: {error})") from error
            if not holds:
                raise UnsupportedTorch(problem)


def _activate(count: int, on_note: OnNote | None) -> Patches:
    with contextlib.ExitStack() as undo:
        patches = undo.enter_context(Patches())  # it outlives this call, and a later import adds to it
        patches.callback(_current.clear)
        process.begin(count, on_note)
        patches.callback(process.end)
        patches.set(devices, "current", _EmulatedDevices())
        patches.callback(setattr, thread, "device", 0)
        try:
            with patches.batched():
                for part in _PARTS:
                    part.install(patches)
            inheritance.install(patches, _inherit)
        except AttributeError as error:
            missing = f"{getattr(error.obj, '__name__', error.obj)}.{error.name}"
            raise UnsupportedTorch(f"virtual GPUs need {missing}, which torch {torch.__version__} lacks") from None
        patches.enter_context(covered())
        undo.pop_all()
        _current.append(patches)
        return patches


def _inherit(count: int) -> None:
    """Keep the parent's GPUs for the life of a spawned process, or until it enters ``virtual_gpus`` itself."""
    if process.count:  # an import hook came first
        return
    self_test()
    _activate(count, None)
    process.inherited = True
