"""Hugging Face's Trainer, on which a fault leaves no trace. Import it before `TrainingArguments`
is called, in place of `transformers.Trainer`.
"""

from groupcomm.transformers import processes as _processes
from groupcomm.transformers.trainer import Trainer

_processes.install()

__all__ = ["Trainer"]
