"""Elastic training with PyTorch. The "groupcomm" backend itself needs no import."""

import importlib
from typing import TYPE_CHECKING, Any

from _groupcomm_torch import register as _register
from groupcomm.torch.backend.joining import enable_healing
from groupcomm.torch.backend.process_group import group_of
from groupcomm.torch.elastic.api import Elastic
from groupcomm.torch.elastic.local_sgd import DiLoCo, LocalSGD
from groupcomm.torch.elastic.sampler import ElasticSampler
from groupcomm.torch.state.digest import digest

if TYPE_CHECKING:
    from groupcomm.torch.training.step import Step
    from groupcomm.torch.training.training import Training

_register()  # for those who have turned torch's autoloading off

__all__ = [
    "DiLoCo",
    "Elastic",
    "ElasticSampler",
    "LocalSGD",
    "Step",
    "Training",
    "digest",
    "enable_healing",
    "group_of",
]


def __getattr__(name: str) -> Any:
    # These import FSDP, which takes seconds that a user of the backend alone need not spend.
    if name not in ("Step", "Training"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.training.{name.lower()}"), name)
