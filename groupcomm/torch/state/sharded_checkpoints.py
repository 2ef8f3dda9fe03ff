"""Keeps a sharded model's checkpoints, as folders that `torch.distributed.checkpoint` reads.

Each sharded tensor is stored under its path. The rest of the state is stored as the bytes of a
replicated model's file, with a mark in the place of each DTensor.
"""

import contextlib
import io
import math
import os
import pickle
import shutil
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.device_mesh import DeviceMesh

from groupcomm.config.names import listing
from groupcomm.errors import ConfigError
from groupcomm.torch import private
from groupcomm.torch.backend.process_group import ProcessGroup
from groupcomm.torch.rescue import CannotRescue, sole_writer
from groupcomm.torch.state.checkpoints import Checkpoints, rescuing_name, unfinished_name
from groupcomm.torch.state.files import Collected, read_state, write_state
from groupcomm.torch.state.sharding import distribute, own_shard
from groupcomm.torch.state.snapshot import CPU, WHOLE, LocalPart, Shard, Snapshot, TensorSpec

_SKELETON = "groupcomm.skeleton"
_MARK = "__dtensor__"  # holds the number of a sharded tensor, or the values of one that is whole


class ShardedCheckpoints(Checkpoints):
    """Every task writes its own part, so all must share the folder."""

    _suffix = ""

    def _is_whole(self, path: Path) -> bool:
        try:
            ends = private.checkpoint_extents(FileSystemReader(path).read_metadata())
            return all((path / name).stat().st_size >= end for name, end in ends)
        except (OSError, EOFError, pickle.UnpicklingError):
            return False

    def save(self, step: int, live: Snapshot, mesh: DeviceMesh, world: ProcessGroup) -> str:
        """Write a checkpoint, and return what went wrong. All of the `world` call this."""
        tensors = _unsharded_items(live) | _sharded_items(live.sharded_part(), mesh)
        unfinished = self._folder / world.group.broadcast(unfinished_name())
        trouble = ""
        try:
            dcp.save(tensors, checkpoint_id=unfinished, process_group=world)  # type: ignore[attr-defined]
            if world.group.rank == 0:
                self._publish(unfinished, step)
                self._clear_leftovers()
        except (CheckpointException, OSError) as error:
            trouble = f"could not save the checkpoint of step {step}: {_cause(error)}"
        return str(max(world.group.allgather(trouble)))

    def rescue_shards(
        self, generation: str, committed: Snapshot, held: Mapping[int, Snapshot]
    ) -> Path | None:
        """Leave these shards in the folder and, if all are there then, make a checkpoint of them.

        The survivors can make no call, so the folder is where their shards meet. `generation`
        keeps them apart from those of another run or layout.
        """
        step, total = committed.skeleton["step"], committed.shard.total
        marks = (f"{generation}.{number}-of-{total}" for number in range(total))
        files = [self._folder / rescuing_name(step, mark) for mark in marks]
        for number, shard in held.items():
            if not files[number].exists():
                self._leave_shard(shard, files[number], step)
        path, unfinished = self._path("rescue", step), self._folder / rescuing_name(step)
        try:
            if missing := [str(number) for number, file in enumerate(files) if not file.exists()]:
                raise CannotRescue(
                    f"it has left its shards of step {step} in {self._folder}, where shard "
                    f"{listing(missing)} of {total} is missing until another survivor brings it"
                )
            with sole_writer(self._folder):
                if self.has(step):
                    return None
                whole = _join(committed.sharded_part().specs, files, unfinished / "joined")
                tensors = _unsharded_items(committed) | _sharded_items(whole, None)
                with _alone():
                    dcp.save(tensors, checkpoint_id=unfinished / "whole", no_dist=True)  # type: ignore[attr-defined]
                if path.exists() and not self._is_whole(path):
                    self._remove(path)
                self._rename(unfinished / "whole", path)
        except (CannotRescue, CheckpointException, OSError) as error:
            if self.has(step):  # another survivor was quicker
                return None
            raise CannotRescue(_cause(error)) from error
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        for file in files:
            file.unlink(missing_ok=True)
        return path

    def _leave_shard(self, shard: Snapshot, path: Path, step: int) -> None:
        data = _bytes_of(shard)
        with self._written(lambda file: file.write(data), rescuing_name(step)) as unfinished:
            self._rename(unfinished, path)

    def load(self, path: Path, mesh: DeviceMesh, device: torch.device) -> Snapshot:
        """Return this task's shard of a checkpoint, on its device."""
        described: Any = FileSystemReader(path).read_metadata().state_dict_metadata
        if _SKELETON not in described:
            raise ConfigError(f"{path} is not a checkpoint that Training wrote")
        data = torch.empty(described[_SKELETON].size, dtype=torch.uint8, device=CPU)
        _read(path, {_SKELETON: data})
        marked, shard = read_state(data.numpy().tobytes(), device, set()), own_shard(mesh)
        specs = [TensorSpec(*fields) for fields in marked.pop("entries")]
        pieces = [torch.empty(s.shape_in(shard), dtype=s.dtype, device=device) for s in specs]
        _read(path, _sharded_items(part := Snapshot(None, specs, pieces, shard), mesh))
        return Snapshot.take(_without_marks(marked, part), shard)


