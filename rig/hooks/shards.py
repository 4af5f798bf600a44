"""What a rank holds of a sharded parameter. The adapters describe it, and all other hooks read it through this."""

from collections.abc import Callable, Iterable
from operator import attrgetter

from msgspec import Struct
from torch import Tensor, nn

from rig.sparse.boxes import Box
from rig.store.events import ShardedBy


class Part(Struct):
    box: Box
    term: tuple[int, ...] = ()
    """If the tensor is a sum over ranks that has not been made yet, which term the rank has."""

    @property
    def key(self) -> str:
        """Ranks with the same key should have the same values, and those with different keys add up to the whole."""
        return f"{self.box.key} term {list(self.term)}" if self.term else self.box.key


class Shard(Struct, kw_only=True):
    """It must keep no module and no tensor alive. A weak reference to a tensor would break `swap_tensors`."""

    by: ShardedBy
    box: Box
    ranks: tuple[int, ...]
    """All among which the wrapper divides or copies the parameter."""
    replicas: tuple[int, ...]
    """Those of them that hold the same box, including this one."""
    parameter: Callable[[], Tensor | None]
    """The tensor that an optimizer holds, unless it is gone. Several shards can be parts of one."""
    local: Callable[[Tensor], Tensor]
    """The rank's values as a plain tensor, from the parameter, its gradient or its optimizer state."""
    gradient: Callable[[Tensor], Tensor | None] = attrgetter("grad")
    """Where the wrapper keeps the parameter's reduced gradient."""
    part: Callable[[Tensor], Part | None] = lambda tensor: None
    """What the rank has of such a tensor, if it is not laid out as the parameter is."""
    unreduced: Callable[[], bool] = lambda: False
    """Whether the wrapper holds a gradient that it will reduce only in a later backward pass."""
    reduced: bool = True
    """Whether the wrapper reduces its gradient across data-parallel ranks."""
    fused: bool = False
    """A kernel updates it during backward, so it has no gradient, and any optimizer that holds it does nothing."""
    frozen: bool = False
    """The script froze it before sharding, which the wrapper has not kept."""

    def is_trainable(self, parameter: Tensor) -> bool:
        return (self.fused or parameter.requires_grad) and not self.frozen


class Claim(Struct):
    """An adapter's description of `getattr(module, key)`. Without a shard, that is the wrapper's own, and is hidden."""

    module: nn.Module
    key: str
    shard: Shard | None


Claims = Callable[[nn.Module], Iterable[Claim]]
