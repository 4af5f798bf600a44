"""Records what DistributedDataParallel is given to keep in step."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from rig.hooks import frames
from rig.hooks.holdings import Holdings, is_readable, keeps_statistics
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder, around
from rig.journal.events import Buffers, Wrapping
from rig.sparse.fingerprints import fingerprint


class DDPHooks:
    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder, self._models = recorder, models
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self.reductions = 0
        recorder.on_step(self._reset)

    def install(self, stack: ExitStack) -> None:
        around(stack, DistributedDataParallel, "__init__")(self._construct)
        around(stack, DistributedDataParallel, "_post_forward")(self._after_forward)
        around(stack, Join, "__enter__")(self._enter_join)
        around(stack, Join, "__exit__")(self._leave_join)

    def journal_buffers(self, holdings: Holdings) -> None:
        fingerprints = {}
        for wrapper in self._wrappers:
            for buffer in wrapper.modules_buffers if wrapper.broadcast_buffers else ():
                held = holdings.tensors.get(id(buffer))
                if held and is_readable(buffer) and not keeps_statistics(held.module, held.name):
                    fingerprints[held.name] = fingerprint(buffer)
        if fingerprints:
            self._recorder.emit(Buffers(fingerprints=fingerprints))

    def _reset(self) -> None:
        self.reductions = 0

    def _construct(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if dist.is_initialized():
            with self._recorder.observing("DDP's constructor", "step", "placement"):
                self._journal_wrapping(inspect.signature(original).bind(*args, **kwargs).arguments)
        original(*args, **kwargs)
        self._wrappers.add(args[0])

    def _journal_wrapping(self, arguments: dict[str, Any]) -> None:
        module, group = arguments["module"], arguments.get("process_group")
        if group is None:
            mesh = arguments.get("device_mesh")
            group = dist.group.WORLD if mesh is None else mesh.get_group()
        self._models.adopt(module)
        holdings = self._models.holdings()
        self._models.journal(holdings)
        ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        named = list(module.named_parameters())
        if arguments.get("broadcast_buffers") is not False:
            named += module.named_buffers()
        carried = [holdings.tensors[id(tensor)].name for name, tensor in named if name not in ignored]
        for name in carried:
            self._models.history[name].synced = True
        self._recorder.emit(
            Wrapping(
                wrapper="DistributedDataParallel",
                carried=carried,
                ranks=tuple(dist.get_process_group_ranks(group)),
                backend=str(dist.get_backend(group)),
                where=frames.caller(),
            )
        )

    def _after_forward(self, original: Callable[..., Any], wrapper: DistributedDataParallel, output: Any) -> Any:
        self.reductions += torch.is_grad_enabled() and wrapper.require_backward_grad_sync
        return original(wrapper, output)

    def _enter_join(self, original: Callable[..., Any], join: Join) -> Any:
        self._recorder.joining = True
        return original(join)

    def _leave_join(self, original: Callable[..., Any], join: Join, kind: Any, *details: Any) -> Any:
        self._recorder.phase("waiting in Join for the ranks that still have data")
        result = original(join, kind, *details)
        self._recorder.joining = kind is not None  # a crash inside Join is judged as such
        for history in self._models.history.values():
            history.sweep = 0
        return result
