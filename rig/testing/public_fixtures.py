"""The rig's fixtures. Their names are common, so any other definition takes precedence."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

from rig.testing import marker

if TYPE_CHECKING:
    import torch

_RANK_FIXTURES = ("rank", "world_size", "device")
_DECORATOR_ATTRIBUTES = ("_fixture_function_marker", "_pytestfixturefunction")  # from pytest 8.4 on, and before


@pytest.fixture
def rank(request: pytest.FixtureRequest) -> int:
    """This process's rank, in a test marked `distributed`."""
    return _place(request).rank


@pytest.fixture
def world_size(request: pytest.FixtureRequest) -> int:
    """The number of ranks, in a test marked `distributed`."""
    return _place(request).world_size


@pytest.fixture
def device(request: pytest.FixtureRequest) -> "torch.device":
    """This rank's `torch.device`, in a test marked `distributed`."""
    return _place(request).device


@pytest.fixture
def virtual_gpus(request: pytest.FixtureRequest) -> Iterator[Callable[[int], ExitStack]]:
    """`virtual_gpus(n)` gives this process n emulated GPUs until the test ends, or until the next call."""
    from rig import virtual

    def provide(count: int) -> ExitStack:
        stack.close()
        stack.enter_context(virtual.virtual_gpus(count))
        if marker.EMULATED not in request.node.user_properties:
            request.node.user_properties.append(marker.EMULATED)
        return stack

    with ExitStack() as stack:
        yield provide


def register(manager: pytest.PytestPluginManager) -> None:
    """Among plugins the last definition wins, so the names that earlier plugins define are left out."""
    taken = {name for plugin in manager.get_plugins() for name in _defined_by(plugin)}
    holder = ModuleType("rig-fixtures")
    vars(holder).update({name: globals()[name] for name in (*_RANK_FIXTURES, "virtual_gpus") if name not in taken})
    manager.register(holder)


def needs_ranks(test: pytest.Function) -> bool:
    """Whether the test reaches the rig's own `rank`, `world_size` or `device`, and not another fixture of that name."""
    for name in _RANK_FIXTURES:
        if _is_parameter(test, name):
            continue
        for definition in reversed(test._fixtureinfo.name2fixturedefs.get(name, ())):
            if definition.func.__module__ == __name__:
                return True
            if name not in definition.argnames:
                break
    return False


def _is_parameter(test: pytest.Function, name: str) -> bool:
    return hasattr(test, "callspec") and name in test.callspec.params


def _defined_by(plugin: object) -> Iterator[str]:
    if plugin is None or (isinstance(plugin, ModuleType) and plugin.__name__.startswith("_pytest.")):
        return
    for name in dir(plugin):
        value = inspect.getattr_static(plugin, name, None)
        for attribute in _DECORATOR_ATTRIBUTES:
            if (decorator := inspect.getattr_static(value, attribute, None)) is not None:
                yield getattr(decorator, "name", None) or name


def _place(request: pytest.FixtureRequest) -> marker.Place:
    if marker.PLACE not in request.config.stash:
        # A failed lookup, as it would be without the rig: a suite may ask for an optional fixture and catch that.
        request.raiseerror(
            f"The fixture {request.fixturename!r} needs @pytest.mark.{marker.NAME} on the test, "
            f"or @pytest.mark.{marker.ALIAS} if the project has a `{marker.NAME}` marker of its own."
        )
    return request.config.stash[marker.PLACE]
