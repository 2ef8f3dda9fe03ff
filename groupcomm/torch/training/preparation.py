"""Lets a newcomer do its slow work before it joins, while the members go on.

The main task leaves notes in the job's store. From them, the newcomer knows that `build` needs no
real mesh, how much memory the arriving state will fill, and how far a stream has been read.
"""

import contextlib
import time

import msgpack
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from groupcomm.errors import ConfigError, DriverUnavailable
from groupcomm.integration import read_job_store
from groupcomm.torch.backend.placeholder import Placeholder
from groupcomm.torch.training.replica import Replica
from groupcomm.torch.training.run import Run

_KEY = "groupcomm/training/newcomers"  # empty for a sharded model
_STREAM_KEY = "groupcomm/training/stream"
_STORE_SECONDS = 3.0
_LEAST_PAUSE_SECONDS, _SHARE_OF_TIME = 0.5, 0.002  # between two notes of the stream
_MOST_MARK_BYTES = 2 << 20


class NewcomersNote:
    """Keeps the notes current. Without a stream, that costs a few requests in a whole run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._written_at: int | None = None
        self._stream_due = 0.0

    def update(self) -> None:
        """Write it on a new main task, and again once an optimizer has made its state."""
        run, state = self._run, self._run.replica.state
        if not (state and run.handle.settings.drivers and run.handle.has_driver and run.is_main):
            return
        self._update_stream()
        if (stage := 0 if state.is_sharded else state.optimizers_without_state) == self._written_at:
            return
        self._written_at, note = stage, b""
        if not state.is_sharded:
            note = msgpack.packb([run.group.size, state.sizes_outside_modules()])
        self._write(_KEY, note)

    def _update_stream(self) -> None:
        stream, began = self._run.stream, time.monotonic()
        if stream and began >= self._stream_due:
            mark = stream.export_mark(stream.needed)
            mark = mark if len(mark) <= _MOST_MARK_BYTES else b""
            self._write(_STREAM_KEY, msgpack.packb([stream.needed, stream.offset, mark]))
            cost = time.monotonic() - began
            self._stream_due = began + max(_LEAST_PAUSE_SECONDS, cost / _SHARE_OF_TIME)

    def _write(self, key: str, note: bytes) -> None:
        with contextlib.suppress(DriverUnavailable, ConfigError):  # newcomers can do without it
            self._run.handle.use_store("set", key, note, timeout=_STORE_SECONDS)


def catch_up_on_stream(run: Run) -> None:
    """Read the stream up to where the members are, if the job is under way."""
    reached = -1
    while (stream := run.stream) and (note := read_job_store(_STREAM_KEY)):
        position, stream.offset, mark = msgpack.unpackb(note)
        if position <= reached:
            return
        stream.offer_mark(mark)
        stream.forget_before(reached := position)
        stream.read(position, position)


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
