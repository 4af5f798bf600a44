"""Builds the stored run of a healthy model, for a test to change in one place and judge. It needs no torch.

    report = ddp(ranks=3).change(Gradient, BIAS, rank=2, step=1, fingerprint="other").judge()

The model has a sparse table under SparseAdam and a linear head under Adam. Step N begins at time N + 1.
`rank=` and `step=` take a number or a collection of numbers, and default to all.
"""

import copy
import math
import random
import signal
import tempfile
from pathlib import Path

from msgspec import structs

from rig.checks.judge import judge
from rig.store import events as e
from rig.store.folder import RunFolder, encode
from rig.store.measurements import Compared, Difference
from rig.store.parity import ParityResult
from rig.store.records import WATCH, Ending, Plan
from rig.store.run import StoredRun
from rig.store.writer import JournalWriter

TABLE, WEIGHT, BIAS = PARAMETERS = ("table.weight", "head.weight", "head.bias")
SHAPES = {TABLE: (30, 4), WEIGHT: (1, 4), BIAS: (1,)}
OPTIMIZERS = {"SparseAdam": [TABLE], "Adam": [WEIGHT, BIAS]}
REFERENCES = ("exact twin", "shard replay", "global batch", "optimizer replay")
_RUN_ID = "run"


def single(steps=4, **plan):
    return _Healthy("single", 1, steps, **plan).build()


def dp(replicas=2, steps=4, **plan):
    return _Healthy("dp", replicas, steps, **plan).build()


def ddp(ranks=2, steps=4, **plan):
    return _Healthy("ddp", ranks, steps, **plan).build()


def unwrapped(ranks=2, steps=4, **plan):
    """A watched script without DDP, whose ranks start from the same weights and average their gradients by hand."""
    return _Healthy("by hand", ranks, steps, script=True, **plan).build()


def ending(status=0, cause="itself", time=0.0):
    return Ending(run_id=_RUN_ID, cause=cause, status=status, time=time)


def tensor(name, role="other", shape=(4, 4), dtype="float32", device="cuda:0", **fields):
    return e.TensorInfo(name=name, role=role, shape=shape, dtype=dtype, device=device, **fields)


def judged(path, journals, endings):
    """The report on a watched script's events, as the hooks wrote them."""
    plan = Plan(
        run_id=_RUN_ID, name="run", ranks=len(journals), strategy=WATCH, world_size=len(journals), device="cuda"
    )
    return judge(Run(plan, journals, endings).store(path))


