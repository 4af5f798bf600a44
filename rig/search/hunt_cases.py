"""Which cases the hunt tries, and how it shrinks a failing one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random

from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from rig.config.hunt_case import Case
from rig.store.measurements import Rewritten

_SAMPLED_CASES = 3  # cases that combine a kind with one table or rank
_MAX_EXAMPLES = 12  # Hypothesis must reproduce the failure within so many examples


def first(seed: int) -> Case:
    """This case applies to every lookup, so its run shows which tables the model has."""
    return Case("one-id", row=Random(seed).randrange(1 << 20))


def further(tables: Sequence[Rewritten], world_size: int, seed: int) -> Iterator[Case]:
    random, row = Random(seed), first(seed).row
    emptied = ["empty"] * any(each.bags for each in tables) + ["padding"] * any(each.padded for each in tables)
    yield from (Case(kind) for kind in emptied)
    if world_size > 1:
        yield from (Case(kind, rank=rank) for kind in emptied for rank in (world_size - 1, 0))
        yield from (Case("disjoint"), Case("identical", row=row))
    if "empty" in emptied:
        yield Case("some-empty")
    yield from (Case("ends"), Case("count", row=row))
    narrow = [
        Case(kind, row=row * (kind == "one-id"), rank=rank, table=table.table if len(tables) > 1 else None)
        for table in tables
        for kind in ("one-id", "ends", *["empty"] * table.bags, *["padding"] * table.padded)
        for rank in (range(world_size) if world_size > 1 else [None] * (len(tables) > 1))
    ]
    yield from random.sample(narrow, min(_SAMPLED_CASES, len(narrow)))


def shrunk(case: Case, tables: Sequence[str], world_size: int, seed: int, fails: Callable[[Case], bool]) -> Case:
    """The smallest case that Hypothesis finds to fail as `case` does: few ids, one table, one rank, a low row."""
    strategy: st.SearchStrategy[Case] = st.builds(
        replace,
        st.just(case),
        ids=_towards(case.ids, range(1, case.ids or 65) if case.kind in ("one-id", "count") else ()),
        table=_towards(case.table, tables if case.table is None and len(tables) > 1 else ()),
        rank=_towards(case.rank, range(world_size) if case.rank is None and world_size > 1 else ()),
        row=_towards(case.row, range(min(1, case.row))),
    )
    options = settings(
        max_examples=_MAX_EXAMPLES,
        database=None,
        deadline=None,
        derandomize=False,
        phases=(Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    with suppress(NoSuchExample):
        return find(strategy, fails, settings=options, random=Random(seed))
    return case


def _towards(known: object, smaller: Sequence[object]) -> st.SearchStrategy[object]:
    """Mostly draws the value that is known to fail, to find a failure soon. Shrinks to the start of `smaller`."""
    if not smaller:
        return st.just(known)
    return st.integers(0, 8 * len(smaller)).map(lambda at: smaller[at] if at < len(smaller) else known)
