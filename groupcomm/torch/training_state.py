"""A run's state as bytes. A newcomer and a checkpoint get the same ones."""

import io
from typing import Any

import numpy as np
import torch

from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.values.leaves import Array

CHECKPOINT_FORMAT = 1


class TrainingState:
    def __init__(self, parts: dict[str, Any]) -> None:
        for name, part in parts.items():
            if not isinstance(part, dict) and not hasattr(part, "load_state_dict"):
                raise ArgumentError(
                    f"{name} must be a dict, or have state_dict and load_state_dict, "
                    f"not {part!r:.200}"
                )
        self.parts = parts
        self.step = 0
        self.settled = 0  # the last step that ended with the replicas alike
        self.under_way = False  # the founders have looked for a checkpoint

    def state_dict(self) -> Array:
        parts = {
            name: part if isinstance(part, dict) else part.state_dict()
            for name, part in self.parts.items()
        }
        header = {"format": CHECKPOINT_FORMAT, "step": self.step, "under_way": self.under_way}
        file = io.BytesIO()
        torch.save({**header, "state": parts}, file)
        file.seek(0)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            raise ArgumentError(
                f"the state holds {', '.join(sorted(unsafe))}, which torch would not load: use "
                "tensors and plain values, or torch.serialization.add_safe_globals"
            )
        return np.frombuffer(file.getbuffer(), np.uint8)

    def load_state_dict(self, data: Array) -> None:
        saved = torch.load(io.BytesIO(data.data), map_location="cpu", weights_only=True)
        if saved.get("format") != CHECKPOINT_FORMAT:
            raise ConfigError(
                f"the checkpoint has format {saved.get('format')!r}, "
                f"and this release reads format {CHECKPOINT_FORMAT}"
            )
        if saved["state"].keys() != self.parts.keys():
            raise ConfigError(
                f"the state has {', '.join(saved['state'])}, "
                f"but this task's Elastic was given {', '.join(self.parts)}"
            )
        for name, part in self.parts.items():
            if isinstance(part, dict):
                part.clear()
                part.update(saved["state"][name])
            else:
                part.load_state_dict(saved["state"][name])
        self.step = self.settled = saved["step"]
        self.under_way = saved["under_way"]
