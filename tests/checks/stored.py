"""Stores ranks' events as a run would, and judges them."""

from rig.checks.judge import judge
from rig.store.events import FORMAT, Header
from rig.store.folder import RunFolder, encode
from rig.store.records import WATCH, Ending, Plan
from rig.store.run import StoredRun
from rig.store.writer import JournalWriter


def ending(status=0, cause="itself", time=0.0):
    return Ending(run_id="run", cause=cause, status=status, time=time)


def judged(path, journals, endings, idle=None, stacks=None):
    folder, ranks = RunFolder(path), len(journals)
    for rank, events in enumerate(journals):
        own = folder.rank(0, rank)
        own.path.mkdir(parents=True)
        writer = JournalWriter(own.journal, Header(format=FORMAT, run_id="run", rank=rank, fingerprint="xxh3-64"))
        for event in events:
            writer.write(event)
        writer.close()
        own.ending.write_bytes(encode(endings[rank]))
        own.stack.write_text((stacks or {}).get(rank, ""))
        if rank in (idle or {}):
            own.idle.write_bytes(encode(idle[rank]))
    return judge(
        StoredRun(folder, Plan(run_id="run", name="run", ranks=ranks, strategy=WATCH, world_size=ranks, device="cuda"))
    )
