"""The plugin in pytest's own process, once a session has a distributed test."""

from collections.abc import Generator
from contextlib import suppress
from typing import Any

import pytest

from rig.launch.fork import client
from rig.testing.proxy import TestProxy
from rig.testing.template import Template

_PROXY = pytest.StashKey[TestProxy]()
_THREAD_MARGIN_SECONDS = 20


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        self._template: Template | None = None
        config.add_cleanup(self._drop_template)

    def warm_up(self) -> None:
        client.server()

    def adopt(self, item: pytest.Item) -> None:
        """From now on the item's own setup and call happen on ranks."""
        if not isinstance(item, pytest.Function):
            return  # a doctest in a marked module
        with suppress(client.ServerLost):  # it is raised again in the test's setup, which can report it
            self._template_for(item)
        item.stash[_PROXY] = proxy = TestProxy(item, self._template_for)
        vars(item).update(setup=proxy.setup, runtest=proxy.call, teardown=proxy.teardown)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _PROXY in item.stash:
            item.stash[_PROXY].complete(report)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            if nextitem is None or nextitem.path != item.path:
                self._drop_template()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """pytest-timeout's thread would end the whole session, so it is delayed until the ranks have been stopped."""
        proxy = item.stash.get(_PROXY, None)
        if proxy is None or proxy.outer_timeout is not None:
            return None
        proxy.outer_timeout = settings.timeout
        later = settings._replace(timeout=settings.timeout + _THREAD_MARGIN_SECONDS)
        return bool(item.config.hook.pytest_timeout_set_timer(item=item, settings=later))

    def _template_for(self, item: pytest.Item) -> Template:
        if self._template is None or not self._template.serves(item):
            self._drop_template()
            self._template = Template(item)
        return self._template

    def _drop_template(self) -> None:
        if self._template is not None:
            self._template.close()
            self._template = None
