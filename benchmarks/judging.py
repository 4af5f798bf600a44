"""Time and memory of judging long journals, against ones with a tenth of the steps: python -m benchmarks.judging

The journals repeat the second step of a real two-rank run, for every rank and step.
"""

import multiprocessing
import resource
import shutil
import tempfile
import time
from pathlib import Path

import msgspec

from rig.checks import judge
from rig.store.events import Event, Finished, Header, Reduced, Wrapping
from rig.store.folder import RunFolder, encode
from rig.store.reader import Journal
from rig.store.run import StoredRun, load_plan

SHAPES = [(256, 200, 100), (2, 200_000, 4)]  # ranks, steps, tensors
_MARK = 987_654_321


def record(tensors: int, out: Path) -> RunFolder:
    import torch

    import rig

    class Layers(rig.Workload):
        def model(self):
            return torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(tensors))).apply(
                lambda module: [torch.nn.init.orthogonal_(each) for each in module.parameters(recurse=False)]
            )

        def optimizers(self, model):
            return torch.optim.SGD(model.parameters(), lr=1e-4)

        def batch(self, step, rank, world_size):
            return torch.rand(8, 4, generator=torch.Generator().manual_seed(step))[rank::world_size]

        def loss(self, model, batch):
            return model(batch).square().mean()

    rig.run(Layers(), device="cpu", steps=3, parity=False, out=out).raise_on_failure()
    return RunFolder(out)


def generate(real: RunFolder, folder: RunFolder, ranks: int, steps: int) -> None:
    """Even ranks copy rank 0, and odd ones rank 1, so the mean of their gradients stays the same."""
    plan = msgspec.structs.replace(load_plan(real), ranks=ranks, world_size=ranks)
    folder.claim(plan)
    for rank in range(ranks):
        source, own = real.rank(0, rank % 2), folder.rank(0, rank)
        journal = Journal(source.journal, plan.run_id, rank % 2)
        first, middle, last = (_lines([each for each in journal if each.step == n], ranks) for n in range(3))
        own.path.mkdir(parents=True)
        shutil.copy(source.ending, own.ending)
        with own.journal.open("wb") as file:
            header = Header(format=1, run_id=plan.run_id, rank=rank, fingerprint=journal.algorithm or "")
            file.write(encode(header).replace(b"\n", b"") + b"\n")
            for step, lines in enumerate([first, *[middle] * (steps - 2), last]):
                file.write(lines.replace(str(_MARK).encode() + b",", f"{step},".encode()))


def _lines(events: list[Event], ranks: int) -> bytes:
    for event in events:
        event.step = _MARK
        if isinstance(event, Reduced):
            event.index = _MARK
        elif isinstance(event, Finished):
            event.line = None
        elif isinstance(event, Wrapping):
            event.ranks = tuple(range(ranks))
    return b"".join(msgspec.json.encode(event) + b"\n" for event in events)


def timed(folder: RunFolder) -> tuple[float, int]:
    """CPU seconds, and the most MiB."""
    began = time.process_time()
    report = judge.judge(StoredRun.open(folder))
    assert (report.verdict, report.checks["reduction"].status) == ("pass", "passed"), str(report)
    return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


if __name__ == "__main__":
    # A fresh process for each part, so that none inherits another's peak of memory.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for ranks, steps, tensors in SHAPES:
            with tempfile.TemporaryDirectory() as scratch:
                real, results = pool.apply(record, (tensors, Path(scratch, "real"))), []
                for length in (steps // 10, steps):
                    generate(real, folder := RunFolder(Path(scratch, str(length))), ranks, length)
                    results.append(pool.apply(timed, (folder,)))
            (short, little), (long, much) = results
            print(
                f"{ranks} ranks x {steps:,} steps x {tensors} tensors: {long:.1f} s and {much} MiB; "
                f"{long / short:.1f}x the time and {much / little:.2f}x the memory of a tenth of the steps",
                flush=True,
            )
