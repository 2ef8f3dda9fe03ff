"""With `cpu_ram_efficient_loading`, has `from_pretrained` give weights to the main task alone."""

import functools
import os
from typing import Any

import torch
import transformers
from torch import nn

from groupcomm.errors import ConfigError
from groupcomm.torch.frameworks.job import the_job

_META = {"": torch.device("meta")}


def load_on_main_only() -> None:
    """Patch transformers for the rest of the process. `TrainingArguments` sets the variable."""
    base: Any = transformers.PreTrainedModel
    usual, choose_kernels = vars(base)["from_pretrained"].__func__, base.set_use_kernels
    resize = base.resize_token_embeddings

    @functools.wraps(usual)
    def from_pretrained(kind: type, *arguments: Any, **keywords: Any) -> Any:
        is_asked = os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() == "true"
        if not is_asked or the_job().runs:
            return usual(kind, *arguments, **keywords)
        if the_job().is_main:
            return usual(kind, *arguments, **keywords | {"device_map": None})
        model = usual(kind, *arguments, **keywords | {"device_map": _META})
        for module in model.modules() if isinstance(model, nn.Module) else ():
            module.register_forward_pre_hook(_refuse_forward)
        return model

    @functools.wraps(choose_kernels)
    def set_use_kernels(model: Any, *arguments: Any, **keywords: Any) -> Any:
        """All tasks must get the kernels of the main one, whose weights are on the host."""
        as_main = ({"": torch.device("cpu")} if each == _META else each for each in arguments)
        return choose_kernels(model, *as_main, **keywords)

    @functools.wraps(resize)
    def resize_embeddings(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if has_weights(model):
            return resize(model, *arguments, **keywords)
        return resize(model, *arguments[:2], **keywords | {"mean_resizing": False})

    base.resize_token_embeddings = resize_embeddings
    base.from_pretrained, base.set_use_kernels = classmethod(from_pretrained), set_use_kernels


def _refuse_forward(module: nn.Module, _: Any) -> None:
    raise ConfigError(
        f"with cpu_ram_efficient_loading, this task has no weights for the {type(module).__name__}."
        " Only the trainer's model and its ref_model get them, in train(): load any other model "
        "before you make TrainingArguments, evaluate with eval_on_start, or turn the setting off"
    )


def has_weights(model: nn.Module) -> bool:
    """Return False on a task that has loaded none."""
    return not any(parameter.is_meta for parameter in model.parameters())
