"""Speed and memory of the judge on generated journals: python -m benchmarks.judging [rate] [ranks] [shards] [steps]

The journals are those of DDP, or for `shards` of FSDP, with Adam in float32. At the last step but ten, one rank's
gradient of the smallest tensor is off by a factor, and the judge must name it. The checks see a job's first 64 steps in
full, so these steps have one tensor here; the cost of such a step with all tensors is measured apart.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from rig.checks import judge, saved
from rig.checks.evaluation import Evaluation
from rig.checks.registry import BUILT_IN
from rig.launch import following
from rig.store import events as e
from rig.store import lines, packer, segments, templates
from rig.store.folder import RunFolder, encode
from rig.store.records import WATCH, Ending, Plan
from rig.store.run import StoredRun
from rig.store.writer import JournalWriter

FIRST = 66


@dataclass(frozen=True)
class Shape:
    ranks: int
    tensors: int
    steps: int  # after the first
    sharded: bool = False

    @property
    def names(self) -> list[str]:
        return [f"layers.{number}.weight" for number in range(self.tensors)]

    @property
    def fault(self) -> int:
        return FIRST + self.steps - 10


def digest(*key: object) -> str:
    return xxh3_64_hexdigest(repr(key).encode())


def step_events(shape: Shape, step: int, rank: int) -> list[e.Event]:
    """Even and odd ranks have opposite deviations from the mean gradient."""
    names = shape.names if step >= FIRST else shape.names[:1]
    sizes = np.geomspace(1, 1e-3, len(names))[:, None]
    mean, deviation = np.random.default_rng(step).normal(size=(2, len(names), 4)) * sizes
    local = mean + deviation * (-1) ** rank
    local[-1] *= 1 + shape.ranks / 100 * (step == shape.fault and rank == 1)  # the mean is then off by about 1%
    local, mean = (np.hstack([each, sizes]).astype(np.float32).tolist() for each in (local, mean))
    gradients = [
        e.Reduction(name=name, local=own, reduced=reduced, size=4096)
        for name, own, reduced in zip(names, local, mean, strict=True)
    ]
    before = [
        e.BeforeUpdate(
            name=name, group=0, swept=digest(name, step), gradient=e.Gradient(fingerprint=digest(step, name), peak=0.5)
        )
        for name in names
    ]
    after = [
        e.AfterUpdate(
            name=name,
            weights=digest(name, step + 1),
            state={"step": str(step + 1), **{key: "#" + digest(key, name, step) for key in ("exp_avg", "exp_avg_sq")}},
        )
        for name in names
    ]
    events = [
        e.Fed(inputs=digest(step, rank), generators=digest(step, rank, 1), random=True),
        e.Inspected(),
        e.Phase(name="backward"),
        e.Loss(value=1 / (step + 1)),
        e.Reduced(by="DDP", index=step, gradients=gradients),
        e.Updating(optimizer="Adam", groups=[{"lr": repr(0.5 / (step + 1))}], parameters=before, reductions=1),
        e.Updated(parameters=after),
    ]
    if shape.sharded:
        for each in gradients:
            each.reduced = np.float32(np.array(each.reduced) / [*[shape.ranks] * 4, shape.ranks**0.5]).tolist()
            each.reduced_part = str(rank)
        rescaled = [e.Reduction(name=g.name, local=g.reduced, reduced=g.reduced, size=4096) for g in gradients]
        reduced = e.Reduced(by="FSDP", index=1, gradients=gradients)
        events[4:5] = e.Packed(group=digest("all"), names=names), reduced, e.Rescaled(gradients=rescaled)
    for event in events:
        event.step, event.time = step, float(step)
    return events


def records(shape: Shape, rank: int, rows: dict[tuple[int, int], bytes]) -> Iterator[bytes]:
    """`rows` has those of ranks 2 and 3, which other ranks repeat with their own batches."""
    encoder, size, last = segments.Encoder(segments.seed("run", rank)), 0, FIRST + shape.steps
    for step in range(last):
        if size and step != FIRST and (step, rank) != (shape.fault, 1):
            if (key := (step, rank % 2)) not in rows or shape.ranks == 2:
                rows[key] = templates.split(step_events(shape, step, 2 + rank % 2))[1]
            row = rows[key] if shape.ranks > 2 else rows.pop(key)
            record = encoder.row(step, step, bytes.fromhex(digest(step, rank) + digest(step, rank, 1)) + row[16:])
        else:
            record = encoder.step(step, step_events(shape, step, rank))
        yield record
        if (size := size + len(record)) >= packer.SEGMENT_BYTES:
            yield from (encoder.end(), b"")
            encoder, size = segments.Encoder(segments.seed("run", rank)), 0


def generate(shape: Shape, folder: RunFolder) -> None:
    folder.claim(Plan(run_id="run", name="run", ranks=shape.ranks, strategy=WATCH, world_size=shape.ranks, device=""))
    tensors = [
        e.TensorInfo(name=n, role="parameter", shape=(64, 64), dtype="float32", device="cpu") for n in shape.names
    ]
    rows: dict[tuple[int, int], bytes] = {}
    for rank in range(shape.ranks):
        (own := folder.rank(0, rank)).path.mkdir(parents=True)
        writer = JournalWriter(own.journal, "run", rank, e.ALGORITHM)
        writer.write(e.Started(torch="", device=None, emulated=False))
        everyone = (*range(shape.ranks),)
        if shape.sharded:
            boxes = dict.fromkeys(shape.names, (((rank, rank + 1),), ((0, 64),)))
            sharding = e.Sharding(by="FSDP", ranks=everyone, replicas=(rank,), boxes=boxes)
            writer.write(e.Slicing(ranks=everyone, fingerprint=digest("weights")))
            writer.write(e.Inventory(tensors=tensors, shardings=[sharding]))
        else:
            writer.write(e.Inventory(tensors=tensors))
            writer.write(e.Wrapping(wrapper="DistributedDataParallel", carried=shape.names, ranks=everyone))
        writer.close()
        own.journal.write_bytes(own.journal.read_bytes() + lines.continued(5))
        segment, parts = 0, []
        for record in records(shape, rank, rows):
            parts.append(record)
            if not record:
                own.segment(segment).write_bytes(b"".join(parts))
                segment, parts = segment + 1, []
        own.segment(segment).write_bytes(b"".join(parts))
        last = FIRST + shape.steps
        own.tail.write_bytes(segments.Encoder(segments.seed("run", rank)).step(last, [e.Finished(step=last - 1)]))
        own.ending.write_bytes(encode(Ending(run_id="run", cause="itself", status=0, time=last)))


@dataclass
class Result:
    repeating: float = 0.0  # seconds for the steps that the checks did not see
    computing: float = 0.0  # the part of them in user mode, and so without reading the files
    repeated: int = 0
    full: float = 0.0  # and for those with all tensors that they saw
    seen: int = 0
    total: float = 0.0
    saving: float = 0.0
    memory: int = 0  # MiB


def timed(shape: Shape, folder: RunFolder) -> Result:
    following.collect_garbage_rarely()  # as the live judge does
    run, result = StoredRun.open(folder), Result()
    evaluation, began = Evaluation(run, BUILT_IN), time.perf_counter()
    clock, user = began, os.times().user
    for _ in evaluation.advance(run.journals()):
        spent, clock = time.perf_counter() - clock, time.perf_counter()
        computed, user = os.times().user - user, os.times().user
        if evaluation.repeated > result.repeated:
            result.computing += computed
            result.repeating, result.repeated = result.repeating + spent, evaluation.repeated
        elif evaluation.progress.last >= FIRST:
            result.full += spent
    result.seen = shape.steps - result.repeated
    result.total, result.memory = clock - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    saved.save(evaluation, BUILT_IN)
    result.saving = time.perf_counter() - clock
    found = [(each.code, each.step, each.tensor) for each in judge.judge(run).findings]
    assert found == [("reduction.not-the-mean", shape.fault, shape.names[-1])], found
    return result


def measure(shape: Shape) -> Result:
    # A fresh process for each part, so that none inherits another's peak of memory.
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool:
        pool.apply(generate, (shape, folder := RunFolder(Path(scratch))))
        result = pool.apply(timed, (shape, folder))
    print(
        f"{shape.ranks:,} ranks x {shape.tensors} tensors x {shape.steps:,} steps: {result.total:.1f} s in all, "
        f"{result.memory} MiB\n  {result.repeated:,} repeat: {result.repeated / result.repeating:,.0f} a second, "
        f"and {result.repeated / result.computing:,.0f} without the time to read the files"
        f"\n  {result.seen} that the checks saw: {result.full / result.seen:.3g} s each"
        f"\n  saving the state: {result.saving:.2g} s",
        flush=True,
    )
    return result


CASES = {
    "rate": [Shape(128, 100, 700), Shape(1024, 100, 700)],
    "ranks": [Shape(256, 4, 500), Shape(4096, 4, 500)],
    "shards": [Shape(128, 10, 300, sharded=True), Shape(512, 10, 300, sharded=True)],
    "steps": [Shape(2, 4, 20_000), Shape(2, 4, 200_000)],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    if unknown := set(names := parser.parse_args().cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    for name in names:
        first, *others = map(measure, CASES[name])
        for other in others:
            print(f"{other.total / first.total:.1f}x the time, and {other.memory / first.memory:.2f}x the memory")
