"""The interface between the general hooks and those for one wrapper."""

from collections.abc import Callable, Iterable, Sequence
from types import FunctionType

from msgspec import Struct
from torch import nn
from torch.optim import Optimizer

from rig.hooks.clock import Clock
from rig.hooks.collectives import Call
from rig.hooks.models import Models
from rig.hooks.recorder import Recorder
from rig.hooks.shards import Claim
from rig.patching import Patches


class Reducer(Struct):
    """The part of a wrapper that averages gradients during backward."""

    parameters: list[str]
    allows_unused: bool = False
    hooked: bool = False  # it has a communication hook
    copies: bool = False  # it reduces copies of dense gradients, and writes `.grad` in a callback after the pass
    unchecked: str | None = None  # why its results cannot be compared with the mean
    armed: bool = False  # the next backward pass will reduce
    awaited: set[str] = set()  # the parameters that got no gradient since it was armed
    reductions: int = 0


class Adapter:
    def __init__(self, recorder: Recorder, models: Models, clock: Clock) -> None:
        self._recorder, self._models, self._clock = recorder, models, clock
        # A wrapper that writes gradients outside `backward` calls these before and after, with the parameters' names.
        self.before_gradients: list[Callable[[list[str]], None]] = []
        self.after_gradients: list[Callable[[list[str]], None]] = []
        # One that copies weights between ranks as it is built calls these before and after.
        self.before_broadcast: list[Callable[[], None]] = []
        self.after_broadcast: list[Callable[[], None]] = []
        # One that follows the script's own collectives calls these after each.
        self.after_collective: list[Callable[[Call], None]] = []

    @staticmethod
    def claims(module: nn.Module) -> Iterable[Claim]:
        """The parameters of the module, or of modules under it, that this wrapper has sharded. It changes nothing."""
        return ()

    def matches(self, kind: type) -> bool:
        """Whether `before_forward` is wanted for modules of this class. The answer is kept."""
        return False

    def install(self, patches: Patches) -> None:
        """Patch the wrapper's own functions."""

    def before_forward(self, module: nn.Module) -> None:
        """A matching module is about to run."""

    def before_backward(self) -> None:
        """An outermost backward pass is about to run."""

    def enter_graph(self, roots: Sequence[object]) -> None:
        """A backward pass is about to run from these tensors. It may be inside another, as under checkpointing."""

    def leave_graph(self, completed: bool) -> None:
        """That pass has returned or raised."""

    def before_zero_grad(self, owner: Optimizer | nn.Module) -> None:
        """An optimizer or a module is about to clear its gradients."""

    def before_update(self) -> None:
        """An optimizer is about to apply its gradients, in a step that is checked."""

    def reducers(self) -> Sequence[Reducer]:
        return ()


def by_method(adapters: Sequence[Adapter]) -> dict[str, list[Adapter]]:
    """For the name of each method, the adapters that override it. The others would be called at every step in vain."""
    methods = {name: each for name, each in vars(Adapter).items() if isinstance(each, FunctionType)}
    return {name: [each for each in adapters if getattr(type(each), name) is not own] for name, own in methods.items()}
