"""Keeps a sharded model's checkpoints, as folders that `torch.distributed.checkpoint` reads."""

import contextlib
import math
import os
import pickle
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader

from groupcomm.config.names import listing
from groupcomm.errors import ConfigError
from groupcomm.torch import private
from groupcomm.torch.rescue import CannotRescue, sole_writer
from groupcomm.torch.state.checkpoints import Checkpoints, rescuing_name, unfinished_name
from groupcomm.torch.state.entries import Collected, pack
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.shards import Capture, Entry, Packed, distribute, entries_of
from groupcomm.torch.training.state import RunState

_SKELETON = "groupcomm.skeleton"  # the bytes of a replicated model's file, with marks in its state


class ShardedCheckpoints(Checkpoints):
    """Every task writes its own part, so all must share the folder."""

    _suffix = ""

    def _is_whole(self, path: Path) -> bool:
        try:
            ends = private.checkpoint_extents(FileSystemReader(path).read_metadata())
            return all((path / name).stat().st_size >= end for name, end in ends)
        except (OSError, EOFError, pickle.UnpicklingError):
            return False

    def save(self, step: int, state: RunState, generation: Generation) -> str:
        """Write a checkpoint, and return what went wrong. All of the generation call this."""
        capture, world = Capture(state), generation.world
        tensors: dict[str, Any] = {_SKELETON: torch.from_numpy(pack(capture.skeleton))}
        # The plain tensors are in the skeleton too. Here they complete the model for torch's tools.
        for name, module in state.modules.items():
            entries = module.state_dict().items()
            tensors |= {f"{name}.{key}": t for key, t in entries if isinstance(t, Tensor)}
        tensors |= _named(capture.entries, capture.parts, generation)
        unfinished = self._folder / world.group.broadcast(unfinished_name())
        trouble = ""
        try:
            dcp.save(tensors, checkpoint_id=unfinished, process_group=world)  # type: ignore[attr-defined]
            if generation.rank == 0:
                self._publish(unfinished, step)
                self._clear_leftovers()
        except (CheckpointException, OSError) as error:
            trouble = f"could not save the checkpoint of step {step}: {_cause(error)}"
        return str(max(world.group.allgather(trouble)))

    def rescue_shards(
        self, generation: str, skeleton: Collected, held: Mapping[int, Packed]
    ) -> Path | None:
        """Leave these shards in the folder and, if all are there then, make a checkpoint of them.

        The survivors can make no call, so the folder is where their shards meet. `generation`
        keeps them apart from those of another run or layout.
        """
        step, entries, count = (
            skeleton["step"],
            entries_of(skeleton),
            next(iter(held.values())).count,
        )
        marks = (f"{generation}.{index}-of-{count}" for index in range(count))
        files = [self._folder / rescuing_name(step, mark) for mark in marks]
        for index, shard in held.items():
            if not files[index].exists():
                with self._written(shard.flat.numpy().data, rescuing_name(step)) as unfinished:
                    self._rename(unfinished, files[index])
        path, unfinished = self._path("rescue", step), self._folder / rescuing_name(step)
        try:
            if missing := [str(index) for index, file in enumerate(files) if not file.exists()]:
                raise CannotRescue(
                    f"it has left its shards of step {step} in {self._folder}, where shard "
                    f"{listing(missing)} of {count} is missing until another survivor brings it"
                )
            with sole_writer(self._folder):
                if self.has(step):
                    return None
                tensors = _join(entries, files, unfinished / "joined")
                tensors[_SKELETON] = torch.from_numpy(pack(skeleton))
                tensors = _plain_tensors(skeleton) | tensors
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

    def load(
        self, path: Path, state: RunState, generation: Generation
    ) -> tuple[Collected, list[Tensor]]:
        """Return the skeleton, and this task's part of each sharded tensor."""
        described: Any = FileSystemReader(path).read_metadata().state_dict_metadata
        if _SKELETON not in described:
            raise ConfigError(f"{path} is not a checkpoint that Training wrote")
        data = torch.empty(described[_SKELETON].size, dtype=torch.uint8, device="cpu")
        _read(path, {_SKELETON: data})
        skeleton = state.unpack(data.numpy())
        entries, count = entries_of(skeleton), generation.layout.shard_size
        shapes = (entry.shape_in(count, generation.rank % count) for entry in entries)
        pairs = zip(entries, shapes, strict=True)
        parts = [torch.empty(shape, dtype=e.dtype, device=generation.device) for e, shape in pairs]
        _read(path, _named(entries, parts, generation))
        return skeleton, parts


def _named(entries: list[Entry], parts: list[Tensor], generation: Generation) -> dict[str, Any]:
    return {
        entry.path.removeprefix("state."): distribute(part, generation.mesh, entry)
        for entry, part in zip(entries, parts, strict=True)
    }


def _join(entries: list[Entry], files: list[Path], scratch: Path) -> dict[str, Any]:
    """Return the whole tensors. Files back them, as they may not fit in one host's memory."""
    scratch.mkdir(parents=True)
    wholes = []
    for number, entry in enumerate(entries):
        file, length = scratch / str(number), math.prod(entry.shape)
        with file.open("wb") as room:  # or a full disk would be a SIGBUS
            os.posix_fallocate(room.fileno(), 0, length * entry.dtype.itemsize + 1)
        wholes.append(torch.from_file(str(file), True, length, dtype=entry.dtype).view(entry.shape))
    for index, file in enumerate(files):
        shard = Packed(entries, len(files), index)
        with file.open("rb") as source:
            source.readinto(shard.flat.numpy().data)
        shard.copy_into(wholes)
    return {e.path.removeprefix("state."): whole for e, whole in zip(entries, wholes, strict=True)}


def _plain_tensors(skeleton: Collected) -> dict[str, Any]:
    """Return the modules' tensors that are not sharded, which complete them for torch's tools."""
    states = ((name, skeleton["state"][name]) for name in skeleton["requires_grad"])
    named = ((f"{name}.{key}", value) for name, state in states for key, value in state.items())
    return {path: value for path, value in named if isinstance(value, Tensor)}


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
