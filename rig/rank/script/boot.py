"""Starts the watch in a fresh Python, and installs the hooks as soon as the script has imported torch."""

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from rig.patching import Patches
from rig.rank import exits
from rig.rank.script import spec
from rig.rank.script.watcher import ProcessWatcher
from rig.replay.script import recompile
from rig.replay.script import spec as trace_spec


def start() -> None:
    if trace_spec.VARIABLE in os.environ:  # a process that the script started in an extra run
        recompile.install(_LIFETIME, trace_spec.received().world_size)
        sys.meta_path.insert(0, _Imports(_start_tracing, lambda activity: None))
    if trace_spec.VARIABLE in os.environ or (given := spec.received()) is None:
        return
    watcher = ProcessWatcher(given)
    atexit.register(exits.install(_LIFETIME, watcher.end, watcher.progress))  # the first to be registered runs last
    exits.follow_children(_LIFETIME, watcher.child_failed)
    sys.meta_path.insert(0, _Imports(watcher.attach, watcher.heartbeat))


def _start_tracing() -> None:
    from rig.rank.script import extra_run

    extra_run.install(trace_spec.received())


_LIFETIME = Patches()


class _Imports:
    """Waits for the script to import torch, since it may first set variables that torch reads."""

    def __init__(self, attach: Callable[[], None], heartbeat: Callable[[str], None]) -> None:
        self._attach, self._heartbeat = attach, heartbeat
        self._seen: set[str] = set()
        self._depth = 0
        self._waiting = True

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._seen:  # an import can take minutes on a network file system, and is not a stall
            self._seen.add(name)
            self._heartbeat(f"importing {name.partition('.')[0]}")
        # If one of the rig's modules imports torch, wait until that module has loaded too: the hooks need it.
        if not self._waiting or not (name == "torch" or name.startswith("rig.")):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = self._followed(spec.loader.exec_module)  # type: ignore[method-assign, assignment]
        return spec

    def _followed(self, execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
        def followed(module: ModuleType) -> None:
            self._depth += 1
            try:
                execute(module)
            finally:
                self._depth -= 1
            if self._waiting and not self._depth and "torch" in sys.modules:
                self._waiting = False
                self._attach()

        return followed
