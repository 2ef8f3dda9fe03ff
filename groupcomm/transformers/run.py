"""One call of `Trainer.train`: the stock loop counts the batches, and this computes them.

The loop gets markers in place of a step's batches. At the last marker, this task's share of the
real ones runs as one transaction.
"""

import contextlib
import copy
import functools
import itertools
import math
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device

from groupcomm.errors import ConfigError
from groupcomm.torch.frameworks import orders
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.loop import Loop
from groupcomm.torch.frameworks.record import RunRecord
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.frameworks.sources import Indexed, Place, places_in
from groupcomm.torch.frameworks.step import FrameworkStep
from groupcomm.torch.frameworks.stream import Stream
from groupcomm.torch.rescue import (
    CannotRescue,
    clear_unfinished_rescues,
    rescuing_name,
    sole_writer,
)
from groupcomm.torch.training.seeds import derive_seed
from groupcomm.transformers import checkpoints, private
from groupcomm.transformers.attributes import RankAttributes
from groupcomm.transformers.loaders import set_epoch, unprepared
from groupcomm.transformers.loop_state import LoopState
from groupcomm.transformers.processes import believing_in
from groupcomm.transformers.sharded_run import ShardedRun
from groupcomm.transformers.trl import TrlMetrics

_COUNTED = {"counters", "metrics"}


class _BatchResult(NamedTuple):
    loss: float
    flos: float
    tokens: int
    metrics: Any
    attributes: dict[str, Any]


