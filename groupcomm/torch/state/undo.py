"""Preserves a snapshot of live state, at less cost than a copy of all of it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum, auto

from torch import Tensor

from groupcomm.torch.state.snapshot import Snapshot, TensorSpec
from groupcomm.torch.state.tensors import Fingerprint


class Keep(Enum):
    """How a piece is preserved. One that is not copied is only watched for changes."""

    COPY = auto()
    COPY_TO_HOST = auto()
    WATCH = auto()  # by torch's count of its writes
    SAMPLE = auto()  # by that, and by a few of its values


class UndoPoint:
    """`snapshot` stays the state of this moment for as long as the point `is_intact`.

    It takes over the memory of an `earlier` point, which spares the page faults of new copies.
    """

    def __init__(
        self,
        live: Snapshot,
        keep: Callable[[TensorSpec, Tensor], Keep] = lambda *_: Keep.COPY,
        *,
        earlier: "UndoPoint | None" = None,
        also_watched: Iterable[Tensor] = (),
    ) -> None:
        rooms = earlier._copies if earlier else {}
        self._copies: dict[TensorSpec, Tensor] = {}
        self._counted, self._sampled, pieces = list(also_watched), [], []
        for spec, piece, owner in zip(live.specs, live.pieces, live.owners, strict=True):
            if (how := keep(spec, piece)) in (Keep.WATCH, Keep.SAMPLE):
                self._counted += owner, piece
                self._sampled += [piece] * (how is Keep.SAMPLE)
            elif (room := rooms.pop(spec, None)) is not None and room.device == piece.device:
                piece = self._copies[spec] = room.copy_(piece)
            else:
                device = "cpu" if how is Keep.COPY_TO_HOST else piece.device
                piece = self._copies[spec] = piece.to(device, copy=True)
            pieces.append(piece)
        self.snapshot = replace(live, pieces=pieces, owners=[])
        self._fingerprint = Fingerprint(self._counted, self._sampled)

    def is_intact(self) -> bool:
        """Return whether no piece that is only watched has been changed."""
        return Fingerprint(self._counted, self._sampled).matches(self._fingerprint)
