"""All that `Trainer` needs of the private parts of transformers, Accelerate and TRL."""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers.trainer
import transformers.trainer_utils
from packaging.version import Version

from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.transformers import checkpoints
from groupcomm.transformers.loading import has_weights
from groupcomm.transformers.processes import believing_in

if TYPE_CHECKING:
    from groupcomm.transformers.run import TrainingRun
    from groupcomm.transformers.sharded_run import ShardedRun

_stock: Any = transformers.trainer.Trainer
_SCHEDULER_FILE = "scheduler.pt"
_COUNTERS = "_globalstep_last_logged", "current_flos", "_total_train_tokens"
_OF_ONE_CALL = "_initial_global_step", "_initial_num_input_tokens_seen", "_total_loss_scalar"
# Earlier releases do not step the optimizer after a stream's last, short step.
STEPS_AFTER_SHORT_STEP = Version(transformers.__version__) >= Version("5.27.1")


class PrivateHooks(_stock):  # type: ignore[misc]
    """Overrides of the stock loop's private methods, which hand over to the `TrainingRun`."""

    _training_run: "TrainingRun | None" = None
    control: Any

    @property
    def _shards(self) -> "ShardedRun | None":
        """The run whose sharded model this trainer has, if it has one."""
        sharded = self._training_run and self._training_run.sharded
        return sharded if sharded and sharded.model is self.model else None

    def _move_model_to_device(self, *arguments: Any) -> None:
        if not self.args.fsdp:  # or else only its shards go there
            super()._move_model_to_device(*arguments)

    def _init_training_state(self, max_steps: int, *rest: Any) -> tuple[int, int]:
        # A newcomer learns its place in the data with the state, which needs the optimizer first.
        position: tuple[int, int] = super()._init_training_state(max_steps, *rest)
        run, (*_, checkpoint, _trial) = self._training_run, rest
        assert run
        with believing_in(1):  # so that the model gets no DDP wrapper
            self._prepared = super()._prepare_for_training(max_steps, run.loader, checkpoint)
        return run.start(position, checkpoint)

    def _prepare_for_training(self, *_: Any) -> Any:
        return self.__dict__.pop("_prepared")

    def _run_epoch(self, **arguments: Any) -> None:
        run, epoch, first = self._training_run, arguments["epoch"], arguments["epochs_trained"]
        assert run
        skipped = arguments["steps_trained_in_current_epoch"] if epoch == first else 0
        arguments["train_dataloader"] = run.begin_epoch(epoch, skipped)
        self._finish_evaluation(arguments["trial"], arguments["ignore_keys_for_eval"])
        # The stock loop would make one more step from a checkpoint of the last.
        self.control.should_training_stop |= self.state.global_step >= self.state.max_steps
        if self.control.should_training_stop:
            return
        # Only a resumed run may start in the middle of an epoch.
        arguments["resume_from_checkpoint"] = "memory" if skipped else None
        super()._run_epoch(**arguments)

    def _finish_evaluation(self, trial: Any, ignore_keys: Any) -> None:
        """Make the evaluation that the resumed checkpoint was written in."""
        assert self._training_run
        if unfinished := self._training_run.take_unfinished_work():
            vars(self.control).update(unfinished)
            place = self.model_wrapped, trial, int(self.state.epoch), ignore_keys
            self._maybe_log_save_evaluate(
                self._tr_loss, None, *place, self._training_run.start_time
            )

    def _load_from_checkpoint(self, folder: Any, model: Any = None) -> None:
        if has_weights(self.model):
            with _loading_renamed_weights(self, self.model if model is None else model, folder):
                super()._load_from_checkpoint(folder, model)

    def _load_optimizer_and_scheduler(self, folder: Any) -> None:
        if not self.args.fsdp:
            super()._load_optimizer_and_scheduler(folder)
        elif (file := Path(folder, _SCHEDULER_FILE)).exists():
            self.lr_scheduler.load_state_dict(torch.load(file, weights_only=True))

    def _save_optimizer_and_scheduler(self, folder: str) -> None:
        if self._shards:  # whose optimizer all tasks have written together
            torch.save(self.lr_scheduler.state_dict(), Path(folder, _SCHEDULER_FILE))
        else:
            super()._save_optimizer_and_scheduler(folder)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        run = self._shards
        super()._save(output_dir, state_dict=state_dict or (run and run.whole_weights))

    def _load_best_model(self) -> None:
        def load() -> None:
            with _loading_renamed_weights(self, self.model, self.state.best_model_checkpoint):
                super(PrivateHooks, self)._load_best_model()

        return run.load_whole_weights(load) if (run := self._shards) else load()

    def _load_rng_state(self, _: Any) -> None:
        """Draws depend on the step and the batch, so there is nothing to load."""

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        self._agree_on_control()
        super()._maybe_log_save_evaluate(*arguments, **keywords)
        self._agree_on_control()

    def _evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        if self._training_run and self._training_run.loop.is_newcomer:
            return {}  # the members have made the evaluation at the start
        metrics = super()._evaluate(*arguments, **keywords)
        self._agree_on_control()
        return metrics

    def _agree_on_control(self) -> None:
        """The main task's callbacks decide, as they have seen the most of the run."""
        self.control.__dict__.update(the_job().gather(vars(self.control))[0])

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run, job = self._training_run, the_job()
        if run and self.is_in_train:
            run.loop.before_checkpoint()
        self.store_flos()
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")

        def write() -> Any:
            if run:
                run.add_to_checkpoint(folder)
            with believing_in(1):
                super(PrivateHooks, self)._save_checkpoint(model, trial)
            return self.state.best_model_checkpoint

        def write_alone() -> Any:
            with checkpoints.replacing(folder):
                return write()

        if self._shards:
            self.state.best_model_checkpoint = self._shards.save_whole(write, folder)
        else:
            self.state.best_model_checkpoint = job.broadcast_from_main(write_alone)
        if run and not self.args.save_only_model:
            run.note_checkpoint()

    def _track_num_input_tokens(self, _: Any) -> None:
        """`tokens_in` counts them, for each batch that a step has committed."""

    def _finalize_training(self, trial: Any, samples: int, _: float) -> Any:
        assert self._training_run
        self._finish_evaluation(trial, None)
        the_job().gather(None)  # so that a loss in the last callbacks is known
        return super()._finalize_training(trial, samples, self._training_run.start_time)


