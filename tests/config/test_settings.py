"""The shared settings mean the same in a config, in `rig watch` and in the pytest marker."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from rig.config.compose import from_keywords
from rig.errors import UsageError
from rig.launch.watch.request import Request
from rig.testing import marker


def config(**keys):
    return from_keywords(keys, has_workload=True)


def watch(**keys):
    return Request.validated(flags=False, name="train.py", **keys)


def marked(**keys):
    return marker.options(object(), [pytest.mark.rig_distributed(**keys).mark])


def checks(require=(), **keys):
    options = marked(checks=keys, require=require)
    return SimpleNamespace(check=options.check, require=options.require, **options.policy)


@pytest.mark.parametrize("read", [config, watch, checks])
@pytest.mark.parametrize(
    ("key", "given", "value"),
    [
        ("silence", "data.*: items.*", ["data.*:items.*"]),
        ("promote", ("data.*",), ["data.*"]),
        ("require", ["Step, gradient", "step"], ["step", "gradient"]),
        ("strict", True, True),
        ("check", None, []),
    ],
)
def test_a_shared_setting_is_normalised(read, key, given, value):
    assert getattr(read(**{key: given}), key) == value


@pytest.mark.parametrize("read", [config, watch, checks])
@pytest.mark.parametrize(("key", "given"), [("silence", [3]), ("strict", 1), ("check", [3]), ("check", " ")])
def test_a_wrong_shared_setting_is_named(read, key, given):
    with pytest.raises(UsageError, match=f"^{key} must be .*, but is "):
        read(**{key: given})


@pytest.mark.parametrize("read", [config, watch, marked])
@pytest.mark.parametrize("timeout", [0, -1, math.nan, True, "soon", 10**400])
def test_a_wrong_timeout(read, timeout):
    with pytest.raises(UsageError, match=r"^timeout must be a number of seconds"):
        read(timeout=timeout)


def test_only_a_test_may_have_an_infinite_timeout():
    assert marked(timeout=math.inf).timeout == math.inf
    with pytest.raises(UsageError, match="finite"):
        watch(timeout=math.inf)


def test_the_path_of_a_check_module_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = ["my.checks", Path("sub/mine.py"), "~/mine.py"]
    assert config(check=given).check == ["my.checks", str(tmp_path / "sub/mine.py"), str(Path.home() / "mine.py")]


def test_a_watched_script_takes_words_that_are_not_utf8():
    request = watch(target=["train.py", "caf\udce9"], out=Path("caf\udce9"))
    assert (request.target[1], request.out) == ("caf\udce9", "caf\udce9")
