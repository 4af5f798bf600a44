"""False alarms and caught faults of the parity family: `python -m benchmarks.parity [--steps N] [WORKLOAD ...]`.

Each cell is one DDP run on the CPU. Faults are injected at seeded steps between the healthy ones. References restart
from the run's own state, so every step is a trial of its own, and each is read from the journal.
"""

import argparse
import itertools
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from hydra.utils import get_class

import rig
from rig.store.folder import RunFolder
from rig.store.measurements import Compared
from rig.store.reader import Journal

WORKLOADS = {
    "dlrm": "rig.workloads.dlrm.Dlrm",
    "empty_bags": "rig.workloads.empty_bags.EmptyBags",
    "skipgram": "rig.workloads.skipgram.SkipGram",
    "duplicate_indices": "rig.workloads.duplicate_indices.DuplicateIndices",
    "spmm": "rig.workloads.spmm.Spmm",
    "gcn": "rig.workloads.gcn.Gcn",
    "knowledge_graph": "examples.knowledge_graph.Triples",
    "graph_convolution": "examples.graph_convolution.KarateGcn",
    "trees": "rig.workloads.trees.Trees",
    "sequence_model": "examples.sequence_model.Reversal",
}
BAR = (0.01, "row", "sample")
SCALES = (0.0003, 0.001, 0.003, 0.02, 0.04, 0.08)


class Injecting:
    """Hooks that `wrap` adds are part of what is under test, so the references lack them."""

    def batch(self, step, rank, world_size):
        self.fault, self.choice = self.faults.get(step), random.Random(step).random()
        batch = super().batch(step, rank, world_size)
        # torch has no CSR product in bf16 on a CPU, so there the GCN takes its adjacency as a list of edges.
        return (batch[0], self.graph.edge_index, *batch[2:]) if self.edge_list else batch

    def wrap(self, model):
        wrapped, self.group = super().wrap(model), dist.new_group(backend="gloo")
        next(each for each in model.parameters() if each.dim() == 2).register_hook(self.spoil_gradient)
        wrapped.register_forward_hook(self.spoil_output)
        return wrapped

    def spoil_gradient(self, gradient):
        if self.fault != "row":
            return gradient * (1 + self.fault) if isinstance(self.fault, float) else None
        used = gradient.to_dense().flatten(1).any(1).float()
        dist.all_reduce(used, group=self.group)
        row = self.pick(used)
        if not gradient.is_sparse:
            return gradient.index_fill(0, row, 0)
        kept = gradient._indices()[0] != row
        return torch.sparse_coo_tensor(gradient._indices()[:, kept], gradient._values()[kept], gradient.shape)

    def spoil_output(self, wrapper, inputs, output):
        def drop(gradient):
            used = gradient.transpose(0, self.batch_dim).reshape(gradient.shape[self.batch_dim], -1).any(1)
            return gradient.index_fill(self.batch_dim, self.pick(used), 0)

        if self.fault == "sample" and dist.get_rank() == dist.get_world_size() - 1:
            output.register_hook(drop)

    def pick(self, used):
        places = used.nonzero()
        return places[int(self.choice * len(places))] if len(places) else places[:0, 0]


@dataclass
class Cell:
    compared: int  # healthy steps that shard replay compared
    false_alarms: list[str]
    caught: dict[object, list[bool]]
    closest: float  # the largest healthy error, as a share of its threshold
    misses: list[str]  # of the bar's faults, each with how far it moved the gradient

    @property
    def smallest_scale(self):
        """The smallest from which on every injected scale was caught."""
        scales = sorted((each for each in self.caught if isinstance(each, float)), reverse=True)
        return min(itertools.takewhile(lambda scale: all(self.caught[scale]), scales), default=None)


def measure(name, ranks, dtype, steps, faults, seed=0):
    """`steps` healthy steps, and one more for each of `faults`."""
    total = max(steps + len(faults), 3 * len(faults) + 1)
    # At every third step `empty_bags` has ids on all ranks.
    planned = dict(zip(random.Random(seed).sample(range(3, total, 3), len(faults)), faults, strict=True))
    workload = type(name, (Injecting, get_class(WORKLOADS[name])), {})()
    workload.faults, workload.edge_list = planned, (name, dtype) == ("graph_convolution", "bf16")
    with tempfile.TemporaryDirectory() as out:
        report = rig.run(workload, world_size=ranks, dtype=dtype, steps=total, seed=seed, device="cpu", out=out)
        journal = Journal(RunFolder(Path(out)).rank(0, 0).journal, report.run.id, 0)
        results = [event for event in journal if isinstance(event, Compared)]
    if report.checks["run"].status != "passed":
        raise RuntimeError(str(report))
    alarms = {event.step for event in results if any(each.exceeds for each in event.differences)}
    healthy = [event for event in results if event.step not in planned]
    wrong = [f"step {step}" for step in sorted(alarms - planned.keys())]
    wrong += [each.code for each in report.findings if each.severity != "note" and each.step not in planned]
    caught = {fault: [step in alarms for step, own in planned.items() if own == fault] for fault in faults}
    shares = (each.error / each.threshold for event in healthy for each in event.differences if each.threshold)
    replays = {event.step: event.differences for event in results if event.reference == "shard replay"}
    misses = [
        f"missed {fault} at step {step}: error {each.error:.1e}, threshold {each.threshold:.1e}"
        for step, fault in sorted(planned.items())
        if fault in BAR and step not in alarms
        for each in replays.get(step, ())
    ]
    return Cell(len(replays.keys() - planned.keys()), wrong, caught, max(shares), misses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--dtypes", nargs="+", default=["fp32", "bf16"])
    flags, failed = parser.parse_args(), False
    if unknown := set(flags.workloads) - WORKLOADS.keys():
        parser.error(f"no such workload: {', '.join(unknown)}")
    print("workload           dtype ranks compared alarms closest 1%  row sample smallest scale")
    for name, dtype, ranks in itertools.product(flags.workloads or WORKLOADS, flags.dtypes, flags.ranks):
        if (name, dtype) == ("duplicate_indices", "bf16"):  # a known fault: its sums stop at 256
            continue
        cell = measure(name, ranks, dtype, flags.steps, [*BAR * 3, *SCALES], flags.seed)
        hits = " ".join(f"{sum(cell.caught[fault])}/3" for fault in BAR)
        smallest = "none" if cell.smallest_scale is None else f"{cell.smallest_scale:.2%}"
        figures = f"{ranks:>5} {cell.compared:>8} {len(cell.false_alarms):>6} {cell.closest:>7.2f} {hits}    {smallest}"
        print(f"{name:<18} {dtype:<5} {figures}", *cell.false_alarms[:5], flush=True)
        failed |= bool(cell.false_alarms)
        if (dtype == "fp32" or ranks == 2) and not all(all(cell.caught[fault]) for fault in BAR):
            print(*(f"  {each}" for each in cell.misses), sep="\n", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
