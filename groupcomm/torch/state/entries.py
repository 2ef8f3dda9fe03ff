"""Turns a run's state into the bytes that a newcomer or a checkpoint gets, and loads them again."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.torch.state.portable import Encoder, decode
from groupcomm.values.leaves import Array

# Format 2 has tags in its state. A checkpoint that needs none is written in format 1.
PLAIN_FORMAT, TAGGED_FORMAT = 1, 2
_CHECKED_EACH_STEP = 200  # values of one dict, on average
Collected = dict[str, Any]  # as in a checkpoint file


class TrainingState:
    """The step count and the named parts of a run, of which one is "model"."""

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
        self._checks = 0
        self._next_check = dict.fromkeys(parts, 0)

    def check(self) -> None:
        """Refuse state that could not be sent, long before a newcomer or a checkpoint needs it.

        This is called after every step, so it looks at large dicts less often, and at objects,
        whose `state_dict` may be slow, at intervals that double.
        """
        for name, part in self.parts.items():
            if self._checks >= self._next_check[name]:
                encoder = Encoder()
                encoder.encode(self._sendable(name), name)
                by_size = 1 + encoder.visited // _CHECKED_EACH_STEP
                self._next_check[name] += by_size if isinstance(part, dict) else self._checks or 1
        self._checks += 1

    def state_dict(self) -> Array:
        """Return the whole state as the bytes of a checkpoint file."""
        return pack(self.collect())

    def load_state_dict(self, data: Array) -> None:
        """Load the bytes of a checkpoint file into the parts, in place."""
        self.apply(self.unpack(data))

    def collect(self) -> Collected:
        """Return the whole state. Its tensors are the parts' own, and no copies."""
        trainable = {
            name: {key: parameter.requires_grad for key, parameter in part.named_parameters()}
            for name, part in self.parts.items()
            if isinstance(part, nn.Module)
        }
        parts = {name: _state_of(part) for name, part in self.parts.items()}
        header = {"step": self.step, "under_way": self.under_way}
        return {**header, "state": parts, "requires_grad": trainable}

    def unpack(self, data: Array) -> Collected:
        """Undo `pack`, with the tensors on this task's devices where the parts need that."""
        devices = _Devices(self.parts["model"])

        def place_in(name: str) -> Callable[[Tensor], Tensor]:
            # Modules and optimizers copy from the host, which saves memory on the device.
            copies = isinstance(self.parts.get(name), nn.Module | Optimizer)
            return _unmoved if copies else devices.place

        return unpack(data, devices.note, place_in)

    def apply(self, saved: Collected) -> None:
        """Load what `collect` gave into the parts, in place."""
        if saved["state"].keys() != self.parts.keys():
            raise ConfigError(
                f"the state has {', '.join(saved['state'])}, "
                f"but this task was given {', '.join(self.parts)}"
            )
        for name, part in self.parts.items():
            state = saved["state"][name]
            if isinstance(part, dict):
                part.clear()
                part.update(state)
            else:
                part.load_state_dict(state)
            if isinstance(part, Optimizer):
                _keep_dtypes(part, state)
            if isinstance(part, nn.Module) and saved["under_way"]:
                flags = saved.get("requires_grad", {}).get(name, {})  # older files have none
                for key, parameter in part.named_parameters():
                    parameter.requires_grad_(flags.get(key, parameter.requires_grad))
        self.step = self.settled = saved["step"]
        self.under_way = saved["under_way"]

    def _sendable(self, name: str) -> Any:
        return _state_of(self.parts[name])


def _unmoved(tensor: Tensor) -> Tensor:
    return tensor


def pack(collected: Collected) -> Array:
    """Return the bytes of a checkpoint file."""
    encoder = Encoder()
    parts = {name: encoder.encode(part, name) for name, part in collected["state"].items()}
    file = io.BytesIO()
    version = TAGGED_FORMAT if encoder.tagged else PLAIN_FORMAT
    torch.save({**collected, "format": version, "state": parts}, file)
    return np.frombuffer(file.getbuffer(), np.uint8)


def unpack(
    data: Array,
    map_location: Any = "cpu",
    place_in: Callable[[str], Callable[[Tensor], Tensor]] = lambda _: _unmoved,
) -> Collected:
    """Undo `pack`. `place_in` gives, for a part's name, what moves its tensors to their device."""
    saved: Collected = torch.load(io.BytesIO(data.data), map_location, weights_only=True)
    if saved.get("format") not in (PLAIN_FORMAT, TAGGED_FORMAT):
        raise ConfigError(
            f"the checkpoint has format {saved.get('format')!r}, "
            f"and this release reads formats {PLAIN_FORMAT} and {TAGGED_FORMAT}"
        )
    tagged, parts = saved["format"] == TAGGED_FORMAT, saved["state"].items()
    saved["state"] = {name: decode(part, place_in(name), tagged=tagged) for name, part in parts}
    return saved


def _keep_dtypes(optimizer: Optimizer, saved: Any) -> None:
    """torch rounds what it loads to the parameter's type, even float32 moments of 16-bit ones."""
    if not (isinstance(saved, dict) and saved.keys() == {"state", "param_groups"}):
        return
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, parameter in zip(numbers, parameters, strict=True):
        for key, value in saved["state"].get(number, {}).items():
            loaded = optimizer.state[parameter].get(key)
            if key != "step" and isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)


def _state_of(part: Any) -> Any:
    if isinstance(part, dict):  # it is filled in place, so its own class does not matter
        return part if type(part) is dict else dict(part)
    return part.state_dict()


class _Devices:
    """Returns tensors that were on an accelerator to this task's own, whatever its number."""

    def __init__(self, model: nn.Module) -> None:
        self._own = {parameter.device.type: parameter.device for parameter in model.parameters()}
        if torch.cuda.is_available():
            self._own.setdefault("cuda", torch.device("cuda"))
        self._kinds: dict[int, str] = {}  # by the address of the storage on the host

    def note(self, storage: Any, location: str) -> Any:
        self._kinds[storage.data_ptr()] = location.partition(":")[0]
        return storage

    def place(self, tensor: Tensor) -> Tensor:
        dense = tensor.layout == torch.strided
        kind = self._kinds.get(tensor.untyped_storage().data_ptr(), "cpu") if dense else "cpu"
        if kind == "cpu" or kind not in self._own:
            return tensor
        moved = tensor.detach().to(self._own[kind]).requires_grad_(tensor.requires_grad)
        return nn.Parameter(moved, moved.requires_grad) if type(tensor) is nn.Parameter else moved
