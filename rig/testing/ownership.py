"""Decides whether a test's `distributed` marker is the rig's, since many projects have their own of that name."""

import inspect
import re
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import cache
from pathlib import Path

import pytest

from rig.testing import marker, public_fixtures

SETTING = "rig_distributed_marker"
SETTING_HELP = "whose marker `distributed` is: rig, project, or auto (default) to decide for each test"
_SETTINGS = ("auto", "rig", "project")

_MARKED = re.compile(rf"mark\.({marker.NAME}|{marker.ALIAS})\b")
_IMPORTS_RIG = re.compile(r"^[ \t]*(from rig[ .]|import ([\w. ]+, *)*rig\b)", re.MULTILINE)
_NAMES_MARKER = re.compile(rf"""["']{marker.NAME}["']""")
_READS_MARKERS = re.compile(r"\b(get_closest_marker|iter_markers\w*|own_markers|keywords)\b")
_HOOKS_WITH_A_TEST = (
    "pytest_pycollect_makeitem",
    "pytest_generate_tests",
    "pytest_itemcollected",
    "pytest_collection_modifyitems",
    "pytest_runtest_protocol",
    "pytest_runtest_setup",
    "pytest_runtest_call",
    "pytest_pyfunc_call",
)


class Owner(Enum):
    """The values are stored in test reports, which pytest-xdist's workers send to the summary."""

    RIG = "rig:rig"
    LIKELY_RIG = (
        "rig:likely-rig"  # nothing shows that the test was written for the rig, and nothing else uses the marker
    )
    DISPUTED = "rig:disputed"  # left to the project, although it seems to be written for the rig
    UNCLEAR = "rig:unclear"  # left to the project, which declares the marker and does nothing else with it
    LIKELY_PROJECT = "rig:likely-project"
    PROJECT = "rig:project"


_RIGS = (Owner.RIG, Owner.LIKELY_RIG)


def validate_setting(config: pytest.Config) -> None:
    if config.getini(SETTING) not in _SETTINGS:
        raise pytest.UsageError(f"{SETTING} is one of {', '.join(_SETTINGS)}, not {config.getini(SETTING)!r}.")


def marks(test: pytest.Item) -> list[pytest.Mark]:
    """The test's marks that are the rig's, the closest first. With any, it runs on ranks."""
    names = (marker.NAME, marker.ALIAS) if _owner(test) in _RIGS else (marker.ALIAS,)
    return [mark for mark in test.iter_markers() if mark.name in names]


def expects_ranks(module: pytest.Module) -> bool:
    """A guess from the text of a module that has not been imported yet."""
    names = set(_MARKED.findall(_source(module.path)))
    if marker.ALIAS in names or not names:
        return bool(names)
    if (setting := module.config.getini(SETTING)) != "auto":
        return bool(setting == "rig")
    return not _is_declared(module.config) and not _is_read(module)


def label(test: pytest.Item) -> None:
    owner = Owner.RIG if test.get_closest_marker(marker.ALIAS) else _owner(test)
    if owner is not Owner.PROJECT:
        test.keywords[owner.value] = True


def notes(reports: Sequence[pytest.TestReport], *, quiet: bool) -> Iterator[str]:
    """Lines for the summary, on the tests whose owner was a guess."""
    ran = [each for each in reports if each.when == "call" or each.failed]
    tests = {owner: {each.nodeid for each in ran if owner.value in each.keywords} for owner in Owner}
    uses_rig = any(tests[owner] for owner in (*_RIGS, Owner.DISPUTED))
    if uses_rig:
        left = tests[Owner.DISPUTED] | tests[Owner.UNCLEAR] | tests[Owner.LIKELY_PROJECT]
    else:
        left = set() if quiet else tests[Owner.UNCLEAR]
    if left:
        yield (
            f"rig: {len(left)} test(s) marked `{marker.NAME}` ran in one process, since that marker seems to be the "
            f"project's own (first: {min(left)}). For ranks, use `{marker.ALIAS}`. To silence this, set the ini "
            f"option {SETTING} = project."
        )
    if (taken := tests[Owner.LIKELY_RIG]) and not tests[Owner.RIG]:
        yield (
            f"rig: {len(taken)} test(s) marked `{marker.NAME}` ran on several ranks. If that marker is the project's "
            f"own, declare it under `markers`. To silence this, set the ini option {SETTING} = rig."
        )


def _owner(test: pytest.Item) -> Owner:
    found = list(test.iter_markers(marker.NAME))
    if not found or not isinstance(test, pytest.Function):  # a doctest in a marked module
        return Owner.PROJECT
    if (setting := test.config.getini(SETTING)) != "auto":
        return Owner.RIG if setting == "rig" else Owner.PROJECT
    given = marker.given(found)
    foreign = bool(given.keys() - marker.OPTIONS) or any(_has_foreign_arguments(mark) for mark in found)
    # Beside the alias, the fixtures say nothing about the other marker.
    if public_fixtures.needs_ranks(test) and not test.get_closest_marker(marker.ALIAS):
        return Owner.RIG
    if not foreign and ("checks" in given or "virtual" in str(given.get("device"))):
        return Owner.RIG
    imports_rig, read = _imports_rig(test.path), _is_read(test)
    if imports_rig and not foreign and "require" in given:
        return Owner.RIG
    if not _is_declared(test.config):
        if imports_rig:
            return Owner.RIG
        return Owner.DISPUTED if foreign or read else Owner.RIG if given else Owner.LIKELY_RIG
    if given and not foreign and not read:  # options that only the rig would act on
        return Owner.RIG
    if imports_rig:
        return Owner.DISPUTED
    return Owner.LIKELY_PROJECT if foreign or read else Owner.UNCLEAR


def _has_foreign_arguments(mark: pytest.Mark) -> bool:
    return len(mark.args) > 1 or not all(isinstance(each, int | list | tuple | range) for each in mark.args)


def _is_declared(config: pytest.Config) -> bool:
    """In the configuration file, or by `addinivalue_line` in a conftest file or another plugin."""
    others = (line for line in config.getini("markers") if line not in marker.HELP)
    return any(re.split("[:(]", line)[0].strip() == marker.NAME for line in others)


def _is_read(node: pytest.Module | pytest.Function) -> bool:
    """Whether a hook or a fixture that applies here comes from a file that looks the marker up."""
    functions = [each.function for hook in _HOOKS_WITH_A_TEST for each in getattr(node.ihook, hook).get_hookimpls()]
    if isinstance(node, pytest.Function):
        functions += [each.func for chain in node._fixtureinfo.name2fixturedefs.values() for each in chain]
    codes = (getattr(inspect.unwrap(function), "__code__", None) for function in functions)
    return any(_reads_marker(code.co_filename) for code in codes if code is not None)


@cache
def _reads_marker(file: str) -> bool:
    text = _source(Path(file))
    return bool(_NAMES_MARKER.search(text) and _READS_MARKERS.search(text))


@cache
def _imports_rig(path: Path) -> bool:
    return bool(_IMPORTS_RIG.search(_source(path)))


def _source(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""
