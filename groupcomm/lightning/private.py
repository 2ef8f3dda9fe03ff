"""All that `Trainer` needs of the private parts of Lightning and torchmetrics."""

import contextlib
import copy
import csv
import functools
import importlib
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning, WeightAveraging
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loops import evaluation_loop, fit_loop
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.loops.utilities import _select_data_fetcher
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors import data_connector
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES
from lightning.pytorch.utilities.migration.utils import pl_legacy_patch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils._pytree import tree_unflatten
from torchmetrics import Metric

from groupcomm.errors import ConfigError
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.orders import fit_to_size
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.torch.state.pruning import prune_alike

StockTrainer: Any = Trainer
# The epoch's sums, in a rescue or after a preemption: its closing hooks may need them.
LOGGED = "groupcomm_logged_1"
_SUMS = "value", "cumulated_batch_size", "_forward_cache", "has_reset", "_update_count"
_OPTIONS = (
    *("prog_bar", "logger", "on_step", "on_epoch"),
    *("enable_graph", "add_dataloader_idx", "metric_attribute"),
)
_OF_CHECKPOINTING = (
    *("dirpath", "_last_global_step_saved"),
    *("_last_checkpoint_saved", "_defer_save_until_validation"),
)
_LIVE_WEIGHTS = "current_model_state"  # where `WeightAveraging` has put its average in `state_dict`
_NOT_SENT = (
    _LIVE_WEIGHTS,
    "optimizer_states",
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
)


def share_processors(tasks: int) -> None:
    """Limit torch's threads as DDP's launcher does, unless OMP_NUM_THREADS is set."""
    if tasks > 1:
        _set_num_threads_if_needed(tasks)


def global_seed() -> int:
    """Return the seed that `seed_everything` got, or else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class Fetcher:
    """What the loops ask of a fetcher, beside the next batch."""

    done, fetched = False, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, int, int]:
        raise StopIteration

    def setup(self, combined: Any) -> None:
        """Let the combined loader tell its length, without starting any of its loaders."""
        make = _SUPPORTED_MODES[combined._mode]["iterator"]
        combined._iterator = make(combined.flattened, combined.limits)

    def teardown(self) -> None:
        """Workers end when their batches do."""


# Results and metrics


def results_of(loop: Any) -> Any:
    """Return the collection that `self.log` writes to in this loop."""
    return loop._results


def key_of(results: Any, hook: str, name: str, has_index: bool) -> str:
    """Return the key under which the collection keeps a logged value."""
    index = results.dataloader_idx if has_index else None
    return f"{hook}.{name}" + ("" if index is None else f".{index}")


def sums_of(results: Any, key: str) -> dict[str, Any] | None:
    """Return what a key has added up. Logging replaces these tensors, and changes none."""
    own = vars(results[key]) if key in results else None
    return own and {name: own[name] for name in _SUMS if name in own}


def set_sums(results: Any, key: str, sums: dict[str, Any] | None) -> None:
    """Undo all logging under a key since `sums_of`."""
    if sums is None:
        results.pop(key, None)
    else:
        vars(results[key]).update(sums, _computed=None)


def reductions_of(metric: Any) -> dict[str, Any]:
    """Return the function that combines the tasks' values, for each of the metric's states."""
    return dict(metric._reductions)


def set_whole_state(metric: Any, state: dict[str, Any]) -> None:
    """Give a metric the state of all tasks, which it then must not sync."""
    vars(metric).update(state, _computed=None, _to_sync=False)
    metric._update_count = max(1, metric._update_count)


def snapshot(metric: Any) -> dict[str, Any]:
    """Return the attributes that undo later updates of the metric."""
    states = metric.metric_state.items()
    copies = {name: list(s) if isinstance(s, list) else s.clone() for name, s in states}
    return copies | {"_update_count": metric._update_count, "_computed": None}


def count_in(snapshot: dict[str, Any]) -> int:
    """Return how many updates the metric had had."""
    return int(snapshot["_update_count"])


@contextlib.contextmanager
def around_metrics(sync: Callable[[Any], bool], on_reset: Callable[[Any], None]) -> Iterator[None]:
    """Let `sync` take the place of any metric's own gathering, by returning True."""
    usual_sync, usual_reset = Metric._sync_dist, Metric.reset

    def sync_dist(metric: Any, *arguments: Any, **keywords: Any) -> None:
        if not sync(metric):
            usual_sync(metric, *arguments, **keywords)

    def reset(metric: Any) -> None:
        on_reset(metric)
        usual_reset(metric)

    with _patched(Metric, "_sync_dist", sync_dist), _patched(Metric, "reset", reset):
        yield


