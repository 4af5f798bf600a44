"""Finds the moment in `optimizer.step()` when the gradients are final, also with closures and nested optimizers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


class OptimizerSteps:
    def __init__(self) -> None:
        self.depth = 0
        """0 inside a closure. Above 1 in a subclass's `super().step()`, or a sharding wrapper's inner optimizer."""
        self.repeating = False
        """Whether the optimizer has called its closure before in this step, as LBFGS does."""

    def install(
        self,
        stack: ExitStack,
        ignored: Callable[[], bool],
        before_update: Callable[[Optimizer], None],
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        """Only the outermost step is reported. With a closure, `before_update` follows each call of it."""

        def enter(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if ignored():
                return None
            self.depth += 1
            if self.depth > 1:
                return None
            self.repeating = False
            if not callable(closure := kwargs.get("closure", args[1] if len(args) > 1 else None)):
                return before_update(optimizer)

            def traced() -> Any:
                depth, self.depth = self.depth, 0
                loss = closure()
                self.depth = depth
                before_update(optimizer)
                self.repeating = True
                return loss

            if "closure" in kwargs:
                return args, {**kwargs, "closure": traced}
            return (args[0], traced, *args[2:]), kwargs

        def leave(optimizer: Optimizer, args: object, kwargs: object) -> None:
            if not ignored():
                self.depth = max(0, self.depth - 1)
                if not self.depth:
                    self.repeating = False
                    after_step()

        stack.enter_context(register_optimizer_step_pre_hook(enter))
        stack.enter_context(register_optimizer_step_post_hook(leave))
