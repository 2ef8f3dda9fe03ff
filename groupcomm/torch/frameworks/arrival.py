"""Keeps a newcomer's state safe from the hooks that it runs on its way to the members' step."""

import functools
from collections.abc import Callable
from typing import Any

from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.state.undo import Keep, UndoPoint
from groupcomm.torch.training.replica import Replica


def remember_arrival(replica: Replica) -> Callable[[], None]:
    """Return what undoes those hooks, whose effect is in the state that came from the members."""
    if replica.mirrors:
        return functools.partial(replica.restore, replica.mirrors.committed, keeps_snapshot=True)
    state = replica.built()[0]
    model, attributes = state.parts["model"], state.attributes.collect()
    listed: list[tuple[dict[Any, Any], list[Any]]] = []
    for optimizer in state.optimizers.values():
        listed.append((optimizer.state, list(optimizer.state)))
        listed += [(each, list(each.keys() - {"params"})) for each in optimizer.param_groups]
    values = [[entries[key] for key in keys] for entries, keys in listed]
    weights = [tensor.detach() for tensor in model.parameters()]
    live = Snapshot.take([values, weights])
    saved = UndoPoint(live, lambda *_: Keep.COPY_TO_HOST).snapshot
    buffers = {path: each.clone() for path, each in state.buffers().items()}
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]

    def restore() -> None:
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
        state.attributes.apply(attributes)
        for piece, copy in zip(live.pieces, saved.pieces, strict=True):
            piece.copy_(copy)
        state.set_buffers(buffers)  # a hook may have replaced some, as pruning does its masks
        for (entries, keys), own in zip(listed, live.assemble()[0], strict=True):
            entries.update(zip(keys, own, strict=True))

    return restore
