"""Keeps a run's checkpoints in a folder, where each is whole or absent."""

import os
import re
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.group import Group
from groupcomm.log import log
from groupcomm.torch.rescue import sole_writer
from groupcomm.torch.state.files import write_state
from groupcomm.torch.state.snapshot import Snapshot

_URL = re.compile(r"[a-zA-Z][\w+.-]+://")


class Checkpoints:
    """A folder with the last `kept` checkpoints, or all, and any rescues. Tasks may share it."""

    _suffix = ".pt"

    def __init__(self, folder: str | os.PathLike[str], kept: int | None = 2) -> None:
        if _URL.match(os.fspath(folder)):
            raise ArgumentError(
                f"checkpoints must be a folder, and not the URL {folder}: mount that store, and "
                "give its path"
            )
        self._folder, self._kept = Path(folder), kept
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Tasks that see the same mark share the folder, and one of them writes for all.
            with suppress(FileExistsError):
                (self._folder / ".folder-id").touch(exist_ok=False)
            mark = (self._folder / ".folder-id").stat()
            self.identity = f"{mark.st_ino} {mark.st_ctime_ns}"
        except OSError as error:
            raise ConfigError(f"cannot keep checkpoints in {folder}: {error.strerror}") from error

    def by_step(self, kinds: str = "step|rescue") -> list[tuple[int, Path]]:
        """Return the step and the path of each checkpoint, the newest first."""
        name = re.compile(rf"(?:{kinds})-(\d+){re.escape(self._suffix)}")
        matches = ((name.fullmatch(path.name), path) for path in self._folder.iterdir())
        return sorted(((int(found[1]), path) for found, path in matches if found), reverse=True)

    def has(self, step: int) -> bool:
        """Return whether the folder has an undamaged checkpoint of this step."""
        return any(step == found and self._is_whole(path) for found, path in self.by_step())

    def newest(self) -> tuple[int, Path] | None:
        """Return the step and the path of the newest undamaged checkpoint, if there is one."""
        found = self.by_step()
        for step, path in found:
            if self._is_whole(path):
                return step, path
            log.warning(f"the checkpoint {path} is damaged, and is passed over")
        if found:
            raise ConfigError(f"every checkpoint in {self._folder} is damaged")
        return None

    def _is_whole(self, path: Path) -> bool:
        with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
        return False

    def save_together(self, group: Group, step: int, take: Callable[[], Snapshot]) -> str:
        """Write a checkpoint, and return what went wrong, if anything did.

        This is a collective call, in which one member writes for each folder.
        """
        while True:
            # The call also shows that this task is still a member, so its step is the group's.
            folders, members = group.allgather(self.identity), group.members
            trouble = refusal = ""
            try:
                if folders.index(self.identity) == group.rank:
                    self._clear_leftovers()
                    self._save(step, take())
            except OSError as error:
                trouble = f"{group.task} could not save the checkpoint of step {step}: {error}"
            except ArgumentError as error:
                refusal = str(error)
            troubles, refusals = zip(*group.allgather((trouble, refusal)), strict=True)
            if any(refusals):
                raise ArgumentError(max(refusals))
            if group.members == members:
                return str(max(troubles))

    def save_alone(self, step: int, snapshot: Snapshot) -> str:
        """Write a checkpoint from a task that has left its group, and return what went wrong."""
        try:
            self._save(step, snapshot)
        except OSError as error:
            # A member that cleared away the unfinished file is writing a checkpoint no older.
            if not (isinstance(error, FileNotFoundError) and self._folder.is_dir()):
                return f"could not save the checkpoint of step {step}: {error}"
        return ""

    def rescue(self, step: int, take: Callable[[], Snapshot]) -> Path | None:
        """Write a rescue checkpoint unless the step has one, and touch no other task's file."""
        with sole_writer(self._folder):
            if self.has(step):
                return None
            with self._written(_writer(take()), rescuing_name(step)) as unfinished:
                self._rename(unfinished, path := self._path("rescue", step))
        return path

    def _path(self, kind: str, step: int) -> Path:
        return self._folder / f"{kind}-{step:09}{self._suffix}"

    def _save(self, step: int, snapshot: Snapshot) -> None:
        with self._written(_writer(snapshot), unfinished_name()) as unfinished:
            self._publish(unfinished, step)

    @contextmanager
    def _written(self, write: Callable[[IO[bytes]], object], name: str) -> Iterator[Path]:
        unfinished = self._folder / name
        try:
            with unfinished.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            yield unfinished
        finally:
            unfinished.unlink(missing_ok=True)

    def _clear_leftovers(self) -> None:
        for leftover in self._folder.glob(".unfinished-*"):
            self._remove(leftover)

    def _publish(self, unfinished: Path, step: int) -> None:
        path = self._path("step", step)
        # A rename cannot replace a folder. Until the new one is in place, the old one is a rescue.
        aside = self._path("rescue", step) if path.is_dir() else None
        if aside and aside.exists():
            self._remove(path)
            aside = None
        elif aside:
            self._rename(path, aside)
        self._rename(unfinished, path)
        if aside:
            self._remove(aside)
        earlier = [path for number, path in self.by_step("step") if number <= step]
        for path in earlier[self._kept :] if self._kept else ():
            self._remove(path)
        for leftover in self._folder.glob(".rescuing-*"):
            if leftover.name < rescuing_name(step, ""):
                with suppress(FileNotFoundError):  # its writer has just finished
                    self._remove(leftover)

    def _rename(self, unfinished: Path, path: Path) -> None:
        unfinished.replace(path)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def _remove(self, path: Path) -> None:
        if not path.is_dir():
            return path.unlink(missing_ok=True)
        # The rename comes first, so that no half of a checkpoint is left under its name.
        return shutil.rmtree(path.replace(self._folder / unfinished_name()), ignore_errors=True)


def _writer(snapshot: Snapshot) -> Callable[[IO[bytes]], None]:
    return lambda file: write_state(snapshot.assemble(), file)


def rescuing_name(step: int, mark: str | None = None) -> str:
    """Return a hidden name for a part of a rescue, which only a later step's checkpoint clears."""
    return f".rescuing-{step:09}-{secrets.token_hex(8) if mark is None else mark}"


def unfinished_name() -> str:
    """Return a hidden name for a checkpoint that is being written."""
    return f".unfinished-{secrets.token_hex(8)}"
