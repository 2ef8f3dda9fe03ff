"""One call of `Trainer.fit`: the stock loop runs one virtual rank's batches, and this the rest.

A step's transaction stays open from its first batch to its last, while the stock loop calls its
hooks in between. If a task is lost, the survivors make all the step's batches again, with no hooks.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from groupcomm.errors import ConfigError
from groupcomm.interruptions import is_interruption
from groupcomm.lightning import logs, private, resuming
from groupcomm.lightning.batch_hooks import BatchStartHooks
from groupcomm.lightning.loggers import PendingRows
from groupcomm.lightning.metrics import TrainingMetrics
from groupcomm.log import log
from groupcomm.torch.frameworks import orders
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.loop import Loop
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.frameworks.sources import Indexed, Place, places_in
from groupcomm.torch.frameworks.step import FrameworkStep
from groupcomm.torch.rescue import clear_unfinished_rescues, rescuing_name, sole_writer
from groupcomm.torch.training.seeds import derive_seed, seed_generators

# Is sent the stock loop's batch, or None to give the step up, and yields that batch's result.
_Transaction = Generator[Any, Any, None]


class FitRun(private.Fetcher):
    """Stands in for the stock loop's fetcher, and for the closure that it gives the optimizer."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._job, module = trainer, the_job(), trainer.lightning_module
        if not module.automatic_optimization:
            raise ConfigError(
                "groupcomm's Trainer cannot repeat a step that steps its own optimizers: use "
                "automatic optimization, groupcomm.torch.Training, or the stock Trainer under "
                "`groupcomm run --max-restarts N`"
            )
        self.stock = private.StockLoop(trainer)
        self._logs = logs.SharedLogs(module, private.results_of(trainer.fit_loop.epoch_loop))
        self._metrics, self._hooks = TrainingMetrics(module), BatchStartHooks(trainer)
        self.rows, self._was_trainable = PendingRows(trainer), self._list_trainable()
        self._sources: list[Indexed] = []
        self._numbers = range(0)  # of the current step's batches
        self._number = 0  # of the batch that the stock loop is at
        self._own = Place(0, 0)  # the place of that batch
        self._last_batch: list[Any] = []
        self._last_result = self.stock.no_result()
        self._is_given_true = True  # the stock loop's batch is the one of that place
        self._transaction: _Transaction | None = None
        self._mean_loss: torch.Tensor | None = None
        self._arrival: dict[str, Any] = {}
        self._logged_in_hook, self._toggled = "", set[str]()
        self.changes: dict[str, Any] = {}  # of the checkpoint that the run resumes
        self._accumulations: dict[Any, int] = {}  # of a checkpoint, by its setting and its epoch
        self._members: list[Any] = []  # in the latest attempt
        self._step_start: tuple[int, float, Any] = -1, 0.0, None  # its number, time and progress
        self.before_step: Callable[[], None] = lambda: None
        device = trainer.strategy.root_device
        self.loop = Loop(
            self._job,
            self,
            {"model": module} | {f"optimizer {n}": o for n, o in enumerate(trainer.optimizers)},
            batches=1,
            examples=0,
            seed=private.global_seed(),
            device=device,
            backend=trainer.strategy.backend if device.type != "cpu" else None,
            has_scaler=bool(getattr(trainer.precision_plugin, "scaler", None)),
        )

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """Watch the module's metrics and the loggers."""
        with (
            self._metrics.in_charge(),
            self.rows.in_charge(),
            private.around_batch_end(self._watching_batch_end),
        ):
            yield

    @contextlib.contextmanager
    def _watching_batch_end(self) -> Iterator[None]:
        """Note any metric over all ranks that those hooks make of their batch."""
        module, usual = self._trainer.lightning_module, self._trainer.lightning_module.log

        def log(name: str, *arguments: Any, **keywords: Any) -> None:
            self._logged_in_hook = name if keywords.get("sync_dist") else self._logged_in_hook
            usual(name, *arguments, **keywords)

        watches = {"log": log} if self._hooks.is_batch_used_at_end else {}
        with self._metrics.watching_hooks(), shadowed(module, **watches):
            yield

    # Batches

    def begin_epoch(self) -> None:
        """Draw the epoch's order."""
        loaders, loop, epoch = self.stock.loaders(), self.loop, self._trainer.current_epoch
        for loader in loaders:
            orders.check_any_task_can_load(loader, loop.ranks)
        drawn = enumerate(
            zip(loaders, loop.orders(loaders, epoch, self.stock.set_epoch), strict=True)
        )
        self._sources = [
            Indexed(*pair, loop.ranks, derive_seed(loop.seed, epoch, index))
            for index, pair in drawn
        ]
        self._numbers, trainer = range(0), self._trainer
        self._note_trainable()
        if resumed := self._accumulations.pop((trainer.given_accumulation, epoch), None):
            trainer.accumulate_grad_batches = resumed

    def end_epoch(self) -> None:
        """Give up a step that the epoch has ended in."""
        if self._transaction:
            next(self._transaction, None)
            self._transaction = None

    def __next__(self) -> tuple[Any, int, int]:
        trainer = self._trainer
        if self._arrival:
            with self._job.alone():
                self.stock.arrive(self._arrival)
            self._arrival = {}
        self._number = number = self.stock.next_batch()
        if number >= self._length:
            raise StopIteration
        self.done = number + 1 >= self._length
        if number not in self._numbers:
            self.end_epoch()
            self.stock.align_logged_step()
            self._step_start = trainer.global_step, time.time(), self.stock.progress()
            self.loop.before_step(trainer.global_step)
            self.before_step()
            self._hooks.begin_step()
            self._numbers = self._step_from(number)
        self._hooks.note_start(number)
        self._own = next(place for place in self._share(self._numbers) if place.batch == number)
        return self._load_for_hooks(), number, 0

    @property
    def _length(self) -> int:
        """A callback may raise the limit beyond the data, as StochasticWeightAveraging does."""
        return int(min(self._trainer.num_training_batches, max(s.length for s in self._sources)))

    def _load_for_hooks(self) -> Any:
        """If the batch raises, the hooks get the one before, and the step loads it again."""
        try:
            with self.loop.loading():
                self._last_batch, self._is_given_true = [self._load(self._own)], True
        except Exception as error:
            if not self._last_batch or is_interruption(error):
                raise
            self._is_given_true = False
        return self._last_batch[0]

    def _step_from(self, number: int) -> range:
        count = self._trainer.accumulate_grad_batches
        return range(number, min((number // count + 1) * count, self._length))

    def _share(self, numbers: range) -> list[Place]:
        """A task with no batches computes stand-ins, as its hooks need one."""
        places = places_in(numbers, self.loop.ranks)
        share = self.loop.share(places, spread=False, as_usual=numbers != self._numbers)
        return share or [Place(number, 0) for number in numbers]

    def _plan(self) -> Iterator[Place]:
        numbers = self._numbers
        while numbers:
            yield from self._share(numbers)
            numbers = self._step_from(numbers.stop)

    def _load(self, place: Place) -> Any:
        parts = [source.take(place, self._plan()) for source in self._sources]
        seed_generators(derive_seed(self.loop.seed, self._trainer.global_step, "transfer", *place))
        return self.stock.combine(parts)

    # The step

    def closure(self, batch: Any) -> tuple[Any, torch.Tensor | None]:
        """Compute the stock loop's batch and its like. Return its result, and the loss to show.

        An optimizer such as L-BFGS calls this again for the step's last batch.
        """
        if not self._transaction:
            self._transaction = self._transact()
            next(self._transaction)
        result = self._transaction.send([batch])
        if self._number < self._numbers[-1]:
            self.stock.after_backward(result)
            return result, result.loss
        self._transaction = None
        self.stock.before_zero_grad()
        self.stock.after_backward(result)
        return result, self._mean_loss

    def _transact(self) -> _Transaction:
        places, shown = places_in(self._numbers, self.loop.ranks), None
        given = yield None
        reached = self._number
        for step in self.loop.attempts(places, spread=False):
            self._metrics.begin_attempt()
            with step.transaction:
                self._check_metrics_of_hooks(step)
                step.begin()
                results = {}
                for place in self._share(self._numbers):
                    if place.batch > reached:
                        given, shown, reached = (yield shown), None, place.batch
                    if given is None:
                        return step.transaction.give_up()
                    if not step.share and self.loop.has_failed:
                        result = self._last_result  # for the hooks, until this task leaves
                    else:
                        is_given = place == self._own and self._is_given_true
                        result, results[place] = self._compute(step, place, given * is_given)
                        given = [] if is_given else given
                    step.end_batch(place)
                    shown = shown or (result if place.batch == reached else None)
                reports = iter([self._metrics.report()])
                own = {p: (*_sendable(*results[p]), next(reports, None)) for p in step.share}
                agreed = self.loop.agree(step, own)
            if not (step.transaction.stands and step.share):
                self._metrics.undo()  # these batches come again, or were stand-ins
        self._note(agreed)
        yield shown
        return None

    def _check_metrics_of_hooks(self, step: FrameworkStep) -> None:
        path, members = (
            self._metrics.updated_in_hook or self._logged_in_hook,
            self._job.incarnations(),
        )
        if path and (step.rank is None or members != self._members):
            self.loop.save_and_stop(
                f"on_train_batch_end computes the metric {path}, and sees only one batch of each "
                "task that is left, so the metric would be wrong: move it to training_step",
            )
        self._members = members

    def _compute(self, step: FrameworkStep, place: Place, given: list[Any]) -> tuple[Any, Any]:
        def load_again() -> Iterator[Any]:
            parts = zip(*(source.load_again(place) for source in self._sources), strict=False)
            return (self.stock.transfer(self.stock.combine(list(each))) for each in parts)

        with step.working_on(place):
            batch = given[0] if given else self.stock.transfer(self._load(place))
            hooks = (
                contextlib.nullcontext() if given else self._hooks.applied_to(batch, place.batch)
            )
            rank = self._job.rank if step.rank is None else step.rank
            with shadowed(self._job, step=step, rank=rank), hooks:
                note_loss = step.observe(place, batch, load_again)
                with step.batch(place), self._logs.recording() as entries:
                    result = self.stock.forward_and_backward(batch, place.batch)
        note_loss(result.loss)
        self._last_result = result
        return result, (result.loss, entries)

    def _note(self, agreed: dict[Place, Any]) -> None:
        ranks = self.loop.ranks
        self._metrics.note(report for *_, report in agreed.values() if report)
        self.rows.forget()
        batches = (
            [agreed[Place(number, rank)] for rank in range(ranks)] for number in self._numbers
        )
        self._logs.replace(
            e for batch in batches for e in logs.over_ranks(each for _, each, _ in batch)
        )
        losses = [loss for loss, *_ in list(agreed.values())[-ranks:] if loss is not None]
        mean = functools.reduce(torch.add, losses) / ranks if losses else None
        self._mean_loss = None if mean is None else mean.to(self._trainer.strategy.root_device)
        parts = [float(loss) for loss, *_ in agreed.values() if loss is not None]
        # Lightning has divided each loss by this, in an epoch's short last step too.
        count = self._trainer.accumulate_grad_batches
        loss = count * sum(parts) / len(parts) if parts else None
        self.loop.note_step(loss, self._trainer.estimated_stepping_batches)

    # What a newcomer gets

    def state_dict(self) -> dict[str, Any]:
        """Return all that a newcomer needs beside the model and the optimizers."""
        if not self.loop.has_begun:
            return {}
        with self._job.alone():
            state = self.stock.state(self._step_start[2] if self.loop.saving.is_in_step else None)
        return state | {"copies": list(self._metrics.copies.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a member's `state_dict`, as at the start of its epoch."""
        if state:
            self._arrival, self._metrics.copies = state, dict(state["copies"])
            with self._job.alone():
                self.stock.approach(state)

    def list_changes(self) -> dict[str, Any]:
        """Return what hooks and steps have done that Lightning's checkpoints leave out."""
        trainer = self._trainer
        return {
            "trainable": self._note_trainable(),
            "accumulation": (
                trainer.given_accumulation,
                trainer.current_epoch,
                trainer.accumulate_grad_batches,
            ),
            "pruning": self.stock.list_pruning(),
            "attributes": self.loop.attributes.collect(),
            "monitored": apply_to_collection(dict(trainer.callback_metrics), Tensor, Tensor.cpu),
            "metrics": self._metrics.list_parts() if self.stock.is_in_epoch() else [],
        }

    def _note_trainable(self) -> dict[str, bool]:
        """Return the flags of the parameters that the run has ever frozen or unfrozen."""
        first, now = self._was_trainable, self._list_trainable()
        self._toggled |= {name for name, flag in now.items() if flag != first.get(name, flag)}
        return {name: flag for name, flag in now.items() if name in self._toggled}

    def redo_changes(self) -> None:
        """After a resume, undo `list_changes`. Lightning does not start the epoch's hooks again."""
        trainer, changes, self.changes = self._trainer, self.changes, {}
        self._note_trainable()
        if not changes:
            return
        self.stock.prune_again(changes["pruning"])
        for name, parameter in self._name_parameters().items():
            parameter.requires_grad_(changes["trainable"].get(name, parameter.requires_grad))
        self._accumulations = {tuple(changes["accumulation"][:2]): changes["accumulation"][2]}
        self.loop.attributes.apply(changes["attributes"])
        trainer.callback_metrics.update(changes["monitored"])
        self._metrics.copies = dict(enumerate(changes["metrics"]))

    def _list_trainable(self) -> dict[str, bool]:
        return {name: each.requires_grad for name, each in self._name_parameters().items()}

    def _name_parameters(self) -> dict[str, Tensor]:
        """Each keeps its name when it is pruned."""
        named = self._trainer.lightning_module.named_parameters()
        return {name.removesuffix("_orig"): parameter for name, parameter in named}

    def meet_newcomers(self) -> None:
        """A step starts with no collective call."""

    def save_for_preemption(self) -> None:
        """Write the checkpoint that `ckpt_path="last"` finds."""
        trainer, callback = self._trainer, self._trainer.checkpoint_callback
        if self._arrival:
            self.stock.arrive(self._arrival)
        last = (
            getattr(callback, "last_model_path", "") or f"{resuming.find_folder(trainer)}/last.ckpt"
        )
        if Path(last).is_symlink():  # to a checkpoint that must stay as it is
            Path(last).unlink()
        with self.stock.saving_sums():
            trainer.save_checkpoint(last)
        trainer.pointer.leave(last)
        log.warning(f"step {trainer.global_step} is saved in {last}")

    def count_steps(self) -> int:
        """Return the number of steps that are done."""
        return int(self._trainer.global_step)

    def may_skip_evaluation(self) -> bool:
        """Return False if a step is under way, or if a scheduler goes by the evaluation."""
        schedulers = self._trainer.lr_scheduler_configs
        return not (self._transaction or any(each.reduce_on_plateau for each in schedulers))

    def list_examples(self, place: Place) -> list[Any]:
        """Return the indices of a batch's examples, in each of the loaders in turn."""
        found = (source.indices(place) for source in self._sources)
        return [i for each in found for i in (each if isinstance(each, list | tuple) else [each])]

    def note_checkpoint(self, path: Any) -> None:
        """`ModelCheckpoint` has saved one that can be resumed."""
        self.loop.journal.note_checkpoint(self.count_steps())
        if self._job.is_main:
            if self._trainer.pointer.is_asked_for:
                self._trainer.pointer.leave(str(path))
            clear_unfinished_rescues(resuming.find_folder(self._trainer), self.count_steps())

    def write_rescue(self, *, is_final: bool) -> str | None:
        """Write `last-rescue-N.ckpt`, which `ckpt_path="last"` takes if it is the newest."""
        callback, folder, step = (
            self._trainer.checkpoint_callback,
            resuming.find_folder(self._trainer),
            self.count_steps(),
        )
        stem = getattr(callback, "CHECKPOINT_NAME_LAST", "last")
        path = f"{folder}/{stem}-rescue-{step}{getattr(callback, 'FILE_EXTENSION', '.ckpt')}"
        files, unfinished = get_filesystem(path), f"{folder}/{rescuing_name(step)}"
        files.makedirs(folder, exist_ok=True)
        number, began, progress = self._step_start
        try:
            with sole_writer(folder):
                if files.exists(path):
                    return None
                self.stock.save_alone(unfinished, progress if number == step else None)
                if os.path.exists(unfinished):  # what a majority has saved since then is newer
                    os.utime(unfinished, (began, began))
                files.mv(unfinished, path)
                self._trainer.pointer.leave(path)
        finally:
            if files.exists(unfinished):
                files.rm(unfinished)
        return path


def _sendable(loss: torch.Tensor | None, entries: list[logs.Entry]) -> tuple[Any, Any]:
    return None if loss is None else loss.cpu(), logs.sendable(entries)