class Run:
    """The contents of a run's folder. Each edit returns the run, and fails if it matches nothing."""

    def __init__(self, plan, journals, endings):
        self.plan, self.journals, self.endings = plan, journals, endings
        self.idle, self.stacks = {}, {}  # by rank
        self.reference = None  # the one-rank run that `rig watch --parity` stored in earlier releases
        self.parity = None  # the contents of parity.json
        self.earlier = []  # the attempts that a restart replaced

    def find(self, kind, name=None, *, rank=None, step=None):
        """The events, or the records inside events, of this class. `name` is a tensor, optimizer or reference."""
        found = [
            record
            for number in self._ranks(rank)
            for event in self.journals[number]
            if _among(event.step, step)
            for record, its_name in _records(event)
            if isinstance(record, kind) and name in (None, its_name)
        ]
        assert found, f"no {kind.__name__} matches {name=}, {rank=}, {step=}"
        return found

    def change(self, kind, name=None, /, *, rank=None, step=None, **fields):
        for record in self.find(kind, name, rank=rank, step=step):
            for field, value in fields.items():
                setattr(record, field, copy.deepcopy(value))
        return self

    def drop(self, *kinds, name=None, rank=None, step=None):
        """Remove events, or records from the lists inside events."""
        dropped = {id(record) for kind in kinds for record in self.find(kind, name, rank=rank, step=step)}
        for journal in self.journals:
            lists = (value for event in journal for value in structs.astuple(event) if isinstance(value, list))
            for records in (journal, *lists):
                records[:] = [record for record in records if id(record) not in dropped]
        return self

    def add(self, *added, rank=None, step=0, after=e.Fed):
        """Insert events after the step's last event of the class `after`."""
        for number in self._ranks(rank):
            journal = self.journals[number]
            for anchor in {each.step: each for each in self.find(after, rank=number, step=step)}.values():
                at = _position(journal, anchor) + 1
                journal[at:at] = [
                    structs.replace(copy.deepcopy(event), step=anchor.step, time=anchor.time) for event in added
                ]
        return self

    def add_tensor(self, name, role, *, carried=None, **fields):
        """Give the model another tensor. The wrapper copies parameters and buffers, unless `carried` is false."""
        for rank, journal in enumerate(self.journals):
            (inventory,) = self.find(e.Inventory, rank=rank)
            inventory.tensors.append(tensor(name, role, **{"device": inventory.tensors[0].device, **fields}))
            for event in journal if (role != "attribute" if carried is None else carried) else ():
                if isinstance(event, e.Wrapping):
                    event.carried.append(name)
        return self

    def cut(self, *, rank=None, step=1, after=e.Fed, name=None):
        """End the journal with the step's first event of the class `after`."""
        for number in self._ranks(rank):
            journal = self.journals[number]
            del journal[_position(journal, self.find(after, name, rank=number, step=step)[0]) + 1 :]
        return self

    def end(self, status, cause="itself", *, rank=None, delay=0.5):
        """Record that the process ended `delay` seconds after its last event."""
        for number in self._ranks(rank):
            self.endings[number] = ending(status, cause, self.journals[number][-1].time + delay)
        return self

    def crash(self, message, *, rank=0, step=1, after=e.Fed, name=None, on_line=(), in_reach=(), delay=0.1, **fields):
        """Raise an exception on `rank`, and stop the other ranks. `fields` are those of Raised and of Crashed.

        `on_line` and `in_reach` are the operands: tensors, or the names of the model's.
        """
        crashed = {key: fields.pop(key) for key in e.Crashed.__struct_fields__ if key in fields}
        for number in range(len(self.journals)):
            if not isinstance(self.journals[number][-1], e.Crashed):
                self.cut(rank=number, step=step, after=after, name=name).end(-signal.SIGKILL, "peer", rank=number)
        for number in self._ranks(rank):
            operands = [
                e.Operand(
                    tensor=self.find(e.TensorInfo, each, rank=number)[0] if isinstance(each, str) else each,
                    on_line=each in on_line,
                )
                for each in (*on_line, *in_reach)
            ]
            error = e.Raised(**{"type": "RuntimeError", "message": message, "operands": operands, **fields})
            journal = self.journals[number]
            journal.append(e.Crashed(errors=[error], step=step, time=journal[-1].time + delay, **crashed))
            self.end(1, rank=number)
        return self

    def compared(self, *mismatches, **fields):
        """Give a script with `parity=True` a parity.json, in place of the one-rank run of earlier releases."""
        usual = {"run_id": _RUN_ID, "world_size": self.plan.world_size, "steps": 4, "compared": 12}
        self.reference, self.parity = None, ParityResult(mismatches=list(mismatches), **usual | fields)
        return self

    def store(self, path):
        folder = RunFolder(Path(path))
        for number, attempt in enumerate([*self.earlier, self]):
            plan = structs.replace(attempt.plan, attempt=number)
            attempt._store_ranks(folder, number)
            if attempt is not self:
                folder.earlier_report(number).write_bytes(encode(attempt.judge()))
        folder.plan.write_bytes(encode(plan))
        if self.parity is not None:
            folder.parity.write_bytes(encode(self.parity))
        if self.reference is not None:
            folder.reference.report.write_bytes(encode(judge(self.reference.store(folder.reference.path))))
        return StoredRun.open(folder)

    def judge(self):
        with tempfile.TemporaryDirectory() as path:
            return judge(self.store(path))

    def _store_ranks(self, folder, attempt):
        for rank, journal in enumerate(self.journals):
            own = folder.rank(attempt, rank)
            own.path.mkdir(parents=True)
            writer = JournalWriter(own.journal, _RUN_ID, rank, "xxh3-64")
            for event in journal:
                writer.write(event)
            writer.close()
            if self.endings[rank] is not None:
                own.ending.write_bytes(encode(self.endings[rank]))
            if rank in self.stacks:
                own.stack.write_text(self.stacks[rank])
            if rank in self.idle:
                own.idle.write_bytes(encode(self.idle[rank]))

    def _ranks(self, rank):
        return range(len(self.journals)) if rank is None else [rank] if isinstance(rank, int) else rank


def _among(number, wanted):
    return wanted is None or number in ([wanted] if isinstance(wanted, int) else wanted)


def _position(journal, event):
    return next(at for at, each in enumerate(journal) if each is event)


def _records(record, name=None):
    """The record and all inside it, each with its name. One that has no name takes that of its container."""
    name = next((getattr(record, key) for key in ("name", "optimizer", "reference") if hasattr(record, key)), name)
    yield record, name
    for value in structs.astuple(record):
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, e.Record):
                yield from _records(inner, name)


def _sketch(*key):
    draw = random.Random(repr(key))
    return _with_norm([draw.gauss(0, 1) for _ in range(4)])


def _with_norm(projections):
    return [*projections, math.hypot(*projections) / 2]


