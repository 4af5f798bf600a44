"""What `rig watch` adds to the mean step: python -m benchmarks.watching [--device cuda] [--turns N] [CASE ...]

A bare job and the watched ones are alive together, and take turns of a few steps each, in shuffled order. A job's
launcher and supervisor are suspended between its turns, so that their work slows no other job.
"""

import argparse
import os
import random
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from rig.store.lines import CONTINUED
from rig.store.reader import tail
from rig.store.writer import HEAD_SECONDS

SCRIPTS = Path(__file__).parent / "scripts"
MODES = {"default": [], "light": ["--light"]}
HASHED_TURNS = 3
WARM_UP = 17  # steps: light mode reads the first ones whole


@dataclass(frozen=True)
class Case:
    script: str
    kind: str
    sizes: dict[str, int]
    steps: int  # in a turn
    ranks: int = 2


DLRM = {"tables": 4, "rows": 1_000_000, "width": 64, "batch": 1024, "hidden": 512}
TINY = {"tables": 1, "rows": 1000, "width": 16, "batch": 128, "hidden": 64}
# 3.4M weights and 256 tokens a rank and step: the ratio of GPT-2's 124M weights to 9 sequences of 1,024.
TRANSFORMER = {"layers": 12, "width": 128, "vocabulary": 4096, "batch": 2, "length": 128}
CASES = {
    "sgd": Case("dlrm", "sgd", DLRM, steps=4),
    "adam": Case("dlrm", "adam", DLRM | {"rows": 250_000}, steps=3),  # six ranks hold the tables and two moments each
    "tiny": Case("dlrm", "adam", TINY, steps=100, ranks=1),
    "tiny-ddp": Case("dlrm", "adam", TINY, steps=30),
    "ddp": Case("transformer", "ddp", TRANSFORMER, steps=2),
    "fsdp2": Case("transformer", "fsdp2", TRANSFORMER, steps=2),
    "torchrec": Case("dlrm", "torchrec", DLRM, steps=8),
}
# Run only when named. The time that the rig adds should be the same for both.
GROWTH = {
    "narrow": Case("dlrm", "sgd", DLRM | {"width": 8}, steps=4),
    "narrow-10x": Case("dlrm", "sgd", DLRM | {"width": 8, "rows": 10_000_000}, steps=4),
}


@dataclass
class Job:
    process: psutil.Popen
    listener: socket.socket
    out: Path
    ranks: list[Connection] = field(default_factory=list)
    others: list[psutil.Process] = field(default_factory=list)  # its processes that are no ranks
    turns: list[float] = field(default_factory=list)  # the mean step of each
    memory: int = 0

    def connect(self, ranks: int) -> None:
        while len(self.ranks) < ranks:
            if wait([self.listener], 1):
                self.ranks.append(Connection(self.listener.accept()[0].detach()))
            elif self.process.poll() is not None:
                raise EOFError("the job ended before it trained")
        pids = {rank.recv() for rank in self.ranks}
        self.others = [each for each in (self.process, *self.process.children(recursive=True)) if each.pid not in pids]

    def turn(self, steps: int, hashing: bool = False) -> float:
        """The mean time of a step. One more comes first and is not timed, since it finds the caches cold."""
        self.resume()
        for rank in self.ranks:
            rank.send((steps + 1, hashing))
        answers = [rank.recv() for rank in self.ranks]
        for each in self.others:
            each.suspend()
        self.memory = max(memory for _, memory in answers)
        return statistics.fmean(each for times, _ in answers for each in times[1:])

    def resume(self) -> None:
        for each in self.others:
            with suppress(psutil.NoSuchProcess):
                each.resume()

    def is_spooling(self) -> bool:
        return all(tail(each, 200).endswith(CONTINUED) for each in self.out.glob("attempt-0/rank-*/journal.jsonl"))

    def totals(self) -> tuple[float, int]:
        """So far: the CPU seconds outside the ranks, and the bytes in rank 0's folder."""
        files = (each for each in self.out.glob("attempt-0/rank-0/**/*") if each.is_file())
        return sum(sum(each.cpu_times()[:2]) for each in self.others), sum(each.stat().st_size for each in files)


