"""Extends a running measurement of coverage.py, under pytest-cov or `coverage run`, to the ranks."""

import contextlib
import pickle
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest

from rig.testing.messages import TestSpec


def settings(item: pytest.Item) -> bytes | None:
    running = _running()
    if running is None or item.get_closest_marker("no_cover") or "no_cover" in getattr(item, "fixturenames", ()):
        return None
    context = f"{item.nodeid}|run" if item.config.getoption("cov_context", None) == "test" else None
    return pickle.dumps((running.config, context))


@contextlib.contextmanager
def measured(spec: TestSpec) -> Iterator[None]:
    if spec.coverage is None:
        yield
        return
    import coverage

    config, context = pickle.loads(spec.coverage)
    config.data_file, config.parallel = str(spec.files(spec.rank).coverage), False
    own = coverage.Coverage(config_file=False)
    own.config = config
    with contextlib.chdir(spec.invocation.folder), warnings.catch_warnings(action="ignore"):  # modules are imported
        own.start()
    if context:
        own.switch_context(context)
    try:
        yield
    finally:
        own.stop()
        with warnings.catch_warnings(action="ignore"):
            own.save()


def merge(files: Iterable[Path]) -> None:
    if (running := _running()) is None:
        return
    import coverage

    for file in filter(Path.exists, files):
        with contextlib.suppress(coverage.CoverageException):  # a rank was killed as it wrote
            data = coverage.CoverageData(str(file))
            data.read()
            running._data.update(data)  # `get_data` would warn about modules that are not measured yet


def _running() -> Any:
    return sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None
