"""What `rig watch` adds to a step: python -m benchmarks.watching [--device cuda] [CASE ...]

A bare job and a watched one are alive together, and take turns of a few steps each.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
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
CASES = {  # those under one name take turns with each other too
    "sgd": (Case(),),
    "adam": (Case(optimizer="adam"),),
    "growth": (NARROW, replace(NARROW, rows=10_000_000)),
    "tiny": (TINY,),
    "tiny-ddp": (replace(TINY, ranks=2, steps=50),),
}


@dataclass
class Job:
    ranks: list[Connection]
    times: list[float] = field(default_factory=list)
    reading: list[float] = field(default_factory=list)  # steps that also read the bytes which a check must
    memory: int = 0

    def turn(self, steps: int, extra: str = "") -> list[float]:
        for rank in self.ranks:
            rank.send((steps + 1, extra))
        answers = [rank.recv() for rank in self.ranks]
        self.memory = max(memory for _, memory in answers)
        return [max(times) for times in zip(*(times[1:] for times, _ in answers), strict=True)]  # the first is cold


@contextmanager
def started(case: Case, device: str, watched: bool) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as scratch, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{scratch}/driver")
        listener.listen()
        launcher = ["rig", "watch", "--out", f"{scratch}/out"]
        if not watched:
            launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        sizes = [f"--{name}={value}" for name, value in vars(case).items() if name not in ("ranks", "steps")]
        script = ["--", str(SCRIPT), *sizes, f"--device={device}", f"--driver={scratch}/driver"]
        command = [sys.executable, "-m", *launcher, "--nproc-per-node", str(case.ranks), *script]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        log, job = Path(scratch, "stderr"), Job([])
        with log.open("w") as errors, subprocess.Popen(command, env=environment, stderr=errors) as process:
            try:
                while len(job.ranks) < case.ranks:
                    if wait([listener], 1):
                        job.ranks.append(Connection(listener.accept()[0].detach()))
                    elif process.poll() is not None:
                        sys.exit("The job ended before it trained.")
                yield job
            finally:
                for rank in job.ranks:
                    with suppress(BrokenPipeError):
                        rank.send(None)
                if process.wait():
                    sys.exit(log.read_text())
        if watched:
            journal = Path(scratch, "out/attempt-0/rank-0/journal.jsonl").stat().st_size
            print(f"  journal: {journal / (TURNS + 1) / (case.steps + 1):,.0f} bytes a step and rank")


def measure(cases: tuple[Case, ...], device: str, sha1: bool) -> None:
    with ExitStack() as stack:
        pairs = [[stack.enter_context(started(case, device, watched)) for watched in (False, True)] for case in cases]
        for turn in range(TURNS + 1):
            for case, (bare, watched) in zip(cases, pairs, strict=True):
                bare.reading += bare.turn(case.steps, "read")
                for job in (bare, watched):
                    times = job.turn(case.steps)
                    job.times += times if turn else []
        added = [describe(case, bare, watched) for case, (bare, watched) in zip(cases, pairs, strict=True)]
        if sha1:
            bare = pairs[0][0]
            hashing = statistics.median(bare.turn(5, "sha1")) - statistics.median(bare.times)
            print(f"  SHA-1 of every weight adds {hashing * 1e3:.0f} ms: {hashing / added[0]:.0f}x as much")
        if len(added) == 2:
            print(f"  the second adds {added[1] / added[0]:.2f}x as much time as the first")


def describe(case: Case, bare: Job, watched: Job) -> float:
    """Returns the seconds added to a step."""
    plain, checked = statistics.median(bare.times), statistics.median(watched.times)
    print(f"  {case}")
    print(f"  step: {plain * 1e3:.2f} ms bare, {checked * 1e3:.2f} ms watched: {checked / plain:.2f}x")
    print(f"  merely reading the bytes: {statistics.median(bare.reading) / plain:.2f}x")
    print(f"  peak memory of a rank: {watched.memory / bare.memory - 1:+.1%} on {bare.memory >> 10} MiB")
    return checked - plain


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    for name in options.cases:
        print(name)
        measure(CASES[name], options.device, sha1=name == "sgd")
