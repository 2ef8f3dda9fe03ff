"""All that `Trainer` needs of the private parts of transformers and Accelerate."""

import contextlib
import copy
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers.trainer
import transformers.trainer_utils

from groupcomm.log import log
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.training.exact.platform import describe_for_checkpoint, warn_of_platform
from groupcomm.transformers.processes import believing_in

if TYPE_CHECKING:
    from groupcomm.transformers.run import TrainingRun

_stock: Any = transformers.Trainer
_PLATFORM_FILE = "groupcomm_platform_1.txt"  # of an exact run
_STATE_FILE = "trainer_state.json"  # a checkpoint's last
_COUNTERS = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)


class PrivateHooks(_stock):  # type: ignore[misc]
    """Overrides of the stock loop's private methods, which hand over to the `TrainingRun`."""

    _training_run: "TrainingRun"

    def _init_training_state(self, max_steps: int, *rest: Any) -> tuple[int, int]:
        # A newcomer learns its place in the data with the state, which needs the optimizer first.
        position: tuple[int, int] = super()._init_training_state(max_steps, *rest)
        run, (*_, checkpoint, _trial) = self._training_run, rest
        with believing_in(1):  # so that the model gets no DDP wrapper
            self._prepared = super()._prepare_for_training(max_steps, run.loader, checkpoint)
        if checkpoint and (file := Path(checkpoint, _PLATFORM_FILE)).exists():
            now = describe_for_checkpoint(self.args.device)
            if (warning := warn_of_platform(file.read_text(), now)) and the_job().is_main:
                log.warning(warning)
        return run.start(position)

    def _prepare_for_training(self, *_: Any) -> Any:
        return self.__dict__.pop("_prepared")

    def _run_epoch(self, **arguments: Any) -> None:
        epoch, first = arguments["epoch"], arguments["epochs_trained"]
        skipped = arguments["steps_trained_in_current_epoch"] if epoch == first else 0
        arguments["train_dataloader"] = self._training_run.begin_epoch(epoch, skipped)
        # Only a resumed run may start in the middle of an epoch.
        arguments["resume_from_checkpoint"] = "memory" if skipped else None
        super()._run_epoch(**arguments)

    def _load_from_checkpoint(self, folder: Any, model: Any = None) -> None:
        with _loading_renamed_weights(self, self.model if model is None else model, folder):
            super()._load_from_checkpoint(folder, model)

    def _load_best_model(self) -> None:
        with _loading_renamed_weights(self, self.model, self.state.best_model_checkpoint):
            super()._load_best_model()

    def _load_rng_state(self, _: Any) -> None:
        """Draws depend on the step and the batch, so there is nothing to load."""

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        self._agree_on_control()
        super()._maybe_log_save_evaluate(*arguments, **keywords)
        self._agree_on_control()

    def _evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        if self._training_run.loop.is_newcomer:
            return {}  # the members have made the evaluation at the start
        metrics = super()._evaluate(*arguments, **keywords)
        self._agree_on_control()
        return metrics

    def _agree_on_control(self) -> None:
        """The main task's callbacks decide, as they have seen the most of the run."""
        self.control.__dict__.update(the_job().gather(vars(self.control))[0])

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.is_in_train:
            self._training_run.loop.before_checkpoint()
        self.store_flos()
        best = the_job().broadcast_from_main(lambda: self._write_checkpoint(model, trial))
        self.state.best_model_checkpoint = best

    def _write_checkpoint(self, model: Any, trial: Any) -> Any:
        with believing_in(1):
            super()._save_checkpoint(model, trial)
        if platform := describe_for_checkpoint(self.args.device):
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            (folder / _PLATFORM_FILE).write_text(platform)
        return self.state.best_model_checkpoint

    def _track_num_input_tokens(self, _: Any) -> None:
        """`tokens_in` counts them, for each batch that a step has committed."""

    def _finalize_training(self, trial: Any, samples: int, _: float) -> Any:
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
    state.save_to_json(str(path / _STATE_FILE))
    return path


def find_rescues_too() -> None:
    """Have `get_last_checkpoint`, and so `resume_from_checkpoint=True`, consider `rescue-N`."""
    transformers.trainer_utils._re_checkpoint = re.compile(r"^(?:checkpoint|rescue)-(\d+)$")


def prefer_rescue(asked: Any, output_dir: str) -> Any:
    """Return what to resume from. A host that vanishes as it saves leaves half a checkpoint."""
    find: Any = transformers.trainer_utils.get_last_checkpoint
    if found := find(output_dir) if asked is True else asked:
        rescue = Path(found).parent / Path(found).name.replace("checkpoint-", "rescue-")
        if not Path(found, _STATE_FILE).exists() and (rescue / _STATE_FILE).exists():
            return str(rescue)
    return asked


def counters_of(trainer: Any) -> dict[str, Any]:
    """Return the loop's running sums, which it sets up only after the state has come."""
    return {name: getattr(trainer, name) for name in _COUNTERS if hasattr(trainer, name)}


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
