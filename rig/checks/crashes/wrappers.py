"""Crashes on tensors that DataParallel, DDP or the back end does not support."""

import re
from collections.abc import Iterator

from rig.checks.crashes.context import CrashContext
from rig.checks.findings import RawFinding
from rig.checks.ranks import split_by_majority
from rig.report.wording import listed, numbered

_MISFIT = r"invalid (output |input )?tensor (list|size|type)|be contiguous|split sizes|equal to world_size|same size"
_COLLECTIVES = r"(all_gather|all_to_all|reduce_scatter|all_reduce)\w*|gather|scatter|broadcast"


def _unsupported_layout(context: CrashContext) -> Iterator[RawFinding]:
    copying = r"DistributedDataParallel\.(__init__|_sync_buffers)|DataParallel\.replicate"
    wrapping = context.state.wrapping
    if wrapping is None or not context.within(copying) or not context.says("sparse|strided"):
        return
    for tensor in context.tensors:
        if tensor.name not in wrapping.carried or tensor.layout == "dense":
            continue
        if tensor.role == "parameter" or tensor.layout != "COO" or context.ddp_ranks:
            message = f"{tensor.name} is a {tensor.layout} {tensor.role}, which {wrapping.wrapper} cannot copy."
            case = "Under DDP" if context.ddp_ranks and tensor.role == "buffer" else None
            yield RawFinding(f"placement.sparse-{tensor.role}", message, tensor.name, case=case)


def _sparse_parameter(context: CrashContext) -> Iterator[RawFinding]:
    """Without a wrapper too, optimizers, autograd and `.to()` fail on most sparse parameters."""
    setting_up = context.within(r"Optimizer\..*|\w+\.__init__|Module\._apply")
    if not (setting_up or context.in_backward or context.state.updating):
        return
    for tensor in context.tensors:
        if tensor.role == "parameter" and tensor.layout != "dense":
            named = context.says(f"sparse ?{tensor.layout}")
            if named or (tensor in context.operands and context.says("sparse|memory format|layout")):
                message = f"{tensor.name} is a {tensor.layout} parameter, which torch cannot train here."
                yield RawFinding("placement.sparse-parameter", message, tensor.name)


def _sparse_input(context: CrashContext) -> Iterator[RawFinding]:
    sparse = [tensor for tensor in context.operands if tensor.layout != "dense" and tensor.role == "other"]
    for method, verb, side in (("scatter", "split", "input"), ("gather", "join", "output")):
        if sparse and context.within(rf"DataParallel\.{method}"):
            tensor = sparse[0]
            message = f"DataParallel cannot {verb} the {tensor.layout} {side} of shape {list(tensor.shape)}."
            yield RawFinding("placement.sparse-input", message, tensor.name if side == "input" else "output")


def _unequal_outputs(context: CrashContext) -> Iterator[RawFinding]:
    shapes = re.search(r"index (\d+) has invalid shape (\[.*?\]), but expected (\[.*?\])", context.error.message)
    if shapes and context.within(r"DataParallel\.gather"):
        message = f"Replica {shapes[1]} returned an output of shape {shapes[2]}, and to be joined it needs {shapes[3]}."
        yield RawFinding("placement.outputs-differ", message, ranks=[int(shapes[1])])


def _wrapper_attribute(context: CrashContext) -> Iterator[RawFinding]:
    found = re.match(r"'((?:Distributed)?DataParallel)' object has no attribute '(\w+)'", context.error.message)
    if found and context.error.type == "AttributeError":
        yield RawFinding("placement.wrapper-attribute", f"The script asks {found[1]} for the model's `{found[2]}`.")


def _collective_operands(context: CrashContext) -> Iterator[RawFinding]:
    call = next((each for each in context.error.calls if re.fullmatch(_COLLECTIVES, each)), None)
    if call and context.says(_MISFIT):
        message = f"The tensors given to {call} do not fit each other, or the {len(context.ranks)} ranks."
        yield RawFinding("placement.collective-operands", message)


def _nccl(context: CrashContext) -> Iterator[RawFinding]:
    if context.says("nccl.*sparse|sparse.*nccl|must be CUDA and dense") and "nccl" in (context.state.backend or ""):
        # The table that reached the reducer is among those that have their gradient.
        tables = [table for table in context.sparse_tables if table.name in context.crash.gradients]
        names = [table.name for table in tables] or [each.name for each in context.on_line if each.layout != "dense"]
        message = f"NCCL was asked to reduce the sparse gradient of {listed(names) or 'a tensor'}, and cannot."
        yield RawFinding("placement.needs-gloo", message, next(iter(names), None), severity="error")


def _offsets(context: CrashContext) -> Iterator[RawFinding]:
    split_separately = sum(len(split.shape) == 1 and len(split.sizes) > 1 for split in context.crash.splits) >= 2
    if context.error.replica is not None and split_separately and context.says("offsets") and (table := context.table):
        message = f"DataParallel split the ids and the offsets for {table.name} independently of each other."
        yield RawFinding("placement.split-offsets", message, table.name)


def _renorm_on_replica(context: CrashContext) -> Iterator[RawFinding]:
    if context.says(r"Output \d+ of Broadcast.* is a view"):
        for table in context.tensors:
            if table.max_norm:
                message = f"max_norm rescales {table.name} in place, and a replica's weights are copies."
                yield RawFinding("placement.update-lost", message, table.name, severity="error", case="With max_norm")


def _shapes(context: CrashContext) -> Iterator[RawFinding]:
    if not context.within(r"_verify_param_shape_across_processes") or context.says("sparse"):
        return
    built = {rank: state for rank, state in context.ranks.items() if state.wrapping}
    for name in dict.fromkeys(name for state in built.values() for name in state.groups):
        shapes = {rank: each.shape if (each := state.tensors.get(name)) else None for rank, state in built.items()}
        agreeing, others = split_by_majority(shapes)
        if others:
            odd, usual = (list(shape) if (shape := shapes[ranks[0]]) else "missing" for ranks in (others, agreeing))
            message = f"{name} is {odd} on rank {others[0]} and {usual} on {numbered('rank', agreeing)}."
            yield RawFinding("placement.shapes-differ", message, name, others)
            return


EXPLAINERS = (
    _shapes,
    _unsupported_layout,
    _sparse_parameter,
    _sparse_input,
    _unequal_outputs,
    _wrapper_attribute,
    _collective_operands,
    _nccl,
    _offsets,
    _renorm_on_replica,
)
