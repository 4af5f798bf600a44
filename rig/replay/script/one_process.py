"""Makes a script that would use several devices or start several ranks use one."""

from typing import Any

from torch import nn

from rig.patching import Function, Patches


def install(patches: Patches) -> None:
    patches.wrap(nn.DataParallel, "__init__", _on_first_device)


def _on_first_device(original: Function, wrapper: nn.DataParallel[Any], *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    wrapper.device_ids = wrapper.device_ids[:1]
