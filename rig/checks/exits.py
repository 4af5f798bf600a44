"""Reads how each rank ended."""

import signal
from collections.abc import Sequence

from msgspec.structs import replace

from rig.checks.exceptions import lost_peer
from rig.checks.positions import RankExit, read_idle
from rig.errors import UsageError
from rig.store import reader
from rig.store.events import Crashed
from rig.store.reader import Journal
from rig.store.records import Ending
from rig.store.run import StoredRun, load_ending, read_ending

_TERMINATED = (-signal.SIGTERM, -signal.SIGKILL)


def read_exits(run: StoredRun, journals: Sequence[Journal]) -> dict[int, RankExit]:
    """The journals must have been read to their ends."""
    problems: dict[int, str] = {}
    endings: dict[int, Ending] = {}
    for rank, folder in enumerate(run.ranks()):
        try:
            ending = load_ending(folder)
        except UsageError as error:
            reason = str(error).rstrip(".") if folder.ending.exists() else "nothing records how it ended"
            problems[rank] = journals[rank].problem or reason
            continue
        if ending.run_id != run.plan.run_id:
            problems[rank] = f"the record of its end is that of run {ending.run_id}"
        else:
            endings[rank] = ending
    if (script := run.script()) is not None:
        endings = _under_script(run, endings, read_ending(script))
    exits = {}
    for journal, folder in zip(journals, run.ranks(), strict=True):
        problem = problems.get(journal.rank, journal.problem)
        if None not in (journal.algorithm, journals[0].algorithm) and journal.algorithm != journals[0].algorithm:
            problem = f"its fingerprints are {journal.algorithm}, and rank 0's are {journals[0].algorithm}"
        output = reader.tail_text(folder.log, 1000).strip().rpartition("\n")[2].strip()
        stack = reader.tail_text(folder.stack, 1 << 16)
        exits[journal.rank] = RankExit(endings.get(journal.rank), problem, stack, output, read_idle(folder))
    return exits


def _under_script(run: StoredRun, endings: dict[int, Ending], script: Ending | None) -> dict[int, Ending]:
    """`mp.spawn` and Lightning kill the other ranks when one fails, and a signal to the script ends all of them."""
    killed = [rank for rank, each in endings.items() if each.cause == "itself" and each.status in _TERMINATED]
    others = [rank for rank, each in endings.items() if each.status not in _TERMINATED]
    # If the others all only lost a peer, then a killed rank came first.
    journals = run.journals()
    if killed and any(endings[r].status for r in others) and not all(_lost_a_peer(journals[r]) for r in others):
        return endings | {rank: replace(endings[rank], cause="peer") for rank in killed}
    if script is None or not script.status or script.cause == "max-steps":
        return endings
    if run.last and not any(each.status for each in endings.values()):
        return endings | {0: replace(script, parent=True)}
    if -script.status in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        return endings | {rank: replace(endings[rank], status=script.status) for rank in killed}
    return endings


def _lost_a_peer(journal: Journal) -> bool:
    return any(isinstance(event, Crashed) and lost_peer(event) for event in journal)
