"""Keeps a run's checkpoints in a folder, where each is whole or does not count.

A checkpoint that is being written has a *draft*, which is a hidden folder. In a local folder the
files lie in the draft until a rename publishes them. A URL's store may have no rename, so there
they are written in place, and the draft tells an unfinished checkpoint from a damaged one.
"""

import contextlib
import re
import secrets
import zipfile
from collections.abc import Callable

from groupcomm.errors import ArgumentError, ConfigError
from groupcomm.group import Group
from groupcomm.log import log
from groupcomm.torch.rescue import sole_writer
from groupcomm.torch.state.entries import Entries
from groupcomm.torch.state.files import write_state
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.state.storage import Storage

_BACKUP = "second-task"  # not "backup", which users call their own copies
_KINDS = f"step|rescue|{_BACKUP}"
_DRAFT = re.compile(rf"\.(?:unfinished|rescuing)-(?:(({_KINDS})-(\d+)(?:\.pt)?)-)?.*")


class Checkpoints:
    """The files `step-N.pt`, of which the last `kept` stay, or all, and rescues and backups."""

    _suffix = ".pt"

    def __init__(self, storage: Storage, kept: int | None = 2) -> None:
        self.storage, self._kept = storage, kept

    def by_step(self, kinds: str = _KINDS) -> list[tuple[int, str]]:
        """Return the step and the name of each finished checkpoint, the newest first."""
        names = self.storage.names()
        pattern = re.compile(rf"(?:{kinds})-(\d+){re.escape(self._suffix)}")
        drafts = () if self.storage.is_local else filter(None, map(_DRAFT.fullmatch, names))
        begun = {draft[1] for draft in drafts}
        found = ((int(each[1]), each[0]) for each in map(pattern.fullmatch, names) if each)
        finished = ((step, n) for step, n in found if n not in begun or self._is_whole(n))
        return sorted(finished, reverse=True)

    def has(self, step: int) -> bool:
        """Return whether the folder has an undamaged checkpoint of this step."""
        return any(step == found and self._is_whole(name) for found, name in self.by_step())

    def newest(self) -> tuple[int, str] | None:
        """Return the step and the name of the newest undamaged checkpoint, if there is one."""
        with self.storage.explaining("read"):
            found = self.by_step()
            for step, name in found:
                if self._is_whole(name):
                    return step, name
                log.warning(
                    f"the checkpoint {self.storage.show(name)} is damaged, and is passed over"
                )
        if found:
            raise ConfigError(f"every checkpoint in {self.storage.label} is damaged")
        return None

    def _is_whole(self, name: str) -> bool:
        try:
            return self._passes_check(name)
        except OSError as error:
            if self.storage.is_local or isinstance(error, FileNotFoundError):
                return False
            raise  # the network's fault, for which no run should go back to an older checkpoint

    def _passes_check(self, name: str) -> bool:
        with (
            contextlib.suppress(zipfile.BadZipFile),
            self.storage.reading(name) as file,
            zipfile.ZipFile(file) as archive,
        ):
            return archive.testzip() is None
        return False

    def read(self, name: str, entries: Entries) -> Snapshot:
        """Return a checkpoint's state, for these entries to load."""
        with self.storage.explaining("read"), self.storage.reading(name) as file:
            return entries.read_file(file)

    def save(self, step: int, snapshot: Snapshot) -> None:
        """Write a checkpoint, and delete those that it replaces."""
        self.clear_drafts(step - 1)  # their room may be needed
        name, spare = self._name("step", step), self._name("rescue", step)
        # At a URL, a write that fails may spoil the file that it was to replace.
        exists = self.storage.exists
        needs_spare = not self.storage.is_local and exists(name) and not exists(spare)
        try:
            for each in [spare] * needs_spare + [name]:
                self._write(each, snapshot)
            if needs_spare:
                self.storage.remove(spare)
        except FileNotFoundError:
            # A task that has cleared this draft away has written a checkpoint that is no older.
            if not any(number >= step for number, _ in self.by_step("step")):
                raise
        self._clean_up(step)

    def save_together(self, group: Group, step: int, take: Callable[[], Snapshot]) -> str:
        """Write a checkpoint, and return what went wrong, if anything did.

        This is a collective call, in which one member writes for each folder.
        """
        token = self.storage.token or group.task
        while True:
            # The call also shows that this task is still a member, so its step is the group's.
            tokens, members = group.allgather(token), group.members
            trouble = refusal = ""
            try:
                if tokens.index(token) == group.rank:
                    self.save(step, take())
            except ArgumentError as error:
                refusal = str(error)
            except Exception as error:
                trouble = explain_failure(group.task, step, error)
            troubles, refusals = zip(*group.allgather((trouble, refusal)), strict=True)
            if any(refusals):
                raise ArgumentError(max(refusals))
            if group.members == members:
                return str(max(troubles))

    def save_alone(self, task: str, step: int, snapshot: Snapshot) -> str:
        """Write a checkpoint from a task that has left its group, and return what went wrong."""
        try:
            self.save(step, snapshot)
        except ArgumentError:
            raise
        except Exception as error:
            # A member that cleared away the draft is writing a later checkpoint.
            if not (isinstance(error, FileNotFoundError) and self.storage.exists("")):
                return explain_failure(task, step, error)
        return ""

    def rescue(self, step: int, take: Callable[[], Snapshot]) -> str | None:
        """Write a rescue checkpoint unless the step has one, and touch no other task's file."""
        with sole_writer(self.storage.locate("")):
            if self.has(step):
                return None
            self._write(name := self._name("rescue", step), take())
        return self.storage.show(name)

    def back_up(self, step: int, snapshot: Snapshot) -> None:
        """Write a copy in case the task that saves this step dies. The slower one deletes it.

        Two writes of one file would not do, as some stores mix them.
        """
        name = self._name("step", step)
        if self._is_whole(name) or not self.storage.has_room(2 * snapshot.nbytes):
            return
        self._write(self._name(_BACKUP, step), snapshot)
        if self._is_whole(name):
            self._remove_backups(step)

    def clear_drafts(self, step: int) -> None:
        """Delete the unfinished checkpoints up to this step, but for a rescue of this very step."""
        for draft in filter(None, map(_DRAFT.fullmatch, self.storage.names())):
            name, kind, number = draft.groups()
            if name and int(number) + (kind == "rescue") > step:
                continue
            if name and not (self.storage.is_local or self._is_whole(name)):
                self.storage.remove(name)
            self.storage.remove(draft[0])

    def _name(self, kind: str, step: int) -> str:
        return f"{kind}-{step:09}{self._suffix}"

    def _begin(self, name: str, attempt: str) -> str:
        """Make a draft, and return its name."""
        draft = f".unfinished-{name}-{attempt}"
        self.storage.make_folder(draft)
        if not self.storage.is_local:  # an object store has no empty folders
            with self.storage.writing(f"{draft}/begun", draft) as file:
                file.write(name.encode())
        return draft

    def _write(self, name: str, snapshot: Snapshot) -> None:
        draft = self._begin(name, secrets.token_hex(8))
        try:
            with self.storage.writing(name, draft) as file:
                write_state(snapshot.assemble(), file)
        except BaseException:
            if self.storage.is_local:  # elsewhere the draft must mark what may have been left
                self.storage.remove(draft)
            raise
        self.storage.remove(draft)

    def _clean_up(self, step: int) -> None:
        try:
            self.clear_drafts(step)
            self._remove_backups(step)
            earlier = [name for number, name in self.by_step("step") if number <= step]
            for name in earlier[self._kept :] if self._kept else ():
                self._remove(name)
        except Exception as error:  # the new checkpoint stands all the same
            log.warning(f"cannot delete old checkpoints in {self.storage.label}: {error}")

    def _remove_backups(self, step: int) -> None:
        for number, name in self.by_step(_BACKUP):
            if number <= step:
                self.storage.remove(name)

    def _remove(self, name: str) -> None:
        if self.storage.is_local:  # so that no half of a folder is left under its name
            with contextlib.suppress(FileNotFoundError):
                self.storage.rename(name, name := f".unfinished-{secrets.token_hex(8)}")
        self.storage.remove(name)


def explain_failure(task: str, step: int, cause: object) -> str:
    """Return the message for a checkpoint that was not written."""
    return f"{task} could not save the checkpoint of step {step}: {str(cause) or repr(cause)}"
