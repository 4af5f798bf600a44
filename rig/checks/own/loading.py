"""Imports users' checks, and refuses those that are not well declared."""

import contextlib
import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

import msgspec

from rig.checks.own.interface import Check
from rig.errors import UsageError
from rig.report.codes import CODES, Code, Entry

_RESERVED = {code.family for code in CODES.values()} | {"hunt"}
_NAME = re.compile(r"[a-z][a-z0-9_-]*\.[a-z0-9][a-z0-9_-]*")


@dataclass(frozen=True)
class Declared:
    check: type[Check]
    family: str
    codes: dict[str, Entry]
    source: bytes  # of its module, when it was loaded


def load(modules: Sequence[str]) -> list[Declared]:
    sources: dict[str, Callable[[], object]] = {
        f"the entry point {each.name} ({each.value})": each.load for each in entry_points(group="rig.checks")
    }
    sources |= {name: partial(_import, name) for name in modules}
    by_family: dict[str, Declared] = {}
    for source, importer in sources.items():
        for check in _checks_in(source, importer):
            declared = _declared(source, check)
            if (other := by_family.setdefault(declared.family, declared).check) is not check:
                raise UsageError(
                    f"check: {check.__name__} in {source} uses the family {declared.family!r}, "
                    f"and so does {other.__name__} in {other.__module__}. Give each check its own family."
                )
    return list(by_family.values())


def describe(error: BaseException) -> tuple[str, str | None]:
    """An exception in one line, and the innermost `file:line` outside the rig, Python's library and packages."""
    hidden = (str(Path(__file__).parents[2]) + os.sep, "<")
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(hidden)]
    frames = [each for each in frames if not re.search(r"/lib/python[\d.]+t?/(?!\w+-packages/)", each.filename)]
    # If the check itself is installed, the outermost frame is its own.
    frames = [each for each in frames if not re.search(r"/\w+-packages/", each.filename)] or frames[:1]
    where = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else None
    return "".join(traceback.format_exception_only(error)).strip(), where


def _checks_in(source: str, importer: Callable[[], object]) -> list[type[Check]]:
    try:
        loaded = importer()
    except (Exception, SystemExit) as error:
        text, where = describe(error)
        raise UsageError(f"check: cannot import {source}{f', at {where}' if where else ''}: {text}") from error
    members = vars(loaded).values() if isinstance(loaded, ModuleType) else [loaded]
    found = [each for each in members if isinstance(each, type) and issubclass(each, Check) and each is not Check]
    # A base class is no check of its own if it has no codes, or if a subclass has inherited them.
    bases = {base for each in found for base in found if base in each.__mro__[1:] and base.codes in ((), each.codes)}
    if not (checks := [each for each in found if each not in bases]):
        raise UsageError(f"check: {source} holds no subclass of rig.Check.")
    return checks


def _import(name: str) -> ModuleType:
    importlib.invalidate_caches()
    if not name.endswith(".py"):
        with _importable(Path.cwd()):
            return importlib.import_module(name)
    path = Path(name).expanduser().resolve()
    # The path is the module's name, so that a file such as `checks.py` hides no module of the training script.
    if (key := str(path)) not in sys.modules:
        module = sys.modules[key] = ModuleType(key)
        module.__file__, module.__package__ = key, ""
        try:
            with _importable(path.parent):
                exec(compile(path.read_bytes(), key, "exec"), vars(module))
        except BaseException:
            del sys.modules[key]
            raise
    return sys.modules[key]


@contextlib.contextmanager
def _importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _declared(source: str, check: type[Check]) -> Declared:
    def refused(problem: str) -> UsageError:
        return UsageError(f"check: {check.__name__} in {source} {problem}")

    if not (isinstance(check.codes, list | tuple) and {type(code) for code in check.codes} == {Code}):
        raise refused("must set `codes` to a list of rig.Code.")
    codes: dict[str, Entry] = {}
    for code in check.codes:
        try:
            entry = msgspec.convert(asdict(code), Entry)
        except msgspec.ValidationError as error:
            raise refused(f"has an invalid code {code.name!r}: {error}.") from None
        if not _NAME.fullmatch(code.name):
            raise refused(f"has the code {code.name!r}. Write it as `family.name`, in lower case.")
        if code.family in _RESERVED:
            raise refused(f"uses the family {code.family!r}, which is built in. Choose another name.")
        if codes.setdefault(code.name, entry) is not entry:
            raise refused(f"has the code {code.name!r} twice.")
    if len(families := {code.family for code in check.codes}) > 1:
        raise refused(f"has codes of several families: {', '.join(sorted(families))}. Write one check for each.")
    if check.see is Check.see and check.finish is Check.finish:
        raise refused("defines neither `see` nor `finish`, so it would check nothing.")
    path = Path(getattr(sys.modules.get(check.__module__), "__file__", None) or "")
    return Declared(check, families.pop(), codes, path.read_bytes() if path.is_file() else b"")