def _loading_renamed_weights(
    trainer: Any, model: Any, folder: Any
) -> contextlib.AbstractContextManager[None]:
    """Some weights, such as Mixtral's experts, are saved under other names than the model's own.

    The stock loop only warns of those, and goes on with whatever the model had in their place.
    """
    warn = trainer._issue_warnings_after_load

    def load(result: Any) -> None:
        missing = set(result.missing_keys)
        if missing and result.unexpected_keys and isinstance(model, transformers.PreTrainedModel):
            own = model.state_dict()
            dtype = functools.reduce(torch.promote_types, (own[key].dtype for key in missing))
            options = {"config": copy.deepcopy(model.config), "output_loading_info": True}
            kind: Any = type(model)
            saved, report = kind.from_pretrained(folder, dtype=dtype, **options)
            found = missing - set(report["missing_keys"])
            model.load_state_dict(
                {k: v for k, v in saved.state_dict().items() if k in found}, False
            )
            result = type(result)(sorted(missing - found), sorted(report["unexpected_keys"]))
        warn(result)

    return shadowed(trainer, _issue_warnings_after_load=load)


def tokens_in(trainer: Any, inputs: Any) -> int:
    """Return the number of tokens in one batch, if the trainer is to count them."""
    before = trainer.state.num_input_tokens_seen
    with believing_in(1):
        _stock._track_num_input_tokens(trainer, inputs)
    count, trainer.state.num_input_tokens_seen = (
        trainer.state.num_input_tokens_seen - before,
        before,
    )
    return int(count)


def save_checkpoint(trainer: Any) -> None:
    """Write a checkpoint of the current step."""
    trainer._save_checkpoint(trainer.model_wrapped, getattr(trainer, "_trial", None))


def checkpoint_folder(trainer: Any) -> Path:
    """Return the folder of the run's checkpoints."""
    return Path(trainer._get_output_dir(getattr(trainer, "_trial", None)))


def save_checkpoint_in(trainer: Any, folder: Path) -> Path:
    """Write a checkpoint in a folder of its own, leave the trainer as it was, and give the path."""
    state = copy.deepcopy(trainer.state)
    aside = {"_get_output_dir": lambda trial: str(folder), "_push_from_checkpoint": lambda _: None}
    with shadowed(trainer, state=state, current_flos=trainer.current_flos, **aside):
        trainer._save_checkpoint(trainer.model_wrapped, None)
    path = folder / f"checkpoint-{state.global_step}"
    state.best_model_checkpoint = trainer.state.best_model_checkpoint
    state.save_to_json(str(path / checkpoints.STATE_FILE))
    return path


def find_rescues_too() -> None:
    """Have `get_last_checkpoint`, and so `resume_from_checkpoint=True`, consider `rescue-N`."""
    transformers.trainer_utils._re_checkpoint = checkpoints.NAME


