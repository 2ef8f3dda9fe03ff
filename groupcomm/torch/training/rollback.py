"""Takes a replicated model back to the start of a step that has not committed."""

from typing import Any

from torch import GradScaler, Tensor

from groupcomm.torch import private, rescue
from groupcomm.torch.state.entries import Collected
from groupcomm.torch.training.state import RunState
from groupcomm.torch.training.tensors import Fingerprint, count_bytes, map_tensors

_LARGE_BYTES = 1 << 20


class Rollback:
    """Copies the state at the start of each step, but for what no ordinary step changes that early.

    That is the optimizers' tensors and large frozen parameters, which are only watched. Once a step
    has been seen to change them before its gradients were agreed, they are copied too.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._copies_all = False
        self._copies: dict[Any, Tensor] = {}  # used again in the next step, to spare page faults
        self.saved: Collected = {}  # the state at `save`, while that `is_possible`
        self._watched: tuple[list[Tensor], list[Tensor]] = [], []
        self._fingerprint = Fingerprint([], [])

    def save(self) -> None:
        """Remember the state as it is now."""
        earlier, self._copies, self._watched = self._copies, {}, ([], [])
        (counted, sampled), parameters = self._watched, self._state.parameters()
        large = (p for p in parameters if not p.requires_grad and p.nbytes > _LARGE_BYTES)
        frozen = {parameter.data_ptr() for parameter in large}
        of_optimizers = tuple(f"state.{name}.state." for name in self._state.optimizers)

        def keep(tensor: Tensor, path: str) -> Tensor:
            if tensor.is_sparse:
                return tensor.clone()
            is_frozen = tensor.data_ptr() in frozen
            if not self._copies_all and (is_frozen or path.startswith(of_optimizers)):
                counted.append(tensor)
                sampled.extend([tensor] * is_frozen)
                return tensor
            key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if key not in self._copies:
                room, values = earlier.pop(key, None), tensor.detach()
                self._copies[key] = values.clone() if room is None else room.copy_(values)
            return self._copies[key]

        self.saved = map_tensors(self._state.collect(), keep)
        self._fingerprint = Fingerprint(*self._watched)

    def is_possible(self) -> bool:
        """Return whether all that has changed since `save` was copied."""
        return Fingerprint(*self._watched).matches(self._fingerprint)

    def learn(self) -> None:
        """Note, when a step's gradients are agreed, whether it could have been repeated."""
        self._copies_all = self._copies_all or not self.is_possible()

    def expect_late_calls(self) -> None:
        """Copy all from now on if that is cheap, for a rescue after the optimizer's step."""
        self._copies_all = self._copies_all or (
            count_bytes(self._state.collect()) <= rescue.MOST_COPIED_BYTES
        )

    def restore(self) -> None:
        """Go back to the state at `save`."""
        self._state.apply(self.saved)
        for part in self._state.parts.values():
            if isinstance(part, GradScaler):
                private.forget_unscaling(part)
        self.saved, self._copies = {}, {}  # dicts and optimizers have adopted the copies


class BufferRollback(Rollback):
    """For steps that only compute gradients, which changes nothing else than buffers."""

    def save(self) -> None:
        self._copies = {path: buffer.clone() for path, buffer in self._state.buffers().items()}

    def restore(self) -> None:
        self._state.set_buffers(self._copies)