def sync_again(metric: Any) -> None:
    """Undo what `set_whole_state` has turned off."""
    metric._to_sync, metric._computed = metric.sync_on_compute, None


# Loggers


def numbered_loggers(trainer: Any) -> list[Any]:
    """Return the loggers that would each take the next free `version_N` for themselves."""
    return [each for each in trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)]


def list_given_versions(trainer: Any) -> list[Any]:
    """Return those loggers' versions, without having any choose one."""
    return [logger._version for logger in numbered_loggers(trainer)]


def set_versions(trainer: Any, versions: list[Any]) -> None:
    """Point those loggers to the main task's folders, and have them keep no rows in memory."""
    for logger, version in zip(numbered_loggers(trainer), versions, strict=True):
        logger._version = version
        if isinstance(logger, CSVLogger):
            logger._flush_logs_every_n_steps = 1


def continue_versions(trainer: Any, versions: list[Any]) -> None:
    """Go on in an earlier attempt's folders, with the loggers that the script has given none."""
    for logger, version in zip(numbered_loggers(trainer), versions, strict=False):
        logger._version = version if logger._version is None else logger._version
    for callback in trainer.callbacks:
        if hasattr(callback, "already_saved"):  # LightningCLI's, which would not overwrite it
            callback.already_saved = True


def purge_boards(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Have TensorBoard drop what an earlier attempt has logged after the checkpoint."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.state_dict", {})
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger) and "_batches_that_stepped" in loop:
            logger._kwargs.setdefault("purge_step", loop["_batches_that_stepped"] + 1)


def flush_logger(logger: Any) -> None:
    """Write what a numbered logger holds in memory."""
    logger.experiment.flush() if isinstance(logger, TensorBoardLogger) else logger.save()


def list_points(logger: Any) -> set[tuple[str, int]]:
    """Return the names and the steps of the values in a numbered logger's files."""
    if isinstance(logger, CSVLogger):
        path = logger.experiment.metrics_file_path
        rows = csv.DictReader(
            logger._fs.read_text(path).splitlines() if logger._fs.exists(path) else ()
        )
        return {(name, int(row["step"])) for row in rows for name in row if row[name]}
    try:
        events = importlib.import_module("tensorboard.backend.event_processing.event_accumulator")
    except ImportError:  # with tensorboardX alone, a point may be written twice
        return set()
    logger.experiment.flush()
    found = events.EventAccumulator(logger.log_dir, {"scalars": 0}).Reload()
    return {(name, each.step) for name in found.Tags()["scalars"] for each in found.Scalars(name)}


def continue_logs(trainer: Any) -> None:
    """Go on in the last main task's CSV files, which a new writer would delete."""
    from lightning.fabric.loggers.csv_logs import _ExperimentWriter

    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger):
            with _patched(_ExperimentWriter, "_check_log_dir_exists", lambda _: None):
                writer = logger.experiment
            with (
                contextlib.suppress(FileNotFoundError),
                writer._fs.open(writer.metrics_file_path, "r", newline="") as file,
            ):
                writer.metrics_keys = next(csv.reader(file), [])


@contextlib.contextmanager
def _patched(owner: type, name: str, value: Any) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)


# The trainer and its loops


