"""Hugging Face's Trainer, on which a fault leaves no trace. Import it before `TrainingArguments`
is called, in place of `transformers.Trainer`.
"""

from groupcomm.transformers import loaders as _loaders
from groupcomm.transformers import loading as _loading
from groupcomm.transformers import private as _private
from groupcomm.transformers import processes as _processes
from groupcomm.transformers.trainer import Trainer

_processes.install()
_private.find_rescues_too()
_loaders.seed_streams()
_loading.load_on_main_only()

__all__ = ["Trainer"]
