"""Processes that multiprocessing spawns, as ``mp.spawn`` does, get the same GPUs. Forked ones simply keep them."""

import importlib
import multiprocessing.spawn
from collections.abc import Callable
from typing import Any

from rig.patching import Patches
from rig.virtual.state import process


class CallOnArrival:
    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def install(patches: Patches, activate: Callable[[int], None]) -> None:
    def preparation_data(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        # A child unpickles this before it imports the main module, which may ask for CUDA at its top.
        data = original(name)
        data["virtual_gpus"] = (
            CallOnArrival(multiprocessing.spawn.prepare, {"sys_path": data["sys_path"]}),
            # A hook on this import may use rig.virtual, which must then not be half imported.
            CallOnArrival(importlib.import_module, "torch"),
            CallOnArrival(activate, process.count),
        )
        return data

    patches.wrap(multiprocessing.spawn, "get_preparation_data", preparation_data)
