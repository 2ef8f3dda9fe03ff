"""Keeps a sharded model's checkpoints, as folders that `torch.distributed.checkpoint` reads.

Each sharded tensor is stored under its path. The rest of the state is stored as the bytes of a
replicated model's file, with a mark in the place of each DTensor.

The writers make no collective call, so they can work in the background, or with no majority. Each
leaves its shard and an index of it. The one that then finds all the indexes writes `.metadata`.
"""

import io
import pickle
import secrets
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import msgpack
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.device_mesh import DeviceMesh

from groupcomm.config.names import listing
from groupcomm.errors import ConfigError
from groupcomm.torch import private
from groupcomm.torch.rescue import CannotRescue
from groupcomm.torch.state.checkpoints import Checkpoints
from groupcomm.torch.state.files import Collected, read_state, save_with_torch, write_state
from groupcomm.torch.state.sharding import distribute, own_shard
from groupcomm.torch.state.snapshot import CPU, WHOLE, LocalPart, Shard, Snapshot, TensorSpec

_SKELETON, _METADATA = "groupcomm.skeleton", ".metadata"
_MARK = "__dtensor__"  # holds the number of a sharded tensor, or the values of one that is whole
# A file's name, the shard of the tensors that it holds, and where each of their pieces ends in it.
_File = tuple[str, Shard, list[TensorSpec], list[int]]


