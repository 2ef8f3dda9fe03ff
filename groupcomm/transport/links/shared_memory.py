"""Memory that tasks of one host share.

It is nameless (memfd) and passed over a Unix socket. So nothing outlives its users, even after
`kill -9`, only the owner's processes can get at it, and the size of /dev/shm does not matter.
"""

import mmap
import os

from groupcomm.collectives.planner import ARENA_BYTES
from groupcomm.log import warn_once
from groupcomm.native import IS_COMPILED, native
from groupcomm.transport.processes import digest_network_stack

_MESSAGE_ARENA_BYTES = 512 << 10
_PAGE_BYTES, _MESSAGE_PAGE_BYTES = 4 << 10, 36 << 10  # for 16 and for 256 messages each way
_ARENA_HEADER_BYTES = 64


def create(size: int) -> int:
    """Return the descriptor of new shared memory."""
    descriptor: int = native.memfd_create()
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, size)  # fail now, and not with SIGBUS later
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Arena:
    """The shared buffer in which a task puts what it sends.

    Each link that the task dials also gets a control page of `page_bytes`.
    """

    def __init__(self, size: int, page_bytes: int, domain: str = "") -> None:
        self.page_bytes = page_bytes
        self.domain = domain  # tasks with the same one can read each other's arenas
        self.descriptor = create(_ARENA_HEADER_BYTES + size)
        try:
            self.memory = mmap.mmap(self.descriptor, 0)
        except OSError:
            os.close(self.descriptor)
            raise

    def close(self) -> None:
        """Unmap the memory. It is freed once its readers have done so too."""
        self.memory.close()
        os.close(self.descriptor)


def open_message_arena() -> Arena:
    """Return the arena of one link for `send`."""
    return Arena(_MESSAGE_ARENA_BYTES, _MESSAGE_PAGE_BYTES)


def open_arena(host_label: str) -> Arena | None:
    """Return a task's arena for collectives or, with a warning, None if it can have none."""
    if not IS_COMPILED:
        warn_once("its C extension was not built, so data goes over sockets, more slowly")
        return None
    try:
        # Containers that were kept apart, by network or by /dev/shm, count as separate hosts.
        stack = digest_network_stack(os.stat("/dev/shm").st_dev, os.geteuid())
        domain = f"{stack.hex()}/{host_label}"
        return Arena(ARENA_BYTES, _PAGE_BYTES, domain)
    except OSError as error:
        warn_once(f"there is no shared memory here ({error}), so data goes over sockets")
        return None
