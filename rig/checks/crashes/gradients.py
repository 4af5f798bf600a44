"""Crashes that a gradient causes: in backward, in DDP's reducer, in clipping or in the optimizer."""

import re
from collections.abc import Iterator
from dataclasses import replace

from rig.checks.crashes.context import CrashContext
from rig.checks.findings import RawFinding
from rig.checks.gradient import missed_by_ddp, turned_dense
from rig.report.wording import listed
from rig.store.events import DEVICE_FAILED

UNFINISHED_REDUCTION = "Expected to have finished reduction"
_REFUSED_LAYOUT = (
    r"not (support|compatible with) (sparse|dense) gradients|sparse gradients are not supported"
    r"|\(sparse, dense\) is not supported|from the 'Sparse\w+' backend"
)


def _device_failure(context: CrashContext) -> Iterator[RawFinding]:
    """CUDA reports a kernel's failure at some later call, so that call's line and operands are irrelevant."""
    if context.says(f"{DEVICE_FAILED}|CU(BLAS|DNN|SPARSE)_STATUS"):
        yield from context.earlier("gradient.id-out-of-range", "gradient.invalid-sparse")


def _seen_by_hook(context: CrashContext) -> Iterator[RawFinding]:
    """Faults that a hook recorded before torch raised."""
    if context.in_backward and context.says("invalid gradient|size|shape"):
        yield from context.earlier("gradient.activation-resized")
    if context.state.updating or context.in_backward:
        yield from context.earlier("gradient.mismatch")
    if context.error.type in ("RuntimeError", "IndexError") and context.says("ind(ex|ices)|bound|sparse|range"):
        yield from context.earlier("gradient.invalid-sparse")


def _mismatch(context: CrashContext) -> Iterator[RawFinding]:
    if context.says("returned an invalid gradient|assign(ed)? (a )?grad(ient)? (of|has|with|to)"):
        name = next((tensor.name for tensor in context.on_line if tensor.trainable), None)
        yield RawFinding("gradient.mismatch", "torch refused a gradient that does not fit its tensor.", name)


def _join(context: CrashContext) -> Iterator[RawFinding]:
    joining = context.crash.in_join and context.within(r"Join\.__exit__")
    if joining and context.sparse_tables and context.says(r"undefined|sparse|bucket\.lengths\.empty"):
        table = context.sparse_tables[0]
        message = f"This rank ran out of data early, and Join has no sparse gradient of {table.name} to send for it."
        yield RawFinding("gradient.join-sparse", message, table.name, where=table.where)


def _unused(context: CrashContext) -> Iterator[RawFinding]:
    if context.says("Expected sparse gradient to be defined"):
        without = [table.name for table in context.sparse_tables if table.name not in context.crash.gradients]
        yield from missed_by_ddp(context.crash.unused_tables or without, context.state)
    elif context.says(UNFINISHED_REDUCTION):
        names = [name for name in context.crash.ungraded if name in context.state.groups]
        yield from missed_by_ddp(names, context.state)


def _dense_in_reducer(context: CrashContext) -> Iterator[RawFinding]:
    if context.says("Expected variable to have sparse gradient"):
        for table in context.sparse_tables:
            if context.crash.gradients.get(table.name) == "dense":
                yield replace(turned_dense(table, context.state), severity="error")


def _optimizer_layout(context: CrashContext) -> Iterator[RawFinding]:
    if (updating := context.state.updating) is None or not context.says(_REFUSED_LAYOUT):
        return
    wants_sparse = context.says("does not support dense")
    gradients = {each.name: each.gradient for each in updating.parameters if each.gradient}
    names = [name for name, gradient in gradients.items() if (gradient.layout == "dense") == wants_sparse]
    if not names:
        return
    tensor = context.state.tensors.get(names[0])
    if not wants_sparse:
        options = [key for key in ("weight_decay", "fused") if _is_set(updating.groups, key)]
        optimizer = f"{updating.optimizer} with {' and '.join(options)}" if options else updating.optimizer
        message = f"{optimizer} cannot apply the sparse gradient of {listed(names)}."
        yield RawFinding("gradient.sparse-unsupported", message, names[0])
    elif tensor is not None and tensor.sparse_table:
        yield replace(turned_dense(tensor, context.state, gradients[tensor.name].peak == 0), severity="error")
    else:
        message = f"{updating.optimizer} cannot apply the dense gradient of {listed(names)}."
        yield RawFinding("gradient.dense-unsupported", message, names[0])


def _is_set(groups: list[dict[str, str]], key: str) -> bool:
    return any(group.get(key, "None") not in ("None", "False", "0") for group in groups)


def _clipping(context: CrashContext) -> Iterator[RawFinding]:
    sparse = [name for name, layout in context.crash.gradients.items() if layout != "dense"]
    if sparse and context.says("sparse") and context.within("clip_grad_(norm|value)_|_get_total_norm"):
        message = f"torch cannot clip the sparse gradient of {listed(sparse)}."
        yield RawFinding("gradient.sparse-clipping", message, sparse[0])