@contextlib.contextmanager
def around_batch_end(around: Callable[[], Any]) -> Iterator[None]:
    """Put `around()` around the calls of `on_train_batch_end`."""

    def wrap(usual: Callable[..., Any], trainer: Any, hook: str, *rest: Any, **more: Any) -> Any:
        with around() if hook == "on_train_batch_end" else contextlib.nullcontext():
            return usual(trainer, hook, *rest, **more)

    names = "_call_callback_hooks", "_call_lightning_module_hook"
    with shadowed(call, **{name: functools.partial(wrap, vars(call)[name]) for name in names}):
        yield


def add_to_checkpoints(trainer: Any, make: Callable[[], dict[str, Any]]) -> None:
    """Have each checkpoint that can be resumed hold some more entries."""
    usual = trainer._checkpoint_connector.dump_checkpoint

    def dump(*arguments: Any, **keywords: Any) -> Any:
        checkpoint = usual(*arguments, **keywords)
        return checkpoint | make() if "optimizer_states" in checkpoint else checkpoint

    trainer._checkpoint_connector.dump_checkpoint = dump


def read_batch_size(trainer: Any) -> int:
    """Return that of the first training loader, or 0 if it is not known."""
    first = next(iter(getattr(trainer.fit_loop._combined_loader, "flattened", ())), None)
    return getattr(first, "batch_size", None) or 0


def is_saved_by_module(metric: Any) -> bool:
    """Return whether the metric's states are a part of the `state_dict`."""
    return any(metric._persistent.values())


def read_checkpoint(trainer: Any, path: Any, weights_only: bool | None) -> dict[str, Any]:
    """Load a checkpoint as Lightning would, but for its migrations."""
    with pl_legacy_patch():
        return dict(trainer.strategy.load_checkpoint(path, weights_only=weights_only))


def list_last_checkpoints(trainer: Any) -> list[str]:
    """Return what Lightning's own search for `ckpt_path="last"` would choose from."""
    own = (each for each in trainer.callbacks if isinstance(each, ModelCheckpoint))
    return [path for callback in own for path in callback._find_last_checkpoints(trainer)]


def name_as_unpruned(checkpoint: dict[str, Any]) -> None:
    """The fine-tuning callbacks look their parameters up before the masks are back."""
    for state in checkpoint.get("callbacks", {}).values():
        for groups in state.get("internal_optimizer_metadata", {}).values():
            for group in groups:
                group["params"] = [name.removesuffix("_orig") for name in group["params"]]


