"""What differs once a trainer's model is sharded: its update, and work on whole weights."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.loop import Loop
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.frameworks.step import FrameworkStep
from groupcomm.torch.training.generation import Generation, make_default
from groupcomm.transformers import checkpoints, private
from groupcomm.transformers.sharding import ShardedModel

T = TypeVar("T")


class ShardedRun:
    """Outlives `train`, as the model stays sharded."""

    _loop: Loop

    def __init__(self, trainer: Any, modules: dict[str, nn.Module], checkpoint: str | None) -> None:
        self._trainer, self.model = trainer, trainer.model
        saved, config = checkpoints.map_optimizer(checkpoint), trainer.args.fsdp_config
        self.shards = ShardedModel(modules, trainer.optimizer.optimizer, config, saved)
        self.whole_weights: dict[str, Tensor] | None = None  # while the main task saves
        self._norm: Tensor | None = None

    @contextlib.contextmanager
    def in_charge(self, loop: Loop) -> Iterator[None]:
        """A sharded step commits with its update, so the stock loop must not make that again."""
        trainer, handler, self._loop = self._trainer, self._trainer.callback_handler, loop
        self.shards.let_go()
        self._announce, self._step = handler.on_pre_optimizer_step, trainer.optimizer.step
        with (
            private.with_norm(trainer, lambda: self._norm),
            shadowed(handler, on_pre_optimizer_step=lambda _, __, control: control),
            shadowed(trainer.optimizer, step=_do_nothing),
        ):
            yield

    def update(self, step: FrameworkStep) -> None:
        """Inside the transaction, clip the agreed gradients and step the optimizer."""
        trainer, limit = self._trainer, self._trainer.args.max_grad_norm

        def step_optimizer(norm: Tensor) -> None:
            self._norm = norm
            trainer.control = self._announce(trainer.args, trainer.state, trainer.control)
            self._step()

        step.update_shards(limit if limit and limit > 0 else math.inf, step_optimizer)

    def together(self, action: Callable[[Generation], T]) -> list[T]:
        """Return each task's result of work that needs all shards."""

        def work(generation: Generation) -> T:
            result = action(generation)
            self.shards.reshard()
            return result

        return self._loop.together(work)

    def save_whole(self, write: Callable[[], T], checkpoint: Path | None = None) -> T | None:
        """Return what `write` gives on the main task, which has `whole_weights` meanwhile."""

        def save(generation: Generation) -> T | None:
            with contextlib.ExitStack() as stack:
                if checkpoint and generation.rank == 0:
                    stack.enter_context(checkpoints.replacing(checkpoint))
                if checkpoint and not self._trainer.args.save_only_model:
                    self.shards.save_optimizer(generation, checkpoint / checkpoints.OPTIMIZER_FILE)
                weights = self.shards.gather_weights(generation)
                if generation.rank:
                    return None
                make_default(generation.job)  # whose barriers a task that is alone skips
                with the_job().alone(), shadowed(self, whole_weights=weights):
                    return write()

        if self.whole_weights is not None:  # a checkpoint's own call of `save_model`
            return write()
        return self.together(save)[0] if the_job().is_synchronized else None

    def load_whole_weights(self, load: Callable[[], None]) -> None:
        """Have each task `load` a checkpoint, and keep its shard."""

        def work(generation: Generation) -> None:
            with self.shards.loading_whole_weights(generation):
                load()

        self.together(work)
        self.together(lambda _: None)  # which first sends the new weights to the mirrors


def _do_nothing(*_: Any) -> None:
    """Stands in for the optimizer's step."""


_do_nothing._wrapped_by_lr_sched = True  # type: ignore[attr-defined]  # or the scheduler warns
