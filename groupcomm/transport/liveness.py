"""What the kernel knows of a TCP link: whether the peer's kernel answers, and how fast data moves.

The kernel acknowledges packets however busy or late the task on its host is. So this tells a broken
link from a slow peer.
"""

import fcntl
import math
import socket
import struct
import sys
import termios

# Retransmissions, probes, the back-off, unacknowledged packets, and ms since data and since an ack.
_SILENCE = struct.Struct("=2xBBB19xI24xII")
# Bytes acknowledged, µs with data on its way, and µs of those in which the peer did not read.
_PROGRESS = struct.Struct("=120xQ40xQQ")
# Milliseconds since data was sent and since an ack, and the peer's window.
_WINDOW = struct.Struct("=44xI8xI168xI")
STALL_SECONDS = 1.5  # of silence, after which a new link is worth trying
_MOST_PROBES = 127
_HANDSHAKE_BYTES = 4096
_CLOSE_WAIT = b"\x08"


def _is_watchable(link: socket.socket) -> bool:
    return sys.platform == "linux" and link.family != socket.AF_UNIX


def keep_alive(link: socket.socket, patience: float) -> None:
    """Have the kernel probe an idle link each second, and give it up well after `patience`."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if _is_watchable(link):
        limit = max(3 * patience, 9)
        interval = math.ceil(limit / _MOST_PROBES)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, math.ceil(limit / interval))


def unanswered_seconds(link: socket.socket, tries: int = 2) -> float:
    """Return how long the peer has been silent, or 0 if fewer than `tries` packets were lost."""
    if not _is_watchable(link):
        return 0.0
    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SILENCE.size)
    retransmissions, probes, backoff, unacknowledged, _, milliseconds = _SILENCE.unpack(info)
    # A packet from the peer can clear the count, while a lost one still waits out the back-off.
    ignored = max(retransmissions, backoff * bool(unacknowledged))
    is_silent = probes >= 2 or (ignored >= tries and not _is_window_full(link))
    return float(milliseconds + 1) / 1000 if is_silent else 0.0


def _is_window_full(link: socket.socket) -> bool:
    """Whether the peer drops packets only because its receive window is full."""
    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _WINDOW.size)
    since_sent, since_answer, window = _WINDOW.unpack(info.ljust(_WINDOW.size, b"\xff"))
    return bool(not window and since_answer <= since_sent)


def has_stalled(link: socket.socket, earlier: int, patience: float) -> bool:
    """Whether a link has been silent for long enough to replace it.

    Replacing it repeats work, so the limit doubles with each `earlier` stall. It stays low for a
    link that has carried little more than its handshake.
    """
    silence = unanswered_seconds(link)
    if silence <= STALL_SECONDS:
        return False
    longest = patience if progress(link)[0] > _HANDSHAKE_BYTES else 2 * STALL_SECONDS
    return silence > min(STALL_SECONDS * (1 << earlier), longest)


def unacknowledged_bytes(link: socket.socket) -> int:
    """Return how much of what was sent the peer's kernel has yet to acknowledge."""
    if not _is_watchable(link):
        return 0
    return int.from_bytes(fcntl.ioctl(link, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def was_read_to_end(link: socket.socket) -> bool:
    """Whether the peer read everything before it closed. Unread data would have caused a reset."""
    if not _is_watchable(link) or unacknowledged_bytes(link):
        return False
    return link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == _CLOSE_WAIT


def quiet_seconds(link: socket.socket) -> float:
    """Return how long ago the peer last sent any data, or 0 if that is not known."""
    if not _is_watchable(link):
        return 0.0
    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _SILENCE.size)
    return float(_SILENCE.unpack(info)[-2]) / 1000


def progress(link: socket.socket) -> tuple[int, float]:
    """Return the bytes that the link has delivered, and the seconds that they have taken."""
    if not _is_watchable(link):
        return 0, 0.0
    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _PROGRESS.size)
    delivered, busy, unread = _PROGRESS.unpack(info.ljust(_PROGRESS.size, b"\0"))
    return delivered, (busy - unread) / 1e6
