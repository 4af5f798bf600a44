"""Healthy runs in a row, none of which may fail or leave a process: python -m benchmarks.soak [RUNS]"""

import itertools
import sys
import tempfile

import psutil

import rig

SCENARIOS = ("spmm_ddp", "spmm_dp", "dlrm_ddp", "empty_bags", "gcn_ddp")

if __name__ == "__main__":
    runs, flakes = int(sys.argv[1]) if sys.argv[1:] else 200, 0
    for seed, scenario in zip(range(runs), itertools.cycle(SCENARIOS)):
        with tempfile.TemporaryDirectory() as out:
            report = rig.run(scenario=scenario, seed=seed, steps=4, out=out)
        left = [each for server in psutil.Process().children() for each in server.children()]
        if report.verdict != "pass" or left:
            flakes += 1
            print(report, left)
    print(f"{runs} runs, {flakes} flakes")
    sys.exit(bool(flakes))