def _half(context: CrashContext) -> Iterator[RawFinding]:
    """On one emulated GPU the missing kernel is the emulation's limit. With several ranks, gloo needs it anyway."""
    on_a_cpu = context.ddp_ranks > 1 or not context.state.emulated
    if on_a_cpu and context.sparse_tables and context.says("sparse\\w*\" not implemented for 'Half'"):
        half = [table for table in context.sparse_tables if table.dtype == "float16"]
        table = (half or context.sparse_tables)[0]
        how = "is in fp16" if half else "was cast to fp16, as by a compression hook"
        message = f"The sparse gradient of {table.name} {how}, and has to be summed."
        yield RawFinding("gradient.half-sparse", message, table.name)


def _bad_id(context: CrashContext) -> Iterator[RawFinding]:
    table = context.table
    if table and context.says("out of range|valid range|idx < num_weights|i < index_size|out of bounds"):
        message = f"An id is outside {table.name}, whose rows are 0 to {table.shape[0] - 1}."
        yield RawFinding("gradient.id-out-of-range", message, table.name)
    elif (label := re.search(r"Target (-?\d+) is out of bounds", context.error.message)) and context.within(
        r"cross_entropy|nll_loss"
    ):
        yield RawFinding("gradient.id-out-of-range", f"The logits have no class {label[1]}.", case="For a label")


def _ids_are_floats(context: CrashContext) -> Iterator[RawFinding]:
    ids = (each for each in context.on_line if each.role == "other" and "float" in each.dtype)
    if context.table and context.says("scalar types: Long, Int") and (cast := next(ids, None)):
        message = f"The ids for {context.table.name} are {cast.dtype}."
        yield RawFinding("gradient.id-out-of-range", message, context.table.name, case="If the ids were cast")


def _unscaled_twice(context: CrashContext) -> Iterator[RawFinding]:
    if context.within(r"\w*GradScaler\.unscale_") and context.says(
        "has already been called|is being called after step"
    ):
        message = "The script unscales an optimizer's gradients again, before `scaler.update()`."
        yield RawFinding("gradient.still-scaled", message, case="If they are unscaled twice")


def _missing_gradient(context: CrashContext) -> Iterator[RawFinding]:
    without = [each.name for each in context.on_line if each.trainable and each.name not in context.crash.gradients]
    if without and context.says("NoneType") and context.state.step is not None and not context.in_backward:
        message = f"The script uses the gradient of {without[0]}, and backward gave it none on this rank."
        yield RawFinding("gradient.unreached", message, without[0], severity="error", case="If only some steps use it")


def _undeclared_sparse(context: CrashContext) -> Iterator[RawFinding]:
    in_reducer = context.ddp_ranks and context.in_backward
    if in_reducer and context.says("SparseTensorImpl|to have dense gradient|dense and sparse"):
        declared = {table.name for table in context.sparse_tables}
        for name, layout in context.crash.gradients.items():
            if layout != "dense" and name not in declared and name in context.state.groups:
                message = f"{name} has a sparse gradient, and DDP expects a dense one."
                yield RawFinding("gradient.undeclared-sparse", message, name)


def _ready_twice(context: CrashContext) -> Iterator[RawFinding]:
    if found := re.search(r"at index (\d+) .*has been marked as ready twice", context.error.message):
        in_ddp = context.state.groups.keys() - context.state.frozen
        reduced = [each.name for each in context.tensors if each.role == "parameter" and each.name in in_ddp]
        name = next(iter(reduced[int(found[1]) :]), None)
        yield RawFinding("gradient.ready-twice", f"DDP was given the gradient of {name or 'a parameter'} twice.", name)


def _sparse_operation(context: CrashContext) -> Iterator[RawFinding]:
    if context.in_backward or not context.says(r"from the 'Sparse\w+' backend|uncoalesced tensor|SparseTensorImpl"):
        return
    names = [tensor.name for tensor in context.on_line if tensor.layout != "dense"]
    sparse = [name for name, layout in context.crash.gradients.items() if layout != "dense"]
    owners = [tensor.name for tensor in context.operands if tensor.name in sparse]
    # If the line names a parameter, the sparse operand is that parameter's gradient.
    for name in (names or [f"{name}.grad" for name in owners or sparse])[:1]:
        yield RawFinding("gradient.sparse-operation", f"This operation does not support the sparse {name}.", name)


EXPLAINERS = (
    _device_failure,
    _bad_id,
    _ids_are_floats,
    _seen_by_hook,
    _mismatch,
    _join,
    _unused,
    _dense_in_reducer,
    _undeclared_sparse,
    _ready_twice,
    _optimizer_layout,
    _clipping,
    _half,
    _sparse_operation,
    _missing_gradient,
    _unscaled_twice,
)