class _Healthy:
    """Writes the events that the hooks write, in their order. `script` makes it a run of `rig watch`."""

    def __init__(self, strategy, world_size, steps, script=False, backend="gloo", **plan):
        self.strategy, self.steps, self.script, self.backend = strategy, steps, script, backend
        self.ranks = 1 if strategy == "dp" else world_size
        usual = {"strategy": strategy, "world_size": world_size, "device": "cuda", "parity": True, "timeout": 60.0}
        if script:
            usual = {"strategy": WATCH, "world_size": self.ranks, "device": "", "warn_after": 60.0}
        self.world_size = world_size
        self.plan = Plan(run_id=_RUN_ID, name="toy", ranks=self.ranks, **(usual | plan))
        self.local = {
            (name, step): [_sketch(name, step, rank) for rank in range(self.ranks)]
            for name in PARAMETERS
            for step in range(steps)
        }
        self.mean = {
            key: _with_norm([sum(column) / self.ranks for column in zip(*sketches, strict=True)][:-1])
            for key, sketches in self.local.items()
        }

    def build(self):
        run = Run(self.plan, [self._journal(rank) for rank in range(self.ranks)], [None] * self.ranks).end(0)
        if self.script and self.plan.parity and self.ranks > 1:
            alone = _Healthy("single", 1, self.steps, script=True)
            alone.mean = self.mean
            run.reference = alone.build()
            for step in range(self.steps):
                ids = sum(each.ids for each in run.find(e.Fed, step=step))
                run.reference.change(e.Fed, step=step, ids=ids)
        return run

    def _journal(self, rank):
        last = self.steps - 1
        parts = [(0, 0, self._set_up(rank))]
        parts += [(step, step + 1, self._step(rank, step)) for step in range(self.steps)]
        parts += [(last, self.steps + 1, self._finish())]
        return [
            structs.replace(event, step=step, time=start + index / 100)
            for step, start, part in parts
            for index, event in enumerate(part)
        ]

    def _set_up(self, rank):
        emulated = self.plan.device == "virtual"
        device = "cpu" if self.plan.device == "cpu" else f"cuda:{rank % 8}"
        yield e.Started(torch="2.13.0", device=None if self.script else device, emulated=emulated)
        if self.ranks > 1:
            yield e.Connected(backend=self.backend)
        yield e.Inventory(
            tensors=[
                tensor(name, "parameter", shape, device=device, trainable=True, sparse_table=name == TABLE)
                for name, shape in SHAPES.items()
            ]
        )
        if self.strategy == "dp":
            yield e.Wrapping(wrapper="DataParallel", carried=[*PARAMETERS], devices=self.world_size)
        elif self.strategy == "ddp":
            ranks = tuple(range(self.ranks))
            yield e.Wrapping(
                wrapper="DistributedDataParallel", carried=[*PARAMETERS], ranks=ranks, backend=self.backend
            )

    def _step(self, rank, step):
        loss = e.Loss(value=1 / (step + 1))
        if not self.script:
            yield e.Phase(name=e.MAKING_THE_BATCH)
        yield e.Inspected()
        if self.strategy == "dp":
            yield e.Replicated(tensors=len(PARAMETERS) * self.world_size, replicas=self.world_size)
        yield e.Fed(inputs=f"batch {step} of rank {rank}", ids=1000 * step + rank + 1)
        yield e.Phase(name="backward")
        if self.script:
            yield loss
        if self.ranks > 1:
            gradients = [
                e.Reduction(name=name, local=[*self.local[name, step][rank]], reduced=[*self.mean[name, step]], size=4)
                for name in PARAMETERS
            ]
            yield e.Reduced(by="DDP" if self.strategy == "ddp" else "hand", index=step + 1, gradients=gradients)
        for optimizer, names in OPTIMIZERS.items():
            yield e.Updating(
                optimizer=optimizer,
                groups=[{"lr": "0.01", "eps": "1e-08"}],
                parameters=[self._before(name, step) for name in names],
                reductions=int(self.strategy == "ddp"),
            )
            yield e.Updated(
                parameters=[
                    e.AfterUpdate(name=name, strayed=[] if name == TABLE else None, **self._after(name, step + 1))
                    for name in names
                ]
            )
        if not self.script:
            yield loss
        if not self.script and self.plan.parity and rank == 0:
            for reference in REFERENCES:
                closest = Difference(tensor=WEIGHT, error=1e-7, threshold=1e-4)
                yield Compared(reference=reference, tensors=len(PARAMETERS), differences=[closest])

    def _before(self, name, step):
        layout = "COO" if name == TABLE else "dense"
        gradient = e.Gradient(layout=layout, fingerprint=f"{name} {step}", peak=0.5, sketch=[*self.mean[name, step]])
        weights = self._after(name, step)["weights"]
        start = weights if step == 0 and self.strategy != "ddp" else None
        sketch = _sketch(name, step)
        return e.BeforeUpdate(name=name, group=0, gradient=gradient, swept=weights, start=start, sketch=sketch)

    def _after(self, name, updates):
        return {"weights": f"{name} after {updates}", "state": {"step": str(updates), "exp_avg": f"#{name} {updates}"}}

    def _finish(self):
        yield e.Final(
            parameters=[
                e.FinalParameter(
                    name=name, turn=self.steps, reached=True, optimized=True, **self._after(name, self.steps)
                )
                for name in PARAMETERS
            ]
        )
        yield e.Finished()
