"""Follows the capture and the replays of CUDA graphs, inside which no hook runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rig.hooks import capture
from rig.hooks.clock import Clock
from rig.hooks.recorder import Recorder, around, is_off
from rig.patching import Patches


class GraphHooks:
    def __init__(self, recorder: Recorder, clock: Clock) -> None:
        self._recorder, self._clock = recorder, clock

    def install(self, patches: Patches) -> None:
        capture.listeners.append(self._note)
        patches.callback(capture.listeners.remove, self._note)
        patches.callback(capture.graphs.clear)
        patches.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        # Older versions of torch have no `accelerator.Graph`.
        for kind in filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))):
            patches.wrap(kind, "capture_begin", self._begin_capture)  # not `around`, which is off during a capture
            patches.wrap(kind, "capture_end", self._end_capture)
            around(patches, kind, "replay", self._replay)

    def _begin_capture(self, original: Callable[..., Any], graph: object, *args: Any, **kwargs: Any) -> Any:
        if not is_off():
            self._recorder.flush()  # replays may be all that follows
        with capture.lock:
            capture.graphs.add(id(graph))
        try:
            return original(graph, *args, **kwargs)
        except BaseException:
            capture.graphs.discard(id(graph))
            raise

    def _end_capture(self, original: Callable[..., Any], graph: object, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            capture.graphs.discard(id(graph))
            if not is_off():
                self._recorder.heartbeat("capturing a CUDA graph")

    def _before_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and capture.is_under_way():
            self._recorder.updates_escape("a CUDA graph")
            self._recorder.unchecked("reduction", "the updates in a CUDA graph", "no hook can run there", whole=True)

    def _replay(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._clock.training_goes_on()  # the graph may hold the next step's forward and backward passes
        self._recorder.heartbeat("replaying a CUDA graph")
        self._note()
        return original(*args, **kwargs)

    def _note(self) -> None:
        for family in ("step", "gradient", "reduction", "placement", "data"):
            self._recorder.unchecked(family, "the work in CUDA graphs", "no hook can run in a capture or a replay")
