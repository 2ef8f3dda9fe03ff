"""`Step`: a transaction, as a `Training`'s program sees it."""

import functools
from collections.abc import Generator, Iterable, Iterator, Mapping
from types import MappingProxyType, TracebackType
from typing import Any, Self

import torch
from torch import Tensor

from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.torch.training.clipping import clip_by_norm
from groupcomm.torch.training.exact.collectives import refusing_collectives
from groupcomm.torch.training.loading import Loader
from groupcomm.torch.training.progress import ProgressDisplay
from groupcomm.torch.training.run import Run
from groupcomm.torch.training.transaction import Phase, Transaction

_INSIDE = Phase.BEFORE_BATCHES, Phase.IN_BATCHES, Phase.AFTER_BATCHES


class Step:
    """What `Training.steps` yields. Do the step's work inside `with step`.

    If a task is lost in there, the block is left, `committed` stays false, and the same step comes
    again from the same state.
    """

    def __init__(
        self, run: Run, transaction: Transaction, loader: Loader, display: ProgressDisplay
    ) -> None:
        self.number, self.is_stand_in = transaction.number, False
        self._run, self._transaction, self._loader = run, transaction, loader
        self._display, self._is_observed = display, False
        self._loop: Generator[Any, None, None] | None = None

    @property
    def committed(self) -> bool:
        """Whether the step stands, and is no replay of one that did. Read it after the block."""
        return self._transaction.stands and not self._transaction.is_replay

    @property
    def is_main(self) -> bool:
        """True on exactly one task."""
        return self._transaction.is_main

    @property
    def state(self) -> Mapping[str, Any]:
        """All that `build` returned."""
        return MappingProxyType(self._run.replica.entries())

    @property
    def model(self) -> Any:
        """The "model" that `build` returned."""
        return self.state["model"]

    @property
    def optimizer(self) -> Any:
        """The "optimizer" that `build` returned."""
        if "optimizer" not in self.state:
            raise ConfigError('build returned no "optimizer": take yours from step.state')
        return self.state["optimizer"]

    @property
    def loss(self) -> float:
        """The mean loss over the global batch. It is NaN until the loop over `batches` is over."""
        return float(self._transaction.mean_loss)

    @property
    def batches(self) -> Iterator[Any]:
        """This task's share of the global batch. When it ends, the gradients are the mean."""
        self._require("step.batches", *_INSIDE)
        if self._transaction.phase is not Phase.BEFORE_BATCHES:
            raise ConfigError("a step's batches can be gone through only once")
        self._loop = self._loop or self._go_through_batches()
        return self._loop

    def backward(self, loss: Tensor, *, weight: Any = None, retain_graph: bool = False) -> None:
        """Add a batch's mean loss to the step. With `weight`, the step's mean is a weighted one."""
        self._require("step.backward", *_INSIDE)
        if self._transaction.phase is not Phase.IN_BATCHES:
            raise ConfigError("step.backward belongs inside the loop over step.batches")
        self._run.replica.built()[1].backward(loss, weight, retain_graph)
        if self._is_observed:
            self._transaction.checks.shadow.note_loss(loss)

    def clip_grad_norm_(
        self, max_norm: float, parameters: Iterable[Tensor] | None = None
    ) -> Tensor:
        """Scale the gradients down to this Euclidean norm, and return the norm that they had.

        It takes all of the state's parameters, unless others are given.
        """
        self._require("step.clip_grad_norm_", *_INSIDE)
        if self._transaction.phase is not Phase.AFTER_BATCHES:
            raise ConfigError("step.clip_grad_norm_ belongs after the loop over step.batches")
        run = self._run
        chosen = run.replica.built()[0].parameters() if parameters is None else parameters
        if isinstance(chosen, torch.nn.Module):
            raise ArgumentError(
                "step.clip_grad_norm_ takes a module's parameters(), and not itself"
            )
        chosen = [chosen] if isinstance(chosen, Tensor) else chosen
        run.replica.stop_intercepting()  # which would only slow this down
        norm = clip_by_norm(chosen, max_norm, run.active(), is_exact=run.settings.exact)
        run.replica.intercept_shards()
        return norm

    def __enter__(self) -> Self:
        self._require("the step", Phase.NEW)
        self._transaction.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if self._loop:
            with self._run.leaving_on_error():
                self._loop.close()
        self._display.erase()
        is_handled = self._transaction.__exit__(kind, error, traceback)
        if self._transaction.stands:
            self._run.journal.commit(self.number + 1, self.loss)
        return is_handled

    def _require(self, what: str, *phases: Phase) -> None:
        if self._transaction.phase not in phases:
            raise ConfigError(f"{what} was used outside `with step:`, which may be entered once")

    def _go_through_batches(self) -> Generator[Any, None, None]:
        self._require("step.batches", Phase.BEFORE_BATCHES)
        run, transaction = self._run, self._transaction
        transaction.begin_batches(run.progress.weight_unit)
        (state, accumulation), checks = run.replica.built(), transaction.checks
        turns = self._loader.begin_step(checks.batches, checks.dealing)
        with state.attributes.passes():
            for stage, turn in enumerate(turns):
                _, number, self.is_stand_in = turn
                with checks.working_on(number):
                    batch = self._loader.take()
                    again = functools.partial(self._loader.load_again, turn)
                    self._is_observed = checks.shadow.observe(number, batch, again)
                    transaction.seed("batch", number)
                    is_compared = self._is_observed or checks.audit.covers(number)
                    accumulation.begin_batch(
                        number, is_stand_in=turn.is_stand_in, is_observed=is_compared
                    )
                    with (
                        accumulation.batch(number, is_last=turn is turns[-1]),
                        refusing_collectives(run),
                    ):
                        yield batch
                checks.note_passes(number)
                accumulation.end_batch(stage)
        self.is_stand_in = False
        transaction.agree_on_gradients()
        checks.guard_optimizers(transaction.abandon)
        run.replica.intercept_shards()