def is_in_epoch(checkpoint: dict[str, Any]) -> bool:
    """Return whether the checkpoint's epoch has had some of its batches, and not all."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    return bool(progress and progress["current"]["ready"] and not progress["is_last_batch"])


def adapt(trainer: Any, prepare: Callable[[Callable[[], None]], None], around: Any) -> None:
    """Take out what would hang after a loss, and put `around(loop)` around each evaluation."""
    # Lightning's handler of SIGTERM makes a collective call, and so does its check for one.
    trainer._signal_connector.register_signal_handlers = lambda: None
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None
    usual = trainer._data_connector.prepare_data

    def prepare_data() -> None:
        with shadowed(data_connector, _InfiniteBarrier=contextlib.nullcontext):  # it is Gloo's
            usual()

    def evaluate(loop: Any, run: Callable[[], Any]) -> Any:
        with around(loop):
            return run()

    def prepare_loader(loader: Any, **options: Any) -> Any:
        sampler = getattr(loader, "sampler", None)
        if options["mode"] == "train":
            trainer.note_training_loader(loader)
        sizes = dist.get_world_size() if dist.is_initialized() else job.size, job.starting_size
        if getattr(sampler, "num_replicas", 0) in sizes and not trainer.predicting:
            fit_to_size(loader, job.ranks)  # the script has cut it for the tasks that it found
        return usual_loader(loader, **options)

    def should_validate(fetcher: Any) -> Any:
        own = usual_decision(fetcher)
        return own if trainer._val_check_time_interval is None else job.gather(own)[0]

    job, epoch_loop = the_job(), trainer.fit_loop.epoch_loop
    usual_loader = trainer._data_connector._prepare_dataloader
    usual_decision = epoch_loop._should_check_val_fx
    epoch_loop._should_check_val_fx = should_validate
    trainer._data_connector._prepare_dataloader = prepare_loader
    trainer._data_connector.prepare_data = functools.partial(prepare, prepare_data)
    for loop in trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop:
        loop.run = functools.partial(evaluate, loop, loop.run)


@contextlib.contextmanager
def evaluating_by(loop: Any, make_fetcher: Any, run_batch: Any) -> Iterator[None]:
    """Give an evaluation loop the fetcher that `make_fetcher(loaders)` returns, if it does."""

    def select(trainer: Any, stage: Any) -> Any:
        usual, combined = _select_data_fetcher(trainer, stage), loop._combined_loader
        is_plain = loop._is_sequential and not isinstance(usual, _DataLoaderIterDataFetcher)
        return (is_plain and make_fetcher(combined.flattened)) or usual

    step = functools.partial(run_batch, loop._evaluation_step)
    with (
        shadowed(evaluation_loop, _select_data_fetcher=select),
        shadowed(loop, _evaluation_step=step),
    ):
        yield


def without_stock_fetcher() -> contextlib.AbstractContextManager[None]:
    """Keep the fit loop from starting workers of its own, whose batches nobody would take."""

    def select(trainer: Any, stage: Any) -> Fetcher:
        if isinstance(_select_data_fetcher(trainer, stage), _DataLoaderIterDataFetcher):
            raise ConfigError("groupcomm's Trainer cannot repeat a step that takes dataloader_iter")
        return Fetcher()

    return shadowed(fit_loop, _select_data_fetcher=select)


class _Closure(Closure):
    def __init__(self, compute: Callable[[], Any]) -> None:
        self._result, self._compute = None, compute

    def __call__(self, *_: Any, **__: Any) -> Any:
        with torch.enable_grad():
            self._result, loss = self._compute()
        return loss


class StockLoop:
    """The parts of a trainer's fit loop, for one call of `fit`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit, self._epoch = (
            trainer,
            trainer.fit_loop,
            trainer.fit_loop.epoch_loop,
        )
        self._optimization = self._epoch.automatic_optimization
        self._make_closure = self._optimization._make_closure
        self._swapped: set[Any] = set()  # the callbacks whose average is in the model now

    @contextlib.contextmanager
    def run_by(self, run: Any) -> Iterator[None]:
        """Have the loop take its batches and its closures from a `FitRun`."""
        usual = self._epoch.run

        def run_epoch(_: Any) -> None:
            run.begin_epoch()
            logged, self._trainer.strategy.logged = self._trainer.strategy.logged, []
            if logged and not run.loop.is_newcomer:
                self._log_again(logged)
            first = self.next_batch()
            usual(run)
            if self.next_batch() > first:  # or a resumed epoch would not step a plateau scheduler
                self._fit._restarting = False
            run.end_epoch()

        def make_closure(arguments: dict[str, Any], *_: Any) -> _Closure:
            return _Closure(lambda: run.closure(arguments["batch"]))

        def after_closure(module: Any, optimizer: Any) -> None:
            usual_hooks(module, optimizer)  # in which the script may clip or drop the gradient
            run.loop.check_gradient(optimizer)

        def save(callback: Any, usual: Callable[..., None], trainer: Any, filepath: str) -> None:
            run.loop.before_checkpoint()
            usual(trainer, filepath)
            if not callback.save_weights_only:
                run.note_checkpoint(filepath)

        def start_run() -> None:
            usual_start()  # with `on_train_start`, whose work the resumed run may have moved past
            run.redo_changes()

        usual_hooks, usual_start = (
            self._trainer.precision_plugin._after_closure,
            self._fit.on_run_start,
        )
        skipped = {"_run_sanity_check": lambda: None} if run.loop.is_newcomer else {}
        with (
            shadowed(self._fit, on_run_start=start_run),
            shadowed(self._epoch, run=run_epoch),
            shadowed(self._optimization, _make_closure=make_closure),
            shadowed(self._trainer, **skipped),
            shadowed(self._trainer.precision_plugin, _after_closure=after_closure),
            contextlib.ExitStack() as watched,
        ):
            watched.enter_context(run.in_charge())
            for each in self._trainer.callbacks:
                if isinstance(each, WeightAveraging):
                    swap = functools.partial(self._swap, each)
                    watched.enter_context(shadowed(each, _swap_models=swap))
                elif isinstance(each, ModelCheckpoint):
                    saving = functools.partial(save, each, each._save_checkpoint)
                    watched.enter_context(shadowed(each, _save_checkpoint=saving))
            yield

    def _swap(self, averaging: Any, module: Any) -> None:
        type(averaging)._swap_models(averaging, module)
        self._swapped ^= {averaging}

    def progress(self) -> Any:
        """Return the loops' counters, as a checkpoint has them, and the epoch's sums."""
        return self._fit.state_dict(), self._logged()

    def align_logged_step(self) -> None:
        """Lightning's guess after a resume can be one too high, which shifts all later points."""
        self._epoch._batches_that_stepped = self._trainer.global_step

    def is_in_epoch(self) -> bool:
        """Return whether the epoch has batches left."""
        return not self._epoch.batch_progress.is_last_batch

    def saving_sums(self) -> contextlib.AbstractContextManager[None]:
        """Have checkpoints hold what `self.log` has added up in this epoch."""
        connector = self._trainer._checkpoint_connector
        usual = connector.dump_checkpoint
        return shadowed(connector, dump_checkpoint=lambda *a: usual(*a) | {LOGGED: self._logged()})

    def save_alone(self, path: str, progress: Any) -> None:
        """Write a checkpoint and tell nobody. It resumes from `progress`, if that is given."""
        trainer, swapped = self._trainer, list(self._swapped)
        usual = trainer.strategy.checkpoint_io
        writer: Any = usual.checkpoint_io if isinstance(usual, AsyncCheckpointIO) else usual
        for each in swapped:
            self._swap(each, trainer.lightning_module)
        try:
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
            checkpoint["loops"]["fit_loop"], checkpoint[LOGGED] = progress or self.progress()
            writer.save_checkpoint(checkpoint, path)
        finally:
            for each in swapped:
                self._swap(each, trainer.lightning_module)

    def loaders(self) -> list[Any]:
        """Return the training loaders."""
        combined = self._fit._combined_loader
        if len(combined.flattened) > 1 and combined._mode == "max_size":
            raise ConfigError('groupcomm\'s Trainer cannot combine loaders with mode="max_size"')
        return list(combined.flattened)

    def set_epoch(self, epoch: int) -> None:
        """Tell their samplers the epoch."""
        for loader in self.loaders():
            vars(fit_loop)["_set_sampler_epoch"](loader, epoch)

    def combine(self, batches: list[Any]) -> Any:
        """Return a batch of each loader, in the form in which the script gave the loaders."""
        return tree_unflatten(batches, self._fit._combined_loader._spec)

    def next_batch(self) -> int:
        """Return the number in the epoch of the batch that comes next."""
        return int(self._epoch.batch_progress.current.ready)

    def transfer(self, batch: Any) -> Any:
        """Do to a batch what the loop does between its fetcher and its hooks."""
        trainer = self._trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def forward_and_backward(self, batch: Any, number: int) -> Any:
        """Run `training_step` and its backward pass, and none of the hooks that follow that."""
        trainer, arguments = self._trainer, self._epoch._build_kwargs(OrderedDict(), batch, number)
        closure = self._make_closure(arguments, trainer.optimizers[0], number)
        closure._zero_grad_fn = None
        with (
            shadowed(trainer.precision_plugin, post_backward=lambda loss, _: loss),
            shadowed(results_of(self._epoch), batch=batch, batch_size=None),
        ):
            return closure.closure()

    @staticmethod
    def no_result() -> Any:
        """Return what a `training_step` that skips its batch leads to."""
        return ClosureResult(None)

    def after_backward(self, result: Any) -> None:
        """Call `on_after_backward`."""
        if result.loss is not None:
            self._trainer.precision_plugin.post_backward(
                result.loss, self._trainer.lightning_module
            )

    def before_zero_grad(self) -> None:
        """Call `on_before_zero_grad`. The next step's transaction clears the gradients."""
        self._optimization._on_before_zero_grad(self._trainer.optimizers[0])
        self._optimization.optim_progress.optimizer.zero_grad.increment_completed()

    # Moving a newcomer to the members' place

    def _checkpointing(self) -> list[Any]:
        return [each for each in self._trainer.callbacks if isinstance(each, ModelCheckpoint)]

    def _list_tickets(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return the weights that pruning resets to, each with the module's present one."""
        pairs = []
        for each in (c for c in self._trainer.callbacks if isinstance(c, ModelPruning)):
            for layer in (each._original_layers or {}).values():
                for number, name in layer["names"]:
                    module = each._parameters_to_prune[number][0]
                    now = getattr(module, f"{name}_orig", getattr(module, name))
                    pairs += [(getattr(layer["data"], name), now)] * (now is not None)
        return pairs

    def _save_tickets(self) -> list[Any]:
        """On the CPU, a reset makes the two share their memory from then on."""
        pairs = self._list_tickets()
        return [None if own.data_ptr() == now.data_ptr() else own.detach() for own, now in pairs]

    def _load_tickets(self, saved: list[Any]) -> None:
        for (own, now), values in zip(self._list_tickets(), saved, strict=False):
            own.data = now.data if values is None else values.to(own.device)

    def list_pruning(self) -> Any:
        """Return the masks and the unmasked weights, which `ModelPruning` saves as one."""
        if not any(isinstance(each, ModelPruning) for each in self._trainer.callbacks):
            return None
        state = self._trainer.lightning_module.state_dict()
        own = {key: each for key, each in state.items() if key.endswith(("_orig", "_mask"))}
        return list(state), own, self._save_tickets()

    def prune_again(self, saved: Any) -> None:
        """Undo `list_pruning`."""
        if saved:
            prune_alike(self._trainer.lightning_module, saved[0])
            self._trainer.lightning_module.load_state_dict(saved[1], strict=False)
            self._load_tickets(saved[2])

    def state(self, progress: Any) -> dict[str, Any]:
        """Return a checkpoint without its weights, and what a checkpoint leaves out.

        In the middle of a step, `progress` is that of its start.
        """
        trainer, validation = self._trainer, self._epoch.val_loop
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        checkpoint = {k: part for k, part in checkpoint.items() if not k.startswith("groupcomm_")}
        checkpoint["loops"]["fit_loop"], logged = progress or self.progress()
        if _LIVE_WEIGHTS not in checkpoint:
            del checkpoint["state_dict"]
        return {
            "checkpoint": {key: part for key, part in checkpoint.items() if key not in _NOT_SENT},
            "checkpointing": [
                {name: vars(each)[name] for name in _OF_CHECKPOINTING if name in vars(each)}
                for each in self._checkpointing()
            ],
            "tickets": self._save_tickets(),
            "versions": [logger.version for logger in numbered_loggers(trainer)],
            "logged": logged,
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "should_stop": trainer.should_stop,
            "accumulation": trainer.accumulate_grad_batches,
            "is_restarting": self._fit.restarting,
            "loaded": (self._fit._last_train_dl_reload_epoch, validation._last_val_dl_reload_epoch),
            "has_validation_data": validation._combined_loader is not None,
        }

    def approach(self, state: dict[str, Any]) -> None:
        """Load the state, but stand before the start of its epoch, so that those hooks run."""
        set_versions(self._trainer, state["versions"])
        self._restore(state)
        self._set_progress(state)
        self._load_as_in(state["loaded"][0], self._fit, self._fit._last_train_dl_reload_epoch)
        for tracker in self._fit.epoch_progress.total, self._fit.epoch_progress.current:
            tracker.ready, tracker.started = tracker.ready - 1, tracker.started - 1

    def _restore(self, state: dict[str, Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        connector = trainer._checkpoint_connector
        for callback, attributes in zip(self._checkpointing(), state["checkpointing"], strict=True):
            vars(callback).update(attributes)
        optimizers = [optimizer.state_dict() for optimizer in trainer.optimizers]
        weights = _LIVE_WEIGHTS if "state_dict" in state["checkpoint"] else "state_dict"
        whole = copy.deepcopy(state["checkpoint"])  # as a callback may keep a part, and change it
        whole |= {weights: module.state_dict(), "optimizer_states": optimizers}
        with shadowed(connector, _loaded_checkpoint=whole):
            module.on_load_checkpoint(whole)
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            connector.restore_lr_schedulers()
        trainer._logger_connector._callback_metrics.update(state["metrics"])

    def arrive(self, state: dict[str, Any]) -> None:
        """Move on to the members' batch, and undo what the hooks on the way have changed."""
        trainer, validation = self._trainer, self._epoch.val_loop
        self._restore(state)
        trainer.accumulate_grad_batches = state["accumulation"]
        self._load_tickets(state["tickets"])
        self._set_progress(state)
        self._fit._restarting, trainer.should_stop = state["is_restarting"], state["should_stop"]
        # Making a loader involves collective calls, so all tasks must do it at the same time.
        if state["has_validation_data"]:
            stage, trainer.validating = trainer.state.stage, True
            self._load_as_in(state["loaded"][1], validation, validation._last_val_dl_reload_epoch)
            trainer.state.stage = stage
        else:
            validation._combined_loader = None
        self._fit._last_train_dl_reload_epoch, validation._last_val_dl_reload_epoch = state[
            "loaded"
        ]
        self._log_again(state["logged"])

    def _logged(self) -> list[Any]:
        """Return what `self.log` has added up in this epoch."""
        trainer, results = self._trainer, results_of(self._epoch)
        return [
            (
                each.meta.fx,
                each.meta.name,
                each.meta.sync.fn == trainer.strategy.reduce,
                each.meta.sync.should,
                {name: getattr(each.meta, name) for name in _OPTIONS}
                | {
                    "reduce_fx": each.meta.reduce_fx.__name__,
                    "rank_zero_only": each.meta.sync.rank_zero_only,
                },
                sums_of(results, key),
            )
            for key, each in results.items()
            if each.is_tensor
        ]

    def _log_again(self, logged: list[Any]) -> None:
        trainer, results = self._trainer, results_of(self._epoch)
        if self.next_batch():  # or the first `self.log` would clear the epoch's sums
            trainer._logger_connector._first_loop_iter = False
        device = trainer.strategy.root_device
        for hook, name, has_function, is_synced, options, sums in logged:
            if (key := f"{hook}.{name}") not in results:
                function = {"sync_dist_fn": trainer.strategy.reduce} if has_function else {}
                zero = torch.zeros((), device=device)
                results.log(
                    hook, name, zero, batch_size=1, sync_dist=is_synced, **function, **options
                )
            set_sums(results, key, apply_to_collection(sums, torch.Tensor, torch.Tensor.to, device))

    def _load_as_in(self, epoch: int, loop: Any, own_epoch: float) -> None:
        """Make the loop's loaders as in the epoch in which the members last made theirs."""
        trainer = self._trainer
        has_state = trainer.datamodule and trainer.datamodule.state_dict()
        if trainer.reload_dataloaders_every_n_epochs or epoch != own_epoch or has_state:
            loop._combined_loader = None
        if loop._combined_loader is None:
            with shadowed(self._fit.epoch_progress.current, completed=epoch, processed=epoch):
                loop.setup_data()

    def _set_progress(self, state: dict[str, Any]) -> None:
        self._fit.load_state_dict(state["checkpoint"]["loops"]["fit_loop"])
        for loop in self._fit, self._epoch, self._epoch.val_loop, self._optimization:
            loop.on_iteration_done()  # as this is no restart, with its guesses at what was done
