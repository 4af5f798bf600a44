"""``torch.compile``, which would generate code for real GPUs."""

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # it probes CUDA as it loads, so it has to load before the emulation answers

from rig.patching import Patches
from rig.virtual.state import note


def _compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    note("torch.compile", "compiled nothing: the code ran eagerly")
    # The wrapper stays, since it shows in the keys of a state_dict.
    return original(*args, **{**kwargs, "backend": "eager", "mode": None, "options": None})


def install(patches: Patches) -> None:
    patches.enter_context(torch.compiler.set_stance("force_eager"))
    patches.wrap(torch, "compile", _compile)
