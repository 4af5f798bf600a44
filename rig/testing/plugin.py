"""The pytest entry point. It is loaded into every session, so it imports the rest only when a test needs it."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import pytest

from rig.testing import marker

if TYPE_CHECKING:
    import torch

    from rig.testing.controller import Controller

_CONTROLLER = pytest.StashKey["Controller"]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.HELP)


def pytest_collectstart(collector: pytest.Collector) -> None:
    """Let the fork server import torch while this process does, if the module looks as if it will need one."""
    config = collector.config
    if isinstance(collector, pytest.Module) and _CONTROLLER not in config.stash and _starts_ranks(config):
        with suppress(OSError):
            if b"mark.distributed" in collector.path.read_bytes():
                _controller(config).warm_up()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker.parametrize(metafunc)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    # Outside pytest-timeout's wrapper, so that the wait for torch does not count against the first test.
    if item.get_closest_marker(marker.NAME) and _starts_ranks(item.config):
        _controller(item.config).adopt(item)
    return (yield)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = (report for reports in terminalreporter.stats.values() for report in reports)
    emulated = {each.nodeid for each in reports if marker.EMULATED in getattr(each, "user_properties", ())}
    if emulated and terminalreporter.verbosity >= 0:
        terminalreporter.write_line(f"rig: {len(emulated)} test(s) ran on emulated GPUs")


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


def _place(request: pytest.FixtureRequest) -> marker.Place:
    if marker.PLACE not in request.config.stash:
        pytest.fail(f"The fixture {request.fixturename!r} needs @pytest.mark.distributed on the test.", pytrace=False)
    return request.config.stash[marker.PLACE]


def _starts_ranks(config: pytest.Config) -> bool:
    dry = config.getoption("collectonly") or config.getoption("setupplan", False)
    return not dry and not config.stash.get(marker.SECOND_SESSION, False)


def _controller(config: pytest.Config) -> "Controller":
    if _CONTROLLER not in config.stash:
        from rig.testing.controller import Controller

        config.stash[_CONTROLLER] = Controller(config)
        config.pluginmanager.register(config.stash[_CONTROLLER], "rig-controller")
    return config.stash[_CONTROLLER]