def counters_of(trainer: Any) -> dict[str, Any]:
    """Return the loop's running sums, and TRL's."""
    names = (*_COUNTERS, *_OF_ONE_CALL, "_tr_loss")
    counters = {name: getattr(trainer, name) for name in names if hasattr(trainer, name)}
    return {"counters": counters, "metrics": dict((metrics_of(trainer) or {}).get("train", {}))}


def set_counters(trainer: Any, state: dict[str, Any], *, is_same_call: bool) -> None:
    """Undo `counters_of`, once the loop has set its sums up."""
    for name, value in state.get("counters", {}).items():
        if name == "_tr_loss":
            trainer._tr_loss.fill_(value)
        elif is_same_call or name not in _OF_ONE_CALL:
            setattr(trainer, name, value)
    if not is_same_call:  # whose mean loss is that of its own steps
        trainer._total_loss_scalar -= trainer._tr_loss.item()
    if tables := metrics_of(trainer):
        tables["train"].clear()
        tables["train"].update(state.get("metrics", {}))


def metrics_of(trainer: Any) -> dict[str, Any] | None:
    """Return TRL's lists of each metric's values since the last log, for "train" and "eval"."""
    is_trl = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
    tables = getattr(trainer, "_metrics", None)
    return tables if is_trl and isinstance(tables, dict) and "train" in tables else None


@contextlib.contextmanager
def counting_tokens(trainer: Any) -> Iterator[list[int]]:
    """Leave TRL's total of tokens alone. If it has one, the list gets what the block has added."""
    added: list[int] = []
    names = ["_total_train_tokens"] * hasattr(trainer, "_total_train_tokens")
    with shadowed(trainer, **dict.fromkeys(names, 0)):
        yield added
        added += [getattr(trainer, name) for name in names]


def add_tokens(trainer: Any, count: int) -> int:
    """Add to TRL's total of tokens, and return that."""
    trainer._total_train_tokens = total = trainer._total_train_tokens + count
    return int(total)


def list_own_attributes(trainer: Any) -> list[tuple[str, Any]]:
    """Return the trainer's attributes, but for the loop's running loss."""
    return [(name, value) for name, value in vars(trainer).items() if name != "_tr_loss"]


def completions_of(trainer: Any) -> dict[str, Any]:
    """Return the completions that TRL's GRPO and RLOO have generated for a rank's next batches."""
    return {name: vars(trainer)[name] for name in ["_buffered_inputs"] if name in vars(trainer)}


def wrap_interleaving(wrap: Callable[[Any], Any]) -> None:
    """Wrap the function with which `datasets.interleave_datasets` mixes streams."""
    own = vars(importlib.import_module("datasets.combine"))
    own["_interleave_iterable_datasets"] = wrap(own["_interleave_iterable_datasets"])


def skipping_no_batches() -> contextlib.AbstractContextManager[None]:
    """The run goes to its place in the data itself."""
    return shadowed(transformers.trainer, skip_first_batches=lambda loader, _: loader)


def with_norm(trainer: Any, norm: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
    """Have the loop clip nothing, and log this norm."""
    return shadowed(trainer, _clip_grad_norm=lambda _: None, _get_grad_norm=lambda *_, **__: norm())


def purge_board(callback: Any, step: int) -> None:
    """Have TensorBoard drop what an earlier attempt has logged from this step on."""
    usual = callback._SummaryWriter

    def make_once(**options: Any) -> Any:
        callback._SummaryWriter = usual
        return usual(purge_step=step, **options)

    callback._SummaryWriter = make_once


def restart_reporting(callback: Any) -> None:
    """Let one of the callbacks for dashboards set itself up again, now on the main task."""
    if hasattr(callback, "_initialized"):
        callback._initialized = False


@contextlib.contextmanager
def as_active_loader(accelerator: Any, loader: Any) -> Iterator[None]:
    """Have Accelerate read `end_of_dataloader` and `remainder` from this loader."""
    accelerator.gradient_state._add_dataloader(loader)
    try:
        yield
    finally:
        accelerator.gradient_state._remove_dataloader(loader)


@contextlib.contextmanager
def logging_without_gather(trainer: Any) -> Iterator[None]:
    """Each task's running loss is the global one already, and gathering it could meet a loss."""
    usual = vars(transformers.trainer)["nested_gather"]

    def gather(tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        return tensor if tensor is trainer._tr_loss else usual(tensor, *arguments, **keywords)

    with shadowed(transformers.trainer, nested_gather=gather):
        yield
