"""Lets a newcomer to a replicated run do its slow work before it joins, while the members go on.

The main task leaves a note in the job's store. From it, the newcomer knows that `build` needs no
real mesh, and how much memory the arriving state will fill.
"""

import contextlib

import msgpack
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from groupcomm.errors import ConfigError, DriverUnavailable
from groupcomm.integration import read_job_store
from groupcomm.torch.backend.placeholder import Placeholder
from groupcomm.torch.training.replica import Replica
from groupcomm.torch.training.run import Run

_KEY = "groupcomm/training/newcomers"  # empty for a sharded model
_STORE_SECONDS = 3.0


class NewcomersNote:
    """Keeps the note current, at the cost of a few requests in a whole run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._written_at: int | None = None

    def update(self) -> None:
        """Write it on a new main task, and again once an optimizer has made its state."""
        run, state = self._run, self._run.replica.state
        if not (state and run.handle.settings.drivers and run.handle.has_driver and run.is_main):
            return
        if (stage := 0 if state.is_sharded else state.optimizers_without_state) == self._written_at:
            return
        self._written_at, note = stage, b""
        if not state.is_sharded:
            note = msgpack.packb([run.group.size, state.sizes_outside_modules()])
        with contextlib.suppress(DriverUnavailable, ConfigError):  # newcomers can do without it
            run.handle.use_store("set", _KEY, note, timeout=_STORE_SECONDS)


def prepare_to_join(replica: Replica) -> None:
    """Build the model and take its memory, if this is a newcomer to a replicated run."""
    if dist.is_initialized() or not (note := read_job_store(_KEY)):
        return
    members, sizes = msgpack.unpackb(note)
    placeholder = Placeholder(members, members + 1)  # type: ignore[call-arg]
    placeholder.install()
    try:
        mesh = DeviceMesh.from_group(placeholder, replica.device.type, mesh_dim_names=("shard",))
        replica.build_ahead(mesh, sizes)
    finally:
        placeholder.remove()
