"""Starts the watch in a fresh Python, and installs the hooks as soon as the script has imported torch."""

import atexit
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from rig.patching import Patches
from rig.rank.script import exits, order
from rig.rank.script.agent import Agent


def start() -> None:
    if (given := order.received()) is None:
        return
    agent = Agent(given)
    atexit.register(exits.install(_LIFETIME, agent.end, agent.progress))  # the first to be registered runs last
    exits.follow_children(_LIFETIME, agent.child_failed)
    sys.meta_path.insert(0, _Imports(agent))


_LIFETIME = Patches()


class _Imports:
    """Importing torch for the script would come before the variables that it sets for torch."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._seen: set[str] = set()
        self._depth = 0
        self._waiting = True

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._seen:  # an import can take minutes on a network file system, and is no stall
            self._seen.add(name)
            self._agent.heartbeat(f"importing {name.partition('.')[0]}")
        # The hooks need the rig's modules whole, so one of those that imports torch is waited for too.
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
                self._agent.attach()

        return followed