@contextmanager
def started(case: Case, device: str, flags: list[str] | None) -> Iterator[Job]:
    """Without `flags`, the job is bare. The folder of a job that fails is kept."""
    with ExitStack() as removal, socket.socket(socket.AF_UNIX) as listener:
        scratch = Path(tempfile.mkdtemp(prefix="watching-"))
        removal.callback(shutil.rmtree, scratch)
        listener.bind(f"{scratch}/driver")
        listener.listen()
        launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        if flags is not None:
            launcher = ["rig", "watch", *flags, "--out", f"{scratch}/out"]
        given = {**case.sizes, "kind": case.kind, "device": device, "driver": scratch / "driver"}
        script = [f"{SCRIPTS / case.script}.py", *(f"--{name}={value}" for name, value in given.items())]
        command = [sys.executable, "-m", *launcher, "--nproc-per-node", str(case.ranks), "--", *script]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with (scratch / "output").open("w") as log:
            process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        job = Job(process, listener, scratch / "out")
        try:
            yield job
        finally:
            job.resume()
            for rank in job.ranks:
                with suppress(ConnectionError):
                    rank.send(None)
            if unconnected := len(job.ranks) < case.ranks and process.poll() is None:  # another job has failed
                process.terminate()
            if (status := process.wait()) and not unconnected:
                removal.pop_all()
                print((scratch / "output").read_text(), shlex.join(command), sep="\n", file=sys.stderr)
                print(f"It ended with {status}. Its files are in {scratch}.", file=sys.stderr)
                sys.exit(1)


def measure(case: Case, device: str, modes: list[str], turns: int) -> None:
    with ExitStack() as stack:
        jobs = {mode: stack.enter_context(started(case, device, MODES.get(mode))) for mode in ("bare", *modes)}
        for job in jobs.values():
            job.connect(case.ranks)
        head_ends = time.monotonic() + HEAD_SECONDS
        for job in jobs.values():
            job.turn(WARM_UP)
        # A job's first half minute costs a little more, since each event is written to the run's folder by a thread.
        while time.monotonic() < head_ends and not all(jobs[mode].is_spooling() for mode in modes):
            for job in jobs.values():
                job.turn(case.steps)
        before, order = {mode: job.totals() for mode, job in jobs.items()}, random.Random(0)
        for _ in range(turns):
            for job in order.sample(list(jobs.values()), len(jobs)):
                job.turns.append(job.turn(case.steps))
        bare, steps = jobs["bare"], turns * (case.steps + 1)
        print(f"  {'':8}{'mean step':>12}{'ratio':>16}{'other CPU a step':>18}{'peak memory':>14}{'disk a step':>14}")
        for mode, job in jobs.items():
            seconds, size = ((now - then) / steps for now, then in zip(job.totals(), before[mode], strict=True))
            step, ratio = statistics.fmean(job.turns), "" if job is bare else compare(job.turns, bare.turns)
            costs = f"{seconds * 1e3:15.2f} ms{job.memory >> 10:10} MiB{size:12,.0f} B"
            print(f"  {mode:8}{step * 1e3:9.2f} ms{ratio:>16}{costs}")
        pairs = [(bare.turn(case.steps // 4 + 1, True), bare.turn(case.steps)) for _ in range(HASHED_TURNS)]
        hashed, plain = map(list, zip(*pairs, strict=True))
        print(f"  {'SHA-1':8}{statistics.fmean(hashed) * 1e3:9.2f} ms{compare(hashed, plain):>16}", flush=True)


def compare(turns: list[float], bare: list[float]) -> str:
    """The ratio of the means, and its standard error."""
    ratio = sum(turns) / sum(bare)
    spread = statistics.stdev(own - ratio * other for own, other in zip(turns, bare, strict=True))
    return f"{ratio:.2f}x ± {spread / len(bare) ** 0.5 / statistics.fmean(bare):.2f}"


if __name__ == "__main__":
    known = CASES | GROWTH
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=16)
    parser.add_argument("--only", choices=MODES, help="watch in this mode alone")
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(known))
    options = parser.parse_args()
    if unknown := set(options.cases) - known.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if options.turns < 2:
        parser.error("--turns must be at least 2")
    for name in options.cases:
        print(f"{name}: {known[name]}", flush=True)
        measure(known[name], options.device, [options.only] if options.only else list(MODES), options.turns)
