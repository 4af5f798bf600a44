"""Follows CUDA graphs and compiled code. No hook runs inside them, so their work is reported as not checked."""

import sys
import warnings
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rig.hooks import capture
from rig.hooks.clock import Clock
from rig.hooks.recorder import Recorder, around, is_off, paused
from rig.patching import Function, Patches


class GraphHooks:
    def __init__(self, recorder: Recorder, clock: Clock) -> None:
        self._recorder, self._clock = recorder, clock

    def install(self, patches: Patches) -> None:
        capture.listeners.append(self._note_cuda_graph)
        patches.callback(capture.listeners.remove, self._note_cuda_graph)
        patches.callback(capture.graphs.clear)
        patches.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        # Older versions of torch have no `accelerator.Graph`.
        for kind in filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))):
            patches.wrap(kind, "capture_begin", self._begin_capture)  # not `around`, which is off during a capture
            patches.wrap(kind, "capture_end", self._end_capture)
            around(patches, kind, "replay", self._replay)
        around(patches, torch, "compile", self._compile)
        around(patches, torch.export, "export", _export)
        if dynamo := sys.modules.get("torch._dynamo.eval_frame"):  # code may have been compiled already
            _allow_global_hooks()
            patches.wrap(dynamo, "_callback_from_stance", self._enter_compiled)

    def _begin_capture(self, original: Function, graph: object, *args: Any, **kwargs: Any) -> Any:
        if not is_off():
            self._recorder.flush()  # replays may be all that follows
        with capture.lock:
            capture.graphs.add(id(graph))
        try:
            return original(graph, *args, **kwargs)
        except BaseException:
            capture.graphs.discard(id(graph))
            raise

    def _end_capture(self, original: Function, graph: object, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            capture.graphs.discard(id(graph))
            if not is_off():
                self._recorder.heartbeat("capturing a CUDA graph")

    def _before_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and capture.is_under_way():
            self._recorder.step_in_graph("a CUDA graph")
            self._recorder.unchecked("reduction", "the updates in a CUDA graph", "no hook can run there", whole=True)

    def _replay(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._clock.training_continues()  # the graph may hold the next step's forward and backward passes
        self._recorder.heartbeat("replaying a CUDA graph")
        self._note_cuda_graph()
        return original(*args, **kwargs)

    def _note_cuda_graph(self) -> None:
        families = ("step", "gradient", "reduction", "placement", "data")
        self._recorder.unchecked(families, "the work in CUDA graphs", "no hook can run in a capture or a replay")

    def _compile(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        _allow_global_hooks()
        self._note_compiled()
        return original(*args, **kwargs)

    def _enter_compiled(self, original: Function, callback: Any) -> Any:
        """Each call of a compiled function passes here. So do those of a disabled one, with no callback."""
        if callback and not is_off():
            self._note_compiled()
        return original(callback)

    def _note_compiled(self) -> None:
        self._recorder.unchecked(
            ("placement", "gradient", "data"), "the inside of compiled regions", "hooks there would break the graph"
        )


def _export(original: Function, *args: Any, **kwargs: Any) -> Any:
    """A strict export fails while any global module hook is registered, so the rig's are taken out meanwhile."""
    with Patches() as patches, paused():
        for hooks in (modules._global_forward_pre_hooks, modules._global_forward_hooks):
            for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", "").startswith("rig.hooks")]:
                patches.callback(hooks.__setitem__, key, hooks.pop(key))
        return original(*args, **kwargs)


def _allow_global_hooks() -> None:
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
