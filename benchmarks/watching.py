"""What `rig watch` adds to a step: python -m benchmarks.watching [--device cuda] [CASE ...]

A bare job and a watched one are alive together, and take turns of a few steps each.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, Listener
from pathlib import Path

SCRIPT = Path(__file__).parent / "scripts/dlrm.py"
TURNS = 30


@dataclass(frozen=True)
class Case:
    tables: int = 4
    rows: int = 1_000_000
    width: int = 64
    batch: int = 1024
    hidden: int = 512
    optimizer: str = "sgd"
    ranks: int = 2
    steps: int = 4  # in a turn


TINY = Case(tables=1, rows=1000, width=16, batch=128, hidden=64, optimizer="adam", ranks=1, steps=100)
NARROW = Case(width=8)
CASES = {
    "sgd": Case(),
    "adam": Case(optimizer="adam"),
    "narrow": NARROW,
    "narrow-x10": replace(NARROW, rows=10_000_000),
    "tiny": TINY,
    "tiny-ddp": replace(TINY, ranks=2, steps=50),
}


@dataclass
class Job:
    ranks: list[Connection]
    times: list[float] = field(default_factory=list)
    memory: int = 0

    def turn(self, steps: int, extra: str = "") -> list[float]:
        for rank in self.ranks:
            rank.send((steps + 1, extra))
        answers = [rank.recv() for rank in self.ranks]
        self.memory = max(memory for _, memory in answers)
        return [max(times) for times in zip(*(times[1:] for times, _ in answers), strict=True)]  # the first is cold


@contextmanager
def started(case: Case, device: str, watched: bool) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as scratch, Listener(f"{scratch}/driver") as listener:
        launcher = ["rig", "watch", "--out", f"{scratch}/out"]
        if not watched:
            launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        sizes = [f"--{name}={value}" for name, value in vars(case).items() if name not in ("ranks", "steps")]
        script = ["--", str(SCRIPT), *sizes, f"--device={device}", f"--driver={listener.address}"]
        command = [sys.executable, "-m", *launcher, "--nproc-per-node", str(case.ranks), *script]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            job = Job([listener.accept() for _ in range(case.ranks)])
            try:
                yield job
            finally:
                for rank in job.ranks:
                    with suppress(BrokenPipeError):
                        rank.send(None)
                said = process.communicate()[1]
                if process.returncode:
                    sys.exit(said)
        if watched:
            journal = Path(scratch, "out/attempt-0/rank-0/journal.jsonl").stat().st_size
            print(f"  journal: {journal / (TURNS + 1) / (case.steps + 1):,.0f} bytes a step and rank")


def measure(name: str, device: str) -> float:
    """The seconds added to a step."""
    print(f"{name}: {(case := CASES[name])}")
    with ExitStack() as stack:
        jobs = bare, watched = [stack.enter_context(started(case, device, watched)) for watched in (False, True)]
        reading = []
        for turn in range(TURNS + 1):
            reading += bare.turn(case.steps, "read")
            for job in jobs:
                times = job.turn(case.steps)
                job.times += times if turn else []
        plain, checked = (statistics.median(job.times) for job in jobs)
        print(f"  step: {plain * 1e3:.2f} ms bare, {checked * 1e3:.2f} ms watched: {checked / plain:.2f}x")
        print(f"  merely reading the bytes: {statistics.median(reading) / plain:.2f}x")
        print(f"  peak memory of a rank: {watched.memory / bare.memory - 1:+.1%} on {bare.memory >> 10} MiB")
        if name == "sgd":
            hashing = statistics.median(bare.turn(5, "sha1")) - plain
            print(f"  SHA-1 of every weight adds {hashing * 1e3:.0f} ms: {hashing / (checked - plain):.0f}x as much")
    return checked - plain


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    options = parser.parse_args()
    added = {name: measure(name, options.device) for name in options.cases}
    if {"narrow", "narrow-x10"} <= added.keys():
        print(f"tables ten times larger: {added['narrow-x10'] / added['narrow']:.2f}x the added time")
