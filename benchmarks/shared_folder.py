"""Operations on the run's folder while a job trains: python -m benchmarks.shared_folder [--ranks N] [CASE ...]

It needs strace. Every system call that names the folder, or a descriptor in it, counts as one, `close` too.
"""

import argparse
import contextlib
import re
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict

import psutil

from benchmarks.jobs import SCRIPT, WATCH, Job, on_two_nodes, started
from rig.store.writer import HEAD_SECONDS

PAUSE = 0.6  # seconds in each step, which is long enough for every rank to record it as a pause
CASES = {
    "srun": lambda ranks: [*on_two_nodes(2 * ranks), *WATCH, SCRIPT],
    "block": lambda ranks: [*on_two_nodes(2 * ranks), "bash", "-c", _AS_RANK, sys.executable, SCRIPT, "--block", "out"],
    "local": lambda ranks: [*WATCH, "--nproc-per-node", ranks, SCRIPT],
    "fork": lambda ranks: [*WATCH, SCRIPT, "--fork", ranks],
    "limit": lambda ranks: [*on_two_nodes(2 * ranks), *WATCH, "--max-steps", 10**6, "--timeout", 300, SCRIPT],
}
_AS_RANK = 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 exec "$0" "$@"'


def is_spooling(job: Job) -> bool:
    return any(job.out.glob("attempt-0/rank-0/journal-*.bin"))


def count(job: Job, seconds: float) -> dict[str, Counter[str]]:
    """For each node, and for the judge, by system call."""
    groups: dict[str, list[int]] = defaultdict(list)
    for process in job.processes():
        with contextlib.suppress(psutil.Error):
            if process.name().startswith("python"):
                judges = "rig.launch.following" in process.cmdline()
                groups["the judge" if judges else process.environ().get("SLURMD_NODENAME", "node")].append(process.pid)
    tracers = [
        subprocess.Popen(
            ["strace", "-fyqq", "-s0", "-e", "trace=%file,%desc", "-o", job.home / name, *(f"-p{pid}" for pid in pids)]
        )
        for name, pids in groups.items()
    ]
    time.sleep(seconds)
    for tracer in tracers:
        tracer.send_signal(signal.SIGINT)
        tracer.wait()
    call = re.compile(rf"^\d+ +(\w+)\(.*{re.escape(str(job.out))}", re.MULTILINE)
    return {name: Counter(call.findall((job.home / name).read_text())) for name in sorted(groups)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--ranks", type=int, default=8, help="on each node")
    parser.add_argument("--warm-up", type=float, default=15, help="seconds from the first segment to the count")
    parser.add_argument("--seconds", type=float, default=64)
    options = parser.parse_args()
    steps = int((HEAD_SECONDS + options.warm_up + options.seconds + 15) / PAUSE)
    for case in options.cases or CASES:
        with started([*CASES[case](options.ranks), "--steps", steps, "--pause", PAUSE]) as job:
            while not is_spooling(job):
                if job.process.poll() is not None:
                    sys.exit(job.output())
                time.sleep(1)
            time.sleep(options.warm_up)
            counts = count(job, options.seconds)
            if any(job.out.glob("attempt-0/rank-*/ending.json")):
                sys.exit(f"{case} ended before the count did:\n{job.output()}")
            if job.process.wait() or "PASS" not in job.output():
                sys.exit(f"{case} exited with {job.process.returncode}:\n{job.output()}")
        for name, calls in counts.items():
            kinds = ", ".join(f"{call} {number}" for call, number in calls.most_common())
            print(f"{case:6} {name:10} {calls.total() / options.seconds:7.1f} a second   ({kinds})", flush=True)


if __name__ == "__main__":
    main()
