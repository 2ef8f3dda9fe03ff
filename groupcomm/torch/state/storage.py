"""The place where checkpoints are kept: a local folder, or any URL that fsspec can reach."""

import contextlib
import io
import os
import posixpath
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from groupcomm.errors import ArgumentError, ConfigError

_TOKEN = ".folder-id"
_WRITE_BYTES = 4 << 20


class Storage:
    """Takes names relative to the folder. A URL's driver may raise any kind of exception.

    Only a local folder has renames, and so only there can a file be written under another name.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        if not os.fspath(location):
            raise ConfigError('checkpoints is empty: give a folder such as ".", a URL, or None')
        # A cache in front of the store would hide what the other tasks have written.
        self._location = re.sub(r"^((simple|file|block)cache::)+", "", os.fspath(location))
        self.label = re.sub(r"://[^/]*@", "://", self._location)  # with no password
        self._files, self._root = _connect(self._location, self.label)
        self.is_local = type(self._files) is LocalFileSystem
        self.token = ""  # empty if it is not known

    def open(self) -> Self:
        """Make the folder and its token if they are not there, or raise `ConfigError`."""
        with self.explaining("keep"):
            self.make_folder("")
            self.read_token()
            if not self.exists(_TOKEN):
                self._write_token()
        return self

    @contextlib.contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        """Turn the store's errors into a `ConfigError` that names it."""
        try:
            yield
        except ConfigError:
            raise
        except Exception as error:
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            raise ConfigError(f"cannot {verb} checkpoints in {self.label}: {cause}") from error

    # Tasks that read the same token share the folder.

    def read_token(self) -> str:
        """Look at the token again, as a task that started later may have replaced it."""
        with self.explaining("keep"):
            self.token = (self.read(_TOKEN) or b"").decode(errors="replace")
        return self.token

    def renew_token(self) -> None:
        """Tell this folder apart from its copies. A job's founders do this before they compare."""
        with self.explaining("keep"), contextlib.suppress(OSError):  # it may be read-only
            self._write_token()

    def _write_token(self) -> None:
        self._files.pipe_file(self._full(_TOKEN), (token := secrets.token_hex(16)).encode())
        self.token = token

    # Reading

    def locate(self, name: str) -> Path | str:
        """Return a path or a URL that torch can open."""
        return Path(self._full(name)) if self.is_local else f"{self._location.rstrip('/')}/{name}"

    def show(self, name: str) -> str:
        """Return the name as messages give it."""
        return posixpath.join(self.label, name)

    def names(self, folder: str = "") -> list[str]:
        """Return the names in a folder, which other tasks may have just changed."""
        self._files.invalidate_cache()
        try:
            if self.is_local:  # fsspec looks at each entry, and fails if one has gone meanwhile
                return os.listdir(self._full(folder))
            paths = self._files.ls(self._full(folder), detail=False)
        except FileNotFoundError:
            return []
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def exists(self, name: str) -> bool:
        """Return whether there is such a file or folder."""
        self._files.invalidate_cache()
        return bool(self._files.exists(self._full(name)))

    def has_room(self, nbytes: int) -> bool:
        """Return whether so much can be written, which only a local folder can deny."""
        return not self.is_local or shutil.disk_usage(self._root).free > nbytes

    def age(self, name: str) -> float:
        """Return the seconds since a file or a local folder was last changed."""
        return time.time() - float(self._files.modified(self._full(name)).timestamp())

    def size(self, name: str) -> int:
        """Return a file's length."""
        return int(self._files.size(self._full(name)))

    def read(self, name: str) -> bytes | None:
        """Return a small file's content, or None if there is no such file."""
        self._files.invalidate_cache()
        try:
            return bytes(self._files.cat_file(self._full(name)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path | IO[bytes]]:
        """Give a local file's path, or else the open file."""
        if self.is_local:
            yield Path(self._full(name))
            return
        with self._files.open(self._full(name), "rb") as file:
            yield file

    # Writing

    def make_folder(self, name: str) -> None:
        """Make a folder and its parents, in a store that has folders."""
        if not self._files.async_impl:  # for an object store, this would create the bucket
            self._files.makedirs(self._full(name), exist_ok=True)

    @contextlib.contextmanager
    def writing(self, name: str, scratch: str) -> Iterator[IO[bytes]]:
        """Give a file to write. A local one lies in the folder `scratch` until it is whole."""
        if self.is_local:
            unfinished = f"{scratch}/{secrets.token_hex(8)}"
            try:
                with open(self._full(unfinished), "wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                self.rename(unfinished, name)
            finally:
                Path(self._full(unfinished)).unlink(missing_ok=True)
            return
        with self._files.open(self._full(name), "wb") as remote:
            try:
                yield _InSlices(remote)  # type: ignore[misc]
            except BaseException:
                if isinstance(remote, fsspec.spec.AbstractBufferedFile):
                    remote.closed = True  # closing would publish the part that has been written
                    with contextlib.suppress(Exception):
                        remote.discard()
                raise

    def rename(self, old: str, new: str) -> None:
        """Move a local file or folder, so that the move outlasts a crash."""
        os.replace(self._full(old), self._full(new))
        folder = os.open(os.path.dirname(self._full(new)), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def remove(self, name: str) -> None:
        """Delete a file or a folder, if it is there."""
        path = self._full(name)
        if self.is_local and os.path.isdir(path):
            return shutil.rmtree(path, ignore_errors=True)
        self._files.invalidate_cache()
        # `rm` would take a name with brackets for a pattern. A folder's `.metadata` sorts first.
        for file in sorted(self._files.find(path)):
            with contextlib.suppress(FileNotFoundError):
                self._files.rm_file(file)
        with contextlib.suppress(OSError):
            if self._files.isdir(path):
                self._files.rmdir(path)
        return None

    def _full(self, name: str) -> str:
        return posixpath.join(self._root, name) if name else self._root


def _connect(location: str, label: str) -> tuple[Any, str]:
    if "://" not in location:
        if (found := re.match(r"(\w+):/", location)) and found[1] in fsspec.available_protocols():
            raise ArgumentError(
                f"{location} looks like a URL that has lost a slash, as it does in a Path: give "
                f"checkpoints as a string, or write a local folder as ./{location}"
            )
        return LocalFileSystem(), os.path.abspath(location)
    if os.path.isdir(location):
        raise ConfigError(
            f"checkpoints is the URL {label}, but there is a local folder {Path(label)}, whose "
            "checkpoints the run would pass over: upload them or rename that folder"
        )
    try:
        files, root = fsspec.url_to_fs(location, skip_instance_cache=True)
    except Exception as error:  # such as an unknown protocol, or a driver that is not installed
        raise ConfigError(f"cannot keep checkpoints in {label}: {error}") from error
    return files, root


class _InSlices(io.RawIOBase):
    """A driver copies what it is given with the GIL held, which would stop the training thread."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _WRITE_BYTES):
            self._file.write(view[start : start + _WRITE_BYTES])
        return len(view)

    def tell(self) -> int:
        return self._file.tell()