def _sharded_items(part: Snapshot, mesh: DeviceMesh | None) -> dict[str, Any]:
    return {
        spec.path.removeprefix("state."): distribute(mesh, piece, spec) if mesh else piece
        for spec, piece in zip(part.specs, part.pieces, strict=True)
    }


def _unsharded_items(snapshot: Snapshot) -> dict[str, Any]:
    """Return the skeleton's bytes, and the modules' plain tensors again, for torch's own tools."""
    sharded = [number for number, spec in enumerate(snapshot.specs) if spec.axis is not None]
    places = {number: place for place, number in enumerate(sharded)}

    def mark(number: int, _: str) -> Any:
        piece = snapshot.pieces[number]
        return (
            {_MARK: places.get(number, piece)} if snapshot.specs[number].is_distributed else piece
        )

    marked: Collected = snapshot.assemble(mark)
    marked["entries"] = [snapshot.specs[number][:4] for number in sharded]
    write_state(marked, file := io.BytesIO())
    items = {_SKELETON: torch.frombuffer(file.getbuffer(), dtype=torch.uint8)}
    for name in marked["requires_grad"]:
        for key, value in marked["state"][name].items():
            tensor = value.get(_MARK) if isinstance(value, dict) else value
            if isinstance(tensor, Tensor):
                items[f"{name}.{key}"] = tensor
    return items


def _without_marks(value: Any, part: Snapshot) -> Any:
    if isinstance(value, dict) and isinstance(found := value.get(_MARK), Tensor):
        return LocalPart(found, tuple(found.shape), None)
    if isinstance(value, dict) and _MARK in value:
        spec = part.specs[value[_MARK]]
        return LocalPart(part.pieces[value[_MARK]], spec.shape, spec.axis)
    if isinstance(value, dict | list | deque):
        for key, each in list(value.items() if isinstance(value, dict) else enumerate(value)):
            value[key] = _without_marks(each, part)
    elif type(value) is tuple or hasattr(value, "_make"):
        return getattr(value, "_make", tuple)(_without_marks(each, part) for each in value)
    return value


def _join(specs: list[TensorSpec], files: list[Path], scratch: Path) -> Snapshot:
    """Return the sharded tensors whole. Files back them, as they may not fit in memory."""
    scratch.mkdir(parents=True)
    pieces = []
    for number, spec in enumerate(specs):
        file, length = scratch / str(number), math.prod(spec.shape)
        with file.open("wb") as room:  # or a full disk would be a SIGBUS
            os.posix_fallocate(room.fileno(), 0, length * spec.dtype.itemsize + 1)
        pieces.append(torch.from_file(str(file), True, length, dtype=spec.dtype).view(spec.shape))
    whole = Snapshot(None, specs, pieces, WHOLE)
    for number, file in enumerate(files):
        shard = Snapshot.allocate(specs, Shard(number, len(files)), CPU)
        with file.open("rb") as source:
            source.readinto(_bytes_of(shard))
        whole.copy_overlap_from(shard)
    return whole


def _bytes_of(shard: Snapshot) -> memoryview:
    assert shard.buffer is not None
    return shard.buffer.numpy().data


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield


def _read(path: Path, tensors: dict[str, Any]) -> None:
    try:
        with _alone():
            dcp.load(tensors, checkpoint_id=path, no_dist=True)  # type: ignore[attr-defined]
    except CheckpointException as error:
        raise ConfigError(f"the checkpoint {path} cannot be read: {_cause(error)}") from error


def _cause(error: BaseException) -> object:
    return (
        next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
    )
