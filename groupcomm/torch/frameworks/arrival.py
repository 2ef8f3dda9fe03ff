"""Keeps a newcomer's state safe from the hooks that it runs on its way to the members' step."""

from typing import Any

from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.state.undo import Keep, UndoPoint
from groupcomm.torch.training.state import RunState


class Arrival:
    """The members have run those hooks already, so the state that came has their effect in it."""

    def __init__(self, state: RunState) -> None:
        model, self._attributes = state.parts["model"], state.attributes
        self._saved_attributes = state.attributes.collect()
        self._keys: list[tuple[dict[Any, Any], list[Any]]] = []
        for optimizer in state.optimizers.values():
            self._keys.append((optimizer.state, list(optimizer.state)))
            self._keys += [
                (each, list(each.keys() - {"params"})) for each in optimizer.param_groups
            ]
        values = [[entries[key] for key in keys] for entries, keys in self._keys]
        weights = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]
        self._live = Snapshot.take([values, weights])
        self._saved = UndoPoint(self._live, lambda *_: Keep.COPY_TO_HOST).snapshot

    def restore(self) -> None:
        """Undo what has changed since, in the memory that the tensors had."""
        self._attributes.apply(self._saved_attributes)
        for piece, saved in zip(self._live.pieces, self._saved.pieces, strict=True):
            piece.copy_(saved)
        for (entries, keys), values in zip(self._keys, self._live.assemble()[0], strict=True):
            entries.update(zip(keys, values, strict=True))
