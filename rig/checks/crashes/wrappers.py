"""Crashes in which DataParallel, DDP or the back end cannot carry something."""

from collections.abc import Iterator

from rig.checks.crashes.scene import Scene
from rig.checks.ledger import Draft
from rig.checks.ranks import dissent
from rig.report.wording import listed, numbered


def _uncarried_layout(scene: Scene) -> Iterator[Draft]:
    copying = r"DistributedDataParallel\.(__init__|_sync_buffers)|DataParallel\.replicate"
    if (wrapping := scene.state.wrapping) is None or not scene.within(copying) or not scene.says("sparse|strided"):
        return
    for tensor in scene.tensors:
        if tensor.name not in wrapping.carried or tensor.layout == "dense":
            continue
        if tensor.role == "parameter" or tensor.layout != "COO" or scene.ddp_ranks:
            message = f"{tensor.name} is a {tensor.layout} {tensor.role}, which {wrapping.wrapper} cannot copy."
            case = "Under DDP" if scene.ddp_ranks and tensor.role == "buffer" else None
            yield Draft(f"placement.sparse-{tensor.role}", message, tensor.name, case=case)


def _sparse_parameter(scene: Scene) -> Iterator[Draft]:
    """Without a wrapper too, optimizers, autograd and `.to()` fail on most sparse parameters."""
    if not (scene.in_backward or scene.state.updating or scene.within(r"Optimizer\..*|\w+\.__init__|Module\._apply")):
        return
    for tensor in scene.tensors:
        if tensor.role == "parameter" and tensor.layout != "dense":
            named = scene.says(f"sparse ?{tensor.layout}")
            if named or (tensor in scene.operands and scene.says("sparse|memory format|layout")):
                message = f"{tensor.name} is a {tensor.layout} parameter, which torch cannot train here."
                yield Draft("placement.sparse-parameter", message, tensor.name)


def _sparse_input(scene: Scene) -> Iterator[Draft]:
    sparse = [tensor for tensor in scene.operands if tensor.layout != "dense" and tensor.role == "other"]
    for method, verb, side in (("scatter", "split", "input"), ("gather", "join", "output")):
        if sparse and scene.within(rf"DataParallel\.{method}"):
            tensor = sparse[0]
            message = f"DataParallel cannot {verb} the {tensor.layout} {side} of shape {list(tensor.shape)}."
            yield Draft("placement.sparse-input", message, tensor.name if side == "input" else "output")


def _nccl(scene: Scene) -> Iterator[Draft]:
    if scene.says("nccl.*sparse|sparse.*nccl|must be CUDA and dense") and "nccl" in (scene.state.backend or ""):
        # The table that reached the reducer is among those that have their gradient.
        tables = [table for table in scene.sparse_tables if table.name in scene.crash.gradients]
        names = [table.name for table in tables] or [each.name for each in scene.on_line if each.layout != "dense"]
        message = f"NCCL was asked to reduce the sparse gradient of {listed(names) or 'a tensor'}, and cannot."
        yield Draft("placement.needs-gloo", message, next(iter(names), None), severity="error")


def _offsets(scene: Scene) -> Iterator[Draft]:
    cut_blindly = sum(len(split.shape) == 1 and len(split.sizes) > 1 for split in scene.crash.splits) >= 2
    if scene.error.replica is not None and cut_blindly and scene.says("offsets") and (table := scene.table):
        message = f"DataParallel cut the ids and the offsets for {table.name} apart, each by its own length."
        yield Draft("placement.split-offsets", message, table.name)


def _renorm_on_replica(scene: Scene) -> Iterator[Draft]:
    if scene.says(r"Output \d+ of Broadcast.* is a view"):
        for table in scene.tensors:
            if table.max_norm:
                message = f"max_norm rescales {table.name} in place, and a replica's weights are copies."
                yield Draft("placement.update-lost", message, table.name, severity="error", case="With max_norm")


def _shapes(scene: Scene) -> Iterator[Draft]:
    if not scene.within(r"_verify_param_shape_across_processes") or scene.says("sparse"):
        return
    built = {rank: state for rank, state in scene.peers.items() if state.wrapping}
    for name in dict.fromkeys(name for state in built.values() for name in state.groups):
        shapes = {rank: each.shape if (each := state.tensors.get(name)) else None for rank, state in built.items()}
        agreeing, others = dissent(shapes)
        if others:
            odd, usual = (list(shape) if (shape := shapes[ranks[0]]) else "missing" for ranks in (others, agreeing))
            message = f"{name} is {odd} on rank {others[0]} and {usual} on {numbered('rank', agreeing)}."
            yield Draft("placement.shapes-differ", message, name, others)
            return


EXPLAINERS = (_shapes, _uncarried_layout, _sparse_parameter, _sparse_input, _nccl, _offsets, _renorm_on_replica)
