"""Describes an exception by its location and by the tensors that the failing code could access."""

import dis
import re
from collections.abc import Iterator
from itertools import islice, pairwise
from types import TracebackType

from torch import nn

from rig import devices
from rig.hooks import frames
from rig.hooks.model_tensors import ModelTensors, NamedTensor, tensors_in
from rig.store.events import Operand, Raised, Split
from rig.text import printable

_ATTACHED = "_rig_replicas"
_MAX_MESSAGE = 2000
_MAX_OPERANDS = 64
_MAX_CALLS = 100


def attach(error: BaseException, errors: list[Raised], splits: list[Split]) -> None:
    """Attach the replicas' errors to the one that torch raises. They are journaled only if it is not caught."""
    vars(error)[_ATTACHED] = (errors, splits)


def attached(error: BaseException) -> tuple[list[Raised], list[Split]]:
    for link in (error, error.__cause__, error.__context__):
        if link is not None and _ATTACHED in vars(link):
            return vars(link)[_ATTACHED]  # type: ignore[no-any-return]
    return [], []


def outline(error: BaseException) -> Raised:
    """Describe it without reading any tensor, which may fail after a CUDA error."""
    trace = trace_of(error)
    raised = Raised(type=type(error).__name__, message=_message(error))
    raised.calls = [entry.tb_frame.f_code.co_qualname for entry in reversed(trace[:_MAX_CALLS])]
    if (own := frames.innermost_own([entry.tb_frame for entry in trace])) is not None:
        raised.where = frames.location(trace[own].tb_frame, trace[own].tb_lineno)
    if isinstance(error, devices.EmulationError):
        raised.origin = "emulation"
    return raised


def describe(error: BaseException, model_tensors: ModelTensors) -> Raised:
    raised, trace = outline(error), trace_of(error)
    own = frames.innermost_own([entry.tb_frame for entry in trace])
    operands: dict[int, Operand] = {}
    for depth, entry in enumerate(trace[:_MAX_CALLS]):
        owner, failing = frames.owner(entry.tb_frame.f_code.co_filename), own is None or depth <= own
        if owner in ("rig", "python") or (owner == "torch" and not failing):
            continue
        module = entry.tb_frame.f_locals.get("self")
        if isinstance(module, nn.Module) and raised.module is None and id(module) in model_tensors.modules:
            raised.module = model_tensors.modules[id(module)][0]
        words = _failing_names(entry) if failing else set()
        for word, named in _accessible_tensors(entry, model_tensors):
            operand = operands.setdefault(id(named.tensor), Operand(tensor=named.describe()))
            operand.on_line = operand.on_line or word in words
            if depth == own and named.role == "other":  # the user's name for it, not torch's
                operand.tensor.name = named.name
    raised.operands = sorted(operands.values(), key=lambda operand: not operand.on_line)[:_MAX_OPERANDS]
    return raised


def _message(error: BaseException) -> str:
    try:
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    except Exception:
        text = "<its __str__ failed>"
    return printable(text[:_MAX_MESSAGE])


def trace_of(error: BaseException) -> list[TracebackType]:
    """Innermost first."""
    trace, entry = [], error.__traceback__
    while entry is not None:
        trace.append(entry)
        entry = entry.tb_next
    return trace[::-1]


def _failing_names(entry: TracebackType) -> set[str]:
    """The names in the expression that raised. They come from the bytecode, since there may be no source."""
    instructions = list(dis.get_instructions(entry.tb_frame.f_code))
    failing = _span(next(each for each in reversed(instructions) if each.offset <= entry.tb_lasti))
    inside = (each for each in instructions if failing[0] <= _span(each)[0] and _span(each)[1] <= failing[1])
    return {name for each in inside for name in _loads(each)}


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    first, last, start, end = (number or 0 for number in instruction.positions or (0, 0, 0, 0))
    return (first, start), (last, end)


def _loads(instruction: dis.Instruction) -> tuple[str, ...]:
    if "LOAD_" not in instruction.opname or "CONST" in instruction.opname:
        return ()
    values = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return tuple(value for value in values if isinstance(value, str))


def _accessible_tensors(entry: TracebackType, model_tensors: ModelTensors) -> Iterator[tuple[str, NamedTensor]]:
    """A frame's local tensors, and the model's that it names, each with its name in the code."""
    frame, code = entry.tb_frame, entry.tb_frame.f_code
    variables = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
    variables |= {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
    modules = {id(value) for value in variables.values() if isinstance(value, nn.Module)}
    for named in model_tensors:
        if id(named.module) in modules:
            local = named.name.removeprefix(model_tensors.modules[id(named.module)][0]).lstrip(".")
            if (word := re.split(r"\W", local)[0]) in code.co_names and not _always_moved(entry, word):
                yield word, named
    gradients = {id(named.tensor.grad): f"{named.name}.grad" for named in model_tensors if named.trainable}
    for word, value in list(variables.items()):
        for name, tensor in islice(tensors_in(value, word), _MAX_OPERANDS):
            yield (
                word,
                model_tensors.tensors.get(id(tensor)) or NamedTensor(gradients.get(id(tensor), name), tensor, "other"),
            )


def _always_moved(entry: TracebackType, word: str) -> bool:
    """Whether the function, as far as it got, took this attribute only through `.to(...)` or the like."""
    instructions = [each for each in dis.get_instructions(entry.tb_frame.f_code) if each.offset <= entry.tb_lasti]
    attributes = [each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    following = [after for name, after in pairwise([*attributes, None]) if name == word]
    return bool(following) and all(name in ("to", "cuda", "type_as") for name in following)
