"""Stores a built run as a long job leaves it: the first step as lines, and the others packed into segments."""

import copy
import tempfile
from pathlib import Path
from unittest import mock

import msgspec
import xxhash

from rig.checks.follower import Follower
from rig.checks.registry import BUILT_IN
from rig.store import events as e
from rig.store import writer
from rig.store.packer import Packer
from rig.store.writer import JournalWriter
from tests.checks.stored import ddp

FIELDS = {
    e.BeforeUpdate: ("swept", "touched"),
    e.AfterUpdate: ("weights",),
    e.Gradient: ("fingerprint",),
    e.Fed: ("inputs", "generators"),
    e.FinalParameter: ("weights",),
}


def digest(text):
    return xxhash.xxh3_64_hexdigest(text.encode()) if text else text


def long(build=ddp, **options):
    """A healthy script's run whose fingerprints look as the hooks write them."""
    run = build(**{"steps": 30} | ({} if build.__name__ == "unwrapped" else {"script": True}) | options)
    for rank in range(len(run.journals)):
        for fed in run.find(e.Fed, rank=rank):
            fed.ids, fed.generators, fed.random = None, f"{rank} {fed.step}", True
    run.change(e.Gradient, sketch=None).change(e.BeforeUpdate, sketch=None)  # only earlier releases wrote them
    for kind, names in FIELDS.items():
        for record in run.find(kind):
            for name in names:
                setattr(record, name, digest(getattr(record, name)))
    for record in (*run.find(e.AfterUpdate), *run.find(e.FinalParameter)):
        record.state["exp_avg"] = "#" + digest(record.state["exp_avg"])
    return run


def followed(stored, checks=BUILT_IN):
    (follower := Follower(stored, checks)).advance()
    return follower


class Job:
    """The writers and packers of all ranks, which a test drives step by step."""

    def __init__(self, run, path):
        self.stored, self._events = run.store(path), copy.deepcopy(run.journals)
        self._spools = tempfile.TemporaryDirectory()
        self.writers, self.packers = [], []
        for rank, folder in enumerate(self.stored.ranks()):
            folder.journal.unlink()
            spool, run_id = Path(self._spools.name, str(rank)), run.plan.run_id
            self.writers.append(JournalWriter(folder.journal, run_id, rank, "xxh3-64", spool))
            self.packers.append(Packer(folder, spool, run_id, rank))

    def train(self, until=None, ranks=None, pack=True):
        """Write the steps before `until`, and the first event of that one."""
        for rank in ranks or range(len(self.writers)):
            events = self._events[rank]
            with mock.patch.object(writer, "HEAD_BYTES", 0):
                while events and (until is None or self.writers[rank]._step < until):
                    self.writers[rank].write(events.pop(0))
            if pack:
                self.packers[rank].flush()
        return self

    def end(self):
        self.train()
        for each in (*self.writers, *self.packers):
            each.close()
        self._spools.cleanup()
        return self.stored


def comparable(report):
    content = msgspec.to_builtins(report)
    del content["run"]["out"]
    return content
