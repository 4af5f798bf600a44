"""Which process a fixture runs in. One of function scope runs on each rank; a wider one is made once, and copied."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from rig.launch.fork import pickling
from rig.testing.messages import TestSpec

_OF_EACH_PROCESS = ("_pytest.", "xdist.")  # fixtures such as `pytestconfig`, and parameters


def copies(item: pytest.Function) -> dict[str, bytes]:
    """Set up the wider fixtures in this process. Those with no value that can be pickled run on the ranks."""
    pickled = {}
    for definition in _wider(item):
        if (value := item._request.getfixturevalue(definition.argname)) is not None:
            with suppress(Exception):
                pickled[definition.argname] = pickling.dumps(value)
    return pickled


def shared_tmp_path(item: pytest.Function) -> Path:
    node: Any = item if pytest.version_tuple >= (8, 1) else item.nodeid
    if len(item.session._fixturemanager.getfixturedefs("tmp_path", node) or ()) == 1:
        return Path(item._request.getfixturevalue("tmp_path"))
    # A project's own `tmp_path` runs on the ranks, and may build on this one.
    return Path(item._request.getfixturevalue("tmp_path_factory").mktemp("shared"))


class Delivery:
    """A rank's pytest plugin that provides the copies."""

    def __init__(self, item: pytest.Function, spec: TestSpec) -> None:
        self._tmp_path = spec.tmp_path
        self._copies = {each: spec.fixtures[each.argname] for each in _wider(item) if each.argname in spec.fixtures}

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: "pytest.FixtureDef[Any]", request: Any) -> object:
        if fixturedef in self._copies:
            value = pickle.loads(self._copies[fixturedef])
        elif (fixturedef.func.__module__, fixturedef.argname) == ("_pytest.tmpdir", "tmp_path"):
            value = self._tmp_path
        else:
            return None
        fixturedef.cached_result = value, fixturedef.cache_key(request), None
        return value


def _wider(item: pytest.Function) -> Iterator["pytest.FixtureDef[Any]"]:
    for name in item.fixturenames:
        for definition in item._fixtureinfo.name2fixturedefs.get(name, ())[-1:]:
            if definition.scope != "function" and not definition.func.__module__.startswith(_OF_EACH_PROCESS):
                yield definition
