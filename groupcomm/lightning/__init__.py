"""Lightning's Trainer, on which a fault leaves no trace. Use it in place of `lightning.Trainer`."""

from groupcomm.lightning.trainer import Trainer

__all__ = ["Trainer"]