class TrainingRun:
    """Holds the trainer's own methods, which markers never reach."""

    loop: Loop
    loader: Any
    _source: Indexed | Stream

    def __init__(self, trainer: Any, record: RunRecord | None) -> None:
        self._trainer, self._job = trainer, the_job()
        self._get_loader, self._get_samples = (
            trainer.get_train_dataloader,
            trainer.get_batch_samples,
        )
        self._training_step, self._count_flos = trainer.training_step, trainer.floating_point_ops
        self._position = 0, 0  # the epoch, and the batches that each virtual rank has had in it
        self._numbers = range(0)  # of the batches that the present step has asked for
        self._places: list[Place] = []
        self._markers: list[dict[str, Any]] = []
        self._ignores_skip = trainer.args.ignore_data_skip
        self._state, self._attributes = LoopState(trainer), RankAttributes(trainer)
        self._metrics = TrlMetrics(trainer, "train")
        # From a checkpoint or from a member, until the stock loop has set itself up.
        self._arriving: dict[str, Any] = record.loop if record else {}
        self._unfinished: dict[str, bool] = self._arriving.get("unfinished", {})
        self.sharded: ShardedRun | None = None
        self.start_time, self._stack = time.time(), contextlib.ExitStack()

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """Stand between the stock loop and the trainer's methods."""
        hooks = {
            "get_train_dataloader": self._make_loader,
            "get_resumed_dataloader": lambda loader, _: loader,
            "get_batch_samples": self._begin_step,
            "training_step": self._run_step,
            "floating_point_ops": lambda _: 0,
        }
        with (
            shadowed(self._trainer, **hooks),
            shadowed(self._trainer.accelerator, is_groupcomms=True),  # so --patch lets it train
            private.logging_without_gather(self._trainer),
            private.skipping_no_batches(),
            self._stack,
        ):
            try:
                yield
                self._require_loop()
                self.loop.end()
            except BaseException as error:
                if hasattr(self, "loop"):
                    self.loop.saving.save_after(error)
                raise
            finally:
                if hasattr(self, "loop"):
                    self.loop.release()

    def _require_loop(self) -> None:
        if not hasattr(self, "loop"):
            raise ConfigError(
                f"{type(self._trainer).__name__} has a training loop of its own, which groupcomm "
                "cannot take over: use the stock class, with `groupcomm run --max-restarts N`"
            )

    def _make_loader(self) -> Any:
        size = self._job.ranks
        with believing_in(size):
            loader = self._get_loader()
        orders.fit_to_size(loader, size)
        if not hasattr(self, "loader"):  # later calls are the callbacks'
            self.loader = loader
        return loader

    def start(self, position: tuple[int, int], checkpoint: str | None) -> tuple[int, int]:
        """Join the other tasks. Return the place in the data at which this task starts."""
        trainer, args, ranks = self._trainer, self._trainer.args, self._job.ranks
        whole, config = unprepared(self.loader), args.accelerator_config
        if orders.is_indexed(self.loader):
            orders.check_any_task_can_load(self.loader, ranks)
        elif config.split_batches or (whole is self.loader and ranks > 1):
            raise ConfigError(
                "no other task could take over this one's part of the stream: give the trainer "
                "the whole stream as train_dataset, and do not set split_batches"
            )
        elif "epoch" in self._arriving and not self._ignores_skip:
            examples = ranks * checkpoints.sizes_of(args)[0]
            position = self._arriving["epoch"], self._arriving["examples"] // examples
        self._position, optimizer = position, trainer.optimizer.optimizer
        if checkpoint:
            self._state.resume_callbacks()
        if checkpoint and (file := Path(checkpoint, checkpoints.RANKS_FILE)).exists():
            saved = torch.load(file, weights_only=True)
            self._attributes.take_over(saved if len(saved) == ranks else {})
        self._state.follow_boards(self._arriving)
        modules, reference = {"model": trainer.model}, getattr(trainer, "ref_model", None)
        if reference is not None and (args.fsdp or getattr(args, "sync_ref_model", False)):
            modules["ref_model"] = reference.requires_grad_(False)
        self.sharded = ShardedRun(trainer, modules, checkpoint) if args.fsdp else None
        self.loop = Loop(
            self._job,
            self,
            modules | {"optimizer": optimizer},
            batches=args.gradient_accumulation_steps,
            examples=len(whole.dataset) if orders.is_indexed(whole) else 0,
            seed=args.seed,
            device=args.device,
            backend=args.ddp_backend if args.device.type != "cpu" else None,
            has_scaler=bool(trainer.accelerator.scaler),
            timeout=args.ddp_timeout if args.ddp_timeout != type(args).ddp_timeout else None,
            sharding=self.sharded.shards if self.sharded else None,
        )
        self.loop.start()
        if self.sharded:
            # A sharded start copies no task's state, and each has named folders by its own clock.
            self._state.follow_boards(self._job.gather(self._state.for_resume())[0])
            self._stack.enter_context(self.sharded.in_charge(self.loop))
        return self._position

    # Epochs and steps

    def begin_epoch(self, epoch: int, skipped: int) -> tuple[()]:
        """Return what the stock loop is to take for the epoch's loader."""
        loader, loop = self.loader, self.loop
        if self._arriving:
            private.set_counters(self._trainer, self._arriving, is_same_call=loop.is_newcomer)
        if loop.is_newcomer:  # again, as its callbacks have since seen the epoch's start
            self._state.load(self._arriving)
        self._position, self._arriving = (epoch, skipped), {}
        self._trainer.args.ignore_data_skip &= not skipped
        seed = derive_seed(loop.seed, epoch)
        if orders.is_indexed(loader):
            (order,) = loop.orders([loader], epoch, lambda number: set_epoch(loader, number))
            self._source = Indexed(unprepared(loader), order, loop.ranks, seed)
        else:
            set_epoch(unprepared(loader).dataset, epoch)
            reads = not (loop.is_newcomer and skipped)
            self._source = Stream(unprepared(loader), loop.ranks, seed, reads=reads)
            if skipped:
                self._source.read(range(skipped, skipped))  # outside any limit on a step
        return ()

    def take_unfinished_work(self) -> dict[str, bool]:
        """Return the flags of an evaluation that the checkpoint was written in, once."""
        flags, self._unfinished = self._unfinished, {}
        return flags

    def _begin_step(self, _: Any, count: int, __: Any) -> tuple[list[Any], None]:
        self._require_loop()
        self._trainer.args.ignore_data_skip, first = self._ignores_skip, self._position[1]
        self._numbers, source = range(first, first + count), self._source
        if isinstance(source, Stream):
            with self.loop.loading():
                source.read(self._numbers)
        elif not source.places(self._numbers):
            return [], None
        self.loop.before_step(self._trainer.state.global_step)
        self.meet_newcomers()
        if not self._places:
            return [], None
        last = self._places[-1].batch + 1
        self._markers = [{} for _ in range(first, last)]
        if isinstance(source, Stream) and not private.STEPS_AFTER_SHORT_STEP:
            self._markers = [{} for _ in range(count)]
        return list(self._markers), None

    def meet_newcomers(self) -> None:
        """Find the step's places, which for a stream takes all tasks."""
        source, numbers = self._source, self._numbers
        found = source.agree(numbers) if isinstance(source, Stream) else source.places(numbers)
        if found and self.loop.has_fixed_size:  # so each rank needs a batch, as a stream may lack
            found = places_in(range(numbers.start, found[-1].batch + 1), self.loop.ranks)
        self._places = found

    def _plan(self, share: list[Place]) -> Iterator[Place]:
        yield from share
        first, count = self._places[-1].batch + 1, self._trainer.args.gradient_accumulation_steps
        assert isinstance(self._source, Indexed)
        while places := self._source.places(range(first, first + count)):
            yield from self.loop.share(places, spread=True, as_usual=True)
            first += count

    def _run_step(self, model: Any, marker: Any, *rest: Any, **keywords: Any) -> torch.Tensor:
        self._require_loop()
        if not any(marker is each for each in self._markers):
            return self._training_step(model, marker, *rest, **keywords)  # type: ignore[no-any-return]
        total = self._commit_step(model) if marker is self._markers[-1] else 0.0
        return torch.tensor(total / self.loop.ranks, device=self._trainer.args.device)

    def _commit_step(self, model: Any) -> float:
        """Return the sum of the batches' losses."""
        trainer, state, end = self._trainer, self._trainer.state, self._places[-1].batch + 1
        trainer.current_gradient_accumulation_steps = end - self._position[1]
        self._attributes.begin_step()
        self.loop.keeps_ranks_whole = self._attributes.are_used
        tokens = state.num_input_tokens_seen  # which GRPO counts in its step
        for step in self.loop.attempts(self._places, spread=True):
            with step.transaction:
                agreed = self.loop.agree(step, self._compute(step, model))
                if self.sharded:
                    self.sharded.update(step)
            if not step.transaction.stands:
                state.num_input_tokens_seen = tokens
                self._attributes.begin_attempt()
        if not self.sharded:
            self.loop.guard_optimizers()
        results = {place: _BatchResult(*each) for place, each in agreed.items()}
        self._attributes.commit((place.rank, each.attributes) for place, each in results.items())
        alike = itertools.groupby(results, lambda place: place.batch)
        self._metrics.add([results[place].metrics for place in places] for _, places in alike)
        trainer.current_flos += sum(each.flos for each in results.values())
        state.num_input_tokens_seen += sum(each.tokens for each in results.values())
        self._position = self._position[0], end
        total: float = sum(each.loss for each in results.values())
        self.loop.note_step(total / self.loop.ranks, state.max_steps)
        return total

    def _compute(self, step: FrameworkStep, model: Any) -> dict[Place, Any]:
        trainer, own = self._trainer, list(dict.fromkeys(step.turns))
        step.begin()
        inputs, note_loss, results = {}, {}, dict[Place, Any]()
        for place in own:
            with step.working_on(place):
                inputs[place] = self._source.take(place, self._plan(own))
                again = getattr(self._source, "load_again", None)
                again = again and functools.partial(again, place)
                note_loss[place] = step.observe(place, inputs[place], again)
        items = self._count_items(step, inputs)
        step.restart_stopwatch()
        for place in step.turns:
            with step.working_on(place):
                is_needed_again = step.turns.count(place) > 1
                loaded = copy.deepcopy(inputs[place]) if is_needed_again else inputs.pop(place)
                batch = send_to_device(loaded, trainer.args.device)
                counts = float(self._count_flos(batch)), private.tokens_in(trainer, batch)
                self._attributes.enter(place.rank)
                with self._in_batch(step, place), self._metrics.recording() as metrics:
                    loss = self._training_step(model, batch, items[place.rank])
                left = self._attributes.leave(place.rank)
            step.end_batch(place)
            if place not in results:
                note_loss[place](loss)
                results[place] = loss, *counts, tuple(metrics), left
        return {place: (results[place][0].item(), *results[place][1:]) for place in step.share}

    @contextlib.contextmanager
    def _in_batch(self, step: FrameworkStep, place: Place) -> Iterator[None]:
        backward = {"backward": step.sharded_backward} if self.sharded else {}
        with (
            believing_in(self.loop.ranks),
            shadowed(self._job, rank=self._job.rank if step.rank is None else step.rank),
            shadowed(self._trainer.accelerator, **backward),
            step.batch(place),
        ):
            yield

    def _count_items(self, step: FrameworkStep, inputs: dict[Place, Any]) -> dict[int, Any]:
        """Return what each virtual rank divides its loss by, which is a number of labels."""
        args, own = self._trainer.args, []
        with believing_in(1):
            for place in step.share:
                _, count = self._get_samples(iter([inputs[place]]), 1, torch.device("cpu"))
                own.append((place.rank, count))
        counts = [pair for pairs in step.gather(own) for pair in pairs if pair[1] is not None]

        def total(rank: int) -> Any:
            parts = [n for of, n in counts if of == rank or args.average_tokens_across_devices]
            return torch.as_tensor(sum(parts), device=args.device) if parts else None

        return {rank: total(rank) for rank in {place.rank for place in inputs}}

    # What a newcomer and a checkpoint get

    def state_dict(self) -> dict[str, Any]:
        """Return all that a newcomer needs beside the model and the optimizer."""
        own = {"position": self._position, "seconds": time.time() - self.start_time}
        counters = {key: self._arriving[key] for key in self._arriving.keys() & _COUNTED}
        ranks = {"attributes": self._list_attributes()}
        return self._state.for_newcomer() | counters | own | ranks

    def _list_attributes(self) -> dict[int, dict[str, Any]]:
        if hasattr(self, "loop") and not self.loop.saving.is_in_step:
            self._attributes.begin_step()  # as the script may have reset some since the last
        return self._attributes.of_ranks

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a member's `state_dict`, unless this task has been in the loop itself."""
        if self.loop.has_begun:
            return
        self._state.load(state)
        self._attributes.take_over(state["attributes"])
        self._position, self.start_time = state["position"], time.time() - state["seconds"]
        self._arriving = state if self.loop.is_newcomer else self._arriving

    def add_to_checkpoint(self, folder: Path) -> None:
        """Write what a resume needs beside the trainer's own files."""
        trainer, sizes = self._trainer, checkpoints.sizes_of(self._trainer.args)
        flags = {
            name: getattr(trainer.control, name) for name in ("should_evaluate", "should_save")
        }
        record = RunRecord.of_run(
            sizes,
            trainer.args.device,
            epoch=self._position[0],
            examples=math.prod((self._position[1], self._job.ranks, sizes[0])),
            unfinished=flags if trainer.control.should_evaluate else {},
            **self._state.for_resume(),
        )
        (folder / checkpoints.RECORD_FILE).write_text(record.model_dump_json())
        if any(self._list_attributes().values()) and not trainer.args.save_only_model:
            torch.save(self._attributes.of_ranks, folder / checkpoints.RANKS_FILE)

    def save_for_preemption(self) -> None:
        """Write the trainer's own kind of checkpoint, and tell the main task's callbacks."""
        trainer = self._trainer
        private.save_checkpoint(trainer)
        if self._job.is_main:
            with self._job.alone(), believing_in(1):
                trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def count_steps(self) -> int:
        """Return the number of steps that are done."""
        return int(self._trainer.state.global_step)

    def may_skip_evaluation(self) -> bool:
        """Return False if the scheduler goes by the evaluation, which a resumed run leaves out."""
        return self._trainer.args.lr_scheduler_type not in ("reduce_lr_on_plateau", "greedy")

    def list_examples(self, place: Place) -> list[Any]:
        """Return the indices of a batch's examples."""
        indices = self._source.indices(place)
        return list(indices) if isinstance(indices, list | tuple) else [indices]

    def note_checkpoint(self) -> None:
        """The trainer has saved one that can be resumed."""
        self.loop.journal.note_checkpoint(step := self.count_steps())
        if self._job.is_main:
            clear_unfinished_rescues(private.checkpoint_folder(self._trainer), step)

    def write_rescue(self, *, is_final: bool) -> Path | None:
        """Write `checkpoint-N` if it is final, or else `rescue-N`, which rotation passes over."""
        folder, step = private.checkpoint_folder(self._trainer), self.count_steps()
        path = folder / f"{'checkpoint' if is_final else 'rescue'}-{step}"
        unfinished = folder / rescuing_name(step)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with sole_writer(folder):
                if path.exists():
                    return None
                # If the folder is deleted as abandoned, the Trainer makes it again and writes on.
                unfinished.mkdir()
                (marker := unfinished / "marker").touch()
                written = private.save_checkpoint_in(self._trainer, unfinished)
                if not marker.exists():
                    raise CannotRescue(f"{unfinished} was deleted while it was being written")
                written.rename(path)
        except OSError:
            if not path.exists():  # or another survivor was quicker
                raise
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        return path
