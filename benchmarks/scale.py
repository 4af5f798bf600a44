"""A job with many ranks, or with many steps: python -m benchmarks.scale {ranks,steps} [NUMBER] [--tensors N] [--light]

Each has a fault on one rank, near its end. `ranks` runs on the test cluster, and needs about 0.3 GiB for each rank.
"""

import argparse
import contextlib
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.jobs import SCRIPT, WATCH, Job, on_two_nodes, started
from rig.report.model import load_report

DEFAULTS = {"ranks": 64, "steps": 200_000}
STEPS_OF_MANY_RANKS = 40
MIB = 1 << 20


class Peaks:
    def __init__(self) -> None:
        self.bytes: dict[str, int] = defaultdict(int)
        self.judge: list[int] = []  # its memory, at each look

    def look(self, job: Job) -> None:
        for name, folders in (
            ("a rank's folder", job.out.glob("attempt-0/rank-*")),
            ("a rank's spool", job.temporary.glob("rig-spool-*/*")),
        ):
            self.bytes[name] = max([self.bytes[name], *map(size, folders)])
        for process in job.processes():
            with contextlib.suppress(psutil.Error):
                command, memory = process.cmdline(), process.memory_info().rss
                if "rig.launch.following" in command:
                    self.judge.append(memory)
                elif command[: len(WATCH)] == WATCH:
                    self.bytes["a supervisor's memory"] = max(self.bytes["a supervisor's memory"], memory)


def size(folder: Path) -> int:
    total = 0
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for each in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                total += each.stat().st_size
    return total


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("many", choices=DEFAULTS)
    parser.add_argument("number", nargs="?", type=int)
    parser.add_argument("--light", action="store_true")
    parser.add_argument("--tensors", type=int, default=3)
    options = parser.parse_args()
    number, flags = options.number or DEFAULTS[options.many], ["--light"] * options.light
    if options.many == "ranks":
        ranks, steps, launcher = number, STEPS_OF_MANY_RANKS, [*on_two_nodes(number), *WATCH]
    else:
        ranks, steps, launcher = 2, number, [*WATCH, "--nproc-per-node", 2]
    rank, step = ranks - 1, steps - max(5, steps // 200)
    peaks, began = Peaks(), time.time()
    own = ["--steps", steps, "--fault", rank, step, "--tensors", options.tensors]
    own += ["--one-gloo-thread"] * (options.many == "steps")
    with started([*launcher, *flags, SCRIPT, *own]) as job:
        while job.process.poll() is None:
            peaks.look(job)
            time.sleep(1)
        if not (job.out / "report.json").exists():
            sys.exit(job.output())
        report = load_report(job.out / "report.json")
        ended = max((each.stat().st_mtime for each in job.out.glob("attempt-0/rank-*/ending.json")), default=began)
        waited, spools = (job.out / "report.json").stat().st_mtime - ended, list(job.temporary.glob("rig-spool-*"))
        output = job.output()
    print(f"{ranks} ranks, {steps:,} steps, {ended - began:.0f} s; the verdict came {waited:.1f} s after the last rank")
    print(f"planted: step {step:,}, rank {rank}\nverdict: {report.verdict}, after {report.run.steps:,} steps")
    roots = [each for each in report.findings if each.caused_by is None and each.severity != "note"]
    for each in roots:
        print(f"  {each.severity} {each.code}, step {each.step}, ranks {each.ranks}, {each.tensor}")
    for name, most in peaks.bytes.items():
        print(f"peak of {name}: {most / MIB:.1f} MiB")
    if memory := peaks.judge:
        quarters = ", ".join(f"{memory[(len(memory) - 1) * part // 4] / MIB:.0f}" for part in range(1, 5))
        print(f"the live judge's memory after each quarter: {quarters} MiB; peak {max(memory) / MIB:.0f} MiB")
    print(f"spools left: {len(spools)}")
    found = {(each.code, each.step, *each.ranks) for each in roots} == {("step.weights-differ", step, rank)}
    if not found:
        print(output[-5000:])
    return 0 if found and not spools else 1


if __name__ == "__main__":
    sys.exit(main())