class ShardedCheckpoints(Checkpoints):
    """Every task writes its own part, so all must share the folder.

    The writers of one checkpoint give the same `attempt`, which no other checkpoint has.
    """

    _suffix = ""

    def _passes_check(self, name: str) -> bool:
        try:
            ends = private.checkpoint_extents(self._read_metadata(name))
        except (EOFError, pickle.UnpicklingError):
            return False
        return all(self.storage.size(f"{name}/{file}") >= end for file, end in ends.items())

    def _read_metadata(self, name: str) -> Any:
        return pickle.loads(self.storage.read(f"{name}/{_METADATA}") or b"")

    def save_shard(
        self, step: int, attempt: str, own: Snapshot, held: Mapping[int, Snapshot] | None = None
    ) -> bool:
        """Write this task's part, and any `held` ones. Return whether that completes the whole."""
        name = self._name("step", step)
        shards = {**(held or {}), own.shard.number: own.sharded_part()}
        if is_published := self._contribute(name, attempt, own, shards) == []:
            self._clean_up(step)
        return is_published

    def rescue_shards(
        self, attempt: str, committed: Snapshot, held: Mapping[int, Snapshot]
    ) -> str | None:
        """Write the shards that a survivor holds, and complete the rescue if none is missing."""
        step = committed.skeleton["step"]
        missing = self._contribute(name := self._name("rescue", step), attempt, committed, held)
        if missing and not self.has(step):
            raise CannotRescue(
                f"it has left its shards of step {step} in {self.storage.label}, where shard "
                f"{listing(map(str, missing))} of {committed.shard.total} is missing until another "
                "survivor brings it"
            )
        return self.storage.show(name) if missing == [] else None

    def _contribute(
        self, name: str, attempt: str, common: Snapshot, shards: Mapping[int, Snapshot]
    ) -> list[int] | None:
        """Return the shards that are still missing, or None if another task has published."""
        storage, draft = self.storage, self._begin(name, attempt)
        specs, total = common.sharded_part().specs, common.shard.total
        try:
            storage.make_folder(self._folder(name, draft))
            for number, shard in shards.items():
                if self._read_index(draft, number) is None:
                    ends = self._write_pieces(name, draft, f"{attempt}-{number}", shard.pieces)
                    with storage.writing(f"{draft}/{number}.index", draft) as file:
                        file.write(msgpack.packb(ends))
            listed = storage.names(draft)
            if missing := [n for n in range(total) if f"{n}.index" not in listed]:
                return missing if listed else None
            indexes = [self._read_index(draft, number) for number in range(total)]
            if None in indexes:  # its writer, who is still at it, will find them all
                return None
            if storage.is_local:  # of two tasks that have come this far, only one goes on
                storage.rename(draft, f"{draft}-complete")
                draft += "-complete"
        except FileNotFoundError:
            if storage.exists(draft) or not storage.exists(""):
                raise
            return None
        files = [(f"{attempt}-{n}", Shard(n, total), specs, e) for n, e in enumerate(indexes)]
        self._publish(name, draft, attempt, common, files)
        return []

    def _folder(self, name: str, draft: str) -> str:
        return f"{draft}/files" if self.storage.is_local else name

    def _read_index(self, draft: str, number: int) -> Any:
        try:
            return msgpack.unpackb(self.storage.read(f"{draft}/{number}.index") or b"")
        except ValueError:
            return None

    def _write_pieces(
        self, name: str, draft: str, stem: str, pieces: Iterable[Tensor]
    ) -> list[int]:
        ends = []
        with self.storage.writing(f"{self._folder(name, draft)}/{stem}.distcp", draft) as file:
            for piece in pieces:
                is_view = piece.untyped_storage().nbytes() != piece.nbytes  # torch saves all of it
                save_with_torch(piece.detach().to(CPU, copy=is_view), file)
                ends.append(file.tell())
        return ends

    def _publish(
        self, name: str, draft: str, attempt: str, common: Snapshot, files: list[_File]
    ) -> None:
        storage, folder, items = self.storage, self._folder(name, draft), _unsharded_items(common)
        stem = f"{attempt}-whole-{secrets.token_hex(4)}"  # at a URL, two tasks may be doing this
        specs = [TensorSpec(f"state.{k}", tuple(t.shape), t.dtype) for k, t in items.items()]
        files.append((stem, WHOLE, specs, self._write_pieces(name, draft, stem, items.values())))
        with storage.writing(f"{folder}/{_METADATA}", draft) as file:
            file.write(pickle.dumps(_describe(files)))
        if folder != name and not storage.exists(name):
            storage.rename(folder, name)
        elif folder != name:  # no rename replaces a folder, so the new `.metadata` does that
            for each in sorted(storage.names(folder), key=lambda each: each == _METADATA):
                storage.rename(f"{folder}/{each}", f"{name}/{each}")
        for each in storage.names(name):
            if each != _METADATA and not each.startswith(f"{attempt}-"):
                storage.remove(f"{name}/{each}")
        storage.remove(draft)

    def load(self, name: str, mesh: DeviceMesh, device: torch.device) -> Snapshot:
        """Return this task's shard of a checkpoint, on its device."""
        with self.storage.explaining("read"):
            described = self._read_metadata(name).state_dict_metadata
        if _SKELETON not in described:
            raise ConfigError(f"{self.storage.show(name)} is not a checkpoint that Training wrote")
        data = torch.empty(described[_SKELETON].size, dtype=torch.uint8, device=CPU)
        self._read_into(name, {_SKELETON: data})
        marked, shard = read_state(io.BytesIO(data.numpy().data), device, set()), own_shard(mesh)
        specs = [TensorSpec(*fields) for fields in marked.pop("entries")]
        pieces = [torch.empty(s.shape_in(shard), dtype=s.dtype, device=device) for s in specs]
        pairs = zip(specs, pieces, strict=True)
        self._read_into(name, {_key(spec): distribute(mesh, piece, spec) for spec, piece in pairs})
        return Snapshot.take(_without_marks(marked, Snapshot(None, specs, pieces, shard)), shard)

    def _read_into(self, name: str, tensors: dict[str, Any]) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(tensors, checkpoint_id=self.storage.locate(name), no_dist=True)  # type: ignore[attr-defined]
        except CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            problem = f"the checkpoint {self.storage.show(name)} cannot be read: {cause}"
            raise ConfigError(problem) from error


def _key(spec: TensorSpec) -> str:
    return spec.path.removeprefix("state.")


def _describe(files: list[_File]) -> Metadata:
    """Return torch's table of the tensors, and of the place of each of their pieces."""
    tensors: dict[str, Any] = {}
    places = {}
    for stem, shard, specs, ends in files:
        for spec, start, end in zip(specs, [0, *ends], ends, strict=False):
            whole = TensorStorageMetadata(TensorProperties(spec.dtype), torch.Size(spec.shape), [])
            chunks, shape = tensors.setdefault(_key(spec), whole).chunks, spec.shape_in(shard)
            if spec.axis is not None and not shape[spec.axis]:
                continue
            first = 0 if spec.axis is None else shard.rows(spec.shape[spec.axis]).start
            offsets = torch.Size(first * (axis == spec.axis) for axis in range(len(shape)))
            place = private.checkpoint_place(f"{stem}.distcp", start, end - start)
            places[MetadataIndex(_key(spec), offsets, len(chunks))] = place
            chunks.append(ChunkStorageMetadata(offsets, torch.Size(shape)))
    return Metadata(tensors, {key: (key,) for key in tensors}, places)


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
