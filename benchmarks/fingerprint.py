"""Each kernel on one thread, against summing the same values: python -m benchmarks.fingerprint [DEVICE]"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from rig.hooks.device_meter import DeviceMeter
from rig.sparse import kernel, scan
from rig.sparse.reads import Read

ROWS, WIDTH, TOUCHED = 1 << 20, 64, 8192
ROUNDS = 9
Work = tuple[list[Read], Callable[[], object], int]  # the reads, torch's nearest equivalent, and the bytes


def cases(table: torch.Tensor) -> dict[str, Callable[[], Work]]:
    """Each call gives other rows, so that none are in the cache unless the name says so."""

    def dense(kind: str, values: torch.Tensor) -> Work:
        return [Read(kind, [values])], lambda: values.sum().item(), values.nbytes

    def gathered() -> Work:
        ids = torch.randint(ROWS, (TOUCHED,), device=table.device).sort().values
        return [Read("checked", [table], ids=ids)], lambda: table[ids].sum().item(), TOUCHED * table[0].nbytes

    def small() -> Work:
        tensors = list(table[:400].view(100, -1))
        return [Read("summary", [each]) for each in tensors], lambda: [each.sum().item() for each in tensors], 102400

    halves = table[: ROWS // 2].bfloat16()
    return {
        "hash and peak, 256 MiB": partial(dense, "summary", table),
        "sketch, 256 MiB": partial(dense, "sketch", table),
        "hash and peak, 2 MiB in cache": partial(dense, "summary", table[:TOUCHED]),
        "sketch, 2 MiB in cache": partial(dense, "sketch", table[:TOUCHED]),
        "hash and peak, bfloat16": partial(dense, "summary", halves),
        "hash and peak, rows of 1": partial(dense, "summary", table.view(-1, 1)[:ROWS]),
        "8,192 scattered rows": gathered,
        "100 tensors of 1 KiB": small,
    }


def readers(on_gpu: bool) -> dict[str, Callable[[list[Read]], object]]:
    if not on_gpu:
        return {each.name: each.measure for each in kernel.load()} | {
            "torch": lambda reads: [*map(scan.measure, reads)]
        }
    meter = DeviceMeter(real_gpus=True)
    return {"GPU": lambda reads: (meter.measure(reads), meter.fetch())}


if __name__ == "__main__":
    torch.set_num_threads(1)
    table = torch.rand(ROWS, WIDTH, device=sys.argv[1] if sys.argv[1:] else "cpu")
    columns = {"sum": None, **readers(table.is_cuda)}
    print(f"{'GB/s':32}", *(f"{name:>11}" for name in columns))
    for label, make in cases(table).items():
        speeds: dict[str, list[float]] = {name: [] for name in columns}
        for turn in range(ROUNDS):
            for name, measure in (each for each in columns.items() if turn < 2 or each[0] != "torch"):  # it is slow
                reads, summed, size = make()
                began = time.perf_counter()
                summed() if measure is None else measure(reads)
                speeds[name].append(size / (time.perf_counter() - began) / 1e9)
        print(f"{label:32}", *(f"{statistics.median_high(each):11.2f}" for each in speeds.values()), flush=True)
