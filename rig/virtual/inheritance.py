"""Passes the emulation on to new threads, since torch's modes are thread-local, and to spawned processes."""

import concurrent.futures.thread
import importlib
import multiprocessing.spawn
import threading
from collections.abc import Callable
from typing import Any

import torch

from rig.patching import Function, Patches
from rig.virtual.modes import covered, covering
from rig.virtual.state import note, process


def _run_covered(original: Function, *args: Any) -> Any:
    with covered():
        return original(*args)


def _add_callback(original: Function, future: Any, callback: Function) -> Any:
    return original(future, covering(callback))


def note_older_threads() -> None:
    for other in threading.enumerate():
        pooled = other in concurrent.futures.thread._threads_queues
        if other is not threading.current_thread() and not other.daemon and not pooled:
            note(f"thread {other.name}", "started before the virtual GPUs, so its operations are not checked")


class _CallWhenUnpickled:
    def __init__(self, function: Function, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def install(patches: Patches, activate: Callable[[int], None]) -> None:
    def preparation_data(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        # A child unpickles this before it imports the main module, which may ask for CUDA at its top.
        data = original(name)
        data["virtual_gpus"] = (
            _CallWhenUnpickled(multiprocessing.spawn.prepare, {"sys_path": data["sys_path"]}),
            # A hook on this import may use rig.virtual, which must then not be half imported.
            _CallWhenUnpickled(importlib.import_module, "torch"),
            _CallWhenUnpickled(activate, process.count),
        )
        return data

    # A forked process simply keeps the emulation.
    patches.wrap(multiprocessing.spawn, "get_preparation_data", preparation_data)
    # Subclasses override run(), but none overrides what calls it.
    patches.wrap(threading.Thread, "_bootstrap_inner", _run_covered)
    # A pool's threads may be older than the emulation.
    patches.wrap(concurrent.futures.thread._WorkItem, "run", _run_covered)
    # A communication hook's callbacks run in gloo's threads.
    patches.wrap(torch._C.Future, "then", _add_callback)
    patches.wrap(torch._C.Future, "add_done_callback", _add_callback)
