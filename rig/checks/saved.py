"""Saves an evaluation in the run's folder, and resumes it. Only the code that saved it can resume it."""

import contextlib
import sys
import zlib
from pathlib import Path
from types import ModuleType

import xxhash

from rig.checks.evaluation import Evaluation
from rig.checks.registry import Checks
from rig.checks.state import CannotStore, Codec
from rig.store.folder import write_atomically
from rig.store.run import StoredRun

_PACKAGES = ("rig.checks.", "rig.store.")
_RIG = Path(__file__).parents[1]
# It is read now, since the rig may be upgraded while a job runs.
_SOURCE = xxhash.xxh3_128_digest(
    b"".join(path.read_bytes() for each in ("checks/**/*.py", "store/*.py") for path in sorted(_RIG.glob(each)))
)


def save(evaluation: Evaluation, checks: Checks) -> None:
    """Raises `CannotStore` if a user's check holds more than plain data, and `OSError`."""
    run = evaluation.context.run
    content = zlib.compress(_codec(run, checks).encode(evaluation), 1)
    write_atomically(run.folder.judge_state(run.plan.attempt), _identity(run, checks) + content)


def resume(run: StoredRun, checks: Checks) -> Evaluation:
    """From the start, if nothing usable was saved. Steps whose records are gone are then reported as not checked."""
    try:
        content = run.folder.judge_state(run.plan.attempt).read_bytes()
        if content.startswith(identity := _identity(run, checks)):
            evaluation: Evaluation = _codec(run, checks).decode(zlib.decompress(content[len(identity) :]))
            return evaluation
    except Exception:
        pass
    return Evaluation(run, checks)


def unsaved_values(checks: Checks) -> dict[str, bytes]:
    """By name, digests of the plain data in the modules and classes of the user's checks. No state includes them."""
    modules, found = _own_modules(checks), {}
    codec = Codec(modules, {})
    for owner in (*modules, *(base for each in checks.declared for base in each.check.__mro__)):
        prefix = f"{owner.__name__}." if isinstance(owner, type) else ""
        for name, value in list(vars(owner).items()):
            with contextlib.suppress(CannotStore):
                if not name.startswith("__"):
                    found[prefix + name] = xxhash.xxh3_64_digest(codec.encode(value))
    return found


def _codec(run: StoredRun, checks: Checks) -> Codec:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGES)]
    shared = {"run": run, "plan": run.plan, "codes": checks.codes} | {each.family: each for each in checks.declared}
    return Codec([*modules, *_own_modules(checks)], shared)


def _own_modules(checks: Checks) -> list[ModuleType]:
    return [sys.modules[each.check.__module__] for each in checks.declared]


def _identity(run: StoredRun, checks: Checks) -> bytes:
    """Of the attempt, of the settings that checks read as they go, and of the source of all checks."""
    plan, own = run.plan, [each.source for each in checks.declared]
    settings = plan.run_id, plan.attempt, plan.ranks, plan.rank_local, checks.own
    return b"rig judge state, format 1\n" + xxhash.xxh3_128_digest(ascii((settings, _SOURCE, own)).encode())
