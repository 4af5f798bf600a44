"""The hooks for each wrapper that spreads a model over devices. To support another one, add a file and list it here."""

from rig.hooks.adapters.adapter import Adapter
from rig.hooks.adapters.by_hand import ByHandAdapter
from rig.hooks.adapters.data_parallel import DataParallelAdapter
from rig.hooks.adapters.ddp import DDPAdapter
from rig.hooks.adapters.dtensor import DTensorAdapter
from rig.hooks.adapters.fsdp1 import FSDP1Adapter
from rig.hooks.adapters.fsdp2 import FSDP2Adapter
from rig.hooks.adapters.pipelining import PipeliningAdapter
from rig.hooks.adapters.torchrec import TorchRecAdapter
from rig.hooks.adapters.zero import ZeroAdapter

# Of two claims for a parameter, the first counts.
ADAPTERS: tuple[type[Adapter], ...] = (
    DDPAdapter,
    DataParallelAdapter,
    ZeroAdapter,
    PipeliningAdapter,
    FSDP1Adapter,
    FSDP2Adapter,
    DTensorAdapter,
    TorchRecAdapter,
    ByHandAdapter,
)
CLAIMS = tuple(adapter.claims for adapter in ADAPTERS if adapter.claims is not Adapter.claims)
