"""The time and memory of `rig check`, against the same steps under torchrun: python -m benchmarks.check

It trains distilgpt2 with Hugging Face's Trainer on two CPU ranks, and downloads that model before it measures.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

SCRIPT = Path(__file__).parent / "scripts/language_model.py"
MODEL = "distilbert/distilgpt2"
MOST_TIME, MOST_MEMORY = 5.0, 3.0
OFFLINE = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
SAMPLE_SECONDS = 0.25  # the kernel walks a process's page tables to report its PSS


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    memory: int

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s, {self.cpu_seconds:6.1f} s of CPU, {self.memory / 2**30:5.2f} GiB"


def measure(command: list[str]) -> Cost:
    """Memory is the peak of the process tree's PSS, plus the growth of the machine's tmpfs and shared memory."""
    environment = {**os.environ, **OFFLINE}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        shared, peak, cpu, began = psutil.virtual_memory().shared, 0, {}, time.monotonic()
        with psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as process:
            while process.poll() is None:
                memory = max(0, psutil.virtual_memory().shared - shared)
                for each in (process, *process.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it is exiting
                        cpu[each] = sum(each.cpu_times()[:2])
                        memory += each.memory_full_info().pss
                peak = max(peak, memory)
                time.sleep(SAMPLE_SECONDS)
        cost = Cost(time.monotonic() - began, sum(cpu.values()), peak)
        if process.returncode:  # `rig check` exits 0 only if it compared the ranks with one process
            log.seek(0)
            sys.exit(f"{log.read()}\n{subprocess.list2cmdline(command)} exited with {process.returncode}.")
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a rank's micro-batch")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--accumulation", type=int, default=1, help="above 1, `rig check` makes one more run")
    flags = parser.parse_args()
    model = snapshot_download(MODEL, allow_patterns=["config.json", "generation_config.json", "model.safetensors"])
    script = [str(SCRIPT), model, *(f"--{name}={value}" for name, value in vars(flags).items())]
    # A first import compiles and reads its files, which would slow down only the unchecked run.
    subprocess.run([sys.executable, str(SCRIPT), "--help"], check=True, stdout=subprocess.DEVNULL)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    plain = measure([*torchrun, "--nproc-per-node", "2", "--", *script])
    print(f"unchecked: {plain}", flush=True)
    check = [sys.executable, "-m", "rig", "check", "--max-steps", str(flags.steps)]
    checked = measure([*check, "--nproc-per-node", "2", "--", *script])
    print(f"rig check: {checked}")
    seconds, memory = checked.seconds / plain.seconds, checked.memory / plain.memory
    print(f"time: {seconds:.2f}x (at most {MOST_TIME:g}x); CPU time: {checked.cpu_seconds / plain.cpu_seconds:.2f}x")
    print(f"memory: {memory:.2f}x (at most {MOST_MEMORY:g}x)")
    return int(seconds > MOST_TIME or memory > MOST_MEMORY)


if __name__ == "__main__":
    sys.exit(main())
