"""`Trainer`: what a script uses in place of `transformers.Trainer`."""

import functools
import os
import weakref
from typing import Any

import transformers

from groupcomm.errors import ConfigError
from groupcomm.patching import Mixin, announce
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.shadowing import shadowed
from groupcomm.transformers import checkpoints, loading, private, sharding
from groupcomm.transformers.evaluation import SharedEvaluationLoader
from groupcomm.transformers.loaders import remember_loaders
from groupcomm.transformers.run import TrainingRun

_SHARDED = (
    "groupcomm's Trainer cannot use {}. To shard a model, give TrainingArguments fsdp=True, or "
    "use the stock Trainer under `groupcomm run --max-restarts N`"
)
_trainers: "weakref.WeakSet[Trainer]" = weakref.WeakSet()


class Trainer(private.PrivateHooks, metaclass=Mixin):
    """A Trainer whose run goes on as tasks come and go, to the same weights but for rounding.

    It takes the stock class's arguments. To give them to a subclass of that, inherit from both:
    `class MyTrainer(Trainer, Seq2SeqTrainer)`.
    """

    current_flos: float

    def create_accelerator_and_postprocess(self) -> None:
        """Refuse what cannot heal, before anything is set up for it."""
        _check_settings(self.args, self.model)
        args = self.args
        with shadowed(args, fsdp_plugin_args=None):
            super().create_accelerator_and_postprocess()
        if args.fsdp:  # groupcomm shards the model itself, in the same way on every device
            sharding.check_settings(args)
            if args.fsdp_plugin_args.get("activation_checkpointing"):
                args.activation_checkpointing = True
            self.accelerator.device_placement = False
        remember_loaders(self.accelerator)
        _trainers.add(self)
        the_job().on_new_rank.add(_follow_rank)
        announce("transformers.Trainer")

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Train as the stock class does. A newcomer that comes too late exits in here."""
        if self._shards and not self.model_init:
            raise ConfigError(
                "groupcomm's Trainer trains a sharded model only once: save it, and give a new "
                "trainer the model that from_pretrained loads"
            )
        the_job().learn_ranks()
        source = checkpoints.find_checkpoint(resume_from_checkpoint, self.args.output_dir)
        record = checkpoints.follow_checkpoint(source, self.args) if source else None
        self._training_run = run = TrainingRun(self, record)
        with run.in_charge():
            return super().train(source, *arguments, **keywords)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Evaluate or predict with each example once, even if a task is lost."""
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        options = prediction_loss_only, ignore_keys
        shared = SharedEvaluationLoader(self, dataloader, self._shards, *options)
        if self.args.fsdp and not self._shards and loading.has_weights(self.model):
            for module in self.model, getattr(self, "ref_model", None) or self.model:
                module.to(self.args.device)  # whole, as only `train` shards them
        with shared.in_charge():
            return super().evaluation_loop(shared, description, *options, metric_key_prefix)

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        """Save on the main task or, if that is lost meanwhile, on its successor."""
        save = functools.partial(super().save_model, *arguments, **keywords)
        self._shards.save_whole(save) if self._shards else the_job().run_on_main(save)

    def is_local_process_zero(self) -> bool:
        """Return whether this is the first of the present tasks on its host."""
        return the_job().local_rank == 0

    def store_flos(self) -> None:
        """Each task has counted the work of all, so there is nothing to gather."""
        self.state.total_flos += self.current_flos
        self.current_flos = 0

    def _take_over_as_main(self) -> None:
        os.makedirs(self.args.output_dir, exist_ok=True)
        if self.args.push_to_hub:
            self.init_hf_repo()
        for callback in self.callback_handler.callbacks if self.is_in_train else ():
            is_reporter = type(callback).__module__.startswith("transformers.integrations")
            if is_reporter or type(callback) is transformers.ProgressCallback:
                private.restart_reporting(callback)
                handler = self.callback_handler
                parts = {"model": handler.model, "processing_class": handler.processing_class}
                callback.on_train_begin(self.args, self.state, self.control, **parts)


def _follow_rank(is_promoted: bool) -> None:
    for trainer in list(_trainers):
        if hasattr(trainer, "state"):
            trainer.state.is_world_process_zero = trainer.is_world_process_zero()
            trainer.state.is_local_process_zero = trainer.is_local_process_zero()
            if is_promoted:
                trainer._take_over_as_main()


def _check_settings(args: Any, model: Any) -> None:
    def is_on(variable: str) -> bool:
        return os.environ.get(f"ACCELERATE_USE_{variable}", "").lower() == "true"

    sharded = {
        "Accelerate's own FSDP": is_on("FSDP") and not args.fsdp,
        "DeepSpeed": args.deepspeed or is_on("DEEPSPEED"),
        "Megatron-LM": is_on("MEGATRON_LM"),
        "a parallelism_config": args.parallelism_config or is_on("PARALLELISM_CONFIG"),
        "a model that was sharded as it was loaded": getattr(model, "_device_mesh", None)
        or getattr(model, "is_distributed_loading_by_transformers", False),
    }
    for name, is_used in sharded.items():
        if is_used:
            raise ConfigError(_SHARDED.format(name))
    if args.save_on_each_node:
        raise ConfigError(
            "groupcomm's Trainer saves on one task, so it cannot use save_on_each_node: "
            "give it an output_dir that all hosts share"
        )
    unrepeatable = {
        "auto_find_batch_size": args.auto_find_batch_size,
        "even_batches=False": not args.accelerator_config.even_batches,
        f"optim={args.optim.value}": "lomo" in args.optim or "layerwise" in args.optim,
    }
    for name, is_used in unrepeatable.items():
        if is_used:
            raise ConfigError(f"groupcomm's Trainer cannot repeat a step alike with {name}")
