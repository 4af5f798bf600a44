"""Names a process group's back end."""

import torch.distributed as dist


def backend_name(backend: str) -> str:
    """After a bare `init_process_group()`, torch calls it "undefined", and sets up the accelerator's alone."""
    if backend != dist.Backend.UNDEFINED:
        return str(backend)
    return ",".join(dist.BackendConfig(dist.Backend(backend)).get_device_backend_map().values())
